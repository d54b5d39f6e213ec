"""Config resolution, from Python and from files."""

import copy
import dataclasses
import shutil

import pytest
import torch
import yaml
from PIL import Image

import inkmae
from inkmae import UserError
from inkmae.data.config import MaskConfig
from inkmae.data.images.config import SizingConfig
from inkmae.models.config import DecoderConfig, EncoderConfig
from inkmae.training.config import TrainConfig
from inkmae.training.optim.config import OptimConfig

import helpers
from helpers import MICRO_CONFIG, assert_same, load_last_weights, make_sentences, read_log, write_corpus


def test_trainer_rejects_model_without_configured_teacher_loss(tmp_path):
    config = inkmae.pretrain_config(MICRO_CONFIG, data=[make_sentences(9)], output=tmp_path, teacher={"model": "any"})
    loader = inkmae.PackedLoader(inkmae.open_sources(config), inkmae.MaskingCollator(), config)
    model = helpers.build_autoencoder()
    with pytest.raises(UserError, match="loss teacher"):
        inkmae.Trainer(config, model, inkmae.build_optimizer(model, config), loader)


def test_python_and_the_command_give_the_same_weights_from_paths_or_memory(tmp_path):
    corpus = write_corpus(tmp_path / "corpus.txt")
    flags = "--encoder.depth", 1, "--mask.ratio", 0.5, "--optim.lr", "null"
    helpers.run_command(
        "pretrain", "--config", MICRO_CONFIG, "--data", corpus, "--output", tmp_path / "command", *flags
    )
    settings = {"encoder": {"depth": 1}, "mask": MaskConfig(ratio=0.5), "optim": {"lr": None}}
    for name, data in {"path": [corpus], "memory": [make_sentences(60)]}.items():
        run = inkmae.pretrain(MICRO_CONFIG, data=data, output=tmp_path / name, **settings)
        assert_same(load_last_weights(run.directory), load_last_weights(tmp_path / "command"), 0)
    assert run.metrics["held_out_loss"] == read_log(run.directory)[-1]["held_out_loss"]
    assert_same(run.model.embed(["a"]), inkmae.load(tmp_path / "command").embed(["a"]), 0)
    saved = yaml.safe_load((run.directory / "config.yaml").read_text(encoding="utf-8"))
    assert saved["optim"]["lr"] == run.config.optim.lr == 0.034 / 4
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.config.encoder.depth = 2


def test_python_api_infers_channels_and_applies_init(tmp_path):
    images = [Image.fromarray(image) for image in helpers.make_images([(20, 40), (33, 17)] * 8, 3)]
    first = inkmae.pretrain(MICRO_CONFIG, data=[images], steps=1, output=tmp_path / "a", render={"layout": "bigrams"})
    assert first.config.encoder.channels == 3
    before = copy.deepcopy(first.model.state_dict())
    second = inkmae.pretrain(MICRO_CONFIG, data=[images], init=first.directory, steps=1, output=tmp_path / "b")
    assert (second.config.encoder, second.config.render.layout) == (first.config.encoder, "bigrams")
    start = read_log(second.directory)[0]
    assert start["step"] == 0 and start["held_out_loss"] == pytest.approx(first.metrics["held_out_loss"])
    assert_same(first.model.state_dict(), before, 0)
    with pytest.raises(UserError, match=r"has encoder\.dim 16"):
        inkmae.pretrain_config(MICRO_CONFIG, data=[images], init=first.directory, encoder={"dim": 32})


