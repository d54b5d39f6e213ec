"""The worker process of pretraining.py, which builds one variant and runs timed rounds of steps on request."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import inkmae
from inkmae.data.batch import move_to_device
from inkmae.data.sampler import SampleIndices, split_by_token_budget
from inkmae.training.pretraining.config import PretrainConfig
from inkmae.util import hardware

from .peers import PaddedBatch, PaddedMae, build_vit_mae, use_eager_attention
from .timing import DEVICE, ON_GPU, autocast


class Variant(NamedTuple):
    """One row of the benchmark: inkmae with some settings, or a peer of the same size."""

    name: str
    settings: dict[str, Any]  # for `inkmae.pretrain_config`; a peer takes its sizes and `compile` from them
    peer: str | None = None  # vitmae, padded or sorted
    eager_attention: bool = False


class Measurement(NamedTuple):
    """The totals of one timed round."""

    seconds: float
    patches: int
    flops: float  # excluding padding
    peak_memory_bytes: int


StepFunction = Callable[[], tuple[int, float]]
"""Runs one optimizer step, and returns its patch count and FLOPs."""


def build_step(variant: Variant, corpus: Path, step_count: int) -> StepFunction:
    """Build the model and the data of `variant`, and return its step function."""
    config = inkmae.pretrain_config(data=[corpus], output=mkdtemp(dir=corpus.parent), **variant.settings)
    loader = inkmae.PackedLoader(inkmae.open_sources(config), inkmae.MaskingCollator(config.mask), config)
    model = inkmae.MaskedAutoencoder(inkmae.Encoder(config.encoder), config.decoder)
    if variant.peer:
        return build_peer_step(variant, config, loader, model, step_count)
    return build_our_step(config, loader, model, step_count)


def build_our_step(
    config: PretrainConfig, loader: inkmae.PackedLoader, model: inkmae.MaskedAutoencoder, step_count: int
) -> StepFunction:
    """Use the trainer's loader and step. Every round loads the same samples, and renders them again."""
    steps = list(islice(loader.sampler.iter_steps([0], loader.batch_patches), step_count))
    loader.sampler.iter_steps = lambda *_: cycle(steps)
    trainer = inkmae.Trainer(config, model, inkmae.build_optimizer(model, config), loader)
    trainer.prepare_training()
    steps = trainer.synchronize_step_metadata(loader.iterate_steps([], trainer.context), threading.Event())

    def run_step() -> tuple[int, float]:
        batch, term_counts, *_ = next(steps)
        flops_before = trainer.metrics.flops
        trainer.train_step(batch, term_counts, 0.1)
        return batch.patch_count, trainer.metrics.flops - flops_before

    return run_step


def draw_peer_batches(loader: inkmae.PackedLoader, step_count: int, by_length: bool) -> Iterator[SampleIndices]:
    """Return our own batches, or if `by_length`, equal-budget batches from all quantiles of a length-sorted pool."""
    budget = loader.batch_patches
    if not by_length:
        return (indices for indices, _ in islice(loader.sampler.iter_steps([0], budget), step_count))
    pool = loader.sampler.peek_samples(np.zeros(1, np.int64), 2 * budget)
    pool = pool.take(pool.lengths.argsort())
    batches = split_by_token_budget(pool.lengths, budget)
    return (pool.take(batches[int((index + 0.5) / step_count * len(batches))]) for index in range(step_count))


def build_peer_step(
    variant: Variant,
    config: PretrainConfig,
    loader: inkmae.PackedLoader,
    reference_model: inkmae.MaskedAutoencoder,
    step_count: int,
) -> StepFunction:
    """Use forward, backward, clipping and fused AdamW on precomputed tensors. `reference_model` only counts FLOPs."""
    max_patches = config.corpus.max_patches
    if variant.peer == "vitmae":  # every strip is full
        model: nn.Module = build_vit_mae(config.encoder, config.decoder, max_patches, variant.eager_attention)
        batch_size = loader.batch_patches // max_patches
        lengths = np.full(batch_size, max_patches)
        flops = reference_model.encoder.count_flops(lengths * 3 // 4) + reference_model.decoder.count_flops(lengths)
        device_batches = [
            (torch.randn(batch_size, 1, *model.config.image_size, device=DEVICE), batch_size * max_patches, flops)
        ]
    else:
        model = use_eager_attention(PaddedMae(config.encoder, config.decoder, max_patches), variant.eager_attention)
        batch_indices = draw_peer_batches(loader, step_count, by_length=variant.peer == "sorted")
        batches = [loader.collator.collate(loader.sampler.sources, indices) for indices in batch_indices]
        device_batches = [
            (
                move_to_device(PaddedBatch.from_masked_batch(batch), DEVICE),
                len(batch.coords),
                reference_model.flops(batch),
            )
            for batch in batches
        ]
    for block in model.to(DEVICE).train().modules():
        if config.compile and type(block).__name__.endswith(("Block", "Layer")):
            block.compile(dynamic=variant.peer != "vitmae")
    hardware.keep_freed_memory()  # as our trainer does
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batch_cycle = cycle(device_batches)

    def run_step() -> tuple[int, float]:
        batch, patches, flops = next(batch_cycle)
        with autocast():
            output = model(batch)
        (output if isinstance(output, Tensor) else output.loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return patches, flops

    return run_step


def serve_rounds(variant: Variant, corpus: Path, step_count: int, warmup_lock: Any, pipe: Connection) -> None:
    """Warm up while holding `warmup_lock`, then send one `Measurement` for each request on `pipe`."""
    if ON_GPU and variant.settings.get("compile"):
        # All workers compile concurrently, on shallow models that fit into GPU memory together.
        shallow = variant._replace(settings=variant.settings | {"encoder.depth": 1, "decoder.depth": 2, "workers": 0})
        run_round(build_step(shallow, corpus, step_count), 2)
    run_step = build_step(variant, corpus, step_count)
    with warmup_lock:
        run_round(run_step, step_count)
    pipe.send("ready")
    with suppress(EOFError):  # the parent has closed the pipe
        while pipe.recv():
            pipe.send(run_round(run_step, step_count))


def run_round(run_step: StepFunction, step_count: int) -> Measurement:
    """Time `step_count` steps. GPU memory is released afterward, for the other workers."""
    if ON_GPU:  # an untimed repetition, which reallocates the memory
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(step_count):
            run_step()
    hardware.synchronize(DEVICE)
    start = time.perf_counter()
    patches, flops = zip(*(run_step() for _ in range(step_count)), strict=True)
    hardware.synchronize(DEVICE)
    measurement = Measurement(time.perf_counter() - start, sum(patches), sum(flops), hardware.get_peak_memory(DEVICE))
    if ON_GPU:
        torch.cuda.empty_cache()
    return measurement
