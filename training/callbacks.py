"""The base class of callbacks."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .trainer import Trainer


class Callback:
    """Hooks into the training loop. Override the methods that you need.

    In `on_evaluate`, `on_save` and `on_finish`, `trainer.model` has the current, unsharded weights and is in eval mode.
    The step hooks use `trainer.trained_model`, whose parameters are DTensors under `--shard`.

    Checkpoints keep the JSON values in the dictionary `trainer.callback_state`, and whatever `state_dict` returns.
    """

    def on_step_begin(self, trainer: "Trainer") -> None:
        """Run on every rank before the forward pass of a step. `trainer.state.step` counts the completed steps."""

    def on_step_end(self, trainer: "Trainer") -> None:
        """Run on every rank after the optimizer step, and before that step's evaluation and checkpoint."""

    def on_evaluate(self, trainer: "Trainer") -> dict[str, Any]:
        """Return numbers and PIL images to log, by name. This runs on every rank, and rank 0's result is logged."""
        return {}

    def on_save(self, trainer: "Trainer") -> None:
        """Run on rank 0 after each checkpoint is written."""

    def should_stop(self, trainer: "Trainer") -> bool:
        """Return whether the run ends after this step. Every rank must return the same value."""
        return False

    def on_finish(self, trainer: "Trainer") -> dict[str, Any]:
        """Return entries of `Run.metrics`. This runs on every rank, also when a finished run is started again."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return the state to checkpoint: tensors and JSON values, which may be nested in lists and dictionaries."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, when a run resumes. Its tensors are unsharded and on the CPU."""
