"""Pretraining throughput of inkmae with several settings, compared with peers.

tiny, small   these configs: with and without CUDA graphs on a GPU, and in bf16 and fp32 on a CPU
sentences     compared with an MAE of timm's blocks, padded to the longest sample of a batch, or sorted by length
strips        full strips, compared with Hugging Face's ViTMAE

Each table is printed as soon as it is measured. Its last column is the speedup of the first row over that row.

inkmae runs the trainer's own loader and step. The peers get precomputed tensors and have no RoPE. For sentences and
strips on a CPU, the encoder has width 192 and depth 12, and the decoder width 128 and depth 8, like the peer's.
"""

import re
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from support.common import build_argument_parser, print_header, print_row, read_paragraphs, sample_sentences
from support.pretraining_worker import Measurement, Variant, serve_rounds
from support.timing import ON_GPU, format_speedup, measure_peak_flops, print_environment

STRIP_PATCHES = 512 if ON_GPU else 529
ENCODER = {"dim": 768, "depth": 12, "heads": 12} if ON_GPU else {"dim": 192, "depth": 12, "heads": 3}
DECODER = {"dim": 512, "depth": 8, "heads": 16} if ON_GPU else {"dim": 128, "depth": 8, "heads": 4}
DEFAULT_DECODER = {"dim": 512, "depth": 2, "heads": 8} if ON_GPU else {"dim": 128, "depth": 2, "heads": 4}
PEERS = {"vitmae": "ViTMAE", "padded": "timm, padded", "sorted": "timm, sorted by length"}


class Workload(NamedTuple):
    """The variants of one table."""

    variants: list[Variant]
    step_count: int  # per round


def build_config_workload(name: str) -> Workload:
    """Compare the config `name` with itself under different runtime settings."""
    if not ON_GPU:
        return Workload(
            [Variant("inkmae", {"config": name}), Variant("inkmae, fp32", {"config": name, "precision": "fp32"})], 20
        )
    variants = [
        Variant(
            "inkmae" + ", compiled" * compiled + ", CUDA graphs" * graphs,
            {"config": name, "compile": compiled, "fused_rope": compiled, "graphs": graphs},
        )
        for compiled, graphs in product([True, False] if name == "small" else [False], [True, False])
    ]
    return Workload(variants, 12 if name == "small" else 40)


def build_peer_workload(unit: str, batch_patches: int, peers: list[str], step_count: int) -> Workload:
    """Compare inkmae with `peers`. All use AdamW and the peers' architecture, except our default-decoder variant."""
    settings = {
        "batch_patches": batch_patches,
        "micro_patches": batch_patches,
        "encoder": ENCODER,
        "decoder": DECODER | {"kind": "self"},
        "mask.kind": "random",
        "render.layout": "words",
        "corpus.unit": unit,
        "corpus.max_patches": STRIP_PATCHES,
        "optim.kind": "adamw",
        "compile": ON_GPU,
        "fused_rope": ON_GPU,
    }
    variants = [Variant("inkmae" + ", compiled" * ON_GPU, settings)]
    if unit == "fill":
        variants.append(Variant(variants[0].name + ", default decoder", settings | {"decoder": DEFAULT_DECODER}))
    if ON_GPU:
        variants.append(Variant("inkmae", settings | {"compile": False, "fused_rope": False}))
    # On a GPU, eager attention is much slower than SDPA, and on strips it would not fit in memory.
    for peer, eager, compiled in product(peers, [False] if ON_GPU else [False, True], [False, True]):
        name = PEERS[peer] + ", eager attention" * eager + ", compiled" * compiled
        variants.append(Variant(name, settings | {"compile": compiled}, peer, eager))
    return Workload(variants, step_count)


WORKLOADS = {
    "tiny": build_config_workload("tiny"),
    "small": build_config_workload("small"),
    "sentences": build_peer_workload("lines", 12288 if ON_GPU else 3072, ["padded", "sorted"], 4),
    "strips": build_peer_workload("fill", (128 if ON_GPU else 4) * STRIP_PATCHES, ["vitmae"], 3 if ON_GPU else 2),
}


def measure_workload(workload: Workload, corpus: Path, round_count: int) -> list[list[Measurement]]:
    """Start one process for each variant, run their rounds in turn, and return the measurements of each."""
    context = get_context("spawn")
    warmup_lock = context.Lock()
    pipes = []
    for variant in workload.variants:
        pipe, worker_pipe = context.Pipe()
        arguments = variant, corpus, workload.step_count, warmup_lock, worker_pipe
        context.Process(target=serve_rounds, args=arguments).start()
        worker_pipe.close()
        pipes.append(pipe)
    measurements: list[list[Measurement]] = [[] for _ in pipes]
    try:
        for pipe in pipes:
            pipe.recv()  # the worker has warmed up
        for _, (pipe, rounds) in product(range(round_count), zip(pipes, measurements, strict=True)):
            pipe.send(True)
            rounds.append(pipe.recv())
    finally:
        for pipe in pipes:
            pipe.close()
    return measurements


def print_table(title: str, variants: list[Variant], measurements: list[list[Measurement]]) -> None:
    """Print each variant's throughput, utilization and memory, and the first variant's speedup over it."""
    print_header(title, "Patches/s", "Of peak FLOP/s", "Peak GB", f"Speedup of {variants[0].name}")
    seconds_per_patch = [[result.seconds / result.patches for result in rounds] for rounds in measurements]
    for variant, rounds, seconds in zip(variants, measurements, seconds_per_patch, strict=True):
        utilization = median(result.flops / result.seconds for result in rounds) / measure_peak_flops()
        gigabytes = rounds[-1].peak_memory_bytes / 1e9
        speedup = "" if variant is variants[0] else format_speedup(seconds_per_patch[0], seconds)
        print_row(variant.name, f"{1 / median(seconds):,.0f}", f"{utilization:.0%}", f"{gigabytes:.1f}", speedup)
    print(flush=True)


def main() -> None:
    parser = build_argument_parser(__doc__)
    default_workloads = [name for name in WORKLOADS if ON_GPU or name != "small"]
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=default_workloads)
    parser.add_argument("--variants", default="", help="run only the rows whose names match this regular expression")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_environment("transformers")
    for name in arguments.work:
        variants = [variant for variant in WORKLOADS[name].variants if re.search(arguments.variants, variant.name)]
        data = arguments.data
        lines = sample_sentences(data, 20_000) if name == "sentences" else read_paragraphs(data)[:8000]
        with TemporaryDirectory() as directory:
            corpus = Path(directory) / "corpus.txt"
            corpus.write_text("\n".join(lines), "utf-8")
            measurements = measure_workload(WORKLOADS[name]._replace(variants=variants), corpus, arguments.rounds)
        print_table(name, variants, measurements)


if __name__ == "__main__":
    main()
