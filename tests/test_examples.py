import json
import runpy
import subprocess
import sys

import pytest
import torch
from PIL import Image

import inkmae

import helpers
from helpers import ROOT, assert_same


def test_timm_example_matches_embed_without_importing_inkmae(tmp_path):
    model, image = helpers.build_model(), Image.fromarray(helpers.make_images([(20, 70)], 3)[0])
    inkmae.save(model, tmp_path)
    image.save(tmp_path / "image.png")
    script = f"import sys, runpy; sys.modules['inkmae'] = None; runpy.run_path({str(ROOT / 'examples/timm_only.py')!r})"
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path, tmp_path / "image.png"])
    assert_same(torch.tensor(json.loads(output)), model.embed([image])[0])


def test_the_language_model_learns(tmp_path, capsys):
    inkmae.save(helpers.build_model(), tmp_path)
    runpy.run_path(str(ROOT / "examples/word_language_model.py"))["main"](str(tmp_path), "10")
    first, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first - 0.5


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_the_slurm_script_is_valid_shell():
    assert subprocess.run(["bash", "-n", ROOT / "examples/pretrain.slurm"]).returncode == 0
