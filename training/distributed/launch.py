"""The settings that a launcher (torchrun, `accelerate launch` or a Slurm script) passes in environment variables."""

import os
from dataclasses import replace

from ...util.errors import UserError, require
from ..config import TrainConfig

UNSUPPORTED_FEATURES = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
    "FSDP_OFFLOAD_PARAMS": "parameter offloading",
}


def is_launched() -> bool:
    """Return whether a launcher started this process as one rank of a process group."""
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def is_enabled(variable: str) -> bool:
    """Return whether a boolean environment variable is set to true."""
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def apply_launcher_settings[Config: TrainConfig](config: Config) -> Config:
    """Return `config` with the device, precision, sharding and compilation that `accelerate launch` asks for.

    The mixed precision "no" is what accelerate passes when nothing was asked for, so it leaves `precision` unchanged.

    Raises:
        UserError: If the launcher asks for an unsupported feature, or contradicts a setting of `config`.
    """
    for variable, feature in UNSUPPORTED_FEATURES.items():
        if is_enabled(variable):
            raise UserError(f"accelerate is configured for {feature}, which is unsupported. Use MULTI_GPU or FSDP.")
    require(
        os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") in ("1", "auto"),
        "accelerate is configured for gradient accumulation. Use --batch_patches and --micro_patches instead.",
    )
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    require(precision in ("no", "bf16", "fp16"), f"mixed_precision {precision} is unsupported. Use bf16 or fp16.")
    backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    require(backend in ("no", "inductor"), f"dynamo_backend {backend} is unsupported. Use inductor.")

    requested = {
        "precision": precision != "no" and precision,
        "device": is_enabled("ACCELERATE_USE_CPU") and "cpu",
        "compile": backend == "inductor",
    }
    overrides = {name: value for name, value in requested.items() if value}
    for name, value in overrides.items():
        require(
            getattr(config, name) in (None, "auto", value),
            f"accelerate asks for {name} {value}, but --{name} is {getattr(config, name)}. Set only one of them.",
        )
    if is_enabled("ACCELERATE_USE_FSDP"):
        overrides |= {"shard": True, "recompute": config.recompute or is_enabled("FSDP_ACTIVATION_CHECKPOINTING")}
    return replace(config, **overrides)
