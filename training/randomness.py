"""Seeding torch for a run, without affecting the caller's random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Enable gradients within this context, and restore the caller's grad mode and random generators after it."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices, device_type="cuda"), torch.inference_mode(False), torch.enable_grad():
        yield


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the default generators of the CPU and of `device`. `torch.manual_seed` is too slow for every step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
