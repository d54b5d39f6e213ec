"""A run directory is never resumed, or returned as finished, for anything but its own code and data."""

import json
import logging
import runpy
from dataclasses import replace

import pytest
import torch
from PIL import Image

import inkmae
from inkmae import UserError
from inkmae.data.config import MaskConfig
from inkmae.training.identity import hash_user_code

import helpers
from helpers import MICRO_CONFIG, assert_same, make_sentences, read_log, write_corpus

USER_CODE = """
import argparse, dataclasses, functools
import numpy as np, torch, inkmae

RATIO = 0.25
WEIGHTS = {"a": [1, 2]}
arguments = argparse.Namespace(span=3, steps=100)

def draw_mask(generator, count, bias=0.0):
    return generator.random(count) + bias < RATIO  # a comment

@torch.no_grad()
def mask(sample, generator, shift):
    return np.roll(draw_mask(generator, len(sample.patches)), shift + arguments.span + WEIGHTS["a"][0])

class Loss(inkmae.PixelLoss):
    scale = 2.0

    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, model, batch, latent):
        return super().forward(model, batch, latent) * self.scale / self.temperature

DROPOUT = torch.nn.Dropout(0.15)
SPANS = range(1, 6)

@dataclasses.dataclass(slots=True)
class Transform:
    probability: float

    def __call__(self, sample, generator):
        return DROPOUT(sample), SPANS

roots = inkmae.MaskingCollator(functools.partial(mask, shift=1)), Loss(0.07), Transform(0.35)
"""


def run_user_code(directory, old="", new=""):
    assert old in USER_CODE
    (directory / "user_code.py").write_text(USER_CODE.replace(old, new, 1))
    return runpy.run_path(str(directory / "user_code.py"))["roots"]


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("RATIO = 0.25", "RATIO = 0.5", True),
        ("[1, 2]", "[2, 2]", True),
        ("span=3", "span=4", True),
        ("bias=0.0", "bias=0.1", True),
        ("bias < RATIO", "bias > RATIO", True),
        ("np.roll", "np.flip", True),
        ("shift=1", "shift=2", True),
        ("scale = 2.0", "scale = 3.0", True),
        ("0.07", "0.1", True),
        ("self.scale /", "self.scale *", True),
        ("Transform(0.35)", "Transform(0.45)", True),
        ("Dropout(0.15)", "Dropout(0.2)", True),
        ("range(1, 6)", "range(1, 7)", True),
        ("# a comment", "# another comment\n\n", False),
        ("steps=100", "steps=200", False),
    ],
)
def test_code_hash_changes_exactly_when_behavior_can(tmp_path, old, new, is_changed):
    original = hash_user_code(run_user_code(tmp_path))
    assert (hash_user_code(run_user_code(tmp_path, old, new)) != original) == is_changed


def test_edited_mask_or_loss_is_rejected_until_overwrite(tmp_path):
    def pretrain(collator, objective, _transform, **settings):
        config = inkmae.pretrain_config(
            MICRO_CONFIG, data=[make_sentences(20)], output=tmp_path / "run", steps=2, **settings
        )
        model = inkmae.MaskedAutoencoder(inkmae.Encoder(config.encoder), config.decoder, [objective])
        loader = inkmae.PackedLoader(inkmae.open_sources(config), collator, config)
        inkmae.Trainer(config, model, inkmae.build_optimizer(model, config), loader).fit()
        return read_log(tmp_path / "run")

    original = pretrain(*run_user_code(tmp_path))
    assert pretrain(*run_user_code(tmp_path)) == original
    for edit in (("RATIO = 0.25", "RATIO = 0.5"), ("scale = 2.0", "scale = 30.0")):
        with pytest.raises(UserError, match=r"other user code.*--overwrite"):
            pretrain(*run_user_code(tmp_path, *edit))
    assert pretrain(*run_user_code(tmp_path, *edit), overwrite=True)[0]["loss"] > 5 * original[0]["loss"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ratio": 0.6}, "other settings in code"),
        ({"eps": 0.1}, "other optimizer settings"),
        ({"column": "text"}, r"corpus\.column was None"),
    ],
)
def test_setting_that_a_script_changes_is_rejected(tmp_path, change, message):
    def pretrain(ratio=0.5, eps=1e-8, column=None):
        config = inkmae.pretrain_config(MICRO_CONFIG, data=[make_sentences(20)], output=tmp_path, steps=1)
        collator = inkmae.MaskingCollator(MaskConfig(ratio=ratio))
        loader = inkmae.PackedLoader(inkmae.open_sources(config), collator, config)
        config = replace(config, corpus=replace(config.corpus, column=column))
        model = inkmae.MaskedAutoencoder(inkmae.Encoder(config.encoder), config.decoder)
        inkmae.Trainer(config, model, torch.optim.AdamW(model.parameters(), eps=eps), loader).fit()

    pretrain()
    pretrain()
    with pytest.raises(UserError, match=message):
        pretrain(**change)


