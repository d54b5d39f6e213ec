"""The process group of a run, and the collectives on host values."""

import atexit
import logging
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import distributed

from ...util import hardware
from ...util.errors import UserError, require
from ..config import TrainConfig
from ..signals import RunInterrupted
from .launch import apply_launcher_settings, is_launched
from .peer_monitor import PeerFailureMonitor

if TYPE_CHECKING:
    from accelerate import Accelerator

DEFAULT_MICRO_PATCHES = {"cuda": 36864, "cpu": 4608}
"""An eighth above a power of two: samples cannot be split, so some ranks get more than the mean."""
COLLECTIVE_TIMEOUT = timedelta(days=7)
"""One rank may prepare a corpus for hours while the others wait. `PeerFailureMonitor` detects failures instead."""


class ProcessGroup(NamedTuple):
    """The state that lasts as long as the launch."""

    device: torch.device
    host_group: Any  # a gloo group, whose collectives never wait for a GPU
    monitor: PeerFailureMonitor


@cache
def start_process_group(device_type: str) -> ProcessGroup:
    """Connect to the other ranks, and have accelerate initialize the default process group and select the device."""
    from accelerate import PartialState

    require(device_type != "mps", "several processes cannot share MPS. Pass --device cpu.")
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        require(name in os.environ, f"RANK and WORLD_SIZE are set, but {name} is not. Set it, or use torchrun.")
    os.environ["LOCAL_RANK"] = str(get_local_rank(device_type))  # without it, accelerate starts no group on a GPU

    store, rank, world_size = next(distributed.rendezvous("env://"))
    # torchrun's store outlives the processes that it restarts, so each attempt needs its own keys.
    store = distributed.PrefixStore(f"inkmae/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    monitor = PeerFailureMonitor(store, rank, world_size)
    # By default gloo binds to the address of the host name, which on Debian and Ubuntu is 127.0.1.1.
    if sys.platform != "win32" and (interface := monitor.find_network_interface()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    state: Any = PartialState(cpu=device_type == "cpu", store=store, rank=rank, world_size=world_size)
    require(
        state.num_processes == world_size and state.device.type == device_type,
        f"accelerate is already initialized with {state.num_processes} process(es) on {state.device.type}, but this "
        f"run has {world_size} on {device_type}. Create your Accelerator with cpu={device_type == 'cpu'}.",
    )
    atexit.register(lambda: monitor.is_armed or state.destroy_process_group())  # after a failure it could hang
    return ProcessGroup(state.device, distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT), monitor)


def get_local_rank(device_type: str) -> int:
    """Return this rank's index on its machine. On GPUs it is DDP's device ID, so it is 0 if each task sees one GPU."""
    local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or os.environ["RANK"])
    return local_rank % torch.cuda.device_count() if device_type == "cuda" else local_rank


class DistributedContext:
    """The device, precision and rank of this process. Without a launcher, it is the only rank.

    Attributes:
        config: The config, with the settings of `accelerate launch` applied.
        is_main: Whether this is rank 0, which writes the files.
        micro_patches: The maximum number of patches in one forward pass.
    """

    def __init__(self, config: TrainConfig) -> None:
        self.config = config = apply_launcher_settings(config)
        self.device = hardware.resolve_device(config.device)
        self.group = start_process_group(self.device.type) if is_launched() else None
        self.rank, self.world_size = (distributed.get_rank(), distributed.get_world_size()) if self.group else (0, 1)
        if self.group:
            self.device = self.group.device
        self.is_main = self.rank == 0
        self.dtype = hardware.resolve_dtype(config.precision, self.device)
        self.is_sharded = self.group is not None and config.shard
        self.micro_patches = config.micro_patches or DEFAULT_MICRO_PATCHES["cuda" if self.is_cuda else "cpu"]
        if not self.is_main:
            logging.getLogger("inkmae").setLevel(logging.WARNING)

    @property
    def is_cuda(self) -> bool:
        """Whether the device is a CUDA GPU."""
        return self.device.type == "cuda"

    def create_accelerator(self, **options: Any) -> "Accelerator":
        """Return an `Accelerator` for DDP and trackers.

        Autocast, loss scaling and compilation stay with the trainer: accelerate fixes them once for a whole process,
        whereas a notebook may train several runs with different settings.
        """
        from accelerate import Accelerator

        is_cpu_group = self.group is not None and not self.is_cuda
        return Accelerator(cpu=is_cpu_group, mixed_precision="no", dynamo_backend="no", **options)

    def autocast(self) -> torch.autocast:
        """Return the autocast context for the run's precision."""
        return hardware.autocast(self.device, self.dtype)

    @contextmanager
    def abort_all_ranks_on_error(self) -> Iterator[None]:
        """Within this context, an error or death of any rank, or a broken link, ends all ranks within 30 seconds."""
        if self.group is None or self.group.monitor.is_armed:
            yield
            return
        monitor = self.group.monitor
        monitor.is_armed = True
        interruption = None
        try:
            yield
        except RunInterrupted as error:
            interruption = error
        except BaseException:
            monitor.abort_all_ranks()
            raise
        self.barrier()
        monitor.is_armed = False
        self.barrier()  # no rank may exit before all have disarmed their monitors
        if interruption:
            raise interruption

    def count_available_cores(self) -> float:
        """Return this rank's CPU cores, dividing each core among the ranks that may run on it."""
        affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        own_cores = [(socket.gethostname(), core) for core in affinity]
        rank_counts = Counter(core for cores in self.all_gather(own_cores) for core in cores)
        return sum(1 / rank_counts[core] for core in own_cores)

    def start_all_reduce_sum(self, values: Sequence[float]) -> Callable[[], list[float]]:
        """Start summing each value over the ranks, and return a function that waits for the sums."""
        if self.group is None or self.world_size == 1:
            return lambda: list(values)
        sums = torch.tensor(values, dtype=torch.float64)
        work: Any = distributed.all_reduce(sums, group=self.group.host_group, async_op=True)

        def wait_for_sums() -> list[float]:
            work.wait()
            return sums.tolist()

        return wait_for_sums

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        """Return the sum of each value over the ranks."""
        return self.start_all_reduce_sum(values)()

    def barrier(self) -> None:
        """Wait until all ranks have called this."""
        self.all_reduce_sum([0])

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the `value` of every rank, in rank order."""
        values = [value] * self.world_size
        if self.group and self.world_size > 1:
            distributed.all_gather_object(values, value, group=self.group.host_group)
        return values

    def run_on_main[Result](self, action: Callable[[], Result]) -> Result:
        """Call `action` on rank 0, and return its result or raise its `UserError` or `OSError` on every rank."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = action()
            except (UserError, OSError) as error:
                outcome = error
        outcome = self.all_gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
