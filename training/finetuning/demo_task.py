"""The task that `inkmae finetune` learns without any data: which word was removed from a phrase of the demo text?"""

import json
import logging
import zlib
from dataclasses import replace
from pathlib import Path

from ...util.atomic import write_text
from ...util.errors import require
from ..demo import paragraphs
from ..distributed.context import DistributedContext
from ..resolve import Settings
from .config import FinetuneConfig

log = logging.getLogger("inkmae")

PRETRAINED_DEMO_MODEL = "runs/demo/model"


def get_demo_settings(settings: Settings) -> Settings:
    """Return the output directory, model and recipe of the demo, unless `settings` has its own."""
    is_pretrained = Path(PRETRAINED_DEMO_MODEL).is_dir() and not settings.get("recipe")
    model = settings.get("model") or (PRETRAINED_DEMO_MODEL if is_pretrained else "scratch")
    recipe = settings.get("recipe") or ("demo" if model == "scratch" else None)
    return {"output": settings.get("output") or "runs/demo-tuned", "model": model, "recipe": recipe}


def write_demo_task(config: FinetuneConfig) -> FinetuneConfig:
    """Write train.jsonl and test.jsonl into the output directory, and return `config` with their paths."""
    lines: dict[str, list[str]] = {"train": [], "test": []}
    seen = set()
    for paragraph in paragraphs():
        split = "test" if zlib.crc32(paragraph.encode()) % 5 == 0 else "train"
        words = paragraph.split()
        for index, word in enumerate(words[2:-2], 2):
            text = " ".join([*words[index - 2 : index], "_", *words[index + 1 : index + 3]])
            if word in ("a", "is", "of", "to") and text not in seen:
                seen.add(text)
                lines[split].append(json.dumps({"text": text, "label": word}) + "\n")
    paths = {split: config.output_directory / f"{split}.jsonl" for split in lines}

    def write_files() -> None:
        for split, path in paths.items():
            content = "".join(lines[split])
            is_replaceable = not path.exists() or path.read_bytes() == content.encode()
            require(is_replaceable, f"{path} is not the demo's. Pass --train FILE.")
            write_text(path, content)

    log.info("The demo task: is the missing word a, is, of or to?")
    DistributedContext(config).run_on_main(write_files)
    return replace(config, train=str(paths["train"]), test=str(paths["test"]))
