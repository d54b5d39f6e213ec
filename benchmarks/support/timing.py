"""The device, the precision and the timing loop of the model benchmarks."""

import platform
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.metadata import version
from statistics import median
from typing import Any

import torch

from inkmae.util import hardware

DEVICE = hardware.resolve_device()
DTYPE = hardware.resolve_dtype("auto", DEVICE)
ON_GPU = DEVICE.type == "cuda"


def autocast() -> torch.autocast:
    """Return the autocast context for `DEVICE` and `DTYPE`."""
    return hardware.autocast(DEVICE, DTYPE)


@cache
def measure_peak_flops() -> float:
    """Return the best matmul FLOP/s of several measurements, since the first may run all threads on one core."""
    return max(hardware.measure_matmul_flops.__wrapped__(DEVICE, DTYPE) for _ in range(20))


def print_environment(*packages: str) -> None:
    """Print the hardware, the precision, and the versions of torch, timm and `packages`."""
    name = torch.cuda.get_device_name() if ON_GPU else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "timm", *packages))
    print(f"{name}; {DTYPE}; matmul at {measure_peak_flops() / 1e9:,.0f} GFLOP/s; {versions}\n", flush=True)


def time_interleaved[Key](runners: Mapping[Key, Callable[[Any], object]], inputs: Sequence[Any]) -> dict[Key, list]:
    """Return each runner's seconds on each of `inputs`. Runners alternate, and warm up once on every new input."""
    seconds = {name: [] for name in runners}
    for index, round_input in enumerate(inputs):
        for name, runner in runners.items():
            if index == 0 or round_input is not inputs[index - 1]:
                runner(round_input)
            hardware.synchronize(DEVICE)
            start = time.perf_counter()
            runner(round_input)
            hardware.synchronize(DEVICE)
            seconds[name].append(time.perf_counter() - start)
    return seconds


def format_speedup(our_seconds: Sequence[float], peer_seconds: Sequence[float]) -> str:
    """Format the ratio of the median times, followed by the 10th and 90th percentiles of the per-round ratios."""
    ratios = sorted(peer / ours for ours, peer in zip(our_seconds, peer_seconds, strict=True))
    trimmed = len(ratios) // 10
    return f"{median(peer_seconds) / median(our_seconds):.2f}x ({ratios[trimmed]:.2f} to {ratios[-1 - trimmed]:.2f})"
