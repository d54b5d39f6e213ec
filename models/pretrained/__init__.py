"""Import of other libraries' checkpoints. Each format has a module, and `source.py` has the code that they share.

    Format               Pooled vector                       Pixel statistics          Left out
    timm ViT, NaFlexVit  the model's own                     pretrained_cfg            classifier
    transformers ViT     class token                         processor's, or 0.5       classifier, pooler
    transformers ViTMAE  class token                         processor's, or ImageNet  classifier
    transformers SigLIP  attention pooling, or the mean      processor's, or 0.5       text tower, classifier
    original MAE         class token, or if tuned the mean   ImageNet                  classifier, optimizer

A decoder is loaded too, and its target follows `norm_pix_loss`. These are refused: LayerScale, register or distillation
tokens, qk-norm, pre-norm, relative positions, no qkv bias, another kind of block, norm, MLP or pooling, an activation
other than GELU, patches that are not square, and channel counts other than 1 and 3. A NaFlexVit may also have all that
`timm_config.py` writes: axial RoPE, RMSNorm, SwiGLU, qk-norm and a constant LayerScale.

The position table is resized to each image's grid as the source library does it. The exception is ViTMAE's decoder,
whose table transformers stretches as one long row, so the losses agree only at the trained size. Text is rendered with
the default settings. `pytest -m large -s tests/models/test_pretrained.py` compares real checkpoints with their sources.
"""

from pathlib import Path

from ...util.errors import require, wrap_config_errors
from ...util.settings import read_json
from .files import WEIGHT_FILES, find_weights_file, read_weights
from .hub import resolve_model_path
from .layouts import select_importer
from .original_mae import describe_mae
from .source import Pretrained, build_pretrained

__all__ = ["Pretrained", "import_checkpoint", "resolve_model_path"]


def import_checkpoint(path: Path) -> Pretrained:
    """Import `path`: a directory of timm or transformers, the weights file in one, or an original MAE checkpoint."""
    if path.is_file() and not (path.name in WEIGHT_FILES and path.with_name("config.json").is_file()):
        weights, arguments = read_weights(path)
        with wrap_config_errors(path):
            return build_pretrained(describe_mae(weights, arguments), weights)
    directory = path.parent if path.is_file() else path
    require(
        (directory / "config.json").is_file(),
        f"{directory} has no config.json, so it is not a model. For an original MAE checkpoint, pass the file.",
    )
    config = read_json(directory / "config.json")
    require("inkmae" not in config, f"{path} is part of an inkmae model. Pass its directory, {directory}.")
    describe = select_importer(config, directory)
    with wrap_config_errors(directory):
        weights, _ = read_weights(path if path.is_file() else find_weights_file(directory))
        return build_pretrained(describe(config, weights), weights)
