"""Blocks replayed as CUDA graphs, for passes so small that launching their kernels takes longer than running them.

A graph has fixed sizes, so each batch is padded to them. The padding tokens form separate segments and receive a
gradient of zero, so they change no result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...data.batch import to_device
from ...util.seeds import Ints
from ..attention import VarlenAttention
from ..blocks import AttentionContext
from ..transformer import BlockInputs, run_blocks
from .cuda_graph import Graph, get_rng_state, use_rng_state
from .selection import get_matmul_dtype

HEADROOM = 1.06
"""Batches are filled to a budget, so with this margin only the first few enlarge a graph."""


class Capacity(NamedTuple):
    """The largest batch that a captured graph accepts."""

    query_count: int = 0
    key_count: int = 0
    max_length: int = 0
    segment_count: int = 0

    def grow_to_fit(self, queries: Ints, keys: Ints) -> "Capacity":
        """Return a capacity that also fits segments with the lengths `queries` and `keys`, and their padding."""
        query_rows = grow_size(self.query_count, int(queries.sum()), HEADROOM, 64)
        key_rows = grow_size(self.key_count, int(keys.sum()), HEADROOM, 64)
        max_length = grow_size(self.max_length, int(max(queries.max(), keys.max())), 1, 128)
        padding_rows = int(max(query_rows - queries.sum(), key_rows - keys.sum()))
        segment_count = grow_size(self.segment_count, len(queries) + -(-padding_rows // max_length), 1.5, 8)
        return Capacity(query_rows, key_rows, max_length, segment_count)

    def compute_boundaries(self, queries: Ints, keys: Ints) -> Ints:
        """Return `cu_seqlens` [2, segment_count + 1] of queries and keys: the segments, padding, then empty ones."""
        lengths = np.full((2, 1 + self.segment_count), self.max_length)
        lengths[:, 0] = 0
        lengths[:, 1 : 1 + len(queries)] = queries, keys
        return np.minimum(lengths.cumsum(1), [[self.query_count], [self.key_count]])


def grow_size(size: int, needed: int, headroom: float, multiple: int) -> int:
    """Return `size` if it is at least `needed`, and otherwise `needed * headroom` rounded up to a `multiple`."""
    return size if size >= needed else int(-(-needed * headroom // multiple)) * multiple


class CudaGraphRunner:
    """A replacement for `run_blocks` that captures each sequence of blocks in training, and then replays it."""

    def __init__(self) -> None:
        self.captured_graphs: dict[tuple, CapturedGraph] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        """Leave the graphs out of a copy, which must capture its own."""
        return CudaGraphRunner, ()

    def __call__(self, blocks: Sequence[nn.Module], inputs: BlockInputs) -> Tensor:
        x, context, memory, drop_path_scale = inputs
        stack = BlockStack(blocks)
        weights = {name: weight for name, weight in stack.named_parameters() if weight.requires_grad}
        is_training = weights and torch.is_grad_enabled() and blocks[0].training
        if not (is_training and isinstance(context.attend, VarlenAttention) and context.query_index is None):
            return run_blocks(blocks, inputs)
        tensors = x, memory, drop_path_scale, context.query_rope, context.key_rope
        cache_key = (*blocks, *weights, get_matmul_dtype(x), drop_path_scale is None)
        old_capacity = self.captured_graphs[cache_key].capacity if cache_key in self.captured_graphs else Capacity()
        capacity = old_capacity.grow_to_fit(*context.attend.lengths)
        boundaries = to_device(capacity.compute_boundaries(*context.attend.lengths).astype(np.int32), x.device)
        if capacity != old_capacity:
            self.captured_graphs.pop(cache_key, None)  # the old graphs' memory is free for the new
            self.captured_graphs[cache_key] = CapturedGraph(stack, weights, context, capacity, boundaries, tensors)
        return ReplayFunction.apply(self.captured_graphs[cache_key], boundaries, *tensors, *weights.values())  # pyright: ignore[reportReturnType]


class BlockStack(nn.ModuleList):
    """A sequence of blocks as one module, as `functional_call` requires."""

    def forward(self, inputs: BlockInputs) -> Tensor:
        return run_blocks(list(self), inputs)


class CapturedGraph:
    """The forward and backward CUDA graphs of a sequence of blocks, and their static input buffers."""

    def __init__(
        self,
        stack: BlockStack,
        weights: dict[str, Any],
        context: AttentionContext,
        capacity: Capacity,
        boundaries: Tensor,
        tensors: Sequence[Tensor | None],
    ) -> None:
        self.stack = stack
        self.weights = weights
        self.capacity = capacity
        self.boundaries = boundaries.clone()
        rows = capacity.query_count, capacity.key_count, capacity.query_count, capacity.query_count, capacity.key_count
        self.buffers: Any = [
            None if tensor is None else tensor.new_zeros(count, *tensor.shape[1:])
            for tensor, count in zip(tensors, rows, strict=True)
        ]
        attend = VarlenAttention(self.boundaries[0], self.boundaries[1], capacity.max_length, capacity.max_length)
        self.context = context._replace(attend=attend, query_rope=self.buffers[3], key_rope=self.buffers[4])
        self.gradient = torch.zeros_like(self.buffers[0])
        self.active_pass: object = None  # the pass whose activations the forward graph holds
        # Libraries initialize in their first call, which cannot be captured.
        self.compute_gradients(*self.run_forward())
        self.forward = Graph(self.run_forward)
        self.backward = Graph(lambda: self.compute_gradients(*self.forward.result), after=self.forward)

    def run_forward(self) -> tuple[Tensor, list[Tensor]]:
        """Run the blocks on the buffers, and return the output and the autograd leaves.

        The leaves are new tensors on the same memory, since autograd ties a leaf to the stream of its first use.
        """
        x, memory, drop_path_scale = self.buffers[:3]
        tokens = [tensor.detach().requires_grad_() for tensor in (x, memory) if tensor is not None]
        weights: dict[str, Tensor] = {name: nn.Parameter(weight.detach()) for name, weight in self.weights.items()}
        inputs = BlockInputs(tokens[0], self.context, None if memory is None else tokens[1], drop_path_scale)
        with torch.autocast(x.device.type, enabled=torch.is_autocast_enabled(x.device.type), cache_enabled=False):
            return torch.func.functional_call(self.stack, weights, (inputs,)), [*tokens, *weights.values()]

    def compute_gradients(self, output: Tensor, leaves: list[Tensor]) -> tuple[tuple[Tensor, ...], Tensor]:
        """Return the gradients of the input tokens, and those of all weights as one flat vector."""
        with torch.autocast(output.device.type, enabled=False):
            gradients = torch.autograd.grad(output, leaves, self.gradient, materialize_grads=True)
        input_count = len(leaves) - len(self.weights)
        return gradients[:input_count], torch.cat([gradient.flatten() for gradient in gradients[input_count:]])

    def replay_forward(self, boundaries: Tensor, *tensors: Any) -> Tensor:
        """Copy a batch into the buffers, replay the forward graph, and return its padded output."""
        self.boundaries.copy_(boundaries)
        for buffer, values in zip(self.buffers, tensors, strict=True):
            if buffer is not None:
                fill_buffer(buffer, values)
        return self.forward.replay()[0].detach()


class ReplayFunction(torch.autograd.Function):
    """The autograd function that replays a `CapturedGraph`.

    The graph holds the activations of one pass, so the backward pass of any other first repeats its forward pass.
    """

    @staticmethod
    def forward(ctx: Any, graph: CapturedGraph, boundaries: Tensor, *tensors_and_weights: Any) -> Tensor:
        tensors = tensors_and_weights[: len(graph.buffers)]  # the graphs read the weights in place
        ctx.save_for_backward(boundaries, *tensors)
        ctx.graph = graph
        ctx.rng_state = get_rng_state(boundaries.device)
        ctx.pass_id = graph.active_pass = object()
        return graph.replay_forward(boundaries, *tensors)[: len(tensors[0])].clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        graph: CapturedGraph = ctx.graph
        boundaries, *tensors = ctx.saved_tensors
        if graph.active_pass is not ctx.pass_id:
            with use_rng_state(ctx.rng_state, boundaries.device):
                graph.replay_forward(boundaries, *tensors)
        graph.active_pass = None  # the backward graph overwrites the activations
        fill_buffer(graph.gradient, gradients[0])
        token_gradients, flat_gradients = graph.backward.replay()
        input_gradients = [
            gradient[: len(tensor)].clone() for gradient, tensor in zip(token_gradients, tensors, strict=False)
        ]
        weights = graph.weights.values()
        parts = flat_gradients.clone().split([weight.numel() for weight in weights])
        weight_gradients = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
        return None, None, *input_gradients, *[None] * (len(tensors) - len(input_gradients)), *weight_gradients


def fill_buffer(buffer: Tensor, values: Tensor) -> None:
    """Copy `values` to the start of `buffer` and zero the rest, so that no NaN of an earlier batch remains."""
    buffer[: len(values)] = values
    buffer[len(values) :].zero_()
