"""The model as one rank trains it: plain, under DDP, or sharded with FSDP2."""

import copy
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...util.errors import require
from ..compilation import CompileOptions, list_transformer_blocks
from ..optim.sharding import gather_full_tensor
from .context import DistributedContext


class LossModule(nn.Module):
    """Exposes a model's `losses` as `forward`, which is the only method that DDP and FSDP2 intercept."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Return the model's summed losses, by name."""
        return self.model.losses(batch)


class ParallelModel:
    """Moves a model to its device, compiles it, and wraps it for data parallelism.

    Attributes:
        trained_model: The module that the optimizer updates: `model` itself, or under FSDP2 a sharded copy.
        compute_losses: Runs the forward pass through the wrapper.
        strategy: "DDP", "FSDP2", or None for a single rank without sharding.
    """

    def __init__(self, model: nn.Module, context: DistributedContext, options: CompileOptions) -> None:
        self.context = context
        self.options = options
        self.model = model
        self.trained_model = copy.deepcopy(model) if context.is_sharded else model.to(context.device)
        self.compute_losses: nn.Module = LossModule(self.trained_model)
        self.strategy = None
        options.apply_to(self.trained_model)
        if context.is_sharded:  # accelerate's FSDP plugin supports neither a CPU nor an existing optimizer's groups
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(context.device.type, (context.world_size,))
            for module in (*list_transformer_blocks(self.trained_model), self.compute_losses):
                fully_shard(module, mesh=mesh)
            self.strategy = "FSDP2"
        elif context.world_size > 1:
            accelerator = context.create_accelerator()
            self.compute_losses = accelerator.prepare_model(self.compute_losses)
            require(
                isinstance(self.compute_losses, DistributedDataParallel),
                f"accelerate did not apply DDP under its distributed type {accelerator.distributed_type}, so the "
                "processes would exchange no gradients. Use MULTI_GPU or FSDP.",
            )
            self.strategy = "DDP"
        set_train_mode(self.trained_model)

    def format_summary(self) -> str:
        """Return the device, precision, world size and compile options, for the log."""
        context = self.context
        summary = f"on {context.device.type} in {str(context.dtype).removeprefix('torch.')}"
        if self.strategy:
            summary += f" with {context.world_size} process{'es' * (context.world_size > 1)} ({self.strategy})"
        return summary + self.options.format_summary()

    def sync_gradients(self, enabled: bool) -> AbstractContextManager[None]:
        """Return a context in which DDP all-reduces gradients only if `enabled`. FSDP2 always reduces them."""
        if not enabled and isinstance(self.compute_losses, DistributedDataParallel):
            return self.compute_losses.no_sync()
        return nullcontext()

    @contextmanager
    def unshard_for_evaluation(self) -> Iterator[None]:
        """Within this context, `model` has the current weights, is in eval mode, and needs no collectives."""
        if self.context.is_sharded:
            self.model.to(self.context.device)
            shards = self.trained_model.state_dict()
            self.model.load_state_dict({name: gather_full_tensor(value) for name, value in shards.items()})
        self.model.eval()
        try:
            with torch.no_grad(), self.options.disable_compilation():
                yield
        finally:
            set_train_mode(self.model)
            if self.context.is_sharded:
                self.model.cpu()


def find_frozen_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the submodules that have parameters but no trainable one, such as a teacher, by name."""
    flags = {name: [p.requires_grad for p in module.parameters()] for name, module in model.named_modules()}
    return {name: model.get_submodule(name) for name, trainable in flags.items() if trainable and not any(trainable)}


def set_train_mode(model: nn.Module) -> None:
    """Put `model` in training mode, and its frozen submodules in eval mode."""
    model.train()
    for module in find_frozen_modules(model).values():
        module.eval()


def checksum_frozen_weights(model: nn.Module) -> dict[str, int]:
    """Return a checksum of each tensor in a frozen submodule, except in modules that set `always_saved`.

    Checkpoints omit the tensors whose checksum has not changed, such as a teacher's, and keep the others, such as those
    of a moving average.
    """
    frozen = tuple(f"{name}." for name in find_frozen_modules(model))
    exempt = tuple(f"{name}." for name, module in model.named_modules() if getattr(module, "always_saved", False))
    return {
        name: zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        for name, tensor in model.state_dict().items()
        if name.startswith(frozen) and not name.startswith(exempt)
    }
