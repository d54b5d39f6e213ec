"""The position of a run, and the checks that a checkpoint belongs to it."""

import logging
from dataclasses import dataclass, field
from typing import Any

from ..util.errors import require
from .config import STARTING_MODEL_KEY, TrainConfig
from .run_directory import NEW_RUN_HINT

log = logging.getLogger("inkmae")


@dataclass
class TrainState:
    """With the weights and the optimizer's tensors, this is all that an exact resume needs. It is state.json."""

    fingerprint: str  # of the training data
    loss_weights: dict[str, float] | None = None
    identity: dict[str, str] = field(default_factory=dict)  # hashes of whatever else decides the result, by name
    cursor: list[int] = field(default_factory=list)  # the sampler's position
    step: int = 0
    seconds: float = 0.0
    evaluation_losses: list[float] = field(default_factory=list)  # the input of a ReduceLROnPlateau scheduler
    meter: dict[str, Any] = field(default_factory=dict)  # the state of `MetricsAccumulator`
    callbacks: dict[str, Any] = field(default_factory=dict)  # `Trainer.callback_state`
    callback_state_dicts: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)

    def find_differences(self, other: "TrainState") -> list[str]:
        """Return the names of the inputs in which two states differ. A hash that only one of them has is ignored."""
        names = [name for name, value in self.identity.items() if other.identity.get(name, value) != value]
        if self.fingerprint != other.fingerprint:
            names.append("data (files, fonts, mask or starting model)")
        if self.loss_weights is not None and self.loss_weights != other.loss_weights:
            names.append(f"losses ({self.loss_weights})")
        return names

    def check_resumable(self, initial_state: "TrainState", config: TrainConfig, optimizer: str) -> None:
        """Raise a `UserError` unless this stored state continues the run that `initial_state` would start.

        `optimizer` is the result of `describe_optimizer` for the new run.
        """
        stored = self.optimizer.get("description", optimizer)
        require(stored == optimizer, f"the run was begun with {stored}, not {optimizer}. {NEW_RUN_HINT}")
        directory = config.output_directory
        differences = self.find_differences(initial_state)
        if STARTING_MODEL_KEY in differences and config.get_progress(self.step, self.seconds) < 1:
            # The checkpoint holds every weight, so an unfinished run can continue as it began.
            differences.remove(STARTING_MODEL_KEY)
            log.warning("The starting model has changed. The run in %s continues from the earlier one.", directory)
        listed = " and other ".join(differences)
        require(not differences, f"{directory} holds a run with other {listed}. {NEW_RUN_HINT}")
        require(
            self.step <= (config.steps or self.step),
            f"{directory} holds a run of {self.step} steps, but --steps is {config.steps}. {NEW_RUN_HINT}",
        )
