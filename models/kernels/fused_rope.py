"""RoPE as one kernel, for compiled blocks on a GPU.

The compiler's own kernels load the channel pairs one by one, and take nearly a tenth of a step of `base`.
"""

# Triton comes with torch on machines that can compile for a GPU, and its kernels are not typed as Python.
# pyright: reportMissingImports=false, reportArgumentType=false, reportCallIssue=false, reportIndexIssue=false
# ruff: noqa: ANN001

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def rotate_token_kernel(
    x, out, table, stride, dim: tl.constexpr, head_dim: tl.constexpr, block: tl.constexpr, sign: tl.constexpr
) -> None:
    """Rotate the channel pairs of all heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, block)
    is_valid = channels < dim
    cos, sin = tl.split(tl.reshape(tl.load(table + token * head_dim + channels % head_dim), (block // 2, 2)))
    values = tl.load(x + token * stride + channels, is_valid)
    a, b = tl.split(tl.reshape(values.to(tl.float32), (block // 2, 2)))
    rotated = tl.join(a * cos - b * sin * sign, a * sin * sign + b * cos)
    tl.store(out + token * dim + channels, tl.reshape(rotated, (block,)).to(values.dtype), is_valid)


@torch.library.custom_op("inkmae::rope", mutates_args=())
def rotate_tokens(x: Tensor, table: Tensor, sign: int) -> Tensor:
    """Rotate `x` [tokens, heads, head_dim] forward (`sign` 1) or backward (-1). A view into qkv is not copied."""
    token_count, heads, head_dim = x.shape
    if x.stride()[1:] != (head_dim, 1):
        x = x.contiguous()
    out = x.new_empty(x.shape)
    block = triton.next_power_of_2(heads * head_dim)
    if token_count:
        arguments = x, out, table.contiguous(), x.stride(0), heads * head_dim, head_dim, block, sign
        rotate_token_kernel[(token_count,)](*arguments, num_warps=min(8, max(1, block // 512)))
    return out


def _save_context(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    """Keep the table and the sign for the backward pass."""
    _, table, ctx.sign = inputs
    ctx.save_for_backward(table)


def _rotate_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    """Return the gradient of `x`, which is the inverse rotation of `gradient`."""
    return rotate_tokens(gradient, *ctx.saved_tensors, -ctx.sign), None, None


rotate_tokens.register_fake(lambda x, table, sign: x.new_empty(x.shape))
rotate_tokens.register_autograd(_rotate_gradient, setup_context=_save_context)


def apply_fused_rope(x: Tensor, table: Tensor) -> Tensor:
    """Compute `apply_rope(x, table)` in one Triton kernel. The result has the dtype of `x`."""
    return torch.ops.inkmae.rope(x, table, 1)
