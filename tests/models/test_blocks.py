"""The block's settings against stock timm, and custom blocks."""

import json

import pytest
import timm
import torch
from torch import nn

import inkmae
from inkmae.data.config import MaskConfig
from inkmae.data.masking import apply_random_mask
from inkmae.models.blocks import Block

import helpers
from helpers import assert_same, make_batch, make_images

MODERN = {"norm": "rms", "activation": "swiglu", "qk_norm": True}


@pytest.mark.parametrize(
    "settings",
    [
        {"norm": "rms"},
        {"qk_norm": True},
        {"activation": "swiglu", "mlp_ratio": 2.67},
        {"norm_eps": 1e-3},
        {"qk_norm": True, "position_grid": [2, 3]},
        MODERN | {"pool": "map", "class_token": True},
        MODERN | {"position_grid": [2, 3], "fc_norm": True, "norm_eps": 1e-3},
    ],
    ids=str,
)
def test_block_settings_match_stock_timm(settings, tmp_path):
    model = helpers.build_model(**settings)
    inkmae.save(model, tmp_path)
    stock = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    pixels = model.preprocess(make_images([(32, 48)])[0])[None]
    expected = stock(pixels)
    for candidate in model, inkmae.load(tmp_path):
        assert_same(candidate(pixels.movedim(1, -1), sizes=torch.tensor([[32, 48]])), expected)


def test_block_settings_train_in_bf16_without_warnings(recwarn):
    batch = apply_random_mask(make_batch(make_images([(16, 160), (16, 48)])), MaskConfig("random", 0.5))
    with torch.autocast("cpu", torch.bfloat16):
        values = helpers.compute_loss_and_gradients(helpers.build_autoencoder(**MODERN), batch)
    assert all(value.isfinite().all() and value.any() for value in values) and not recwarn


class WithoutMlp(Block):
    name = "without_mlp"

    def __init__(self, config, memory_dim=None):
        super().__init__(config, memory_dim)
        self.mlp = nn.Tanh()


def test_custom_block_counts_flops_saves_and_is_rejected_by_timm(tmp_path):
    model = helpers.build_model(block="without_mlp")
    lengths = make_batch(make_images([(16, 160)])).segments.lengths
    assert helpers.build_encoder().count_flops(lengths) - model.encoder.count_flops(lengths) == 6 * 10 * 2 * (8 * 32**2)
    inkmae.save(model, tmp_path)
    assert_same(inkmae.load(tmp_path).embed(["some text"]), model.embed(["some text"]))
    with pytest.raises(RuntimeError, match="without_mlp"):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True)

    config = json.loads((tmp_path / "config.json").read_bytes())
    config["inkmae"]["encoder"]["block"] = "elsewhere.Block"
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
    with pytest.raises(inkmae.UserError, match=r"the block 'elsewhere\.Block' is none of standard.*import its module"):
        inkmae.load(tmp_path)
