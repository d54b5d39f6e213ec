"""Finding a checkpoint, and one-line rejections of what cannot be imported faithfully."""

import json
import re
import shutil
import zipfile
from argparse import Namespace
from fnmatch import fnmatch
from fractions import Fraction
from functools import partial
from pathlib import PurePosixPath

import pytest
import timm
import torch
import transformers as hf
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import inkmae
from inkmae.models.pretrained import hub, import_checkpoint, resolve_model_path
from inkmae.models.pretrained.files import read_weights
from inkmae.models.pretrained.source import compute_mlp_ratio

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "image_size": 32}


def get_error_message(function, argument):
    with pytest.raises(inkmae.UserError) as caught:
        function(argument)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def change_config(directory, **changes):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def vit(tmp_path):
    torch.manual_seed(0)
    hf.ViTModel(hf.ViTConfig(**SMALL), add_pooling_layer=False).save_pretrained(tmp_path / "vit")
    return tmp_path / "vit"


@pytest.fixture
def cache(vit, tmp_path, monkeypatch):
    """Return a function that lists the downloads from a mock hub, whose only model is owner/vit."""

    def snapshot_download(name, allow_patterns, revision=None):
        if name != "owner/vit" or revision not in (None, "refs/pr/1"):
            raise ConnectionError("no route\nand a long story")
        for file in vit.rglob("*.*"):
            if any(fnmatch(file.relative_to(vit).as_posix(), pattern) for pattern in allow_patterns):
                copy = tmp_path / "cache" / file.relative_to(vit)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)
        return str(tmp_path / "cache")

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return lambda: {file.name for file in (tmp_path / "cache").rglob("*.*")}


def test_only_the_config_and_the_best_weights_are_downloaded(vit, cache):
    for name in ("pytorch_model.bin", "open_clip_model.safetensors", "tf_model.h5"):
        (vit / name).touch()
    assert inkmae.load("owner/vit").dim == 8
    assert cache() == {"config.json", "model.safetensors"}


def test_pickled_weights_are_downloaded_if_there_are_no_others(vit, cache):
    (vit / "model.safetensors").rename(vit / "pytorch_model.bin")
    resolve_model_path("hf-hub:owner/vit")
    assert cache() == {"config.json", "pytorch_model.bin"}


def test_a_revision_is_named_as_in_timm(cache):
    assert inkmae.load("hf-hub:owner/vit@refs/pr/1").dim == inkmae.load("owner/vit@refs/pr/1").dim == 8
    assert "owner/vit@other is not a path" in get_error_message(resolve_model_path, "hf-hub:owner/vit@other")


def test_inkmae_model_is_downloaded_with_its_heads_and_fonts(vit, cache):
    change_config(vit, inkmae={})
    (vit / "fonts").mkdir()
    for name in ("task.safetensors", "fonts/own.ttf", "README.md"):
        (vit / name).touch()
    resolve_model_path("owner/vit")
    assert cache() == {"config.json", "model.safetensors", "task.safetensors", "own.ttf"}


def test_unsupported_architecture_is_rejected_before_downloading_weights(vit, cache):
    change_config(vit, model_type="dinov2")
    assert "owner/vit has the architecture dinov2" in get_error_message(resolve_model_path, "owner/vit")
    assert cache() == {"config.json"}


@pytest.mark.parametrize("name", ["runs/tiny/model", "./x", "../x", "/x/y", "vit/x", "x", "saved/mae.pth", ""])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, cache):
    assert get_error_message(resolve_model_path, name).startswith(f'there is no file or directory "{name}"')


def test_a_hub_failure_names_the_model_and_the_cause(cache):
    assert "owner/other is not a path, and the hub did not return it (no route)" in get_error_message(
        resolve_model_path, "owner/other"
    )


def test_every_missing_weight_is_named_as_the_checkpoint_names_it(vit):
    weights = {name: value.clone() for name, value in load_file(vit / "model.safetensors").items()}
    for missing in weights:
        save_file({name: value for name, value in weights.items() if name != missing}, vit / "model.safetensors")
        assert f"lacks the weight {missing}." in get_error_message(import_checkpoint, vit)


@pytest.mark.parametrize(
    ("name", "value"),
    [("adapter.weight", torch.ones(2)), ("layernorm.bias", torch.ones(3)), ("layernorm.bias", torch.ones(8).char())],
)
def test_unknown_misshapen_or_quantized_weight_is_named(vit, name, value):
    save_file(load_file(vit / "model.safetensors") | {name: value}, vit / "changed")
    (vit / "changed").replace(vit / "model.safetensors")
    assert name in get_error_message(import_checkpoint, vit)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "swin"}, "swin"),
        ({"architecture": "resnet18"}, "resnet18"),
        ({"hidden_act": "relu"}, "activation relu"),
        ({"qkv_bias": False}, "qkv bias"),
        ({"patch_size": [8, 16]}, "not square"),
        ({"num_channels": 4}, "4 channels"),
        ({"hidden_size": "wide"}, "describe no model"),
        ({"num_hidden_layers": 100_000}, "100,000 blocks"),
        ({"intermediate_size": 10**10}, "but the model that it describes"),
        ({"architecture": "vit_tiny_patch16_224", "model_args": {"depth": 100_000}}, "100,000 blocks"),
        ({"architecture": "vit_tiny_patch16_224", "model_args": {"embed_dim": 3 << 20}}, "lacks the weight"),
        ({"model_type": "vit_mae", "architectures": ["ViTMAEForPreTraining"]}, "lacks the weight decoder."),
    ],
)
def test_an_unsupported_config_is_named(vit, changes, expected):
    change_config(vit, **changes)
    message = get_error_message(import_checkpoint, vit)
    assert expected in message and message.startswith(str(vit))


