"""Stepping and resuming any torch learning-rate scheduler."""

import warnings

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


def step_scheduler(scheduler: LRScheduler | None, evaluation_loss: float | None) -> None:
    """Advance a scheduler after an optimizer step. `ReduceLROnPlateau` advances only with an `evaluation_loss`."""
    with warnings.catch_warnings():  # torch warns if the optimizer has not stepped, as after a non-finite gradient
        warnings.filterwarnings("ignore", ".*`lr_scheduler.step\\(\\)`|.*`optimizer.step\\(\\)`")
        if isinstance(scheduler, ReduceLROnPlateau):
            if evaluation_loss is not None:
                scheduler.step(evaluation_loss)
        elif scheduler:
            scheduler.step()


def fast_forward_scheduler(scheduler: LRScheduler | None, step_count: int, evaluation_losses: list[float]) -> None:
    """Bring a new scheduler to the state of a resumed run, by repeating its steps.

    Its `state_dict` would need pickle, and would undo the longer schedule of a run that is being extended.
    """
    if scheduler:
        for loss in evaluation_losses if isinstance(scheduler, ReduceLROnPlateau) else [None] * step_count:
            step_scheduler(scheduler, loss)
