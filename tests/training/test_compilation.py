import pytest
import torch

import inkmae
from inkmae.models.encoder import Encoder
from inkmae.training import compilation

import helpers
from helpers import MICRO_CONFIG, read_log, write_corpus


@pytest.mark.parametrize(
    ("name", "settings", "device", "world_size", "expected"),
    [
        ("base", {}, "cuda", 8, (True, False)),
        ("base", {"steps": 20}, "cuda", 1, (False, False)),
        ("base", {"minutes": 1}, "cuda", 1, (False, False)),
        ("small", {}, "cuda", 1, (True, False)),
        ("small", {"graphs": True, "fused_rope": True}, "cuda", 1, (True, True)),
        ("small", {"minutes": 10, "recompute": True, "graphs": True}, "cuda", 1, (True, False)),
        ("small", {"compile": False, "graphs": True}, "cuda", 2, (False, False)),
        ("demo", {}, "cuda", 1, (False, False)),
        ("small", {"graphs": True}, "cpu", 1, (False, False)),
        ("demo", {"compile": True}, "cpu", 1, (True, False)),
    ],
)
def test_compile_options_follow_run_length_and_device(
    name, settings, device, world_size, expected, monkeypatch, caplog
):
    monkeypatch.setattr(compilation, "can_compile", lambda _: True)
    config = inkmae.pretrain_config(config=name, data=["demo:"], **settings)
    with torch.device("meta"):
        model = Encoder(config.encoder)
    run_shape = torch.device(device), world_size, config.batch_patches, config.steps
    options = compilation.choose_compile_options(config, model, *run_shape)
    assert (options.compile, options.graphs) == expected
    assert options.fused_rope == ("fused_rope" in settings)
    assert ("Not using CUDA graphs" in caplog.text) == ("graphs" in settings and not options.graphs)


def test_training_continues_without_a_compiler(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(compilation, "can_compile", compilation.can_compile.__wrapped__)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    flags = "--data", write_corpus(tmp_path / "a.txt"), "--output", tmp_path / "run", "--steps", 2, "--compile", "true"
    torch.compiler.reset()
    with torch._inductor.config.patch({"cpp.cxx": (None, str(tmp_path / "no-such-compiler"))}):
        helpers.run_command("pretrain", "--config", MICRO_CONFIG, *flags)
    assert "Not compiling" in caplog.text and read_log(tmp_path / "run")[-1]["step"] == 2
