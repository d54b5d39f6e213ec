"""Every use of torch's private names. Each has a fallback, or a test that fails when the name moves."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_map_only

foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_mul_ = torch._foreach_mul_
foreach_sub_ = torch._foreach_sub_


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Apply `function` to each tensor in `tree`, a nested structure of tuples, lists and dicts."""
    return tree_map_only(Tensor, function, tree)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, *boundaries: Any) -> Tensor:
    """Run FlashAttention on packed q, k and v [tokens, heads, head_dim].

    `boundaries` are the `cu_seqlens` of the queries and keys, then their maximum lengths. This is the operator behind
    torch's `varlen_attn`, which on some versions and GPUs dispatches to cuDNN instead.
    """
    return torch.ops.aten._flash_attention_forward(q, k, v, *boundaries, 0.0, False, False)[0]


def softmax_backward_(gradient: Tensor, weights: Tensor) -> Tensor:
    """Overwrite `gradient`, that of `weights = scores.softmax(-1)`, with the gradient of the scores, and return it."""
    return torch._softmax_backward_data(gradient, weights, -1, weights.dtype, grad_input=gradient)


@cache
def has_onednn_linear() -> bool:
    """Return whether this build of torch has the operator that `apply_onednn_linear` calls."""
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str | None) -> Tensor:
    """Compute `F.linear` with oneDNN, then `F.gelu(approximate=gelu)` unless `gelu` is None. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu" if gelu else "none", [], gelu or "")


def has_hooks(*modules: nn.Module) -> bool:
    """Return whether a forward or backward hook, even a global one, observes any of `modules` or their submodules."""
    pending: list[Any] = list(modules)
    for module in pending:  # several times faster than `Module.modules`, which builds names
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
        pending += [child for child in module._modules.values() if child is not None]
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


@cache
def has_cpu_feature(feature: str) -> bool:
    """Return whether `torch.cpu.get_capabilities` lists `feature`. An older torch detects only "avx512_bf16"."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature))
    return feature == "avx512_bf16" and torch.cpu._is_avx512_bf16_supported()


def clear_cublas_workspaces() -> None:
    """Free the cuBLAS workspaces that torch caches, so that the next matrix product allocates a new one."""
    torch._C._cuda_clearCublasWorkspaces()


def disable_ddp_graph_splitting() -> None:
    """Stop Dynamo from splitting graphs at DDP's bucket boundaries, which separately compiled blocks do not need."""
    from torch._dynamo import config

    config.optimize_ddp = False
