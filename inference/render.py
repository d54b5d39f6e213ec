"""`inkmae.render`: render text with explicit settings or with those of a saved model. Does not import torch."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..data.text.config import RenderConfig
from ..data.text.renderer import Renderer
from ..data.text.strip import Strip, Text
from ..util.errors import require
from .model_config import get_model_renderer


def render(*texts: Text, model: str | Path | None = None, **settings: Any) -> Strip:
    """Render one text, or several texts separated by a black patch, as a single strip.

    Args:
        *texts: Each is a string, or a list of words that are already split.
        model: The name or directory of a model whose render settings and fonts are used. Excludes `settings`.
        **settings: Fields of `RenderConfig`, such as `layout="words"`.

    Returns:
        A `Strip` with uint8 `pixels` of shape [height, width], and the maps between words, characters and patches.
    """
    if model is None:
        return _get_cached_renderer(json.dumps(settings, default=str) if settings else "{}").render(*texts)
    require(not settings, f"a model has its own render settings. Pass either model or {', '.join(settings)}.")
    return get_model_renderer(model).render(*texts)


@lru_cache(maxsize=4)
def _get_cached_renderer(settings_json: str) -> Renderer:
    """Return one renderer for each distinct configuration, so that repeated calls reuse its glyph and word caches."""
    return Renderer(RenderConfig(**json.loads(settings_json)))
