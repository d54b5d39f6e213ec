"""A finished run, and the call of a recipe, which is a function from a config to a `Run`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..inference.model import Model
from ..inference.serialization import load
from ..util.errors import UserError
from .config import TrainConfig
from .distributed.context import DistributedContext
from .randomness import preserve_torch_state


class Run:
    """The result of `inkmae.pretrain`, `inkmae.finetune` and `Trainer.fit`.

    Attributes:
        config: The config as it ran, with its defaults resolved.
        metrics: The last held-out losses of pretraining, or what fine-tuning writes to metrics.json.
        directory: The absolute path of the run directory.
        model_directory: The absolute path of the saved model. With several seeds, it has the best dev score.
    """

    def __init__(self, config: TrainConfig, metrics: dict[str, Any], model_directory: Path) -> None:
        self.config = config
        self.metrics = metrics
        self.directory = config.output_directory.absolute()
        self.model_directory = model_directory.absolute()
        # Loaded now, because a later run may replace the directory's content.
        self._model = load(self.model_directory) if (self.model_directory / "config.json").is_file() else None

    @property
    def model(self) -> Model:
        """The model that this run saved, as `inkmae.load` returns it."""
        if self._model is None:
            raise UserError(f"{self.directory} has no saved model. Add inkmae.SaveModel() to the trainer's callbacks.")
        return self._model

    def __repr__(self) -> str:
        return f"Run(directory={str(self.directory)!r}, metrics={self.metrics})"


def run_recipe[Config: TrainConfig](recipe: Callable[[Config], Run], config: Config) -> Run:
    """Call `recipe`. A failure ends all ranks, and the caller's random generators and grad mode are left unchanged."""
    with DistributedContext(config).abort_all_ranks_on_error(), preserve_torch_state():
        return recipe(config)
