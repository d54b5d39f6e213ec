"""What earlier releases stored must open in every later one. These fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import yaml

import inkmae
from inkmae.inference.autoencoder import load_autoencoder, read_model_configs

import helpers
from helpers import assert_same, read_log

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("format-*"))


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_model_directories_return_the_same_outputs(expected):
    model, stock = inkmae.load("run/model"), timm.create_model("local-dir:run/model", pretrained=True).eval()
    assert_same(model.embed([expected["text"]])[0], torch.tensor(expected["vector"]))
    assert_same(stock(model.preprocess(expected["text"])[None])[0].detach(), torch.tensor(expected["vector"]))
    for name in ("classifier", "parser"):
        ((label, confidence),) = inkmae.predict(name, [expected["text"]])
        assert json.loads(json.dumps(label)) == expected[name][0]
        assert confidence == pytest.approx(expected[name][1], abs=1e-5)


def test_checkpoint_resumes_on_its_prepared_corpus_with_the_same_losses(expected):
    helpers.run_command("pretrain", "--config", "run/config.yaml", "--steps", 6)
    assert [line["loss"] for line in read_log(Path("run"))] == pytest.approx(expected["losses"], abs=1e-5)


def test_model_configs_are_those_of_the_loaded_autoencoder(expected):
    model, autoencoder = load_autoencoder("run")
    assert read_model_configs("run") == (model.encoder.config, autoencoder.config)
    assert read_model_configs("classifier") == (inkmae.load("classifier").encoder.config, None)


def test_pretrained_length_is_read_from_the_run_of_an_older_model(expected):
    assert inkmae.load("run").pretrained_patches == 32


@pytest.mark.parametrize("name", ["parse-0.2", "parse-0.3", "classify-0.3"])
def test_unfinished_fine_tuning_run_resumes_with_the_same_losses(tmp_path, monkeypatch, name):
    """The data has texts that differ only in case, which today's dev split would divide differently."""
    monkeypatch.chdir(shutil.copytree(FIXTURES[0].with_name("finetuning-runs"), tmp_path / "copy"))
    shutil.copytree(FIXTURES[0] / "run/model", "start")
    run, task = Path(name), name.partition("-")[0]
    losses = json.loads((run / "expected.json").read_text())["losses"]
    train = "trees.conllu" if task == "parse" else "texts.csv"
    inkmae.finetune(model="start", task=task, train=train, output=run, precision="fp32", log_every=1, keep=9)
    assert [line["loss"] for line in read_log(run)] == pytest.approx(losses, abs=1e-4)
    inkmae.finetune(run / "config.yaml")  # which is in today's format now


def test_run_with_seeds_of_release_0_3_resumes(tmp_path, monkeypatch):
    """Only the config of each seed has the resolved `case`."""
    monkeypatch.chdir(shutil.copytree(FIXTURES[0].with_name("finetuning-runs"), tmp_path / "copy"))
    shutil.copytree(FIXTURES[0] / "run/model", "start")
    shutil.copytree("classify-0.3", "seeds/seed-0")
    settings = yaml.safe_load(Path("classify-0.3/config.yaml").read_text())
    Path("seeds/config.yaml").write_text(yaml.safe_dump(settings | {"case": None, "seeds": [0]}))
    config = inkmae.finetune_config(model="start", train="texts.csv", output="seeds", precision="fp32", seeds=[0])
    assert config.case == settings["case"]
