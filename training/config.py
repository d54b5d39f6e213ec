"""The settings that pretraining and fine-tuning share. This imports no torch, so that `--help` is fast."""

from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

from ..util.errors import require
from ..util.settings import Device, check_choices
from .optim.config import OptimConfig

Precision = Literal["auto", "fp32", "bf16", "fp16"]
LENGTH_SETTINGS = ("steps", "minutes", "epochs")
DATA_SETTINGS = ("data", "train", "dev", "test", "model")
"""From Python, these may hold objects instead of paths."""
STARTING_MODEL_KEY = "starting model"
"""The entry of a run's identity that holds the hash of the weights that it started from."""


@dataclass(frozen=True)
class RuntimeConfig:
    """How a run is executed. None of this changes what it learns, so all of it may change when it resumes."""

    output: str | None = None
    """The run directory; the same command on it resumes. Default: runs/CONFIG, or in fine-tuning runs/TASK."""
    overwrite: bool = False
    """Delete the run that is in the output directory, and start a new one."""
    device: Device = "auto"
    """auto: a CUDA GPU if there is one, otherwise the CPU."""
    micro_patches: int | None = None
    """Maximum patches in one forward pass; lower it to save memory. Default: 36864 on a GPU, otherwise 4608."""
    save_every: int | None = None
    """Steps between checkpoints, in addition to those taken by time."""
    save_minutes: float = 10.0
    """Minutes between checkpoints."""
    keep: int = 2
    """Number of checkpoints to keep."""
    log_every: int = 10
    """Steps between log lines."""
    workers: int | None = None
    """Loader processes for each training process. Default: none on a CPU, up to 4 with a GPU."""
    compile: bool | None = None
    """Compile the blocks with torch.compile. Default: on a GPU, if the run is long enough to amortize it."""
    graphs: bool | None = None
    """Replay the blocks and the optimizer as CUDA graphs, on a single GPU. Default: off."""
    fused_rope: bool = False
    """Use the Triton kernel for RoPE, in compiled blocks on a GPU."""
    recompute: bool = False
    """Activation checkpointing: much less memory for a third more compute."""
    shard: bool = False
    """Shard the weights and the optimizer state over the processes (FSDP2) instead of replicating them (DDP)."""
    trackers: list[str] = field(default_factory=list)
    """Trackers that accelerate supports, such as wandb or mlflow, in addition to TensorBoard."""
    max_diverged_steps: int = 20
    """End the run after this many consecutive steps with a non-finite loss or gradient, or with a loss spike."""
    loss_spike_factor: float = 10.0
    """A loss is a spike if it exceeds this multiple of the run's first loss, or of 1 if that was lower."""

    @property
    def output_directory(self) -> Path:
        """`output` as a path, with ~ expanded."""
        return Path(self.output or "").expanduser()


@dataclass(frozen=True)
class TrainConfig(RuntimeConfig):
    """The settings that `Trainer` and `PackedLoader` read."""

    steps: int | None = None
    """Length of the run in optimizer steps."""
    minutes: float | None = None
    """Length of the run in minutes of training."""
    seed: int = 0
    """Determines the initial weights, the order of the samples, the masks and the augmentation."""
    batch_patches: int | None = None
    """Valid patches in a step, over all processes. Fine-tuning's default holds about 32 examples."""
    precision: Precision = "auto"
    """auto: accelerate's mixed precision if set, otherwise bf16 where supported, fp16 on older GPUs, or fp32."""
    eval_every: int | None = None
    """Steps between evaluations. Default: ten evaluations in a run."""
    optim: OptimConfig = field(default_factory=OptimConfig)

    def __post_init__(self) -> None:
        check_choices(self)
        require_positive(self, "steps", "minutes", "eval_every", "save_every", "save_minutes", "log_every", "keep")
        require_positive(self, "batch_patches", "micro_patches", "max_diverged_steps", "loss_spike_factor")
        require(0 <= self.seed < 2**63, f"seed must be from 0 to 2**63 - 1, not {self.seed}.")
        require((self.workers or 0) >= 0, f"workers must be 0 or more, not {self.workers}.")

    @property
    def starts_trained(self) -> bool:
        """Whether the model is trained already, so that an evaluation before the first step is informative."""
        return False

    def get_progress(self, step: int, seconds: float) -> float:
        """Return the fraction of the run that is complete after `step` steps and `seconds` of training."""
        steps, minutes = self.steps, self.minutes
        return max(step / steps if steps else 0, seconds / 60 / minutes if minutes else 0)

    def check_model(self, model: Any) -> None:
        """Raise a `UserError` if the recipe that built `model` has ignored one of these settings."""

    def as_settings(self) -> dict[str, Any]:
        """Return the settings as nested plain values, as config.yaml stores them."""
        values = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        for name, value in values.items():
            if name in DATA_SETTINGS:
                values[name] = list(map(describe_data, value)) if name == "data" else describe_data(value)
            elif is_dataclass(value) and not isinstance(value, type):
                values[name] = asdict(value)
        return values | {"overwrite": False}  # a stored config resumes its run, and must never delete it


def describe_data(value: Any) -> Any:
    """Return a path unchanged, and a placeholder with the class name for data in memory."""
    return value if isinstance(value, str | None) else f"<{type(value).__name__} in memory>"


def require_positive(config: object, *names: str) -> None:
    """Raise a `UserError` if one of the named settings is neither None nor above 0."""
    for name in names:
        value = getattr(config, name)
        require(value is None or value > 0, f"{name} must be above 0, not {value}.")
