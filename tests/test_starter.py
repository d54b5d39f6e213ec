"""The included model: where it loads, what it knows, and that its files describe it."""

import json
import shutil
import subprocess
import sys
import tomllib
from dataclasses import asdict
from fnmatch import fnmatch

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file

import inkmae
from inkmae.configs import read_recipe

import helpers
from helpers import ROOT, assert_same

TEXT = "Some text to read."
GOOD = ["wonderful", "excellent", "great", "lovely", "beautiful", "happy", "perfect", "amazing"]
BAD = ["terrible", "awful", "horrible", "ugly", "sad", "worst", "disgusting", "poor"]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    """In the repository's root, "starter" is also a path."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model():
    return inkmae.load(inkmae.STARTER)


def test_it_loads_by_name_without_the_hub_or_transformers(model):
    blocked = "import sys; sys.modules['huggingface_hub'] = sys.modules['transformers'] = None"
    script = f"{blocked}; import inkmae; print(inkmae.load('starter').embed({TEXT!r}).tolist())"
    assert_same(torch.tensor(json.loads(subprocess.check_output([sys.executable, "-c", script]))), model.embed(TEXT))


def test_only_a_local_model_named_starter_takes_precedence(model, tmp_path):
    (tmp_path / "starter").mkdir()
    assert inkmae.load("starter").encoder.config == model.encoder.config
    inkmae.save(helpers.build_model(), "starter")
    assert inkmae.load("starter").encoder.config == helpers.build_model().encoder.config


def test_timm_and_transformers_return_its_vectors_in_fp32(model):
    pixels = model.preprocess(TEXT)[None]
    assert np.array_equal(inkmae.render(TEXT, model="starter").pixels, inkmae.render(TEXT).pixels)
    with torch.no_grad():
        stock = timm.create_model(f"local-dir:{inkmae.STARTER}", pretrained=True).eval()(pixels)
        wrapped = transformers.AutoModel.from_pretrained(inkmae.STARTER)(pixels).pooler_output
    for vectors in (stock, wrapped):
        torch.testing.assert_close(vectors, model.embed([TEXT]), atol=1e-5, rtol=1e-5)


def test_words_lie_nearer_to_those_of_their_meaning_than_to_those_of_their_spelling(model):
    triples = [("doctor", "nurse", "door"), ("three", "seven", "throw"), ("Monday", "Friday", "Money")]
    word, related, lookalike = (model.embed(list(words)) for words in zip(*triples, strict=True))
    assert (torch.cosine_similarity(word, related) > torch.cosine_similarity(word, lookalike)).all()


def test_fine_tuning_starts_from_it_and_so_labels_words_that_it_never_trained_on(tmp_path, caplog):
    caplog.set_level("INFO", "inkmae")
    rows = [f"{word},{label}" for label, words in (("good", GOOD), ("bad", BAD)) for word in words]
    for name, part in (("train.csv", rows[0::4] + rows[1::4] + rows[2::4]), ("test.csv", rows[3::4])):
        (tmp_path / name).write_text("\n".join(["text,label", *part]), encoding="utf-8")
    run = inkmae.finetune(train="train.csv", dev="train.csv", test="test.csv")
    assert read_recipe("runs/classify/config.yaml")["model"] == "starter"
    assert "Starting from starter." in caplog.messages
    assert run.metrics["test"]["accuracy"] == 1


@pytest.mark.parametrize(("task", "factor"), [("classify", 0.3), ("tag", 0.5)])
def test_a_distilled_encoder_learns_more_slowly_and_its_head_faster(model, tmp_path, task, factor):
    inkmae.save(inkmae.Model(model.encoder, model.preprocessor.renderer, model.preprocessor.images.sizing), "plain")
    texts = helpers.make_sentences(12, 0)
    helpers.write_treebank(tmp_path / "tag.conllu", texts)
    (tmp_path / "classify.csv").write_text("text,label\n" + "".join(f"{w},{w in GOOD}\n" for w in GOOD + BAD))
    (train,) = tmp_path.glob(f"{task}.*")
    for name in ("starter", "plain"):
        run = inkmae.finetune(model=name, task=task, train=train, dev=train, steps=1, output=f"runs/{name}")
        assert run.model.distilled == (name == "starter")
    distilled, plain = (read_recipe(f"runs/{name}/config.yaml") for name in ("starter", "plain"))
    assert distilled["optim"]["lr"] == pytest.approx(factor * plain["optim"]["lr"])
    assert distilled["head_lr"] == pytest.approx(2 * plain["optim"]["lr"])
    assert plain["head_lr"] is None

    inkmae.finetune(task=task, train=train, dev=train, steps=1, optim={"lr": 1e-5}, output="runs/given")
    assert helpers.read_log(tmp_path / "runs/given")[-1]["lr"] <= 1e-5


def test_the_head_learns_at_its_own_learning_rate_and_the_run_resumes(model, tmp_path):
    (tmp_path / "words.csv").write_text("text,label\n" + "".join(f"{w},{w in GOOD}\n" for w in GOOD + BAD))
    settings = {"train": "words.csv", "dev": "words.csv", "steps": 6, "eval_every": 6, "optim.lr": 1e-9}
    still = inkmae.finetune(**settings, head_lr=1e-9, output="still").model
    probe = inkmae.finetune(**settings, head_lr=0.01, save_every=3, output="probe").model
    assert (probe.head.weight - still.head.weight).abs().mean() > 0.01
    assert_same(probe.encoder.state_dict(), model.encoder.state_dict(), 1e-6)

    uninterrupted = helpers.load_last_weights(tmp_path / "probe")
    shutil.rmtree("probe/checkpoints/step-00000006")
    inkmae.finetune("probe/config.yaml")
    assert_same(helpers.load_last_weights(tmp_path / "probe"), uninterrupted, 0)
    with pytest.raises(inkmae.UserError, match=r"head_lr was 0\.01 and is now 0\.02"):
        inkmae.finetune(**settings, head_lr=0.02, output="probe")
    with pytest.raises(inkmae.UserError, match="head_lr must be above 0, not inf"):
        inkmae.finetune(**settings, head_lr=float("inf"))


def test_neither_a_config_nor_a_directory_of_its_name_silently_replaces_the_default(model):
    with pytest.raises(inkmae.UserError, match="goes with --model scratch only"):
        inkmae.finetune_config("starter", train="train.csv")
    inkmae.save(helpers.build_model(), "starter")
    assert inkmae.load(inkmae.finetune_config(train="train.csv").model).encoder.config == model.encoder.config


def test_pretraining_continues_from_its_weights(model, tmp_path):
    helpers.write_corpus(tmp_path / "mine.txt")
    run = inkmae.pretrain(init="starter", data=["mine.txt"], steps=2, batch_patches=128, eval_patches=64)
    before, after = (each.encoder.blocks[0].mlp.fc1.weight for each in (model, run.model))
    assert 0 < (after - before).norm() < 0.05 * before.norm()
    assert inkmae.load("runs/tiny").distilled


def test_anchor_loss_limits_feature_drift_and_resumes(model, tmp_path):
    helpers.write_corpus(tmp_path / "mine.txt")
    inkmae.save(model, "start")
    settings = {"init": "start", "data": ["mine.txt"], "steps": 12, "batch_patches": 128, "eval_patches": 64}
    held = inkmae.pretrain(**settings, save_every=6, output="held")
    free = inkmae.pretrain(**settings, anchor_weight=0, output="free")
    drift = [(run.model.embed(helpers.WORDS) - model.embed(helpers.WORDS)).norm() for run in (held, free)]
    assert drift[0] < 0.7 * drift[1]
    assert not free.model.distilled

    uninterrupted = helpers.load_last_weights(tmp_path / "held")
    inkmae.save(helpers.perturb_weights(inkmae.load("start")), "start")  # as if it had been trained further
    shutil.rmtree("held/checkpoints/step-00000012")
    inkmae.pretrain("held/config.yaml")
    assert_same(helpers.load_last_weights(tmp_path / "held"), uninterrupted, 0)


def test_example_recipe_continues_from_starter_on_two_sharded_ranks(model, tmp_path):
    from launching import run_ranks

    helpers.write_corpus(tmp_path / "mine.txt")
    flags = ["--init", "starter", "--data", tmp_path / "mine.txt", "--steps", 2, "--batch_patches", 128]
    run_ranks(2, ROOT / "examples/whole_word_mask.py", *flags, "--shard", "true", "--output", tmp_path / "run")
    assert helpers.read_log(tmp_path / "run")[-1]["loss/anchor"] < 0.1
    before, after = (each.encoder.blocks[0].mlp.fc1.weight for each in (model, inkmae.load("run")))
    assert 0 < (after - before).norm() < 0.05 * before.norm()


def test_only_a_named_configs_learning_rate_is_lowered_for_it(tmp_path):
    helpers.write_corpus(tmp_path / "mine.txt")
    (tmp_path / "mine.yaml").write_text("steps: 5\noptim: {lr: 0.002}\n")

    def resolve_lr(config, **settings):
        return inkmae.pretrain_config(config, data=["mine.txt"], **settings).optim.lr

    assert resolve_lr("tiny", init="starter") == pytest.approx(resolve_lr("tiny") / 3)
    assert resolve_lr("tiny", init="starter", optim={"lr": 0.004}) == 0.004
    assert resolve_lr("mine.yaml", init="starter") == 0.002


def test_a_teacher_replaces_the_anchor_and_other_models_get_none(tmp_path):
    helpers.write_corpus(tmp_path / "mine.txt")
    inkmae.save(helpers.build_model(), "plain")
    assert inkmae.pretrain_config("starter", init="starter", data=["mine.txt"]).anchor_weight == 0
    assert inkmae.pretrain_config(init="plain", data=["mine.txt"]).anchor_weight == 0
    with pytest.raises(inkmae.UserError, match="needs --init with a distilled model"):
        inkmae.pretrain_config(init="plain", data=["mine.txt"], anchor_weight=1)


def test_starter_files_are_small_packaged_and_match_the_config(model):
    weights = inkmae.STARTER / "model.safetensors"
    assert weights.stat().st_size <= 16e6
    assert {weight.dtype for weight in load_file(weights).values()} == {torch.float16}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    patterns = [*project["tool"]["setuptools"]["package-data"]["inkmae.starter"], "__*"]
    assert all(any(fnmatch(file.name, pattern) for pattern in patterns) for file in inkmae.STARTER.iterdir())

    recipe = read_recipe("starter")
    assert recipe["encoder"].items() <= asdict(model.encoder.config).items()
    last = json.loads((inkmae.STARTER / "log.jsonl").read_text(encoding="utf-8").splitlines()[-1])
    assert last["step"] == recipe["steps"]
    card = ModelCard.load(inkmae.STARTER / "README.md")
    assert card.data.library_name == "timm"
    assert recipe["teacher"]["model"] in card.text
