"""The training loop of pretraining and of every fine-tuning task."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

from ..data.batch import move_to_device
from ..inference import checkpoints
from ..util.errors import UserError, require
from ..util.seeds import hash_seeds
from ..util.tensors import load_weights
from . import run_directory
from .callbacks import Callback
from .compilation import choose_compile_options
from .config import TrainConfig
from .distributed.context import DistributedContext
from .distributed.parallel import ParallelModel, checksum_frozen_weights
from .identity import collect_identity
from .loader import PackedLoader, StepBatch
from .metrics import MetricsAccumulator
from .metrics_logger import MetricsLogger
from .optim.muon import Muon
from .optim.schedule import fast_forward_scheduler, step_scheduler
from .optim.step import CudaGraphStepper, OptimizerStepper, describe_optimizer, pack_tensors, unpack_tensors
from .randomness import preserve_torch_state, seed_torch
from .run import Run
from .signals import RunInterrupted, catch_stop_signals, report_memory_errors
from .state import TrainState

log = logging.getLogger("inkmae")

MAX_DIVERGED_STEPS_AT_END = 3
"""A run that ends or is stopped after this many diverged steps is neither evaluated nor saved."""


class SynchronizedStep(NamedTuple):
    """A step's batch, with the metadata that all ranks share."""

    batch: StepBatch
    term_counts: dict[str, float]  # of each loss, over all ranks
    stop_requested: bool  # on any rank
    seconds: float  # of training so far, by rank 0's clock


