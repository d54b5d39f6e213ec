"""Model directories: atomic saving, errors for damaged files, and loading in timm and transformers."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import reduce
from operator import getitem

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import inkmae
from inkmae.data.images.config import SizingConfig
from inkmae.data.labeled.examples import Columns
from inkmae.data.text.config import RenderConfig
from inkmae.data.text.renderer import Renderer
from inkmae.data.text.typefaces import FONT_DIRECTORY
from inkmae.inference.model import Model, TaskMetadata
from inkmae.tasks import Classify, Tag

import helpers
from helpers import assert_same

TEXT = "Some text to read."
FONTS = [str(FONT_DIRECTORY / f"NotoSans{name}-Regular.ttf") for name in ("Ogham", "Gothic")]


def make_tuned_model(task=Classify, labels=("a", "b"), seed=0, encoder=None, **render):
    metadata = TaskMetadata(task(list(labels)), Columns(["text"], "label"), 64, "single texts")
    model = Model(helpers.build_encoder(**encoder or {}), Renderer(RenderConfig(**render)), SizingConfig(), metadata)
    return helpers.perturb_weights(model, seed).eval()


def is_same(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    same_weights = ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
    return same_weights and model.preprocessor.renderer.fingerprint == other.preprocessor.renderer.fingerprint


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))


def get_error_message(function, *arguments):
    with pytest.raises(inkmae.UserError) as caught:
        function(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_saving_never_replaces_another_programs_files(tmp_path, name):
    (tmp_path / name).write_text("{}", encoding="utf-8")
    assert name in get_error_message(inkmae.save, helpers.build_model(), tmp_path)
    assert list_files(tmp_path) == [name] and (tmp_path / name).read_text(encoding="utf-8") == "{}"


def test_saving_over_a_model_removes_its_files_and_keeps_the_users(tmp_path):
    inkmae.save(make_tuned_model(Tag, fonts=FONTS), tmp_path)
    shutil.copyfile(FONTS[0], tmp_path / "fonts" / "mine.ttf")
    card = (tmp_path / "README.md").read_text(encoding="utf-8") + "My notes.\n"
    (tmp_path / "README.md").write_text(card, encoding="utf-8")
    inkmae.save(helpers.build_model(), tmp_path)
    assert list_files(tmp_path) == ["README.md", "config.json", "fonts", "fonts/mine.ttf", "model.safetensors"]
    assert (tmp_path / "README.md").read_text(encoding="utf-8") == card


def test_interrupted_save_leaves_the_old_or_the_new_model(tmp_path, monkeypatch):
    old, new = make_tuned_model(Tag, fonts=FONTS[:1]), make_tuned_model(Tag, ["x", "y"], seed=1, fonts=FONTS[1:])
    directory = tmp_path / "model"
    inkmae.save(old, directory)
    snapshots = []

    def wrap_with_snapshot(operation):
        def run_operation(*arguments, **options):
            snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
            return operation(*arguments, **options)

        return run_operation

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        inkmae.save(new, directory)
    labels = []
    for snapshot in snapshots:
        model = inkmae.load(snapshot)
        labels.append(model.labels)
        assert is_same(model, old if model.labels == old.labels else new)
        if (snapshot / "config.json").exists():  # so other programs get a complete model too
            plain = shutil.copytree(snapshot, tmp_path / f"{snapshot.name}-plain", ignore=shutil.ignore_patterns(".*"))
            assert is_same(inkmae.load(plain), old) or is_same(inkmae.load(plain), new)
        inkmae.save(new, snapshot)
        assert list_files(snapshot) == list_files(directory)
    assert labels == sorted(labels) and labels[0] != labels[-1]


def test_a_save_in_the_middle_of_loading_mixes_nothing(tmp_path, monkeypatch):
    old, new = make_tuned_model(Tag), make_tuned_model(Tag, seed=1, fold_case=True)
    inkmae.save(old, tmp_path)

    def read_then_overwrite(file):
        monkeypatch.undo()
        weights = load_file(file)
        inkmae.save(new, tmp_path)
        return weights

    monkeypatch.setattr("inkmae.inference.serialization.read_tensors", read_then_overwrite)
    assert is_same(inkmae.load(tmp_path), new)


def iter_key_paths(node, path=()):
    for key, child in node.items():
        yield (*path, key)
        if isinstance(child, dict) and key not in ("bundled_fonts", "fonts"):
            yield from iter_key_paths(child, (*path, key))


def test_invalid_value_in_any_field_is_a_one_line_error(tmp_path):
    inkmae.save(make_tuned_model(fonts=FONTS[:1]), tmp_path)
    file = tmp_path / "config.json"
    original = file.read_text(encoding="utf-8")
    for *parents, key in iter_key_paths({"inkmae": json.loads(original)["inkmae"]}):
        for value in ([[1]], {"x": 1}, float("nan")):
            config = json.loads(original)
            reduce(getitem, parents, config)[key] = value
            file.write_text(json.dumps(config), encoding="utf-8")
            assert "config.json" in get_error_message(inkmae.load, tmp_path), (parents, key)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"depth": 2', '"depth": 100000', "100,000 blocks"),
        ('"dim": 32', '"dim": 4000000000', "4,000,000,000 wide"),
        ('"mlp_ratio": 4.0', '"mlp_ratio": 1e9', "another shape"),
        ('"norm_eps": 1e-06', '"norm_eps": 1e-320', "describe no model"),
        ('"heads": 2,', "", "encoder.heads is missing"),
        ('"fonts/', '"fonts/../../', "outside"),
        ('"fonts/', '"/fonts/', "outside"),
        pytest.param('"task": ', '"task": ' + "[" * 200_000, "damaged", id="nested"),
    ],
)
def test_config_is_validated_against_the_files(tmp_path, old, new, named):
    inkmae.save(make_tuned_model(fonts=FONTS[:1]), tmp_path)
    file = tmp_path / "config.json"
    file.write_text(file.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    assert named in get_error_message(inkmae.load, tmp_path)


@pytest.mark.parametrize("module", [helpers.build_encoder, helpers.build_autoencoder])
def test_saved_encoder_or_autoencoder_loads_in_timm(tmp_path, module):
    module = module().train()
    inkmae.save(module, tmp_path)
    model, stock = inkmae.load(tmp_path), timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert all(child.training for child in module.modules())
    assert_same(model.encoder.state_dict(), getattr(module, "encoder", module).state_dict(), 0)
    assert_same(stock(model.preprocess(TEXT)[None]), model([TEXT]))


def test_saved_encoder_gets_the_preprocessing_of_its_config(tmp_path):
    config = inkmae.PretrainConfig(render=RenderConfig("words"))
    inkmae.save(helpers.build_encoder(), tmp_path, config=config)
    assert inkmae.load(tmp_path).preprocessor.renderer.config == config.render
    assert "not a Linear" in get_error_message(inkmae.save, torch.nn.Linear(1, 1), tmp_path)


def test_a_kept_checkpoint_is_a_model(tmp_path):
    best, earlier = make_tuned_model(Tag), make_tuned_model(Tag, seed=1)
    inkmae.save(best, tmp_path / "model")
    (checkpoint := tmp_path / "checkpoints" / "step-00000007").mkdir(parents=True)
    save_file(earlier.state_dict() | {"objectives.0.weight": torch.ones(1)}, checkpoint / "weights.safetensors")
    assert is_same(inkmae.load(checkpoint), earlier) and is_same(inkmae.load(tmp_path), best)
    assert is_same(inkmae.load(checkpoint.with_name("step-7")), earlier)
    assert "step-00000007" in get_error_message(inkmae.load, checkpoint.with_name("step-8"))


def test_render_draws_as_the_model_does_and_needs_no_torch(tmp_path):
    for settings in ({"layout": "bigrams", "font_size": 9}, {"fold_case": True}):
        inkmae.save(make_tuned_model(**settings), tmp_path)
        assert np.array_equal(inkmae.render(TEXT, model=tmp_path).pixels, inkmae.render(TEXT, **settings).pixels)
    code = "import sys, inkmae; inkmae.render('a', model=sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_the_card_is_valid_and_its_snippets_run(tmp_path, monkeypatch):
    labels = ["\n```\n<script>", "a | b", "---"]
    model = make_tuned_model(labels=labels, fonts=FONTS[:1])
    inkmae.save(model, tmp_path, {"test": {"accuracy": 0.875, "n": 1200}, "baseline": {"test": {"accuracy": 0.5}}})
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("timm", "text-classification")
    assert "| test | accuracy | 0.8750 |" in card.text
    assert str(tmp_path) not in card.content and str(FONT_DIRECTORY) not in card.content
    blocks = re.findall(r"^```(\w+)\n(.*?)\n```$", card.text, re.DOTALL | re.MULTILINE)
    assert next(json.loads(code) for kind, code in blocks if kind == "json") == labels
    monkeypatch.chdir(tmp_path)
    printed = []
    for code in (code for kind, code in blocks if kind == "python"):
        exec(code, {"print": printed.append})
    ((prediction,), logits) = printed
    assert_same(logits, model.logits([TEXT]))
    assert prediction.label == labels[logits.argmax()]


@pytest.mark.parametrize(
    "encoder", [{}, {"position_grid": [3, 3], "norm_eps": 1e-12, "class_token": True, "pool": "token", "channels": 3}]
)
def test_transformers_returns_the_same_vectors_and_logits(tmp_path, encoder):
    model = make_tuned_model(encoder=encoder)
    inkmae.save(model, tmp_path)
    pixels = model.preprocess(TEXT)[None]
    assert_same(transformers.AutoModel.from_pretrained(tmp_path)(pixels).pooler_output, model([TEXT]))
    classifier = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    assert_same(classifier(pixels).logits, model.logits([TEXT]))
    assert classifier.config.id2label == {0: "a", 1: "b"}
