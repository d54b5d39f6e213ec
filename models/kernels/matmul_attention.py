"""Attention as two matrix products and a softmax, which on a CPU is several times as fast as torch's fused kernel.

The backward pass is written out so that tokens move into buckets and back with one copy each way, where autograd
would split, concatenate, transpose and scatter-add.

In bf16 the scores are rounded. On a trained `tiny` the gradient is then 2.7% from that of fp32, against 1.9% with SDPA,
and the held-out loss is the same.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.batch import Segments
from ...util import torch_internals
from ...util.seeds import Ints
from .buckets import PaddedBuckets, get_minimal_shape, group_segments
from .selection import round_up_size

BUCKET_WIDTHS = np.array([8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 1024])
"""Longer segments use SDPA. Closer widths would need less padding, but more kernels."""
BUCKET_COST = 2**14
"""The fixed cost of one bucket's calls in half precision, as an equivalent number of query-key pairs."""
SIZES_PER_OCTAVE = 4
MIN_HALF_MULTIPLICATIONS = 2**20
"""With fewer multiplications, fp32 is as fast as half precision, and needs no kernel of its own."""


class MatmulAttention:
    """Attention on padded buckets of segments, with matrix products in `dtype`. It runs only on a CPU."""

    def __init__(self, queries: Segments, keys: Segments, dtype: torch.dtype, causal: bool = False) -> None:
        bucket_indices = np.searchsorted(BUCKET_WIDTHS, np.maximum(queries.lengths, keys.lengths))
        buckets = group_segments(bucket_indices, queries.lengths, keys.lengths)
        is_half = dtype.itemsize == 2
        buckets = merge_buckets(buckets, queries.lengths, keys.lengths, BUCKET_COST if is_half else BUCKET_COST // 8)
        get_shape = get_minimal_shape
        if is_half:  # oneDNN builds three kernels for each shape, and keeps 0.7 MB for each kernel
            buckets = round_bucket_sizes(buckets)
            get_shape = get_rounded_shape
        self.queries = PaddedBuckets(queries.lengths, buckets, get_shape)
        self.keys = self.queries if keys is queries else PaddedBuckets(keys.lengths, buckets, get_shape)
        self.dtype = dtype
        self.causal = causal
        self.plans: dict[int, MatmulPlan] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads = q.shape[1]
        if heads not in self.plans:
            self.plans[heads] = MatmulPlan(self, heads)
        return MatmulAttentionFunction.apply(self.plans[heads], q, k, v)  # pyright: ignore[reportReturnType]


def merge_buckets(buckets: list[Ints], query_lengths: Ints, key_lengths: Ints, cost: int) -> list[Ints]:
    """Order buckets widest first, merging each into the previous if that adds under `cost` padded query-key pairs."""
    result: list[Ints] = []
    merged_area = 0
    for bucket in reversed(buckets):
        area = query_lengths[bucket].max() * key_lengths[bucket].max()
        if result and len(bucket) * (merged_area - area) < cost:
            result[-1] = np.concatenate([result[-1], bucket])
            merged_area = max(merged_area, area)
        else:
            result.append(bucket)
            merged_area = area
    return result


def round_bucket_sizes(buckets: list[Ints]) -> list[Ints]:
    """Round each bucket's segment count up with segments from the next narrower buckets. The last may stay smaller."""
    order = np.concatenate(buckets)
    bounds = [0]
    for end in np.cumsum([len(bucket) for bucket in buckets]).tolist():
        if end > bounds[-1]:
            bounds.append(bounds[-1] + round_up_size(end - bounds[-1], SIZES_PER_OCTAVE))
    return np.split(order, bounds[1:-1])


def get_rounded_shape(lengths: Ints) -> tuple[int, int]:
    """Return (rows, width) for a bucket with these `lengths`, rounded up so that few distinct shapes occur."""
    max_length = int(lengths.max())
    if max_length <= BUCKET_WIDTHS[0]:
        width = max_length
    elif len(lengths) > 2 and max_length - np.median(lengths) < 16:  # full strips have this length in every batch
        width = max_length + -max_length % 16
    else:
        width = int(BUCKET_WIDTHS[np.searchsorted(BUCKET_WIDTHS, max_length)])
    return round_up_size(len(lengths), SIZES_PER_OCTAVE), width


class BufferLayout:
    """The conversion between [tokens, heads, dim] and a buffer [slots, dim] with a stack of matrices per bucket."""

    def __init__(self, buckets: PaddedBuckets, heads: int) -> None:
        self.rows, self.slots, self.padding_slots = map(torch.from_numpy, buckets.compute_indices(heads))
        self.shapes = [(len(valid_mask) * heads, valid_mask.shape[1]) for valid_mask in buckets.valid_masks]
        self.sizes = [count * width for count, width in self.shapes]

    def gather(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Copy `x` [tokens, heads, dim] into a new buffer [slots, dim] of `dtype`."""
        return x.to(dtype).flatten(0, 1).index_select(0, self.rows)

    def view_matrices(self, buffer: Tensor) -> list[Tensor]:
        """Return a view [segments * heads, width, dim] of `buffer` for each bucket."""
        parts = buffer[: len(self.rows)].split_with_sizes(self.sizes)
        return [part.view(*shape, -1) for part, shape in zip(parts, self.shapes, strict=True)]

    def allocate_output(self, buffer: Tensor) -> Tensor:
        """Allocate a buffer like `buffer`, with an extra last slot of zeros for the tokens that are in no bucket."""
        results = buffer.new_empty(len(self.rows) + 1, buffer.shape[1])
        results[-1] = 0
        return results

    def scatter(self, results: Tensor, token_count: int, heads: int) -> Tensor:
        """Copy `results` [slots + 1, dim] back to [token_count, heads, dim]. Padding rows receive zeros."""
        x = results.new_empty(token_count * heads, results.shape[1])
        torch.index_select(results, 0, self.slots, out=x[: len(self.slots)])
        x[len(self.slots) :] = 0
        return x.view(token_count, heads, -1)


class MatmulPlan:
    """The buffer layouts and attention biases of a `MatmulAttention`, for one number of heads."""

    def __init__(self, attention: MatmulAttention, heads: int) -> None:
        self.dtype = attention.dtype
        self.queries = BufferLayout(attention.queries, heads)
        self.keys = self.queries if attention.keys is attention.queries else BufferLayout(attention.keys, heads)
        self.biases: list[Tensor] = []  # for the last keys of each bucket: -inf where a query must not attend
        for valid_mask in attention.keys.valid_masks:
            valid_mask = valid_mask | ~valid_mask[:, :1]  # a row of only padding must not become NaN
            allowed = (
                np.tri(valid_mask.shape[1], dtype=np.bool_)
                if attention.causal
                else valid_mask.repeat(heads, axis=0)[:, None]
            )
            unmasked_count = int(allowed.reshape(-1, valid_mask.shape[1]).all(0).sum())
            # Adding to a part of each row is faster only if it skips much of the row.
            start = unmasked_count if allowed.all() else unmasked_count // 128 * 128
            bias = np.where(allowed[..., start:], np.float32(0), np.float32(-np.inf))
            self.biases.append(torch.from_numpy(bias).to(self.dtype))


def multiply_matrices(a: Tensor, b: Tensor, out: Tensor, scale: float = 1.0) -> Tensor:
    """Write `scale * a @ b` into `out`, for stacks of matrices. Autocast does not affect an operator with `out`."""
    if out.dtype.itemsize == 2 and out.numel() * a.shape[2] < MIN_HALF_MULTIPLICATIONS:
        return out.copy_(multiply_matrices(a.float(), b.float(), torch.empty_like(out, dtype=torch.float32), scale))
    return torch.baddbmm(out, a, b, beta=0, alpha=scale, out=out)


class MatmulAttentionFunction(torch.autograd.Function):
    """The forward and backward passes of `MatmulAttention`."""

    @staticmethod
    def forward(ctx: Any, plan: MatmulPlan, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries = plan.queries.gather(q, plan.dtype)
        keys = plan.keys.gather(k, plan.dtype)
        values = plan.keys.gather(v, plan.dtype)
        outputs = plan.queries.allocate_output(values)
        buckets = zip(
            *map(plan.queries.view_matrices, (queries, outputs)),
            *map(plan.keys.view_matrices, (keys, values)),
            plan.biases,
            strict=True,
        )
        scale = q.shape[2] ** -0.5
        weights = []
        for query, output, key, value, bias in buckets:
            scores = query.new_empty(*query.shape[:2], key.shape[1])
            multiply_matrices(query, key.mT, scores, scale)
            if bias.numel():
                scores[..., -bias.shape[-1] :].add_(bias)
            weights.append(torch.softmax(scores, -1, out=scores))
            multiply_matrices(scores, value, output)
        ctx.plan = plan
        ctx.key_count = k.shape[0]
        ctx.save_for_backward(queries, keys, values, *weights)
        return plan.queries.scatter(outputs, *q.shape[:2]).to(v.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        plan: MatmulPlan = ctx.plan
        queries, keys, values, *weights = ctx.saved_tensors
        token_count, heads, _ = gradients[0].shape
        d_outputs = plan.queries.gather(gradients[0], plan.dtype).index_fill_(0, plan.queries.padding_slots, 0)
        d_queries = plan.queries.allocate_output(queries)
        d_keys = plan.keys.allocate_output(keys)
        d_values = plan.keys.allocate_output(values)
        buckets = zip(
            *map(plan.queries.view_matrices, (queries, d_queries, d_outputs)),
            *map(plan.keys.view_matrices, (keys, d_keys, values, d_values)),
            weights,
            strict=True,
        )
        for query, d_query, d_output, key, d_key, value, d_value, weight in buckets:
            d_weight = multiply_matrices(d_output, value.mT, torch.empty_like(weight), queries.shape[1] ** -0.5)
            d_scores = torch_internals.softmax_backward_(d_weight, weight)
            multiply_matrices(d_scores, key, d_query)
            multiply_matrices(d_scores.mT, query, d_key)
            multiply_matrices(weight.mT, d_output, d_value)  # last, since it is slow on uncached operands
        return (
            None,
            plan.queries.scatter(d_queries, token_count, heads),
            plan.keys.scatter(d_keys, ctx.key_count, heads),
            plan.keys.scatter(d_values, ctx.key_count, heads),
        )
