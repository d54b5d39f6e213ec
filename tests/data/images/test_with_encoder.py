"""The effect of sizing strategies and of the tiled collator on an encoder's output."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from inkmae.data.images.config import SizingConfig
from inkmae.data.images.tiled import build_cross_attention_masks, collate_tiled, get_tile_sizes, load_tiled_input
from inkmae.data.text.renderer import Renderer
from inkmae.inference.model import Model
from inkmae.models.config import EncoderConfig
from inkmae.models.encoder import Encoder

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 32), np.uint8)  # two tiles, one above the other


def make_model(strategy):
    torch.manual_seed(0)
    encoder = Encoder(EncoderConfig(dim=32, depth=1, heads=2))
    return Model(encoder, Renderer(), SizingConfig(strategy, tile_size=32)).eval()


@pytest.mark.parametrize(("strategy", "crosses"), [("masked_tiles", False), ("matched", True)])
def test_tiles_attend_to_each_other_only_under_matched(strategy, crosses):
    model, changed = make_model(strategy), np.vstack([IMAGE[:32], 255 - IMAGE[32:]])
    before, after = (model.encode([image]).tokens.split(4) for image in (IMAGE, changed))
    assert [not torch.allclose(*pair, atol=1e-5) for pair in zip(before, after, strict=True)] == [crosses, True]


def test_the_mask_selects_the_same_tokens_however_the_batch_is_padded():
    model, batch = make_model("tiles"), []
    samples = [[IMAGE[:32], IMAGE], [IMAGE.T]]
    for images in samples:
        tokens, tiled = [9] * len(images) + [5], load_tiled_input(images, model.preprocessor.images)
        masks = build_cross_attention_masks(tokens, tiled["images"], 9, 4)
        batch.append({"tokens": tokens, "encoder_input": tiled, "encoder_mask": masks})
    collated = collate_tiled(batch, pad_direction="left", pad_max_tiles=3, pad_max_images=4)
    features = model.encode(collated["encoder_input"]["images"].movedim(-3, -1), sizes=get_tile_sizes(collated))
    assert len(features.tokens) == 5 * 4
    for images, tokens, mask in zip(samples, features.padded()[0], collated["encoder_mask"], strict=True):
        assert_close(tokens.flatten(0, 2)[mask[-1]], model.encode([images]).tokens)
