"""Copy a finished run of `--config starter` into the package: its encoder in half precision, and its log."""

import argparse
import json
import shutil
from pathlib import Path

import inkmae


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, default=Path("runs/starter"))
    run = parser.parse_args().run
    inkmae.save(inkmae.load(run).half(), inkmae.STARTER)
    shutil.copyfile(run / "log.jsonl", inkmae.STARTER / "log.jsonl")
    file = inkmae.STARTER / "config.json"
    config = json.loads(file.read_text(encoding="utf-8"))
    config["dtype"] = "float32"  # otherwise transformers computes in the precision of the weights file
    file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
