"""The two training commands as functions. Both log to the logger `inkmae`."""

import os
from typing import Any

from . import main_finetune, main_pretrain
from .training.finetuning.config import FinetuneConfig
from .training.finetuning.resolve import finetune_config
from .training.pretraining.config import PretrainConfig
from .training.pretraining.resolve import pretrain_config
from .training.run import Run, run_recipe


def pretrain(config: str | os.PathLike | PretrainConfig | None = None, **settings: Any) -> Run:
    """Pretrain a masked autoencoder, or resume its run, as `inkmae pretrain` does.

    Args:
        config: A named config, a YAML file or a config object. Default: "tiny" with `data`, and otherwise "demo".
        **settings: The command's flags. A section such as `encoder` takes a dict or its dataclass. An item of `data` is
            a path, or any sequence or map-style Dataset of texts or images.

    Returns:
        The finished run, with its held-out losses and its model.
    """
    return run_recipe(main_pretrain.pretrain, pretrain_config(config, **settings))


def finetune(config: str | os.PathLike | FinetuneConfig | None = None, **settings: Any) -> Run:
    """Fine-tune a model on a task, or resume its run, as `inkmae finetune` does.

    Args:
        config: A YAML file or a config object; or with `model="scratch"`, the pretraining config that shapes the model.
        **settings: The command's flags. A section such as `optim` takes a dict or its dataclass. `train`, `dev` and
            `test` are paths, DataFrames or Datasets, and `model` may be a loaded model.

    Returns:
        The finished run, with its scores and its best model.
    """
    return run_recipe(main_finetune.finetune, finetune_config(config, **settings))
