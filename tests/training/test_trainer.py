"""The trainer with objects that are not the recipe's."""

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import inkmae
from inkmae import UserError
from inkmae.configs import read_recipe
from inkmae.data.patches import Source
from inkmae.data.sampler import assign_micro_batches
from inkmae.training.config import TrainConfig
from inkmae.training.distributed.context import DEFAULT_MICRO_PATCHES, DistributedContext
from inkmae.training.optim.config import OptimConfig

import helpers
from helpers import MICRO_CONFIG, assert_same, load_last_weights, make_sentences, read_log


class NumberSamples:
    """Samples and collator in one: sample i is i + 1 copies of a number."""

    fingerprint = "numbers"

    def __len__(self):
        return 4

    def count_patches(self, ids, keys):
        return ids + 1

    def collate(self, sources, draw):
        return [torch.full([index + 1, 2], index + 1.0) for index in draw.indices.tolist()]


class ToyModel(nn.Module):
    """No encoder: a loss for each row, one for each sample, and a frozen teacher."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.student = nn.Linear(2, 2)
        self.teacher = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).requires_grad_(False)
        self.loss_weights = {"samples": 0.5}

    def counts(self, batch):
        return {"rows": sum(map(len, batch)), "samples": len(batch)}

    def losses(self, batch):
        assert self.student.training and not self.teacher[1].training
        rows = torch.cat(batch)
        first_rows = torch.stack([sample[0] for sample in batch])
        return {
            "rows": (self.student(rows) - self.teacher(rows)).square().sum(),
            "samples": self.student(first_rows).sum(),
        }

    def flops(self, batch):
        raise AttributeError("a changed block")


def fit_toy_model(directory, make_optimizer, model=None, callbacks=(), make_scheduler=lambda _: None, **settings):
    optim = OptimConfig(warmup=0, decay=0, clip=1e9)
    settings = {"steps": 1, "batch_patches": 10, "log_every": 1, "precision": "fp32", "optim": optim} | settings
    config, model = TrainConfig(output=str(directory), **settings), model or ToyModel()
    loader = inkmae.PackedLoader([Source("numbers", NumberSamples(), NumberSamples())], NumberSamples(), config)
    optimizer = make_optimizer(model.student.parameters())
    inkmae.Trainer(config, model, optimizer, loader, callbacks, make_scheduler(optimizer)).fit()
    return model


@pytest.mark.parametrize("micro_patches", [10, 4])
def test_each_loss_is_divided_by_its_own_count_weighted_and_logged(tmp_path, micro_patches):
    expected = ToyModel()
    expected.teacher.eval()
    sums = expected.losses([torch.full([n, 2], float(n)) for n in (1, 2, 3, 4)])
    loss = sums["rows"] / 10 + 0.5 * sums["samples"] / 4
    loss.backward()
    model = fit_toy_model(tmp_path, lambda weights: torch.optim.SGD(weights, 0.1), micro_patches=micro_patches)
    assert_same(model.student.weight, expected.student.weight - 0.1 * expected.student.weight.grad)
    (line,) = read_log(tmp_path)
    logged = line["loss"], line["loss/rows"], line["loss/samples"]
    assert logged == pytest.approx((loss.item(), sums["rows"].item() / 10, sums["samples"].item() / 4), rel=1e-5)
    assert "flop_utilisation" not in line
    assert load_last_weights(tmp_path).keys() == {"student.weight", "student.bias"}


@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "NAdam", "RMSprop", "Adafactor"])
def test_any_torch_optimizer_resumes_exactly(tmp_path, name):
    def make(weights):
        return getattr(torch.optim, name)(weights, lr=0.01)

    uninterrupted = fit_toy_model(tmp_path / "uninterrupted", make, steps=6)
    fit_toy_model(tmp_path / "resumed", make, steps=3)
    assert_same(fit_toy_model(tmp_path / "resumed", make, steps=6).state_dict(), uninterrupted.state_dict(), 0)


def test_resume_rejects_changed_optimizer_or_loss_weights(tmp_path):
    fit_toy_model(tmp_path, torch.optim.AdamW)
    with pytest.raises(UserError, match=r"begun with AdamW.*not SGD"):
        fit_toy_model(tmp_path, torch.optim.SGD, steps=2)
    with pytest.raises(UserError, match=r"not AdamW\(initial_lr=0\.5"):
        fit_toy_model(tmp_path, lambda weights: torch.optim.AdamW(weights, 0.5), steps=2)
    other = ToyModel()
    other.loss_weights = {"samples": 2.0}
    with pytest.raises(UserError, match="other losses"):
        fit_toy_model(tmp_path, torch.optim.AdamW, other, steps=2)


SCHEDULERS = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6),
    "multi-step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.ExponentialLR(optimizer, 0.7)], [2]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_any_torch_scheduler_matches_plain_loop_and_resumes_exactly(tmp_path, name):
    settings = {"make_scheduler": SCHEDULERS[name], "eval_every": 1}
    uninterrupted = fit_toy_model(tmp_path / "uninterrupted", torch.optim.AdamW, steps=6, **settings)
    fit_toy_model(tmp_path / "resumed", torch.optim.AdamW, steps=3, **settings)
    resumed = fit_toy_model(tmp_path / "resumed", torch.optim.AdamW, steps=6, **settings)
    assert_same(resumed.state_dict(), uninterrupted.state_dict(), 0)
    optimizer = torch.optim.AdamW(ToyModel().parameters())
    scheduler = SCHEDULERS[name](optimizer)
    lines = read_log(tmp_path / "resumed")
    for line in lines:
        assert line["lr"] == optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step(*[line["loss"]] * (name == "plateau"))
    assert len({line["lr"] for line in lines}) > 1


def test_resume_rejects_changed_scheduler(tmp_path):
    fit_toy_model(tmp_path, torch.optim.AdamW, make_scheduler=lambda optimizer: lr_scheduler.StepLR(optimizer, 2))
    for make_scheduler in (lambda optimizer: lr_scheduler.StepLR(optimizer, 3), lambda _: None):
        with pytest.raises(UserError, match="other scheduler"):
            fit_toy_model(tmp_path, torch.optim.AdamW, make_scheduler=make_scheduler)


def test_step_hooks_surround_each_step_and_their_tensors_resume(tmp_path):
    class DisplacementTracker(inkmae.Callback):
        total = torch.zeros(2, 2)

        def on_step_begin(self, trainer):
            self.before = trainer.trained_model.student.weight.detach().clone()

        def on_step_end(self, trainer):
            self.total = self.total + trainer.trained_model.student.weight.detach() - self.before

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    fit_toy_model(tmp_path, torch.optim.AdamW, callbacks=[DisplacementTracker()], steps=3)
    model = fit_toy_model(tmp_path, torch.optim.AdamW, callbacks=[tracker := DisplacementTracker()], steps=6)
    assert_same(tracker.total, model.student.weight.detach() - ToyModel().student.weight.detach(), 1e-6)


def test_divergence_limits_are_settings(tmp_path):
    def make_optimizer(weights):
        return torch.optim.SGD(weights, 0.2)  # the loss grows by a constant factor in each step

    with pytest.raises(UserError, match="diverged: in the 2 steps"):
        fit_toy_model(tmp_path / "strict", make_optimizer, steps=8, max_diverged_steps=2)
    fit_toy_model(tmp_path / "lenient", make_optimizer, steps=8, loss_spike_factor=1e30)
    assert read_log(tmp_path / "lenient")[-1]["loss"] > 100 * read_log(tmp_path / "lenient")[0]["loss"]


def test_resumed_optimizer_state_is_not_mapped_from_the_checkpoint(tmp_path):
    mapped_paths = []

    class MemoryMapInspector(inkmae.Callback):
        def on_save(self, trainer):
            mapped_paths.extend(region.path for region in psutil.Process().memory_maps())

    if not hasattr(psutil.Process, "memory_maps"):
        pytest.skip("this platform does not list memory maps")
    for steps in (1, 2):
        fit_toy_model(tmp_path, torch.optim.AdamW, callbacks=[MemoryMapInspector()], steps=steps)
    assert mapped_paths and not [path for path in mapped_paths if str(tmp_path) in path]


class MovingAverageModel(ToyModel):
    """Its teacher follows the student, and the student has dropout."""

    def losses(self, batch):
        with torch.no_grad():
            self.teacher[0].weight.lerp_(self.student.weight, 0.5)
        return super().losses([nn.functional.dropout(sample) for sample in batch])


def test_dropout_and_a_moving_average_resume_exactly(tmp_path):
    uninterrupted = fit_toy_model(tmp_path / "uninterrupted", torch.optim.AdamW, MovingAverageModel(), steps=6)
    fit_toy_model(tmp_path / "resumed", torch.optim.AdamW, MovingAverageModel(), steps=3)
    assert_same(
        fit_toy_model(tmp_path / "resumed", torch.optim.AdamW, MovingAverageModel(), steps=6).state_dict(),
        uninterrupted.state_dict(),
        0,
    )


def test_loss_without_count_is_rejected(tmp_path):
    model = ToyModel()
    model.counts = lambda batch: {"rows": 1}
    with pytest.raises(UserError, match=r"counts for \['rows'\]"):
        fit_toy_model(tmp_path, torch.optim.AdamW, model)


def test_should_stop_is_called_once_per_step_and_callback_state_resumes(tmp_path):
    class Stopper(inkmae.Callback):
        def should_stop(self, trainer):
            trainer.callback_state.setdefault("asked", []).append(np.int64(trainer.state.step))
            return trainer.state.step >= 3

        def on_evaluate(self, trainer):
            pass

        def on_finish(self, trainer):
            results.append(trainer.callback_state["asked"])

    results = []
    for _ in range(2):
        fit_toy_model(tmp_path, torch.optim.AdamW, callbacks=[Stopper()], steps=9)
    assert results == [[1, 2, 3], [1, 2, 3, 3]]


def test_a_mask_function_sees_one_sample_and_always_leaves_a_patch_visible():
    images = helpers.make_images([(16, 48), (32, 32)])
    batch = inkmae.MaskingCollator(lambda sample, _: np.arange(len(sample.patches)) < sample.grid[0])(images)
    assert batch.masked_index.tolist() == [0, 3, 4]
    assert_same(inkmae.unmask(batch).patches, helpers.make_batch(images).patches, 0)
    batch = inkmae.MaskingCollator(lambda sample, _: np.ones(sample.grid, bool))(images)
    assert batch.visible.segments.lengths.tolist() == [1, 1]
    with pytest.raises(UserError, match="one bool for each of the 3 patches"):
        inkmae.MaskingCollator(lambda *_: [0, 2])(images)


@pytest.mark.parametrize(("name", "world_size"), [("small", 1), ("base", 8), ("large", 64)])
@pytest.mark.parametrize("shortest", [20, 500])
def test_gpu_configs_need_one_micro_batch_per_step(name, world_size, shortest):
    lengths = np.random.default_rng(0).integers(shortest, 513, 10_000)
    lengths = lengths[lengths.cumsum() <= read_recipe(name)["batch_patches"]]
    assert {len(passes) for passes in assign_micro_batches(lengths, world_size, DEFAULT_MICRO_PATCHES["cuda"])} == {1}


def test_available_cores_are_divided_among_ranks(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 128)
    context = DistributedContext(TrainConfig())
    assert context.count_available_cores() == 4
    monkeypatch.setattr(context, "all_gather", lambda cores: [cores, cores, [("another host", 0)]])
    assert context.count_available_cores() == 2


def test_auto_device_prefers_cpu_to_mps(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert [DistributedContext(TrainConfig(device=name)).device.type for name in ("auto", "mps")] == ["cpu", "mps"]
    with pytest.raises(UserError, match="no cuda device"):
        DistributedContext(TrainConfig(device="cuda"))


def test_each_seed_has_one_wandb_run_also_after_resuming(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    logged, log = [], wandb.Run.log

    def spy(run, values, step):
        logged.append((run.config["seed"], step))
        log(run, values, step)

    monkeypatch.setattr(wandb.Run, "log", spy)
    rows = [("text", "label"), *((text, number % 2) for number, text in enumerate(make_sentences(30)))]
    settings = {"steps": 2, "log_every": 1, "seeds": [1, 2], "trackers": ["wandb"]}
    inkmae.finetune(MICRO_CONFIG, model="scratch", train=helpers.write_csv(tmp_path / "a.csv", rows), **settings)
    wandb.teardown()
    assert logged == [(1, 1), (1, 2), (2, 1), (2, 2)]
    run_ids = {path.name.rpartition("-")[2] for path in tmp_path.glob("wandb/offline-run-*")}
    assert len(run_ids) == 2
    inkmae.finetune(MICRO_CONFIG, model="scratch", train=tmp_path / "a.csv", **settings | {"steps": 3})
    wandb.teardown()
    assert logged[4:] == [(1, 3), (2, 3)]
    assert {path.name.rpartition("-")[2] for path in tmp_path.glob("wandb/offline-run-*")} == run_ids
