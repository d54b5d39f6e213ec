"""The stack of blocks that the encoder and the decoders share, and the packed layout of class tokens."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..data.batch import Segments, compute_offsets, compute_segment_indices, resize_rows, to_device
from ..util.registry import find_subclass
from ..util.seeds import Ints
from ..util.torch_internals import has_hooks
from .attention import AttentionFunction, Backend, plan_attention
from .blocks import AttentionContext, Block
from .config import TransformerConfig
from .kernels.selection import round_row_count, select_kernels
from .layers import create_norm
from .positions import apply_rope, compute_rope_table


class Tokens(NamedTuple):
    """A transformer's input or output, packed segment after segment.

    Attributes:
        patches: [tokens, dim]: one row for each patch of the batch, in the batch's order.
        prefix: [segments, dim]: each segment's class token, or None if the model has none.
    """

    patches: Tensor
    prefix: Tensor | None


class PrefixLayout:
    """The packed order in which each segment starts with its class token, whose coordinates are (0, 0).

    Its `segments` and `coords` include the class tokens. Without `has_prefix`, the order is that of the patches.
    """

    def __init__(self, segments: Segments, coords: Tensor, has_prefix: bool) -> None:
        self.segments = segments
        self.coords = coords
        self.rows = None  # the packed row of each patch, then of each class token
        if has_prefix:
            lengths = segments.lengths + 1
            segment_indices, _ = compute_segment_indices(segments.lengths)
            rows = np.concatenate([np.arange(len(segment_indices)) + segment_indices + 1, compute_offsets(lengths)])
            self.rows = to_device(rows, coords.device)
            self.inverse_rows = to_device(rows.argsort(), coords.device)
            self.segments = Segments.from_lengths(lengths, coords.device)
            self.coords = self.join_tokens(Tokens(coords, coords.new_zeros(len(lengths), 2)))

    def join_tokens(self, tokens: Tokens) -> Tensor:
        """Interleave patches and class tokens into [tokens + segments, dim]."""
        if tokens.prefix is None:
            return tokens.patches
        return torch.cat([tokens.patches, tokens.prefix.to(tokens.patches.dtype)]).index_select(0, self.inverse_rows)

    def split_tokens(self, x: Tensor) -> Tokens:
        """Separate `x` [tokens + segments, dim] into patches and class tokens."""
        if self.rows is None:
            return Tokens(x, None)
        segment_count = len(self.segments.lengths)
        return Tokens(*x.index_select(0, self.rows).split([len(x) - segment_count, segment_count]))


class BlockInputs(NamedTuple):
    """The inputs of a sequence of blocks."""

    x: Tensor  # [tokens, dim]
    context: AttentionContext
    memory: Tensor | None = None  # [keys, memory_dim]
    drop_path_scale: Tensor | None = None  # [tokens, blocks, 2]

    def pad_rows(self) -> "BlockInputs":
        """Return these inputs with rows of zeros appended to each tensor, up to `round_row_count` of its length."""

        def pad_tensor(tensor: Any) -> Any:
            return None if tensor is None else resize_rows(tensor, round_row_count(tensor.shape[0]))

        x, context, memory, drop_path_scale = self
        context = context._replace(
            query_rope=pad_tensor(context.query_rope),
            key_rope=pad_tensor(context.key_rope),
            query_index=pad_tensor(context.query_index),
        )
        return BlockInputs(pad_tensor(x), context, pad_tensor(memory), pad_tensor(drop_path_scale))


def run_blocks(blocks: Sequence[nn.Module], inputs: BlockInputs, recompute: bool = False) -> Tensor:
    """Apply `blocks` in order and return [queries, dim]. `recompute` turns on activation checkpointing."""
    x, context, memory, scales = inputs
    for index, block in enumerate(blocks):
        arguments: Any = x, context, memory, None if scales is None else scales[:, index].contiguous()
        if recompute and torch.is_grad_enabled():
            x: Any = checkpoint(block, *arguments, use_reentrant=False)
        else:
            x = block(*arguments)
    return x


class Transformer(nn.Module):
    """A stack of blocks and a final norm, with methods that build their attention context. Subclasses add `forward`.

    Args:
        config: The architecture.
        memory_dim: The width of the memory that the blocks cross-attend to, or None for self-attention.
    """

    def __init__(self, config: TransformerConfig, memory_dim: int | None = None) -> None:
        super().__init__()
        block_class = find_subclass(Block, config.block, "block")
        self.head_dim = config.dim // config.heads
        self.rope_temperature = None if config.position_grid else config.rope_temperature
        self.blocks = nn.ModuleList(block_class(config, memory_dim) for _ in range(config.depth))
        self.norm = create_norm(config)
        self.backend: Backend = "auto"
        # training/compilation.py may replace these two with equivalents that are faster or use less memory.
        self.run_blocks: Callable[[Sequence[nn.Module], BlockInputs], Tensor] = run_blocks
        self.apply_rope: Callable[[Tensor, Tensor], Tensor] = apply_rope

    def declare_parameter_groups(self) -> dict[str, list[nn.Module]]:
        """Assign the blocks' matrices to Muon. See `build_optimizer`."""
        return {"muon": [self.blocks]}

    def plan_attention(self, queries: Segments, keys: Segments, causal: bool = False) -> AttentionFunction:
        """Return the function with which segment i of `queries` attends to segment i of `keys` in this model."""
        return plan_attention(queries, keys, self.head_dim, self.norm.weight, self.backend, causal)

    def compute_rope(self, coords: Tensor) -> Tensor | None:
        """Return the RoPE table for `coords` [tokens, 2], or None if the model has learned positions."""
        temperature = self.rope_temperature
        return None if temperature is None else compute_rope_table(coords, self.head_dim, temperature)

    def build_self_context(self, segments: Segments, coords: Tensor, causal: bool = False) -> AttentionContext:
        """Build the context for self-attention within `segments`, whose tokens are at `coords` [tokens, 2]."""
        table = self.compute_rope(coords)
        attend = self.plan_attention(segments, segments, causal)
        return AttentionContext(attend, table, table, apply_rope=self.apply_rope)

    def build_cross_context(
        self, queries: Segments, query_coords: Tensor, keys: Segments, key_coords: Tensor
    ) -> AttentionContext:
        """Build the context for cross-attention from segment i of `queries` to segment i of `keys`."""
        tables = self.compute_rope(query_coords), self.compute_rope(key_coords)
        return AttentionContext(self.plan_attention(queries, keys), *tables, apply_rope=self.apply_rope)

    def forward_blocks(
        self,
        block_indices: range,
        x: Tensor,
        context: AttentionContext,
        memory: Tensor | None = None,
        drop_path_scale: Tensor | None = None,
    ) -> Tensor:
        """Apply consecutive blocks, without the final norm.

        Args:
            block_indices: The blocks to apply.
            x: [tokens, dim].
            context: The attention context of this batch.
            memory: [keys, memory_dim], for cross-attention.
            drop_path_scale: [tokens, depth, 2]: the multipliers of the residual branches of all blocks.

        Returns:
            [tokens, dim], or [queries, dim] if the context has a `query_index`.
        """
        blocks = list(islice(self.blocks, block_indices.start, block_indices.stop))
        scale = None if drop_path_scale is None else drop_path_scale[:, block_indices.start : block_indices.stop]
        inputs = BlockInputs(x, context, memory, scale)
        # Padding the rows once here saves padding them in each linear layer, but a hook must see one row per token.
        if not select_kernels(self.norm.weight, len(x)).round_rows or has_hooks(*blocks):
            return self.run_blocks(blocks, inputs)
        query_count = len(x if context.query_index is None else context.query_index)
        return resize_rows(self.run_blocks(blocks, inputs.pad_rows()), query_count)

    def count_flops(self, query_lengths: Ints, key_lengths: Ints | None = None) -> float:
        """Return the blocks' floating-point operations, forward and backward, for segments of these lengths."""
        key_lengths = query_lengths if key_lengths is None else key_lengths
        multiplications = 2.0 * self.norm.weight.shape[0] * len(self.blocks) * (query_lengths * key_lengths).sum()
        for name, layer in self.blocks.named_modules():
            if isinstance(layer, nn.Linear):
                lengths = key_lengths if name.endswith("kv") else query_lengths  # qkv also runs on every key
                multiplications += layer.in_features * layer.out_features * float(lengths.sum())
        return 6 * float(multiplications)

    def to_residual_dtype(self, x: Tensor) -> Tensor:
        """Cast `x` to the dtype of the weights, which the residual stream keeps under autocast."""
        return x.to(self.norm.weight.dtype)
