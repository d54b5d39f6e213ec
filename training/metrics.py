"""The training metrics of a run, and the detection of divergence.

    loss, loss/NAME     the weighted sum and each loss, averaged since the last log line; null if none was finite
    lr, grad_norm       of this step: the highest learning rate of any group, and the norm before clipping
    patches_per_second  valid patches of all ranks by the wall clock, including loading and saving but not evaluation
    flop_utilisation    the FLOP/s of the blocks, as a fraction of those of one large matrix product at start-up
    data_wait           the fraction of the time spent waiting for the loader
    peak_memory_gb      reserved on the GPU, or otherwise resident in RAM

The last three are those of rank 0.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..util import hardware
from .distributed.context import DistributedContext

log = logging.getLogger("inkmae")

MAX_PENDING_STEPS = 20
"""The results of at most this many steps stay unread on the device."""


class MetricsAccumulator:
    """Accumulates the results of steps. They stay on the device until needed, so a step never waits for its own loss.

    Args:
        context: The device and the ranks.
        state: The dictionary that checkpoints keep. It is updated in place.
        count_flops: Returns the FLOPs of a micro-batch, if the model can.
    """

    def __init__(self, context: DistributedContext, state: dict, count_flops: Callable[[Any], float] | None) -> None:
        self.context = context
        self.count_flops = count_flops
        self.state = state
        state.update({"bad": 0, "losses": [], "named": {}} | state)
        self.loss_names: list[str] = []
        self.pending: list[Tensor] = []
        self.grad_norm = math.nan
        self.peak_flops = hardware.measure_matmul_flops(context.device, context.dtype)
        self.reset_throughput()

    @property
    def diverged_step_count(self) -> int:
        """The number of consecutive latest steps with a non-finite loss or gradient, or with a loss spike."""
        return self.state["bad"]

    def reset_throughput(self) -> None:
        """Start a new interval for the throughput metrics."""
        self.start_time = time.perf_counter()
        self.patch_count = 0
        self.flops = 0.0
        self.data_wait_seconds = 0.0

    @contextmanager
    def time_data_wait(self) -> Iterator[None]:
        """Count the time within this context as waiting for the loader."""
        start_time = time.perf_counter()
        yield
        self.data_wait_seconds += time.perf_counter() - start_time

    def record_flops(self, batch: Any) -> None:
        """Add the FLOPs of a micro-batch. If the model fails to count them, stop logging them."""
        try:
            self.flops += self.count_flops(batch) if self.count_flops else 0
        except Exception as error:  # a user's modified model must still train
            log.warning("Not logging flop_utilisation, since the model's flops() fails: %r", error)
            self.count_flops = None

    def record_step(self, loss_names: list[str], losses: Tensor, grad_norm: Tensor, patch_count: int) -> None:
        """Queue a step's results. `losses` holds this rank's part of the weighted loss, then of each named loss."""
        self.loss_names = loss_names
        self.pending.append(torch.cat([grad_norm.float()[None], losses]))
        self.patch_count += patch_count
        if len(self.pending) >= min(MAX_PENDING_STEPS, self.context.config.max_diverged_steps):
            self.read_pending()

    def read_pending(self) -> None:
        """Copy the queued results to the host, sum them over the ranks, and update the count of diverged steps."""
        if not self.pending:
            return
        rows = torch.stack(self.pending).cpu().numpy()
        self.pending.clear()
        sums = np.reshape(self.context.all_reduce_sum(rows[:, 1:].ravel().tolist()), (len(rows), -1))
        spike_factor = self.context.config.loss_spike_factor
        for self.grad_norm, (loss, *named_losses) in zip(rows[:, 0].tolist(), sums.tolist(), strict=True):
            is_finite = math.isfinite(loss + self.grad_norm)
            if is_finite:
                self.state["losses"].append(loss)
                for name, value in zip(self.loss_names, named_losses, strict=True):
                    self.state["named"].setdefault(name, []).append(value)
            is_healthy = is_finite and loss <= spike_factor * max(self.state.setdefault("first_loss", loss), 1)
            self.state["bad"] = 0 if is_healthy else self.state["bad"] + 1

    def flush_metrics(self) -> dict[str, float]:
        """Return the metrics of the steps since the last call, and start a new interval."""
        self.read_pending()
        seconds = time.perf_counter() - self.start_time
        losses = {"loss": self.state["losses"]}
        losses |= {f"loss/{name}": self.state["named"].get(name) for name in self.loss_names}
        metrics = {name: fmean(values) if values else math.nan for name, values in losses.items()}
        metrics["grad_norm"] = self.grad_norm
        metrics["patches_per_second"] = self.patch_count / seconds
        if self.count_flops:
            metrics["flop_utilisation"] = self.flops / seconds / self.peak_flops
        metrics["data_wait"] = self.data_wait_seconds / seconds
        metrics["peak_memory_gb"] = hardware.get_peak_memory(self.context.device) / 1e9
        self.state.update(losses=[], named={})
        self.reset_throughput()
        return metrics
