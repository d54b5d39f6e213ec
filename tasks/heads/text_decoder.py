"""A small decoder that generates UTF-8 bytes while it attends to the encoder's tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.batch import Segments
from ...models.attention import disable_cudnn_attention
from ...models.blocks import AttentionContext, Block
from ...models.config import TransformerConfig
from ...models.layers import Linear
from ...models.transformer import Transformer

END = 256
"""The token before a text's first byte and after its last."""
PATCHES_PER_BYTE = 0.5
"""Approximately true of rendered text. It scales RoPE positions so that a byte is near the patch that shows it."""


class TextDecoder(Transformer):
    """Alternates causal self-attention over the bytes with cross-attention to all patches of the sample."""

    def __init__(self, config: TransformerConfig, memory_dim: int) -> None:
        super().__init__(config)
        self.blocks = nn.ModuleList(Block(config, dim) for _ in range(config.depth) for dim in (None, memory_dim))
        self.embed = nn.Embedding(END + 1, config.dim)
        self.pred = Linear(config.dim, END + 1)

    def forward(self, previous: Tensor, texts: Segments, memory: Tensor, sources: Segments) -> Tensor:
        """Return the next-byte logits [bytes, 257] for `previous` [bytes]. Text i attends to source i of `memory`."""
        positions = texts.compute_positions()
        self_attention = self.build_self_context(texts, to_coords(positions), causal=True)
        source_coords = to_coords(sources.compute_positions())
        cross_attention = self.build_cross_context(
            texts, to_coords(positions * PATCHES_PER_BYTE), sources, source_coords
        )
        x = self.embed(previous)
        for index in range(0, len(self.blocks), 2):
            x = self.forward_blocks(range(index, index + 1), x, self_attention)
            x = self.forward_blocks(range(index + 1, index + 2), x, cross_attention, memory)
        return self.pred(self.norm(x))

    def generate(self, memory: Tensor, sources: Segments, max_bytes: int) -> tuple[Tensor, Tensor]:
        """Decode greedily. Return the bytes [sources, steps], padded with END, and each text's log-probability."""
        count = len(sources.lengths)
        device = memory.device
        caches = [CachedAttention(sources if index % 2 else None) for index in range(len(self.blocks))]
        generated = [torch.full([count], END, device=device)]
        score = torch.zeros(count, device=device)
        ended = torch.zeros(count, dtype=torch.bool, device=device)
        source_rope = self.compute_rope(to_coords(sources.compute_positions()))
        for step in range(max_bytes + 1):
            x = self.embed(generated[-1])
            coords = torch.full([count, 2], step, device=device)
            self_rope = self.compute_rope(coords)
            cross_rope = self.compute_rope(coords * PATCHES_PER_BYTE)
            for index, (block, cache) in enumerate(zip(self.blocks, caches, strict=True)):
                if index % 2:
                    x = block(x, AttentionContext(cache, cross_rope, source_rope), memory)
                else:
                    x = block(x, AttentionContext(cache, self_rope, self_rope))
            memory = memory[:0]  # the caches hold its keys and values now
            source_rope = None if source_rope is None else source_rope[:0]
            log_probability, byte = self.pred(self.norm(x)).float().log_softmax(1).max(1)
            generated.append(byte.masked_fill(ended, END))
            score += log_probability.masked_fill(ended, 0)
            ended |= byte == END
            if ended.all():
                break
        return torch.stack(generated[1:], 1), score


def to_coords(positions: Tensor) -> Tensor:
    """Repeat 1D `positions` as 2D coordinates, so that RoPE rotates both halves of each head."""
    return positions[:, None].expand(-1, 2)


class CachedAttention:
    """Attention with a KV cache, for one query per text. It is cross-attention with `sources`, else self-attention."""

    def __init__(self, sources: Segments | None) -> None:
        self.sources = sources
        self.valid_mask: Tensor | None = None
        self.keys_and_values: Tensor | None = None  # [texts, keys, 2, heads, head_dim]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        new = torch.stack([k.to(v.dtype), v], 1)
        if self.sources is None:
            cached = [] if self.keys_and_values is None else [self.keys_and_values]
            self.keys_and_values = torch.cat([*cached, new[:, None]], 1)
        elif self.keys_and_values is None:
            padded, valid_mask = self.sources.pad(new.flatten(1))
            self.keys_and_values = padded.unflatten(2, new.shape[1:])
            self.valid_mask = valid_mask[:, None, None]
        keys, values = self.keys_and_values.permute(2, 0, 3, 1, 4)
        with disable_cudnn_attention(q):
            return F.scaled_dot_product_attention(q[:, :, None].to(v.dtype), keys, values, self.valid_mask)[:, :, 0]
