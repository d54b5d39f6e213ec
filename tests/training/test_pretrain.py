import logging
import shutil
import sys

import pytest
import timm
import torch
import yaml
from filelock import FileLock
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import inkmae
from inkmae import UserError
from inkmae.cli import main as cli
from inkmae.configs import list_recipe_names
from inkmae.models.objectives import PixelLoss
from inkmae.training.trainer import Trainer

import helpers
from helpers import MICRO_CONFIG, assert_same, load_last_weights, read_log, write_corpus


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.txt", 30)


@pytest.fixture(scope="module")
def pretrain(corpus):
    def pretrain(output, *flags):
        helpers.run_command(
            "pretrain",
            "--config",
            MICRO_CONFIG,
            "--output",
            output,
            *flags,
            *["--data", corpus] * ("--data" not in flags),
        )
        return output

    return pretrain


@pytest.fixture(scope="module")
def run(pretrain, tmp_path_factory):
    """Twelve steps, which reach into the third epoch."""
    return pretrain(tmp_path_factory.mktemp("run"), "--steps", 12, "--save_every", 7)


def read_tensorboard_steps(run, name):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return [event.step for event in (events.Images if name == "reconstruction" else events.Scalars)(name)]


def test_run_writes_logs_reconstruction_and_timm_model(run):
    lines = read_log(run)
    assert [line["step"] for line in lines] == read_tensorboard_steps(run, "loss") == list(range(1, 13))
    assert {"loss", "lr", "patches_per_second", "flop_utilisation", "data_wait", "grad_norm"} <= lines[0].keys()
    assert lines[-1]["held_out_loss"] > 0 and read_tensorboard_steps(run, "reconstruction") == [12]
    assert Image.open(run / "reconstruction.png").height > 48
    ours, stock = inkmae.load(run / "model"), timm.create_model(f"local-dir:{run / 'model'}", pretrained=True).eval()
    assert_same(stock(ours.preprocess("a word")[None]).detach(), ours.embed(["a word"]))
    assert torch.equal(ours.encoder.norm.weight, load_last_weights(run)["encoder.norm.weight"])


def test_the_saved_config_repeats_the_run(run, tmp_path):
    helpers.run_command("pretrain", "--config", run / "config.yaml", "--output", tmp_path)
    assert_same(load_last_weights(tmp_path), load_last_weights(run), 0)


def test_pretraining_learns(pretrain, tmp_path):
    flags = "--steps", 80, "--batch_patches", 256, "--optim.lr", 0.02, "--encoder.dim", 32, "--decoder.dim", 32
    last = read_log(pretrain(tmp_path, *flags, "--mask.kind", "random", "--log_every", 100))[-1]
    assert last["held_out_loss"] < 0.95 * last["mean_patch_loss"]


@pytest.mark.parametrize("worker_count", [0, 2])
def test_resume_inside_an_epoch_is_exact_with_any_worker_count(pretrain, run, tmp_path, worker_count):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints" / "step-00000012")
    pretrain(tmp_path, "--steps", 12, "--workers", worker_count)
    assert_same(load_last_weights(tmp_path), load_last_weights(run), 0)
    assert [(x["step"], x["loss"]) for x in read_log(tmp_path)] == [(x["step"], x["loss"]) for x in read_log(run)]
    assert read_tensorboard_steps(tmp_path, "loss") == list(range(1, 13))


def test_finished_run_is_unchanged_and_can_be_extended(pretrain, run, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    assert read_log(pretrain(tmp_path, "--steps", 12)) == read_log(run)
    assert [line["step"] for line in read_log(pretrain(tmp_path, "--steps", 15))] == list(range(1, 16))


def test_minutes_override_config_steps_and_checkpoints_follow_save_minutes(pretrain, tmp_path):
    pretrain(tmp_path, "--minutes", 0.01, "--save_minutes", 1e-6, "--keep", 1000)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["steps"] is None
    assert len(list((tmp_path / "checkpoints").iterdir())) == len(read_log(tmp_path))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_losses_match_fp32(pretrain, run, tmp_path, precision):
    lines = read_log(pretrain(tmp_path, "--steps", 12, "--precision", precision))
    assert lines[0]["loss"] != read_log(run)[0]["loss"]
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in lines] == pytest.approx([line[name] for line in read_log(run)], rel=0.05)


