"""Patches that are not square, from the collator to stock timm."""

import runpy

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional as F

import inkmae
from inkmae import UserError
from inkmae.data.images.config import SizingConfig
from inkmae.data.images.loader import ImageLoader
from inkmae.data.patches import patchify, unpatchify

import helpers
from helpers import MICRO_CONFIG, assert_same, make_images, make_sentences, pad_images


def test_patches_equal_torch_unfold_and_round_trip():
    (image,) = make_images([(64, 24)])
    patches = patchify([image], (32, 8))
    expected = F.unfold(torch.from_numpy(image).permute(2, 0, 1)[None].float(), (32, 8), stride=(32, 8))[0].T
    assert patches.grids.tolist() == [[2, 3]] and np.array_equal(patches.pixels, expected.numpy())
    assert np.array_equal(unpatchify(patches.pixels, 2, (32, 8)), image)


def test_collator_gives_the_same_batch_for_a_list_and_a_padded_tensor():
    images = make_images([(32, 50), (40, 7), (5, 16)], 3)
    padded, sizes = pad_images(images)
    from_list = inkmae.MaskingCollator(patch_size=(32, 8))(images)
    from_tensor = inkmae.MaskingCollator(patch_size=(32, 8))(padded, sizes=sizes)
    assert from_list.visible.grids.tolist() == [[1, 7], [2, 1], [1, 2]]
    assert_same(inkmae.unmask(from_tensor).patches, inkmae.unmask(from_list).patches, 0)


@pytest.mark.parametrize("strategy", ["native", "fixed", "tiles", "dynamic", "line"])
@pytest.mark.parametrize("size", [(700, 90), (33, 2000), (500, 500)])
def test_sizing_keeps_the_budget_and_predicts_the_patch_count(strategy, size):
    loader = ImageLoader(SizingConfig(strategy, max_patches=40, height=64, width=64, tile_size=64), (32, 8), 1)
    (image,) = make_images([size])
    assert len(loader.load_patches([[image]]).pixels) == loader.count_patches([loader.read_size(image)]) <= 40


def test_text_has_the_same_pixels_and_word_extents_as_with_square_patches():
    narrow, square = (helpers.build_model(patch_size=size).preprocessor.renderer for size in ([16, 4], 16))
    text = "two or three words"
    patches = narrow.patches([text])
    assert len(patches.pixels) == narrow.length(text) == 4 * square.length(text)
    assert np.array_equal(unpatchify(patches.pixels, 1, (16, 4))[..., 0], square.render(text).pixels)
    assert np.array_equal(narrow.render(text).spans, 4 * np.array(square.render(text).spans))
    assert max(map(narrow.length, narrow.split(text * 9, 30))) <= 30
    with pytest.raises(UserError, match="divides the patch height"):
        helpers.build_model(patch_size=[16, 32]).embed([text])


def test_pretrained_model_matches_timm_and_transformers_and_reconstructs(tmp_path):
    import transformers

    corpus = helpers.write_corpus(tmp_path / "corpus.txt")
    flags = "--config", MICRO_CONFIG, "--data", corpus, "--steps", 2, "--output", tmp_path
    helpers.run_command("pretrain", *flags, "--encoder.patch_size", 32, 8)
    model = inkmae.load(tmp_path)
    stock = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True).eval()
    wrapped = transformers.AutoModel.from_pretrained(tmp_path / "model").eval()
    assert tuple(stock.get_patch_size()) == model.encoder.config.patch_shape == (32, 8)
    for sample in ("a word", Image.fromarray(make_images([(70, 30)], 3)[0])):
        assert_same(stock(model.preprocess(sample)[None]).detach(), model.embed([sample]))
        assert_same(wrapped(model.preprocess(sample)[None]).pooler_output.detach(), model.embed([sample]))
    helpers.run_command("reconstruct", "a word", "--model", tmp_path, "--output", tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").width == inkmae.render("a word", model=tmp_path).pixels.shape[1]
    config = inkmae.pretrain_config("tiny", data=[make_sentences(9)], init=tmp_path, encoder={"patch_size": (32, 8)})
    assert config.render.patch_shape == (32, 8)


def test_onnxruntime_takes_strips_of_any_width(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    inkmae.save(model := helpers.build_model(patch_size=[32, 8], depth=1), tmp_path)
    monkeypatch.setattr("sys.argv", ["onnx_export.py", str(tmp_path), str(tmp_path / "model.onnx")])
    runpy.run_path(str(helpers.ROOT / "examples/onnx_export.py"))
    (image,) = make_images([(32, 104)])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (vector,) = session.run(None, {"pixels": model.preprocess(image)[None].numpy()})
    assert_same(torch.from_numpy(vector), model.embed([image]), 1e-4)