def test_replaced_pixels_or_starting_weights_are_rejected(tmp_path):
    def write_images(seed):
        for index, image in enumerate(helpers.make_images([(32, 32)] * 4, 3, seed)):
            Image.fromarray(image).save(tmp_path / "images" / f"{index}.bmp")

    (tmp_path / "images").mkdir()
    write_images(seed=0)
    inkmae.save(start := helpers.build_model(), tmp_path / "start")
    settings = {"data": tmp_path / "images", "init": tmp_path / "start", "steps": 1, "output": tmp_path / "run"}
    inkmae.pretrain(MICRO_CONFIG, **settings)
    write_images(seed=1)
    with pytest.raises(UserError, match="other images"):
        inkmae.pretrain(MICRO_CONFIG, **settings)
    write_images(seed=0)
    inkmae.save(helpers.perturb_weights(start), tmp_path / "start")
    with pytest.raises(UserError, match="other starting model"):
        inkmae.pretrain(MICRO_CONFIG, **settings)


def test_overwrite_deletes_only_the_run_and_is_not_stored(tmp_path):
    settings = {"data": write_corpus(tmp_path / "corpus.txt"), "output": tmp_path}
    first = inkmae.pretrain(MICRO_CONFIG, steps=3, **settings)
    expected = inkmae.load(tmp_path).embed(["a word"])
    with pytest.raises(UserError, match="would delete --init"):
        inkmae.pretrain(MICRO_CONFIG, steps=2, init=tmp_path, overwrite=True, **settings)
    inkmae.pretrain(MICRO_CONFIG, steps=2, seed=1, overwrite=True, **settings)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002"]
    assert (tmp_path / "corpus.txt").exists() and not inkmae.pretrain_config(tmp_path / "config.yaml").overwrite
    assert_same(first.model.embed(["a word"]), expected, 0)


def test_run_records_versions_and_reports_a_change(tmp_path, monkeypatch, caplog):
    settings = {"data": [make_sentences(20)], "output": tmp_path}
    inkmae.pretrain(MICRO_CONFIG, steps=1, **settings)
    (versions,) = json.loads((tmp_path / "run.json").read_text())["versions"]
    assert versions["torch"] in torch.__version__
    assert ("inkmae_revision" in versions) == (helpers.ROOT / ".git").exists()
    monkeypatch.setattr("inkmae.training.run_directory.collect_versions", lambda: versions | {"torch": "9"})
    inkmae.pretrain(MICRO_CONFIG, steps=2, **settings)
    assert f"other software: torch {versions['torch']}." in caplog.text
    assert json.loads((tmp_path / "run.json").read_text())["versions"] == [versions, versions | {"torch": "9"}]


def test_python_call_expands_home_and_leaves_caller_state_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    generator_state = torch.get_rng_state()
    with torch.no_grad():
        run = inkmae.pretrain(MICRO_CONFIG, data=[make_sentences(20)], steps=1, output="~/x")
        assert not torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert [path.name for path in tmp_path.iterdir()] == ["home"] and run.directory == tmp_path / "home" / "x"


@pytest.mark.parametrize(("lr", "is_worse"), [(1e-4, False), (0.3, True)])
def test_run_that_ends_worse_than_it_began_says_so_last(tmp_path, caplog, lr, is_worse):
    settings = {"data": [make_sentences(60)], "batch_patches": 128}
    inkmae.pretrain(MICRO_CONFIG, steps=10, output=tmp_path / "start", optim={"lr": 0.02}, **settings)
    with caplog.at_level(logging.INFO, "inkmae"):
        inkmae.pretrain(MICRO_CONFIG, steps=2, init=tmp_path / "start", output=tmp_path, optim={"lr": lr}, **settings)
    assert ("ended worse than it began" in caplog.messages[-1]) == is_worse
