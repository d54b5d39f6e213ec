"""The optimizer step for any torch optimizer: clipping, skipping non-finite gradients, and a portable state."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...models.kernels.cuda_graph import Graph
from ...util.errors import require
from ...util.torch_internals import foreach_copy_, foreach_div_
from .muon import Muon
from .sharding import gather_full_tensor, get_local_shard, shard_like


class OptimizerStepper:
    """Steps an optimizer, and converts its state to and from a form that does not depend on the world size.

    Args:
        optimizer: Each group's current learning rate is taken as the peak of its schedule.
        model: Names the optimizer's parameters.
        max_grad_norm: Gradients are scaled down to this norm.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module, max_grad_norm: float) -> None:
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.peak_lrs = [float(group.setdefault("initial_lr", group["lr"])) for group in optimizer.param_groups]
        self.description = describe_optimizer(optimizer)
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        require(names.keys() >= set(self.parameters), "the optimizer has parameters that are not the model's.")
        self.parameter_names = [names[parameter] for parameter in self.parameters]

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters of all groups."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def bind_parameters(self, model: nn.Module) -> None:
        """Point the optimizer at the parameters of `model`, which was moved to its device or is a sharded copy."""
        state = self.export_state() if self.optimizer.state else None
        parameters = (model.get_parameter(name) for name in self.parameter_names)
        for group in self.optimizer.param_groups:
            group["params"] = [next(parameters) for _ in group["params"]]
        if state:
            self.optimizer.state.clear()
            self.import_state(*state)

    @torch.no_grad()
    def step(self, lr_multiplier: Any) -> Tensor:
        """Clip the gradients and step, unless their norm is not finite. Return that norm.

        Args:
            lr_multiplier: The fraction of the peak learning rates to use, or None if a scheduler sets them.
        """
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = gather_full_tensor(torch.nn.utils.get_total_norm(gradients))
        foreach_div_([get_local_shard(gradient) for gradient in gradients], (norm / self.max_grad_norm).clamp(min=1))
        if lr_multiplier is not None:
            for group, peak_lr in zip(self.optimizer.param_groups, self.peak_lrs, strict=True):
                group["lr"] = peak_lr * lr_multiplier
        if isinstance(self.optimizer, Muon) and norm.is_cuda:  # reading the norm would synchronize with the GPU
            self.optimizer.found_inf = (~norm.isfinite()).float()
            self.optimizer.step()
        elif norm.isfinite():
            self.optimizer.step()
        return norm

    def get_max_lr(self, lr_multiplier: float | None) -> float:
        """Return the highest learning rate of the last step, without reading a CUDA graph's tensors."""
        if lr_multiplier is None:
            return max(float(group["lr"]) for group in self.optimizer.param_groups)
        return max(self.peak_lrs) * lr_multiplier

    def export_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the optimizer's unsharded tensors, and the rest of its state as JSON that refers to them by key."""
        tensors: dict[str, Tensor] = {}
        state = self.optimizer.state
        named = zip(self.parameter_names, self.parameters, strict=True)
        packed = {
            name: pack_tensors(state[parameter], name, tensors) for name, parameter in named if parameter in state
        }
        groups = [
            {name: value for name, value in group.items() if isinstance(value, int | float) and name != "lr"}
            for group in self.optimizer.param_groups
        ]
        return tensors, {"description": self.description, "weights": packed, "groups": groups}

    def import_state(self, tensors: Mapping[str, Tensor], layout: Mapping[str, Any]) -> None:
        """Load what `export_state` returned, sharding each tensor like its parameter."""

        def unpack_state(name: str, parameter: Tensor) -> Any:
            def load_tensor(key: str) -> Tensor:
                tensor = tensors[key]
                return shard_like(tensor.to(parameter.device), parameter) if tensor.shape == parameter.shape else tensor

            return unpack_tensors(layout["weights"][name], load_tensor)

        state = self.optimizer.state_dict()
        named = enumerate(zip(self.parameter_names, self.parameters, strict=True))
        state["state"] = {
            index: unpack_state(name, value) for index, (name, value) in named if name in layout["weights"]
        }
        for group, saved in zip(state["param_groups"], layout["groups"], strict=False):
            group.update(saved)  # some optimizers adapt their own hyperparameters
        self.optimizer.load_state_dict(state)


class CudaGraphStepper(OptimizerStepper):
    """Replays Muon's step as a CUDA graph, which is captured after one eager step has initialized the libraries."""

    static_gradients: dict[Tensor, Tensor] | None = None
    graph: Graph[Tensor] | None = None

    def step(self, lr_multiplier: Any) -> Tensor:
        """Copy the gradients and `lr_multiplier` into the graph's inputs, and replay it."""
        step_eagerly = super().step
        gradients = {parameter: parameter.grad for parameter in self.parameters if parameter.grad is not None}
        if self.static_gradients is None or self.static_gradients.keys() != gradients.keys():
            self.static_gradients = gradients
            self.graph = None
            self.static_multiplier = next(iter(gradients.values())).new_full((), lr_multiplier)
            return step_eagerly(self.static_multiplier)
        foreach_copy_(list(self.static_gradients.values()), list(gradients.values()))
        self.static_multiplier.fill_(lr_multiplier)
        if self.graph is None:
            for parameter, gradient in self.static_gradients.items():
                parameter.grad = gradient
            self.graph = Graph(lambda: step_eagerly(self.static_multiplier))
        return self.graph.replay().clone()


def describe_optimizer(optimizer: torch.optim.Optimizer) -> str:
    """Return the optimizer's class name with the common hyperparameters of its first group."""
    group = {"initial_lr": optimizer.param_groups[0]["lr"]} | optimizer.param_groups[0]
    names = [name for name in ("initial_lr", "betas", "momentum", "weight_decay") if name in group]
    return f"{type(optimizer).__name__}({', '.join(f'{name}={group[name]}' for name in names)})"


def pack_tensors(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """Return `value` with each nested tensor replaced by {"tensor": key}, and add an unsharded copy to `tensors`."""
    if isinstance(value, Tensor):
        tensors[key] = gather_full_tensor(value).detach().to("cpu", copy=True)
        return {"tensor": key}
    if isinstance(value, dict):
        return {name: pack_tensors(member, f"{key}:{name}", tensors) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [pack_tensors(member, f"{key}:{index}", tensors) for index, member in enumerate(value)]
    return value


def unpack_tensors(value: Any, load_tensor: Callable[[str], Tensor]) -> Any:
    """Invert `pack_tensors`, with `load_tensor` returning the tensor for a key."""
    if isinstance(value, dict) and isinstance(value.get("tensor"), str):
        return load_tensor(value["tensor"])
    if isinstance(value, dict):
        return {name: unpack_tensors(member, load_tensor) for name, member in value.items()}
    return [unpack_tensors(member, load_tensor) for member in value] if isinstance(value, list) else value
