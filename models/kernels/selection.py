"""The selection of kernels for a device and a precision. No other module makes this choice."""

from functools import cache
from typing import NamedTuple

import torch

from ...util import hardware, torch_internals

HALF_DTYPES = (torch.float16, torch.bfloat16)
MIN_ONEDNN_ROWS = 48
"""With fewer tokens in fp32, oneDNN spends more time reordering the weights than it saves."""


class KernelConfig(NamedTuple):
    """The kernels that attention and linear layers use."""

    dtype: torch.dtype
    """The dtype of matrix products."""
    flash: bool = False
    """Whether attention is FlashAttention on the packed tokens."""
    max_matmul_keys: int = 0
    """`MatmulAttention` is used up to this mean number of keys per query. Its backward pass stores a weight for each
    key, so the limit keeps memory linear. It is lower in fp32, where the speedup is smaller and the memory doubles."""
    onednn_linear: bool = False
    """Whether linear layers call oneDNN, which fuses the bias. `F.linear` in fp32 would call MKL, which does not use
    AVX-512 on an AMD CPU."""
    round_rows: bool = False
    """Whether token counts are rounded up. For each count, oneDNN's kernels cost milliseconds and megabytes."""


def select_kernels(weight: torch.Tensor, row_count: int) -> KernelConfig:
    """Select the kernels for `row_count` tokens in a layer with `weight`, in the current autocast and gradient mode."""
    return select_device_kernels(
        weight.device, get_matmul_dtype(weight), row_count < MIN_ONEDNN_ROWS, torch.is_grad_enabled()
    )


def get_matmul_dtype(weight: torch.Tensor) -> torch.dtype:
    """Return the autocast dtype if autocast is enabled on the device of `weight`, and otherwise the weight's dtype."""
    device = "cpu" if weight.is_cpu else weight.device.type  # each linear layer calls this, and `type` takes 1 µs
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype


@cache
def select_device_kernels(
    device: torch.device, dtype: torch.dtype, has_few_rows: bool, needs_gradients: bool
) -> KernelConfig:
    """Query the hardware and select the kernels, once for each combination of arguments."""
    if device.type == "cuda":
        flash = torch.backends.cuda.is_flash_attention_available() and dtype in HALF_DTYPES
        return KernelConfig(dtype, flash=flash and torch.cuda.get_device_capability(device) >= (8, 0))
    if device.type != "cpu":
        return KernelConfig(dtype)
    hardware.raise_malloc_trim_threshold()
    onednn = not needs_gradients and torch_internals.has_onednn_linear() and hardware.uses_avx512()
    if dtype in HALF_DTYPES:
        onednn &= dtype == torch.bfloat16 and torch_internals.has_cpu_feature("avx512_bf16")
        return KernelConfig(dtype, max_matmul_keys=1024, onednn_linear=onednn, round_rows=True)
    onednn &= dtype == torch.float32 and not has_few_rows and torch_internals.has_cpu_feature("sse4a")  # AMD only
    return KernelConfig(dtype, max_matmul_keys=256, onednn_linear=onednn, round_rows=onednn)


def round_up_size(size: int, sizes_per_octave: int) -> int:
    """Round `size` up to one of `sizes_per_octave` evenly spaced values between consecutive powers of two."""
    step = max(1, (1 << size.bit_length()) // (2 * sizes_per_octave))
    return size + -size % step


def round_row_count(row_count: int) -> int:
    """Round `row_count` up to a multiple of 64, and to one of at most 16 values between consecutive powers of two."""
    return round_up_size(row_count + -row_count % 64, 16)
