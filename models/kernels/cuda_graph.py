"""CUDA graphs: capture a function's kernels once, then launch them all with one call."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...util.torch_internals import clear_cublas_workspaces


class Graph[Result]:
    """A function captured as a CUDA graph. Capturing executes no kernels.

    Args:
        function: A replay reads the same tensors that it read, and overwrites the tensors that it returned.
        after: A graph that is always replayed directly before this one, and whose memory pool this one shares.
    """

    def __init__(self, function: Callable[[], Result], after: "Graph | None" = None) -> None:
        self.graph = torch.cuda.CUDAGraph()
        was_gc_enabled = gc.isenabled()
        gc.disable()  # freeing an older graph would invalidate the capture
        clear_cublas_workspaces()  # so that this graph has its own, which no other can free
        try:
            pool = after.graph.pool() if after else None
            with torch.cuda.graph(self.graph, pool, capture_error_mode="thread_local"):  # loaders keep pinning
                self.result = function()
        finally:
            clear_cublas_workspaces()
            if was_gc_enabled:
                gc.enable()

    def replay(self) -> Result:
        """Launch the captured kernels and return the function's result."""
        self.graph.replay()
        return self.result


def get_rng_state(device: torch.device) -> Tensor:
    """Return the state of the default random generator of `device`."""
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@contextmanager
def use_rng_state(state: Tensor, device: torch.device) -> Iterator[None]:
    """Set the random generator of `device` to `state` within the block, and restore its previous state afterward."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if device.type == "cuda":
            torch.cuda.set_rng_state(state, device)
        else:
            torch.set_rng_state(state)
        yield