@pytest.mark.parametrize(
    "make",
    [
        lambda: MaskConfig(kind="spans"),
        lambda: OptimConfig(kind="adam"),
        lambda: EncoderConfig(activation="relu"),
        lambda: EncoderConfig(pool="max"),
        lambda: DecoderConfig(target="raw"),
        lambda: SizingConfig("tile"),
        lambda: TrainConfig(precision="fp8"),
        lambda: TrainConfig(device="tpu"),
    ],
)
def test_config_rejects_unknown_choice(make):
    with pytest.raises(UserError, match="Choose one of"):
        make()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stepz": 3}, "no setting stepz"),
        ({"mask": {"kind": "spans"}}, "spans"),
        ({"mask": "span"}, "mask is a section"),
        ({"augment": {"blur": 1}}, r"augment\.blur has an effect only on images"),
        ({"mask": {"block_side": 2}}, r"only with mask\.kind block"),
    ],
)
def test_unknown_or_ineffective_settings_are_rejected(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        inkmae.pretrain(output=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_config_file_accepts_bom_crlf_and_empty_sections_and_rejects_deep_nesting(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_bytes("\ufeffdata: 'demo:'\r\nencoder:\r\noptim:\r\n  lr: 1e-3\r\nmask:\r\n".encode())
    config = inkmae.pretrain_config(file, output=tmp_path / "run")
    assert (config.encoder, config.mask, config.optim.lr) == (EncoderConfig(), MaskConfig(), 0.001)
    alias_bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
    for content, message in [
        ("steps: " + "[" * 5000, "nested"),
        (alias_bomb, "nested"),
        ("augment: {flip: true}", "images"),
    ]:
        file.write_text(content, encoding="utf-8")
        with pytest.raises(UserError, match=message):
            inkmae.pretrain_config(file, data="demo:", output=tmp_path / "run")


def test_setting_missing_from_stored_run_counts_as_default(tmp_path):
    run = shutil.copytree(helpers.ROOT / "tests/fixtures/format-1", tmp_path / "copy") / "run"
    file = run / "config.yaml"
    file.write_text(file.read_text(encoding="utf-8").replace("lr: 0.001", "lr: null"), encoding="utf-8")
    assert inkmae.pretrain_config(file, data=run.parent / "corpus").noise.upper == 0
    for name, value in {"noise.upper": 0.5, "optim.lr": 0.5}.items():
        with pytest.raises(UserError, match=f"{name} was (0.0|None) and is now 0.5"):
            inkmae.pretrain_config(file, data=run.parent / "corpus", **{name: value})


@pytest.mark.parametrize(
    ("name", "settings", "expected_lr"),
    [
        ("mae", {}, 0.0024),
        ("mae", {"batch_patches": 784}, 0.0024 / 1024),  # MAE's linear rule, for 4 images instead of 4096
        ("tiny", {"batch_patches": 512}, 0.0015),
        ("tiny", {"batch_patches": 512, "optim.lr": 0.003}, 0.003),
    ],
)
def test_learning_rate_of_named_config_follows_batch_size(tmp_path, name, settings, expected_lr):
    assert inkmae.pretrain_config(name, data="demo:", output=tmp_path, **settings).optim.lr == pytest.approx(
        expected_lr
    )


def test_run_of_earlier_release_keeps_its_unscaled_learning_rate(tmp_path):
    settings = {"data": "demo:", "output": tmp_path, "batch_patches": 512}
    stored = inkmae.pretrain_config("tiny", **settings, optim={"lr": 0.003}).as_settings()
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    (tmp_path / "log.jsonl").touch()
    assert inkmae.pretrain_config("tiny", **settings).optim.lr == 0.003


def test_making_a_config_writes_nothing_and_starts_no_process_group(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INKMAE_CACHE", str(tmp_path / "cache"))
    for name, value in {"RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(inkmae.Encoder, "__init__", None)
    config = inkmae.pretrain_config("tiny", data=["missing.txt"], init="starter")
    assert config.encoder.dim == 192 and not torch.distributed.is_initialized() and not list(tmp_path.iterdir())


def test_trainer_rejects_recipe_that_ignores_init(tmp_path):
    inkmae.save(helpers.build_model(), tmp_path / "start")
    config = inkmae.pretrain_config(
        MICRO_CONFIG, data=[make_sentences(9)], output=tmp_path / "run", init=tmp_path / "start"
    )
    loader = inkmae.PackedLoader(inkmae.open_sources(config), inkmae.MaskingCollator(), config)
    model = helpers.build_autoencoder()
    with pytest.raises(UserError, match="load_start"):
        inkmae.Trainer(config, model, inkmae.build_optimizer(model, config), loader)