@pytest.mark.parametrize(
    ("architecture", "changes", "expected"),
    [
        ("vit_tiny_patch16_224", {"init_values": 0.1}, "LayerScale"),
        ("vit_tiny_patch16_224", {"reg_tokens": 2}, "register tokens"),
        ("vit_tiny_patch16_224", {"qk_norm": True}, "qk-norm"),
        ("vit_tiny_patch16_224", {"pre_norm": True}, "pre-norm"),
        ("vit_tiny_patch16_224", {"act_layer": "quick_gelu"}, "QuickGELU"),
        ("vit_tiny_patch16_224", {"norm_layer": "rmsnorm"}, "RmsNorm"),
        ("vit_tiny_patch16_224", {"global_pool": "max"}, '"max" pooling'),
        ("vit_tiny_patch16_224", {"global_pool": "avg", "pool_include_prefix": True}, "pooled with the patches"),
        ("vit_tiny_patch16_224", {"use_naflex": True, "reg_tokens": 2}, "register tokens"),
        ("vit_tiny_patch16_224", {"use_naflex": True, "pos_embed_ar_preserving": True}, "plain bicubic resizing"),
        ("vit_tiny_patch16_224", {"use_naflex": True, "rope_type": "axial"}, "both a position table and RoPE"),
        ("vit_base_patch16_rpn_224", {"init_values": None}, "ResPostBlock"),
        ("deit_tiny_distilled_patch16_224", {}, "distillation"),
    ],
)
def test_an_unsupported_timm_feature_is_named(tmp_path, architecture, changes, expected):
    arguments = {"img_size": 32, "embed_dim": 8, "depth": 1, "num_heads": 2} | changes
    save_file(timm.create_model(architecture, **arguments).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": architecture, "model_args": arguments}))
    assert expected in get_error_message(import_checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"model": {}, "args": Fraction(1, 2)}, "fractions.Fraction"),
        ([1, 2], "contains no weights"),
        ({"conv1.weight": torch.ones(1)}, "not laid out like an MAE checkpoint"),
    ],
)
def test_pickle_without_mae_weights_is_rejected(tmp_path, content, expected):
    torch.save(content, tmp_path / "other.pth")
    assert expected in get_error_message(import_checkpoint, tmp_path / "other.pth")


@pytest.mark.parametrize("module", [b"pathlib", b"pathlib._local"])
@pytest.mark.parametrize("kind", [b"PosixPath", b"WindowsPath"])
def test_pickled_path_loads_from_any_python_version_and_platform(tmp_path, module, kind):
    file = tmp_path / "mae.pth"
    torch.save({"model": {}, "args": Namespace(data=PurePosixPath("a"))}, file)
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    pattern = rb"pathlib[._a-z]*\nPurePosixPath"
    members["mae/data.pkl"], count = re.subn(pattern, module + b"\n" + kind, members["mae/data.pkl"])
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert count == 1 and str(read_weights(file)[1]["data"]) == "a"


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older versions of torch load the legacy format safely")
def test_legacy_format_is_named_with_a_remedy_that_works(tmp_path):
    file = tmp_path / "mae.pth"
    torch.save({"weight": torch.ones(2)}, file, _use_new_zipfile_serialization=False)
    message = get_error_message(read_weights, file)
    assert "legacy non-zip format" in message and "torch.save(torch.load(FILE, weights_only=False)" in message
    torch.save(torch.load(file, weights_only=False), tmp_path / "converted.pth")
    assert read_weights(tmp_path / "converted.pth")[0].tensors["weight"].tolist() == [1, 1]


def test_offline_snapshot_needs_its_preprocessor_config_unless_the_repository_has_none(vit, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--owner--vit", "a" * 40
    snapshot = shutil.copytree(vit, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(hub, "snapshot_download", partial(hub.snapshot_download, local_files_only=True))
    for name in "owner/vit", snapshot:
        assert "cached without preprocessor_config.json" in get_error_message(inkmae.load, name)

    (snapshot / "preprocessor_config.json").write_text('{"image_mean": [0.25]}')
    assert inkmae.load("owner/vit").encoder.config.mean == [0.25]

    (snapshot / "preprocessor_config.json").unlink()
    (repository / ".no_exist" / commit).mkdir(parents=True)
    (repository / ".no_exist" / commit / "preprocessor_config.json").touch()
    assert inkmae.load("owner/vit").encoder.config.mean == [0.5]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "mae.pth"])
def test_a_damaged_file_is_named(vit, name):
    (vit / name).write_text("not what it should be")
    message = get_error_message(import_checkpoint, vit / name if name == "mae.pth" else vit)
    assert name in message and "damaged" in message


@pytest.mark.parametrize(("name", "expected"), [("config.json", "no config.json"), ("model.safetensors", "no weights")])
def test_incomplete_directory_error_names_the_missing_file(vit, name, expected):
    (vit / name).unlink()
    assert expected in get_error_message(import_checkpoint, vit)


def test_mlp_width_round_trips_through_its_ratio():
    assert all(
        int(dim * compute_mlp_ratio(hidden, dim)) == hidden for dim in (49, 768, 1152) for hidden in range(1, 5000)
    )
