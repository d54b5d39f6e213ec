"""Muon for matrices and AdamW for all other parameters, as one torch optimizer."""

import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ...util.torch_internals import foreach_copy_, foreach_mul_, foreach_sub_
from .sharding import gather_full_tensor, get_local_shard, shard_like

ADAMW_UPDATE_RMS = 0.2
"""The typical root mean square of an AdamW update at learning rate 1."""


class Muon(torch.optim.Optimizer):
    """Muon for 2-D parameters, scaled to AdamW's update size so that both share a learning rate, and AdamW otherwise.

    It works with any torch learning-rate scheduler, and with parameters that FSDP2 has sharded.

    Args:
        params: Parameters, named parameters or parameter groups. A group with `"muon": False` uses only AdamW.
        lr: The learning rate.
        betas: AdamW's two decay rates. The first is also Muon's Nesterov momentum.
        eps: AdamW's epsilon.
        weight_decay: The decoupled weight decay.
        dtype: The precision in which updates are orthogonalized.

    Attributes:
        found_inf: An optional scalar tensor. As in torch's fused optimizers, a step changes nothing while it is 1, and
            the host does not synchronize with the device to find that out.
    """

    found_inf: Tensor | None = None

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-7,
        weight_decay: float = 0.0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "muon": True})
        self.dtype = dtype

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"dtype": self.dtype}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group as torch does, without its decorator, whose import of the compiler takes a second."""
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, self.defaults | param_group)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every parameter that has a gradient, and return the loss that `closure` computes, if one is passed."""
        with torch.enable_grad():
            loss = closure() if closure else None
        matrix_batches = defaultdict(list)  # matrices of one shape are updated together
        for group in self.param_groups:
            adamw_parameters = []
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                uses_muon = group["muon"] and parameter.ndim == 2
                self._initialize_state(parameter, uses_muon)
                if uses_muon:
                    settings = parameter.shape, group["betas"][0], group["weight_decay"]
                    matrix_batches[settings].append((parameter, group["lr"]))
                elif get_local_shard(parameter).numel():
                    adamw_parameters.append(parameter)
            if adamw_parameters:
                self._apply_adamw(adamw_parameters, group)
        for (_, beta, weight_decay), members in matrix_batches.items():
            matrices, learning_rates = zip(*members, strict=True)
            self._apply_muon(list(matrices), list(learning_rates), beta, weight_decay)
        return loss

    def _initialize_state(self, parameter: Tensor, uses_muon: bool) -> None:
        """Create the momentum of `parameter`, and for AdamW its variance and step count, unless they exist."""
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
            if not uses_muon:
                state["variance"] = torch.zeros_like(parameter)
                state["count"] = torch.zeros((), device=parameter.device)

    def _get_state_shards(self, parameters: list[Any], name: str) -> list[Tensor]:
        """Return this rank's shard of the state tensor `name` of each parameter."""
        return [get_local_shard(self.state[parameter][name]) for parameter in parameters]

    def _apply_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Update `parameters` with torch's fused AdamW and the hyperparameters of `group`."""
        adamw(
            [get_local_shard(parameter) for parameter in parameters],
            [get_local_shard(parameter.grad) for parameter in parameters],
            self._get_state_shards(parameters, "momentum"),
            self._get_state_shards(parameters, "variance"),
            [],
            self._get_state_shards(parameters, "count"),
            fused=True,
            found_inf=self.found_inf,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )

    def _apply_muon(self, matrices: list[Any], learning_rates: list[Any], beta: float, weight_decay: float) -> None:
        """Update `matrices`, which all have one shape, with their orthogonalized Nesterov momentum."""
        momenta = self._get_state_shards(matrices, "momentum")
        gradients = stack_tensors([get_local_shard(matrix.grad) for matrix in matrices])
        is_finite = 1.0
        if self.found_inf is not None:
            is_finite = 1 - self.found_inf
            gradients.nan_to_num_(0, 0, 0)
        momentum = stack_tensors(momenta).lerp_(gradients, (1 - beta) * is_finite)
        foreach_copy_(momenta, momentum.unbind())
        nesterov = gather_full_tensor(gradients.lerp_(momentum, beta), stacked_like=matrices[0])
        direction = orthogonalize_matrices(nesterov.to(self.dtype))
        shards = [get_local_shard(matrix) for matrix in matrices]
        updates = stack_tensors(shards).mul_(weight_decay)
        # The entries of an orthogonal matrix have a root mean square of max(shape) ** -0.5.
        scale = ADAMW_UPDATE_RMS * max(matrices[0].shape) ** 0.5
        updates.add_(get_local_shard(shard_like(direction, matrices[0], stacked=True)), alpha=scale)
        if self.found_inf is not None:
            updates.mul_(is_finite)
        if isinstance(learning_rates[0], Tensor):  # as in a CUDA graph
            updates.mul_(torch.stack(learning_rates)[:, None, None])
        else:
            foreach_mul_(updates.unbind(), learning_rates)
        foreach_sub_(shards, updates.unbind())


def stack_tensors(tensors: list[Tensor]) -> Tensor:
    """Return `torch.stack(tensors)`, but copy with all threads, where torch uses one on a CPU."""
    stacked = tensors[0].new_empty(len(tensors), *tensors[0].shape)
    foreach_copy_(stacked.unbind(), tensors)
    return stacked


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` [count, rows, columns] toward 1 with five Newton-Schulz iterations."""
    short_side, long_side = sorted(matrices.shape[1:])
    is_tall = matrices.shape[1] > short_side
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    # An iteration multiplies x by a polynomial in its Gram matrix, so several can run on that alone, which is smaller.
    # More than three in a row, or any in half precision, would lose the small singular values to rounding.
    iterates_on_gram = x.dtype == torch.float32 and long_side >= 2 * short_side
    for iteration_count in (2, 3) if iterates_on_gram else (1,) * 5:
        gram = torch.bmm(x.mT, x) if is_tall else torch.bmm(x, x.mT)
        product = factor = evaluate_polynomial(gram)
        for _ in range(iteration_count - 1):
            gram = factor @ gram @ factor
            factor = evaluate_polynomial(gram)
            product = factor @ product
        x = torch.bmm(x, product.mT) if is_tall else torch.bmm(product, x)
    return x


def evaluate_polynomial(gram: Tensor) -> Tensor:
    """Return Muon's Newton-Schulz polynomial `a I + b G + c G @ G` for each Gram matrix G of `gram` [count, n, n]."""
    factor = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
    factor.diagonal(dim1=1, dim2=2).add_(3.4445)
    return factor
