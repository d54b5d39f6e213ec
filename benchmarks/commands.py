"""The wall-clock time of the inkmae commands, each in a new process.

startup   every command on a minimal input
prepare   `inkmae prepare` on 200 MB and 2 GB of text; needs 5 GB of temporary disk space
"""

import os
import random
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from support.common import build_argument_parser, print_header, print_row, read_paragraphs, sample_sentences
from support.timing import print_environment

INKMAE = Path(sys.executable).with_name("inkmae")
STARTUP_COMMANDS = [  # in order, since later commands read the output of earlier ones
    "pretrain --help",
    "render word",
    "prepare --data text.txt",
    "pretrain --config tiny --data demo: --batch_patches 64 --eval_patches 64 --steps 1 --output pretrained",
    "finetune --model pretrained --task classify --train labeled.tsv --steps 2 --output finetuned",
    "predict --model finetuned --input labeled.tsv --output predictions.tsv",
]
STARTUP_PROGRAMS = ["import torch", "import inkmae; inkmae.load('pretrained').embed(['a word'])"]


def time_process(*command: str | Path) -> float:
    """Run `command` and return its wall-clock seconds."""
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def benchmark_startup(data_directory: Path) -> None:
    """Print the time of each startup command and program."""
    texts = [" ".join(sentence.split()[:20]).replace('"', "") for sentence in sample_sentences(data_directory, 50)]
    Path("text.txt").write_text("\n".join(texts), "utf-8")
    Path("labeled.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t{len(text) % 5}\n" for text in texts), "utf-8")
    print_header("Command", "Seconds")
    for command in STARTUP_COMMANDS:
        print_row(f"`inkmae {command}`", f"{time_process(INKMAE, *command.split()):.1f}")
    for program in STARTUP_PROGRAMS:
        print_row(f"`{program}`", f"{time_process(sys.executable, '-c', program):.1f}")


def benchmark_prepare(data_directory: Path) -> None:
    """Print the time to prepare corpora of shuffled paragraphs, which are numbered so that lines rarely repeat."""
    lines = read_paragraphs(data_directory)
    print_header("Corpus", "Seconds")
    for megabytes in (200, 2000):
        with Path("corpus.txt").open("wb") as file:
            while (offset := file.tell()) < megabytes * 10**6:
                random.Random(offset).shuffle(lines)
                file.write("".join(f"{offset % 9973} {line}\n" for line in lines[:4000]).encode())
        print_row(f"{megabytes:,} MB", f"{time_process(INKMAE, 'prepare', '--data', 'corpus.txt'):.0f}")


def main() -> None:
    benchmarks = {"startup": benchmark_startup, "prepare": benchmark_prepare}
    parser = build_argument_parser(__doc__)
    parser.add_argument("--work", nargs="+", choices=benchmarks, default=["startup"])
    arguments = parser.parse_args()
    print_environment()
    for name in arguments.work:
        with TemporaryDirectory() as directory, chdir(directory):
            os.environ["INKMAE_CACHE"] = str(Path(directory) / "cache")
            benchmarks[name](arguments.data)
        print()


if __name__ == "__main__":
    main()