def test_compiled_run_matches_eager_run_without_recompiling(pretrain, tmp_path, monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    torch.compiler.reset()
    pretrain(tmp_path / "warm-up", "--steps", 5, "--compile", "true")
    warm = len(graphs)
    compiled = pretrain(tmp_path / "compiled", "--steps", 50, "--compile", "true")
    assert 0 < warm == len(graphs)
    stock = timm.create_model(f"local-dir:{compiled / 'model'}", pretrained=True).eval()
    plain = inkmae.load(pretrain(tmp_path / "plain", "--steps", 50))
    assert_same(stock(plain.preprocess("a word")[None]).detach(), plain.embed(["a word"]), 1e-3)


def test_text_and_images_mix_and_each_source_has_its_held_out_loss(pretrain, corpus, tmp_path):
    (tmp_path / "photos").mkdir()
    for number, image in enumerate(helpers.make_images([(40, 70), (100, 33), (300, 300)] * 8, 3)):
        Image.fromarray(image).save(tmp_path / "photos" / f"{number}.png")
    broken = tmp_path / "photos" / "2.png"
    broken.write_bytes(broken.read_bytes()[:200])
    flags = "--mask.kind", "block", "--corpus.weights", 1, 3, "--steps", 30
    last = read_log(pretrain(tmp_path / "run", "--data", corpus, tmp_path / "photos", *flags))[-1]
    source_losses = [last[f"held_out_loss/{path}"] for path in (corpus, tmp_path / "photos")]
    assert last["held_out_loss"] == pytest.approx(sum(source_losses) / 2)
    assert inkmae.load(tmp_path / "run").preprocess("in color").shape[0] == 3


def test_init_continues_from_a_run(pretrain, run, tmp_path):
    pretrain(tmp_path, "--init", run, "--optim.lr", 1e-9, "--seed", 5, "--steps", 1)
    assert_same(load_last_weights(tmp_path), load_last_weights(run))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ("bigrams", 10, "tiles", 4)),
        (["--render.layout", "words", "--sizing.strategy", "native"], ("words", 10, "native", 4)),
        (["--render.font_size", 12, "--sizing.max_tiles", 6], ("bigrams", 12, "tiles", 6)),
    ],
)
def test_init_keeps_preprocessing_that_is_not_overridden(pretrain, tmp_path, flags, expected):
    start = ["--render.layout", "bigrams", "--render.font_size", 10, "--sizing.strategy", "tiles"]
    pretrain(tmp_path / "start", "--steps", 1, *start, "--sizing.max_tiles", 4)
    pretrain(tmp_path, "--config", "tiny", "--init", tmp_path / "start", "--steps", 1, "--batch_patches", 64, *flags)
    kept = inkmae.load(tmp_path).preprocessor
    render, sizing = kept.renderer.config, kept.images.sizing
    assert (render.layout, render.font_size, sizing.strategy, sizing.max_tiles) == expected


def test_the_config_of_a_copied_run_resumes_the_copy(run, tmp_path):
    before, copy = (run / "log.jsonl").read_text(), shutil.copytree(run, tmp_path / "copy")
    helpers.run_command("pretrain", "--config", copy / "config.yaml", "--steps", 13)
    assert (copy / "checkpoints/step-00000013").exists()
    assert (run / "log.jsonl").read_text() == before


