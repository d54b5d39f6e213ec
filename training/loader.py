"""The loader: from sources of samples to this rank's micro-batches, optionally in worker processes.

The loader does not go through `accelerator.prepare`, which would slice packed batches at arbitrary tokens.
"""

import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np
import torch

from ..data.patches import PatchDataset, Source
from ..data.sampler import MixtureSampler, SampleIndices, assign_micro_batches
from ..util.errors import UserError
from ..util.seeds import Ints
from ..util.torch_internals import map_tensors
from ..util.workers import map_in_workers
from .config import TrainConfig
from .distributed.context import DistributedContext

MAX_DEFAULT_WORKERS = 4


class Collator(Protocol):
    """Builds a model's batches. An optional attribute `identity` names further content that decides the result."""

    def collate(self, sources: Sequence[PatchDataset], indices: SampleIndices) -> Any:
        """Load the samples that `indices` indexes, and return the batch that the model's `losses` takes."""


class StepIndices(NamedTuple):
    """The samples of one step, before they are loaded."""

    samples: SampleIndices  # of all ranks
    micro_batches: list[Ints]  # this rank's, as indices into `samples`
    cursor: list[int]  # the sampler's position after this step


class StepBatch(NamedTuple):
    """This rank's data for one optimizer step."""

    micro_batches: list[Any]
    is_valid: list[bool]  # false for a filler, which only keeps a rank without samples in the collectives
    patch_count: int  # over all ranks
    cursor: list[int]  # the sampler's position after this step


class PackedLoader:
    """Loads steps of `config.batch_patches` patches. They depend on the seed alone, not on the ranks or workers.

    Args:
        sources: The data to mix, as `open_sources` returns it.
        collator: Builds each micro-batch, such as a `MaskingCollator`.
        config: Provides `batch_patches`, `workers` and `seed`.
    """

    def __init__(self, sources: Sequence[Source], collator: Collator, config: TrainConfig) -> None:
        if config.batch_patches is None:
            raise UserError("config.batch_patches is not set. Create the config with inkmae.pretrain_config.")
        self.batch_patches = config.batch_patches
        self.worker_count = config.workers
        self.collator = collator
        datasets = [source.train for source in sources]
        self.sampler = MixtureSampler(datasets, [source.rate for source in sources], config.seed)
        self.fingerprint = " ".join(dataset.fingerprint for dataset in datasets) + getattr(collator, "mask_name", "")
        self.identity: dict[str, str] = {}
        for component in (*datasets, collator):
            for name, value in getattr(component, "identity", {}).items():
                self.identity[name] = self.identity.get(name, "") + value

    def iterate_steps(self, cursor: Sequence[int], context: DistributedContext) -> Generator[StepBatch, None, None]:
        """Yield this rank's batches from the sampler position `cursor` on, without end. An empty one is the start."""
        indices = self.iterate_indices(cursor or [0] * len(self.sampler.sources), context)
        load = partial(load_step, self.sampler.sources, self.collator)
        worker_count = self.worker_count
        if worker_count is None and context.device.type != "cpu":
            worker_count = int(np.clip(context.count_available_cores() - 1, 1, MAX_DEFAULT_WORKERS))
        if worker_count:
            # Each `SharedMemoryBatch` is unpickled as the `StepBatch` that it holds.
            batches: Any = map_in_workers(partial(SharedMemoryBatch, load, context.device), indices, worker_count)
            yield from batches
        else:
            yield from map(load, indices)

    def iterate_indices(self, cursor: Sequence[int], context: DistributedContext) -> Iterator[StepIndices]:
        """Yield the samples of each step from `cursor` on, with this rank's micro-batches."""
        for samples, next_cursor in self.sampler.iter_steps(cursor, self.batch_patches):
            assignment = assign_micro_batches(samples.lengths, context.world_size, context.micro_patches)
            yield StepIndices(samples, assignment[context.rank], next_cursor)


def load_step(datasets: Sequence[PatchDataset], collator: Collator, indices: StepIndices) -> StepBatch:
    """Load and collate each micro-batch of a step. An empty one is filled with the step's shortest sample."""
    samples, micro_batches, cursor = indices
    shortest = samples.lengths.argsort()[:1]
    batches = [collator.collate(datasets, samples.take(part if len(part) else shortest)) for part in micro_batches]
    return StepBatch(batches, [len(part) > 0 for part in micro_batches], int(samples.lengths.sum()), cursor)


class SharedMemoryBatch:
    """Loads a step in a worker, and carries it to the training process in one block of shared memory.

    Sent separately, each tensor would take a file descriptor, and a process can run out of those.
    """

    def __init__(self, load: Callable[[StepIndices], StepBatch], device: torch.device, indices: StepIndices) -> None:
        self.block = torch.frombuffer(bytearray(cloudpickle.dumps(load(indices))), dtype=torch.uint8).share_memory_()
        self.device = device

    def __reduce__(self) -> tuple[Callable, tuple]:
        return read_shared_batch, (self.block, self.device)


def read_shared_batch(block: torch.Tensor, device: torch.device) -> StepBatch:
    """Unpickle a step's batch, and pin it for a GPU. This runs in the worker pool's thread, beside training."""
    batch = pickle.loads(block.numpy().data)
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):
        return map_tensors(torch.Tensor.pin_memory, batch)
