"""Conversions between full tensors and FSDP2's row-sharded DTensors. Plain tensors pass through unchanged."""

import sys
from typing import TYPE_CHECKING, TypeGuard

from torch import Size, Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor | None) -> TypeGuard["DTensor"]:
    """Return whether `tensor` is a DTensor, without importing their module, which is slow."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor`."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def gather_full_tensor(tensor: Tensor, stacked_like: Tensor | None = None) -> Tensor:
    """Gather the full value of `tensor` from all ranks, each of which must make this call.

    Args:
        tensor: A DTensor, or with `stacked_like` a stack [count, local_rows, columns] of local shards.
        stacked_like: A matrix with the shape and sharding of those whose shards are stacked.
    """
    if is_sharded(stacked_like):
        from torch.distributed.tensor import DTensor, Shard

        rows, columns = stacked_like.shape
        shape, stride = Size([len(tensor), rows, columns]), (rows * columns, columns, 1)
        tensor = DTensor.from_local(tensor, stacked_like.device_mesh, [Shard(1)], shape=shape, stride=stride)
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(tensor: Tensor, like: Tensor, stacked: bool = False) -> Tensor:
    """Shard `tensor`, which every rank has in full, as `like` is sharded; if `stacked`, each matrix of the stack."""
    if not is_sharded(like):
        return tensor
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, [Shard(int(stacked))], src_data_rank=None)
