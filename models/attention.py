"""Attention within segments: the only part of the model that distinguishes the tokens of different samples.

All backends return the same results. A query whose segment has no keys receives zeros, and on a CPU so do padding rows
after the last segment.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..data.batch import Segments, resize_rows, to_device
from ..util.seeds import Ints
from ..util.torch_internals import flash_attention
from .kernels.buckets import PaddedBuckets, group_segments
from .kernels.matmul_attention import BUCKET_WIDTHS, MatmulAttention
from .kernels.selection import get_matmul_dtype, select_kernels

type AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps q [queries, heads, head_dim] and k, v [keys, heads, head_dim] to [queries, heads, head_dim], in v's dtype."""
type Backend = Literal["auto", "reference", "matmul", "bucketed", "varlen"]

BUCKET_LENGTH_RATIO = 1.4
"""Lengths in one bucket differ by less than this factor, so the bucket count is logarithmic in the maximum length."""
MAX_FLASH_SEGMENTS = 1024
"""The limit for one call. The kernel fails above 65,535, and its backward pass allocates 128 rows for each segment."""


def plan_attention(
    queries: Segments, keys: Segments, head_dim: int, weight: Tensor, backend: Backend = "auto", causal: bool = False
) -> AttentionFunction:
    """Select a backend and precompute its indices, once for all blocks of a forward pass.

    Args:
        queries: The segments of the queries. Segment i attends to segment i of `keys`.
        keys: The segments of the keys and values.
        head_dim: The width of a head.
        weight: Any parameter of the model, for its device and dtype.
        backend: The implementation. "auto" is the fastest for this hardware and these lengths.
        causal: Whether a query attends only to keys at or before its own position.
    """
    pair_count = int((queries.lengths * keys.lengths).sum())
    if backend == "reference" or not pair_count:
        return ReferenceAttention(queries, keys, causal)
    if backend == "auto":
        kernels = select_kernels(weight, len(queries.segment_indices))
        fits_buckets = max(queries.max_length, keys.max_length) <= BUCKET_WIDTHS[-1]
        if kernels.flash and not causal and head_dim % 8 == 0 and head_dim <= 128:
            backend = "varlen"
        elif len(queries.lengths) == 1 and kernels.dtype == torch.float32:
            backend = "bucketed"  # one SDPA call, without a copy
        elif pair_count <= kernels.max_matmul_keys * len(queries.segment_indices) and fits_buckets:
            backend = "matmul"
    if backend == "varlen":
        if len(queries.lengths) <= MAX_FLASH_SEGMENTS:
            return VarlenAttention.from_segments(queries, keys)
        return EagerAttention(ChunkedVarlenAttention(queries, keys))
    if backend == "matmul":
        return EagerAttention(MatmulAttention(queries, keys, get_matmul_dtype(weight), causal))
    return EagerAttention(BucketedAttention(queries, keys, causal))


class EagerAttention:
    """A wrapper that excludes from compilation an attention function whose operators change with every batch."""

    def __init__(self, attend: AttentionFunction) -> None:
        self.attend = attend

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # As a decorator, `disable` would import the compiler at every start.
        attend: Any = torch.compiler.disable(self._attend) if torch.compiler.is_compiling() else self._attend
        return attend(q, k, v)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(q, k, v)


class ReferenceAttention:
    """The definition: a masked score for every pair of tokens in the batch. Quadratic, for tests and empty batches."""

    def __init__(self, queries: Segments, keys: Segments, causal: bool = False) -> None:
        allowed = queries.segment_indices[:, None] == keys.segment_indices[None, :]
        self.allowed = allowed.tril() if causal else allowed

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        query_count, key_count = self.allowed.shape
        scores = torch.einsum("qhd,khd->hqk", q[:query_count].to(v.dtype), k[:key_count].to(v.dtype))
        scores = scores * q.shape[-1] ** -0.5
        weights = scores.masked_fill(~self.allowed, -torch.inf).softmax(-1).masked_fill(~self.allowed, 0)
        return resize_rows(torch.einsum("hqk,khd->qhd", weights, v[:key_count]), q.shape[0])


