"""The examples that run a model directory outside inkmae."""

import json
import runpy
import subprocess
import sys

import pytest
import torch

import inkmae

from helpers import ROOT, assert_same

TEXTS = ["a", "Some text that is wider than the strip of the export."]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A small classifier, in today's format."""
    directory = tmp_path_factory.mktemp("classifier")
    inkmae.save(inkmae.load(ROOT / "tests/fixtures/format-1/classifier"), directory)
    return directory


def run_example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name))


def test_stock_timm_returns_the_same_logits_from_text(directory, capsys):
    run_example("timm_only.py", directory, TEXTS[1])
    assert_same(torch.tensor(json.loads(capsys.readouterr().out)), inkmae.load(directory).logits(TEXTS[1]))


def test_onnxruntime_classifies_text_of_any_width_without_torch(directory, tmp_path):
    pytest.importorskip("onnxruntime")
    run_example("onnx_export.py", directory, tmp_path / "model.onnx")
    example = str(ROOT / "examples/onnx_classify.py")
    script = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({example!r})"
    printed = subprocess.check_output([sys.executable, "-c", script, directory, tmp_path / "model.onnx", *TEXTS])
    rows = list(map(json.loads, printed.splitlines()))
    assert_same(torch.tensor([row["logits"] for row in rows]), inkmae.load(directory).logits(TEXTS))
    assert [row["label"] for row in rows] == [prediction.label for prediction in inkmae.predict(directory, TEXTS)]
