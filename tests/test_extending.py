"""The examples of docs/extending.md. Each that uses the trainer runs on two ranks, and resumes on one."""

import ast
import re
import runpy
import shutil

import numpy as np
import pytest
import timm
import yaml
from safetensors.torch import load_file

import inkmae

from helpers import (
    MICRO_CONFIG,
    ROOT,
    assert_same,
    load_last_weights,
    make_sentences,
    read_log,
    write_corpus,
    write_csv,
)
from launching import run_ranks

EXAMPLES = [
    "whole_word_mask",
    "contrastive",
    "own_block",
    "own_task",
    "own_dataset",
    "replaced_words",
    "latent_targets",
]
LOSSES = {"contrastive": {"loss/pixels", "loss/contrastive"}, "own_task": {"loss/range"}}
LOSSES |= {"replaced_words": {"loss/detection"}, "latent_targets": {"loss/latent"}}


@pytest.mark.parametrize("name", [*EXAMPLES, "own_loop"])
def test_an_example_is_short_and_uses_only_documented_names(name):
    source = (ROOT / "examples" / f"{name}.py").read_text(encoding="utf-8")
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    modules = [node.module for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    assert source.count("\n") < 50 and not any(module.startswith("inkmae") for module in modules)
    for public_name in re.findall(r"inkmae\.(\w+)", source):
        assert hasattr(inkmae, public_name) and re.search(rf"`(inkmae\.)?{public_name}\b", page), public_name


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_logs_and_resumes_on_two_processes(name, tmp_path):
    flags = [
        ROOT / "examples" / f"{name}.py",
        "--config",
        MICRO_CONFIG,
        "--steps",
        4,
        "--save_every",
        2,
        "--log_every",
        1,
    ]
    if name == "own_task":
        rows = [("text", "price"), *((text, len(text) + 0.5) for text in make_sentences(40))]
        flags += ["--model", "scratch", "--train", write_csv(tmp_path / "a.csv", rows), "--precision", "fp32"]
    elif name != "own_dataset":
        flags += ["--data", write_corpus(tmp_path / "corpus.txt")]
    flags += {"replaced_words": ["--replace_fraction", 0.5], "latent_targets": ["--shard", "true"]}.get(name, [])
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    run_ranks(2, *flags, "--output", uninterrupted)
    shutil.copytree(uninterrupted, resumed)
    shutil.rmtree(resumed / "checkpoints" / "step-00000004")
    in_batch_negatives = name == "contrastive"  # they depend on how a step is split
    run_ranks(2 if in_batch_negatives else 1, *flags, "--output", resumed)
    assert_same(load_last_weights(resumed), load_last_weights(uninterrupted), 0 if in_batch_negatives else 1e-4)
    lines = read_log(resumed)
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert {key for key in lines[-1] if key.startswith("loss/")} == LOSSES.get(name, {"loss/pixels"})
    if name == "replaced_words":
        assert yaml.safe_load((resumed / "config.yaml").read_text())["replace_fraction"] == 0.5
    if name == "latent_targets":
        first = load_file(uninterrupted / "checkpoints" / "step-00000002" / "weights.safetensors")
        key = "objectives.latent.target_encoder.blocks.0.mlp.fc1.weight"
        assert not first[key].equal(load_last_weights(resumed)[key])
    if name in ("own_task", "own_block"):
        runpy.run_path(str(flags[0]))
        assert inkmae.load(resumed).embed(["a word"]).isfinite().all()
    if name == "own_task":
        ((low, high), _), *_ = inkmae.predict(resumed, ["a word"])
        assert low <= high


def test_own_loop_learns_and_saves_a_timm_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["own_loop.py", str(tmp_path), "5"])
    trained = runpy.run_path(str(ROOT / "examples/own_loop.py"), run_name="__main__")["encoder"]
    first_loss, *_, last_loss = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last_loss < 0.9 * first_loss
    ours, stock = inkmae.load(tmp_path), timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert_same(ours.encoder.state_dict(), trained.state_dict(), 0)
    assert_same(stock(ours.preprocess("a word")[None]).detach(), ours.embed(["a word"]))


def test_the_whole_word_mask_never_cuts_a_word(tmp_path):
    config = inkmae.pretrain_config(MICRO_CONFIG, data=[make_sentences(40)], output=tmp_path)
    collator = inkmae.MaskingCollator(runpy.run_path(str(ROOT / "examples/whole_word_mask.py"))["whole_words"])
    sampler = inkmae.PackedLoader(inkmae.open_sources(config), collator, config).sampler
    draw, _ = next(sampler.iter_steps([0], 400))
    batch = collator.collate(sampler.sources, draw)
    mask = np.isin(np.arange(len(batch.coords)), batch.masked_index)
    masks = np.split(mask, draw.lengths.cumsum())
    strips = sampler.sources[0].render_strips(draw.indices, draw.seeds)
    words = [row[a:b] for row, strip in zip(masks, strips, strict=False) if (~row).sum() > 1 for a, b in strip.spans]
    assert all(word.all() or not word.any() for word in words) and 0.1 < np.mean([word.all() for word in words]) < 0.4