class BucketedAttention:
    """One SDPA call for each bucket of segments of similar length. It runs on any device, in linear memory."""

    def __init__(self, queries: Segments, keys: Segments, causal: bool = False) -> None:
        device = queries.segment_indices.device
        bucket_indices = np.log(np.maximum(queries.lengths + keys.lengths, 1)) // np.log(BUCKET_LENGTH_RATIO)
        buckets = group_segments(bucket_indices.astype(np.int64), queries.lengths, keys.lengths)
        self.causal = causal
        self.queries = SdpaLayout(PaddedBuckets(queries.lengths, buckets), device)
        self.keys = self.queries if keys is queries else SdpaLayout(PaddedBuckets(keys.lengths, buckets), device)
        # A causal query never attends as far as the padding after its segment.
        self.masks = [
            None if causal or mask.all() else to_device(mask[:, None, None, :], device)
            for mask in self.keys.valid_masks
        ]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries = self.queries.split_buckets(q.to(v.dtype))
        keys, values = self.keys.split_buckets(k.to(v.dtype)), self.keys.split_buckets(v)
        with disable_cudnn_attention(q):
            outputs = [
                F.scaled_dot_product_attention(*bucket, is_causal=self.causal)
                for bucket in zip(queries, keys, values, self.masks, strict=True)
            ]
        return resize_rows(self.queries.join_buckets(outputs), q.shape[0])


def disable_cudnn_attention(q: Tensor) -> AbstractContextManager:
    """Return a context in which SDPA on the device of `q` does not use cuDNN, which builds a kernel for every shape.

    In torch 2.11 that takes 50 ms against 0.14 ms, and its gradients are wrong where logits are near -100.
    """
    if not q.is_cuda:
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class SdpaLayout:
    """The conversion between packed tokens and one padded SDPA input for each bucket."""

    def __init__(self, buckets: PaddedBuckets, device: torch.device) -> None:
        rows, slots, _ = buckets.compute_indices()
        self.valid_masks = buckets.valid_masks
        self.token_count = buckets.token_count
        self.slot_count = max(len(rows), int(slots.max()) + 1)
        is_identity = np.array_equal(rows, np.arange(self.token_count))  # equal or sorted short lengths need no copy
        self.rows = None if is_identity else to_device(rows, device)
        self.slots = None if is_identity else to_device(slots, device)

    def split_buckets(self, x: Tensor) -> list[Tensor]:
        """Convert `x` [tokens, heads, head_dim] to [segments, heads, width, head_dim] for each bucket."""
        masks = self.valid_masks
        x = resize_rows(x, self.token_count) if self.rows is None else x.index_select(0, self.rows)
        parts = x.split([mask.size for mask in masks]) if len(masks) > 1 else [x]
        return [part.unflatten(0, mask.shape).transpose(1, 2) for part, mask in zip(parts, masks, strict=True)]

    def join_buckets(self, outputs: list[Tensor]) -> Tensor:
        """Invert `split_buckets`. Tokens that are in no bucket receive zeros."""
        parts = [output.transpose(1, 2).flatten(0, 1) for output in outputs]
        x = torch.cat(parts) if len(parts) > 1 else parts[0]
        return x if self.slots is None else resize_rows(x, self.slot_count).index_select(0, self.slots)


class VarlenAttention:
    """FlashAttention directly on the packed tokens. It needs CUDA and half precision."""

    lengths: tuple[Ints, Ints]  # of the query segments and the key segments

    def __init__(self, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int) -> None:
        self.boundaries = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k

    @classmethod
    def from_segments(cls, queries: Segments, keys: Segments) -> "VarlenAttention":
        """Create it with `lengths` set, which the CUDA graph runner reads."""
        varlen = cls(queries.cu_seqlens, keys.cu_seqlens, queries.max_length, keys.max_length)
        varlen.lengths = queries.lengths, keys.lengths
        return varlen

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # As a view, v would keep the unrotated q and k alive until the backward pass.
        return flash_attention(q.to(v.dtype), k.to(v.dtype), v.contiguous(), *self.boundaries)


class ChunkedVarlenAttention:
    """FlashAttention in calls of at most `MAX_FLASH_SEGMENTS` segments, as a batch of single words needs."""

    def __init__(self, queries: Segments, keys: Segments) -> None:
        self.query_counts: list[int] = []
        self.key_counts: list[int] = []
        self.functions: list[AttentionFunction] = []
        for start in range(0, len(queries.lengths), MAX_FLASH_SEGMENTS):
            chunk = slice(start, start + MAX_FLASH_SEGMENTS)
            query_chunk = Segments.from_lengths(queries.lengths[chunk], queries.segment_indices.device)
            key_chunk = Segments.from_lengths(keys.lengths[chunk], keys.segment_indices.device)
            self.query_counts.append(len(query_chunk.segment_indices))
            self.key_counts.append(len(key_chunk.segment_indices))
            has_tokens = query_chunk.max_length and key_chunk.max_length
            create = VarlenAttention.from_segments if has_tokens else ReferenceAttention
            self.functions.append(create(query_chunk, key_chunk))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        chunks = zip(q.split(self.query_counts), k.split(self.key_counts), v.split(self.key_counts), strict=True)
        return torch.cat([attend(*chunk) for attend, chunk in zip(self.functions, chunks, strict=True)])