class Trainer:
    """Trains a model on any number of ranks, with checkpoints, logging and exact resuming.

    Args:
        config: The run's directory, length and runtime settings.
        model: Any module with two methods that return a dictionary by loss name. `losses(batch)` returns each loss,
            summed over its terms. `counts(batch)` returns the number of terms, and is called on the host before the
            batch runs. Each loss is divided by its count over the whole step, on all ranks, and multiplied by its entry
            in the optional attribute `loss_weights`. An optional `flops(batch)` enables the utilization metric.
        optimizer: Any torch optimizer that needs no closure.
        loader: Provides the batches.
        callbacks: Are called in this order.
        scheduler: Any torch scheduler, which replaces the schedule of `config.optim`. It advances after each step.
            `ReduceLROnPlateau` advances after each evaluation, on the held-out loss or else the training loss.
    """

    def __init__(
        self,
        config: TrainConfig,
        model: Any,
        optimizer: torch.optim.Optimizer,
        loader: PackedLoader,
        callbacks: Sequence[Callback] = (),
        scheduler: LRScheduler | None = None,
    ) -> None:
        require(config.steps or config.minutes, "the run has no length. Pass --steps N or --minutes M.")
        require(config.output, "the run has no output directory. Pass --output DIR.")
        config.check_model(model)
        self.config = config
        self.model = model
        self.optimizer = optimizer
        self.loader = loader
        self.callbacks = callbacks
        self.scheduler = scheduler
        self.directory = config.output_directory
        self.context = DistributedContext(config)
        self.loss_weights = dict(getattr(model, "loss_weights", {}))
        self.frozen_checksums = checksum_frozen_weights(model)
        identity = loader.identity | collect_identity(config, model, loader.collator, optimizer, scheduler, callbacks)
        self.state = TrainState(loader.fingerprint, self.loss_weights, identity)
        self.logger: MetricsLogger | None = None
        self.is_finished = False

    @property
    def callback_state(self) -> dict[str, Any]:
        """A dictionary of JSON values for callbacks, which checkpoints keep."""
        return self.state.callbacks

    @property
    def trained_model(self) -> Any:
        """The module that the optimizer updates: `model` itself, or under `--shard` its sharded copy."""
        return self.parallel_model.trained_model

    def fit(self) -> Run:
        """Train to the end, resuming from the last checkpoint in the output directory if there is one.

        Raises:
            SystemExit: With status 0, after a stop signal, once the checkpoint is saved.
        """
        context = self.context
        with context.abort_all_ranks_on_error(), preserve_torch_state(), ExitStack() as stack:
            for rank, state in enumerate(states := context.all_gather(self.state)):
                differences = " and ".join(state.find_differences(states[0]))
                require(not differences, f"ranks 0 and {rank} differ in their {differences}. Give all ranks the same.")
            stack.enter_context(run_directory.claim_directory(self.config, context))
            self.prepare_training(self.load_checkpoint())
            context.run_on_main(lambda: run_directory.record_run(self.config, self.is_finished))
            if self.is_finished:
                with self.parallel_model.unshard_for_evaluation():
                    context.run_on_main(self.run_save_callbacks)
            else:
                self.run_training()
            if not self.is_finished:
                log.info("Stopped at step %d. The same command resumes.", self.state.step)
                raise RunInterrupted
            with self.parallel_model.unshard_for_evaluation():
                metrics = merge_results(callback.on_finish(self) for callback in self.callbacks)
            return Run(self.config, metrics, self.directory / "model")

    def load_checkpoint(self) -> checkpoints.Checkpoint | None:
        """Load the state, weights and callback states of the latest checkpoint, and return it if there is one."""
        directory = self.directory / "checkpoints"
        path = self.context.run_on_main(lambda: checkpoints.find_latest_checkpoint(directory, rename_damaged=True))
        if path is None:
            return None
        checkpoint = checkpoints.read_checkpoint(path)
        state = TrainState(**checkpoint.state)
        state.check_resumable(self.state, self.config, describe_optimizer(self.optimizer))
        state.identity = self.state.identity | state.identity
        self.state = state
        frozen = {name: value for name, value in self.model.state_dict().items() if name in self.frozen_checksums}
        load_weights(self.model, frozen | checkpoint.weights, path)
        for name, callback in name_callbacks(self.callbacks).items():
            if packed := state.callback_state_dicts.get(name):
                callback.load_state_dict(unpack_tensors(packed, checkpoint.optimizer.__getitem__))
        self.is_finished = self.should_finish()
        log.info("%s at step %d.", "The run has finished" if self.is_finished else "Resuming", state.step)
        return checkpoint

    def prepare_training(self, checkpoint: checkpoints.Checkpoint | None = None) -> None:
        """Move and wrap the model, and bring the optimizer, scheduler and loss scaler to the run's position."""
        context, state = self.context, self.state
        remaining_steps = self.config.steps and self.config.steps - state.step
        options = choose_compile_options(
            context.config, self.model, context.device, context.world_size, self.loader.batch_patches, remaining_steps
        )
        can_capture = options.graphs and isinstance(self.optimizer, Muon) and not self.scheduler
        stepper_class = CudaGraphStepper if can_capture else OptimizerStepper
        self.stepper = stepper_class(self.optimizer, self.model, self.config.optim.clip)
        self.parallel_model = ParallelModel(self.model, context, options)
        self.stepper.bind_parameters(self.trained_model)
        self.scaler = torch.amp.GradScaler(context.device.type, 2.0**10, enabled=context.dtype == torch.float16)
        if checkpoint:
            self.stepper.import_state(checkpoint.optimizer, state.optimizer)
            fast_forward_scheduler(self.scheduler, state.step, state.evaluation_losses)
        if state.scaler:
            self.scaler.load_state_dict(state.scaler)
        self.metrics = MetricsAccumulator(context, state.meter, getattr(self.model, "flops", None))

    def should_finish(self) -> bool:
        """Return whether the run has reached its length, or a callback ends it."""
        votes = [callback.should_stop(self) for callback in self.callbacks]
        return any(votes) or self.config.get_progress(self.state.step, self.state.seconds) >= 1

    def run_training(self) -> None:
        """Open the logs, the loader and the signal handlers, and run steps until the run finishes or is stopped."""
        context, state = self.context, self.state
        log.info("Training %s.", self.parallel_model.format_summary())
        with ExitStack() as stack:
            if context.is_main:
                self.logger = stack.enter_context(closing(MetricsLogger(context, state.step + 1 if state.step else 0)))
            stop_event = stack.enter_context(catch_stop_signals())
            stack.enter_context(report_memory_errors(context.micro_patches))
            if self.config.starts_trained and not state.step:
                self.log_metrics(self.run_evaluation())
            batches = stack.enter_context(closing(self.loader.iterate_steps(state.cursor, context)))
            progress = self.config.get_progress(state.step, state.seconds)
            bar = stack.enter_context(create_progress_bar(progress, context.is_main))
            self.last_save_seconds = state.seconds
            self.metrics.reset_throughput()
            for step in self.synchronize_step_metadata(batches, stop_event):
                self.run_iteration(step, bar)
                if self.is_finished or step.stop_requested:
                    break

    def synchronize_step_metadata(
        self, batches: Iterator[StepBatch], stop_event: threading.Event
    ) -> Iterator[SynchronizedStep]:
        """Yield each batch with its metadata, whose all-reduce overlaps with the previous step."""
        start_time = time.perf_counter() - self.state.seconds

        def start_all_reduce() -> Callable[[], SynchronizedStep]:
            with self.metrics.time_data_wait():
                batch = next(batches)
            counts = [self.model.counts(micro_batch) for micro_batch in batch.micro_batches]
            names = sorted(counts[0])
            totals = [sum(c[name] * valid for c, valid in zip(counts, batch.is_valid, strict=True)) for name in names]
            seconds = time.perf_counter() - start_time if self.context.is_main else 0
            wait_for_sums = self.context.start_all_reduce_sum([stop_event.is_set(), seconds, *totals])

            def finish_all_reduce() -> SynchronizedStep:
                stop_count, seconds, *totals = wait_for_sums()
                return SynchronizedStep(batch, dict(zip(names, totals, strict=True)), stop_count > 0, seconds)

            return finish_all_reduce

        pending = start_all_reduce()
        while True:
            current, pending = pending, start_all_reduce()
            yield current()

    def run_iteration(self, step: SynchronizedStep, bar: tqdm) -> None:
        """Take one optimizer step, then evaluate, log and save as far as each is due."""
        config, state, metrics = self.config, self.state, self.metrics
        progress_before = config.get_progress(state.step, state.seconds)
        progress = config.get_progress(state.step + 1, step.seconds)
        scheduled = config.optim.get_lr_multiplier(state.step + 1, progress_before, progress)
        multiplier = None if self.scheduler else scheduled
        self.train_step(step.batch, step.term_counts, multiplier)
        state.step += 1
        state.seconds = step.seconds
        state.cursor = step.batch.cursor
        for callback in self.callbacks:
            callback.on_step_end(self)

        has_passed_tenth = int(progress_before * 10 + 1e-9) < int(progress * 10 + 1e-9)
        should_evaluate = progress >= 1 or (self.is_due(config.eval_every) if config.eval_every else has_passed_tenth)
        evaluation_loss = None
        if should_evaluate or self.is_due(config.log_every):
            values = metrics.flush_metrics() | {"lr": self.stepper.get_max_lr(multiplier)}
            if should_evaluate and metrics.diverged_step_count < MAX_DIVERGED_STEPS_AT_END:
                values |= self.run_evaluation()
                evaluation_loss = values.get("held_out_loss", values["loss"])
                state.evaluation_losses += [evaluation_loss] if self.scheduler else []
            self.log_metrics(values)
            throughput = f"{values['patches_per_second']:,.0f} patches/s"
            bar.set_postfix_str(f"step {state.step}, loss {values['loss']:.3f}, {throughput}", refresh=False)
        step_scheduler(self.scheduler, evaluation_loss)

        self.is_finished = self.should_finish()
        is_last = self.is_finished or step.stop_requested
        is_save_overdue = state.seconds - self.last_save_seconds >= 60 * config.save_minutes
        should_save = is_last or is_save_overdue or self.is_due(config.save_every)
        if should_save:
            metrics.read_pending()
        self.check_divergence(is_last)
        if should_save and (is_last or not metrics.diverged_step_count):  # keep the last healthy checkpoints
            self.save_checkpoint()
        bar.update(min(progress, 1) - bar.n)

    def is_due(self, interval: int | None) -> bool:
        """Return whether the current step is a multiple of `interval`."""
        return interval is not None and self.state.step % interval == 0

    def train_step(self, batch: StepBatch, term_counts: dict[str, float], lr_multiplier: float | None) -> None:
        """Run the forward and backward passes of this rank's micro-batches, and step the optimizer."""
        context = self.context
        # This serves dropout and the like in a user's module. inkmae's own randomness follows from the samples' seeds.
        seed_torch(int(hash_seeds(self.config.seed, self.state.step, context.rank)[0]), context.device)
        for callback in self.callbacks:
            callback.on_step_begin(self)
        results = []
        for index, (micro_batch, is_valid) in enumerate(zip(batch.micro_batches, batch.is_valid, strict=True)):
            with self.parallel_model.sync_gradients(index == len(batch.micro_batches) - 1):
                with context.autocast():
                    losses = self.parallel_model.compute_losses(move_to_device(micro_batch, context.device))
                if losses.keys() != term_counts.keys():
                    raise UserError(f"the model has the losses {sorted(losses)}, but counts for {list(term_counts)}.")
                counts = self.model.counts(micro_batch)
                means = {
                    name: losses[name] * (1 / total if is_valid and counts[name] else 0.0)
                    for name, total in term_counts.items()
                }
                loss: Any = sum(self.loss_weights.get(name, 1.0) * mean for name, mean in means.items())
                self.scaler.scale(loss * context.world_size).backward()  # DDP and FSDP2 average over the ranks
            results.append(torch.stack([loss, *means.values()]).detach().float())
            if is_valid:
                self.metrics.record_flops(micro_batch)
        self.scaler.unscale_(self.optimizer)
        grad_norm = self.stepper.step(lr_multiplier)
        self.trained_model.zero_grad()
        self.scaler.update()
        self.metrics.record_step(list(term_counts), sum(results[1:], results[0]), grad_norm, batch.patch_count)

    def run_evaluation(self) -> dict[str, Any]:
        """Return the merged results of the callbacks' `on_evaluate`."""
        with self.parallel_model.unshard_for_evaluation():
            values = merge_results(callback.on_evaluate(self) for callback in self.callbacks)
        self.context.barrier()  # here the other ranks can wait for rank 0 without NCCL's timeout
        self.metrics.reset_throughput()
        return values

    def log_metrics(self, values: dict[str, Any]) -> None:
        """Log `values` at the current step, on rank 0."""
        if self.logger:
            self.logger.log_metrics(self.state.step, values)

    def check_divergence(self, is_last: bool) -> None:
        """Raise a `UserError` if too many consecutive steps have diverged."""
        count, limit = self.metrics.diverged_step_count, self.config.max_diverged_steps
        if count >= (min(limit, MAX_DIVERGED_STEPS_AT_END) if is_last else limit):
            saved = checkpoints.list_checkpoints(self.directory / "checkpoints")
            hint = f"The last good checkpoint is {saved[-1]}. " if saved else ""
            raise UserError(
                f"the run diverged: in the {count} steps up to {self.state.step}, the loss or gradient was not finite, "
                f"or the loss spiked (see --loss_spike_factor). {hint}Lower --optim.lr, with another --output."
            )

    def save_checkpoint(self) -> None:
        """Write a checkpoint of the current step, and call the callbacks' `on_save`."""
        state = self.state
        self.last_save_seconds = state.seconds
        state.scaler = self.scaler.state_dict()
        tensors, state.optimizer = self.stepper.export_state()
        callback_states = {name: callback.state_dict() for name, callback in name_callbacks(self.callbacks).items()}
        state.callback_state_dicts = pack_tensors(callback_states, "callbacks", tensors)

        def write_files() -> None:
            if self.logger:
                self.logger.flush()
            unchanged = dict(checksum_frozen_weights(self.model).items() & self.frozen_checksums.items())
            weights = {name: value for name, value in self.model.state_dict().items() if name not in unchanged}
            checkpoint = checkpoints.Checkpoint(weights, tensors, asdict(state))
            checkpoints.write_checkpoint(self.directory / "checkpoints", state.step, checkpoint, self.config.keep)
            self.run_save_callbacks()

        with self.parallel_model.unshard_for_evaluation():
            self.context.run_on_main(write_files)

    def run_save_callbacks(self) -> None:
        """Call each callback's `on_save`."""
        for callback in self.callbacks:
            callback.on_save(self)


def name_callbacks(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Return the callbacks by their class name and their index among those of that class."""
    names = [type(callback).__name__ for callback in callbacks]
    return {f"{name}.{names[:index].count(name)}": callbacks[index] for index, name in enumerate(names)}


def merge_results(results: Iterable[dict[str, Any] | None]) -> dict[str, Any]:
    """Merge the callbacks' dictionaries into one, treating None as empty."""
    return {name: value for result in results for name, value in (result or {}).items()}


def create_progress_bar(progress: float, is_visible: bool) -> tqdm:
    """Return a progress bar from 0 to 1 that starts at `progress`."""
    layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    return tqdm(total=1.0, initial=progress, bar_format=layout, disable=not is_visible, mininterval=1, smoothing=0.05)
