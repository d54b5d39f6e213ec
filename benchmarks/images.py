"""Decoding and resizing of JPEG files into a batch, compared with torchvision, on one core."""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from torchvision import io, transforms
from torchvision.transforms import v2

from inkmae.data.images.config import SizingConfig
from inkmae.data.images.loader import ImageLoader

from support.common import print_header, print_row

ROUNDS = 7
IMAGE_SIZE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def write_jpegs(directory: Path, count: int, width: int, height: int) -> list[Path]:
    """Write JPEGs of multi-scale noise, which compresses about as well as a photograph, and return their paths."""
    rng = np.random.default_rng(0)
    layers = [rng.integers(0, 256, (height // cell, width // cell, 3), np.uint8) for cell in (1, 4, 16, 64)]
    upscaled = [Image.fromarray(layer).resize((width, height), Image.Resampling.BICUBIC) for layer in layers]
    pixels = np.average(list(map(np.asarray, upscaled)), axis=0, weights=(1, 2, 3, 4)).astype(np.uint8)
    paths = [directory / f"{width}-{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        Image.fromarray(np.roll(pixels, 37 * index, axis=1)).save(path, quality=90)
    return paths


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the CPU time of one call."""
    start = time.process_time()
    function()
    return time.process_time() - start


def compare_loaders(case: str, paths: list[Path]) -> None:
    """Print one row for each peer and output type. All loaders resize with the same filter.

    Training normalizes our patches on the device, so our loader is timed both with and without normalization.
    """
    loader = ImageLoader(SizingConfig("fixed", height=IMAGE_SIZE, width=IMAGE_SIZE), 16, 3)
    mean, std = (255 * torch.tensor(values).repeat(16 * 16) for values in (MEAN, STD))
    size, bicubic = (IMAGE_SIZE, IMAGE_SIZE), transforms.InterpolationMode.BICUBIC
    on_pillow = transforms.Compose(
        [transforms.Resize(size, bicubic), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    )
    on_tensors = v2.Compose([v2.Resize(size, bicubic), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])

    def load_patches() -> torch.Tensor:
        return torch.from_numpy(loader.load_patches([[path] for path in paths]).pixels)

    variants = {"uint8 patches": load_patches, "floats": lambda: load_patches().float().sub_(mean).div_(std)}
    peers = {
        "torchvision on Pillow": lambda: torch.stack([on_pillow(Image.open(path).convert("RGB")) for path in paths]),
        "torchvision v2 on tensors": lambda: torch.stack([on_tensors(io.decode_image(path, "RGB")) for path in paths]),
    }
    for peer_name, run_peer in peers.items():
        for output_name, run_ours in variants.items():
            _warmup, *rounds = [tuple(map(measure_cpu_seconds, (run_ours, run_peer))) for _ in range(ROUNDS + 1)]
            ratios = [peer_seconds / our_seconds for our_seconds, peer_seconds in rounds]
            times = (f"{1000 * median(seconds):.0f}" for seconds in zip(*rounds, strict=True))
            speedup = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print_row(f"{case}, to {output_name}", peer_name, *times, speedup)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="*", type=Path, help="also time up to 64 JPEGs from each of these")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", DeprecationWarning)  # from torchvision's decoder
    print_header("Case", "Peer", "Ours, ms", "Peer, ms", "Speedup: median (range)")
    with TemporaryDirectory() as directory:
        compare_loaders("64 JPEGs of 500x375", write_jpegs(Path(directory), 64, 500, 375))
        compare_loaders("8 JPEGs of 2000x1500", write_jpegs(Path(directory), 8, 2000, 1500))
    for directory in arguments.directories:
        paths = sorted(directory.rglob("*.jpg"))[:64]
        compare_loaders(f"{len(paths)} JPEGs from {directory.name}", paths)


if __name__ == "__main__":
    main()
