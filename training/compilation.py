"""The choice of `torch.compile`, CUDA graphs, the fused RoPE kernel and activation checkpointing for a run."""

import logging
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import nn

from ..data.batch import CPU
from ..models.encoder import Encoder
from ..models.kernels.graph_runner import CudaGraphRunner
from ..models.transformer import Transformer, run_blocks
from ..util import hardware, torch_internals
from .config import TrainConfig

log = logging.getLogger("inkmae")

MIN_FLOPS_TO_COMPILE = 1e16
"""Encoder FLOPs for each rank. An H100 needs about 2 minutes for these, and compiling saves a third of that."""
MIN_MINUTES_TO_COMPILE = 2


class CompileOptions(NamedTuple):
    """How the transformer blocks of a model run."""

    compile: bool
    graphs: bool
    recompute: bool = False
    device: torch.device = CPU
    fused_rope: bool = False

    def apply_to(self, model: nn.Module) -> None:
        """Configure the transformers of `model` in place. Parameter names do not change."""
        if self.device.type == "cpu":
            hardware.keep_freed_memory()
        for transformer in list_transformers(model):
            transformer.run_blocks = CudaGraphRunner() if self.graphs else partial(run_blocks, recompute=self.recompute)
            if self.fused_rope:
                from ..models.kernels.fused_rope import apply_fused_rope  # imports Triton

                transformer.apply_rope = apply_fused_rope
        if self.compile:
            torch_internals.disable_ddp_graph_splitting()
            for block in list_transformer_blocks(model):
                block.compile(dynamic=True)  # block by block, so that one compilation serves all blocks and all sizes

    def disable_compilation(self) -> AbstractContextManager:
        """Return a context in which compiled blocks run eagerly. An evaluation is too short to amortize compiling."""
        return torch.compiler.set_stance("force_eager") if self.compile else nullcontext()

    def format_summary(self) -> str:
        """Return the enabled options, as the end of a log line."""
        return ", compiled" * self.compile + ", with fused RoPE" * self.fused_rope + ", as CUDA graphs" * self.graphs


def list_transformers(model: nn.Module) -> list[Transformer]:
    """Return the encoders and decoders in `model`."""
    return [module for module in model.modules() if isinstance(module, Transformer)]


def list_transformer_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the blocks of all encoders and decoders in `model`."""
    return [block for transformer in list_transformers(model) for block in transformer.blocks]


def choose_compile_options(
    config: TrainConfig, model: nn.Module, device: torch.device, world_size: int, batch_patches: int, steps: int | None
) -> CompileOptions:
    """Resolve the config's options for `steps` remaining steps, or for `config.minutes` if that ends the run first."""
    encoder = next((module.config for module in model.modules() if isinstance(module, Encoder)), None)
    if encoder is None:
        return CompileOptions(compile=False, graphs=False, device=device)
    is_cuda = device.type == "cuda"
    flops_per_step = 6 * (4 + 2 * encoder.mlp_ratio) * encoder.dim**2 * encoder.depth * batch_patches / world_size
    has_many_steps = steps is None or steps * flops_per_step >= MIN_FLOPS_TO_COMPILE
    is_long = has_many_steps and (not config.minutes or config.minutes >= MIN_MINUTES_TO_COMPILE)
    compile = (is_cuda and is_long if config.compile is None else config.compile) and can_compile(device)
    graphs = bool(config.graphs) and is_cuda and world_size == 1 and not (config.recompute or config.shard)
    if config.graphs and not graphs:
        log.warning("Not using CUDA graphs, which need a single process on a GPU, without --recompute or --shard.")
    fused_rope = config.fused_rope and compile and is_cuda
    if config.fused_rope and not fused_rope:
        log.warning("Not using the fused RoPE kernel, which needs --compile true on a GPU.")
    return CompileOptions(compile, graphs, config.recompute, device, fused_rope)


@cache
def can_compile(device: torch.device) -> bool:
    """Return whether `torch.compile` works here. It needs a compatible C compiler, and on a GPU also Triton."""
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2, device=device))
    except Exception as error:
        log.warning("Not compiling, since torch.compile fails here: %s", str(error).strip().partition("\n")[0])
        return False
    return True
