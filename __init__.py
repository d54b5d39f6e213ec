"""Masked-autoencoder pretraining at any resolution, above all on rendered text."""

import lazy_loader

# __init__.pyi lists the public names. They are imported on first use, so that `--help` and the renderer do not wait for
# torch. `__lazy_modules__` would do that only from Python 3.15 on.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
