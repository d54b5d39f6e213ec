"""Writing metrics to log.jsonl, TensorBoard and accelerate's trackers."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from ..util.atomic import write_text
from ..util.settings import flatten_settings
from .distributed.context import DistributedContext
from .run_directory import read_run_info, update_run_info


class MetricsLogger:
    """Logs each step once, however often the run resumes: entries from `first_step` on are discarded at the start."""

    def __init__(self, context: DistributedContext, first_step: int) -> None:
        directory = context.config.output_directory
        self.path = directory / "log.jsonl"
        lines = self.path.read_text(encoding="utf-8").splitlines(keepends=True) if self.path.exists() else []
        kept_lines = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] < first_step]
        write_text(self.path, "".join(kept_lines))
        self.tensorboard = SummaryWriter(str(directory / "tensorboard"), purge_step=first_step)
        self.trackers = start_trackers(context, directory) if context.config.trackers else []

    def log_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Write the numbers to every destination, and the PIL images to TensorBoard."""
        scalars = {name: float(value) for name, value in metrics.items() if not isinstance(value, Image.Image)}
        finite = {name: value if math.isfinite(value) else None for name, value in scalars.items()}  # JSON has no NaN
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step} | finite) + "\n")
        for name, value in metrics.items():
            if name in scalars:
                self.tensorboard.add_scalar(name, value, step)
            else:
                self.tensorboard.add_image(name, np.array(value.convert("RGB")), step, dataformats="HWC")
        for tracker in self.trackers:
            tracker.log(scalars, step=step)

    def flush(self) -> None:
        """Write TensorBoard's buffered events to disk."""
        self.tensorboard.flush()

    def close(self) -> None:
        """Close TensorBoard's writer, and finish the trackers' runs."""
        self.tensorboard.close()
        for tracker in self.trackers:
            tracker.finish()


def start_trackers(context: DistributedContext, directory: Path) -> list[Any]:
    """Start the config's trackers. wandb and mlflow continue the run whose ID the run directory records."""
    config = context.config
    run_ids = read_run_info(directory).get("tracker_run_ids", {})
    options = {
        name: {"id": run_id, "resume": "allow"} if name == "wandb" else {"run_id": run_id}
        for name, run_id in run_ids.items()
    }
    accelerator = context.create_accelerator(log_with=list(config.trackers), project_dir=str(directory))
    accelerator.init_trackers("inkmae", init_kwargs=options)
    for tracker in accelerator.trackers:
        if tracker.name != "mlflow" or "mlflow" not in run_ids:  # mlflow refuses changes, as in an extended run
            tracker.store_init_configuration(flatten_settings(config.as_settings()))
        if tracker.name in ("wandb", "mlflow"):
            run_ids[tracker.name] = tracker.tracker.id if tracker.name == "wandb" else tracker.tracker.info.run_id
    update_run_info(directory, tracker_run_ids=run_ids)
    return accelerator.trackers