def test_reconstruct_writes_image_or_reports_missing_decoder(run, tmp_path):
    helpers.run_command("reconstruct", "some words to hide", "--model", run / "model", "--output", tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").width == inkmae.render("some words to hide").pixels.shape[1]
    with pytest.raises(UserError, match="no decoder"):
        helpers.run_command("reconstruct", "words", "--model", shutil.copytree(run / "model", tmp_path / "model"))


@pytest.mark.parametrize("factor", [torch.nan, 1e4])
def test_a_diverging_run_stops_with_its_last_good_checkpoint(pretrain, tmp_path, monkeypatch, factor):
    forward, calls = PixelLoss.forward, iter(range(1000))
    monkeypatch.setattr(PixelLoss, "forward", lambda *both: forward(*both) * (factor if next(calls) >= 4 else 1))
    with pytest.raises(UserError, match=r"diverged.*step-00000004.*--optim\.lr"):
        pretrain(tmp_path, "--steps", 100, "--save_every", 2)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000002", "step-00000004"]


def test_out_of_memory_error_names_micro_patches(pretrain, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: torch.empty(2**50))
    with pytest.raises(UserError, match=r"out of memory\. Lower --micro_patches"):
        pretrain(tmp_path)


def test_run_directory_rejects_changed_settings_changed_data_and_concurrent_command(pretrain, run, tmp_path):
    def read_files():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}

    before = read_files()
    for flags, message in [
        (["--mask.ratio", 0.5, "--seed", 1], r"mask\.ratio was .* and is now 0\.5; seed was 0 and is now 1"),
        (["--steps", 12, "--data", write_corpus(tmp_path / "other.txt")], "other data"),
        (["--steps", 5], "12 steps"),
    ]:
        with pytest.raises(UserError, match=message):
            pretrain(run, *flags)
    with FileLock(run / ".lock"), pytest.raises(UserError, match="another command"):
        pretrain(run, "--steps", 20)
    assert read_files() == before


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "corpus.txt is no file"),
        (b"\n \n", [], "contains no text"),
        (b"fine\ncaf\xe9\n", [], "corpus.txt:2 is not UTF-8"),
        (b"text", ["--encoder.heads", "3"], "must be a multiple of 12"),
        (b"text", ["--encoder.width", "3"], "--encoder.width"),
        (b"text", ["--steps", "many"], "steps"),
        (b"text", ["--mask.ratio", "1"], "mask.ratio"),
        (b"text", ["--config", "huge"], "none of base"),
        (b"text", ["--trackers", "nothing"], "nothing"),
    ],
)
def test_user_errors_print_one_line_and_write_nothing(tmp_path, monkeypatch, content, flags, message):
    if content:
        (tmp_path / "corpus.txt").write_bytes(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "getLogger", lambda *_: logging.Logger("scratch"))
    monkeypatch.setattr(sys, "argv", ["inkmae", "pretrain", "--config", MICRO_CONFIG, "--data", "corpus.txt", *flags])
    with pytest.raises(SystemExit) as caught:
        cli.main()
    assert caught.value.code.startswith("error: ") and message in caught.value.code and "\n" not in caught.value.code
    assert not (tmp_path / "runs").exists()


def test_unknown_key_in_config_file_is_rejected(tmp_path):
    (tmp_path / "mine.yaml").write_text("encoder: {widht: 3}\n")
    with pytest.raises(UserError, match=r"mine\.yaml.*widht"):
        helpers.run_command("pretrain", "--config", tmp_path / "mine.yaml")


@pytest.mark.parametrize("name", list_recipe_names())
def test_every_named_config_is_valid(name, corpus, tmp_path):
    config = inkmae.pretrain_config(name, data=corpus, output=tmp_path, render={"height": 24})
    assert config.steps and config.batch_patches and config.encoder.patch_size == 24


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_describes_the_settings(command, capsys):
    with pytest.raises(SystemExit):
        helpers.run_command(command, "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert f"usage: inkmae {command}" in text and ". (type:" in text
