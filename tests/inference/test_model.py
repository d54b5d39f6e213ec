import copy
import json
import pickle
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import inkmae
from inkmae.data.images.config import SizingConfig
from inkmae.data.text.config import RenderConfig
from inkmae.data.text.layouts import LAYOUTS
from inkmae.data.text.renderer import Renderer
from inkmae.inference.batching import find_window_boundaries

import helpers
from helpers import assert_same, make_images, pad_images

POOLS = [{}, {"class_token": True}, {"class_token": True, "pool": "token"}, {"pool": "map"}]
TEXTS = ["a", "a word", "or a longer sentence, with punctuation", "", "a word", "中文 and عربي"]


@pytest.fixture(scope="module")
def model():
    return helpers.build_model(class_token=True)


@pytest.mark.parametrize("config", [*POOLS, {"channels": 3, "patch_size": 14}, {"position_grid": [3, 4]}])
def test_stock_timm_returns_the_same_vectors(tmp_path, config):
    inkmae.save(helpers.build_model(**config), tmp_path)
    ours, stock = inkmae.load(tmp_path), timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    inputs = [*TEXTS, ("a pair", "of texts"), *make_images([(16, 4096), (224, 160), (5, 37), (48, 64)], 3)]
    assert stock.state_dict().keys() == ours.encoder.state_dict().keys()
    assert_same(ours.embed(inputs), torch.cat([stock(ours.preprocess(sample)[None]) for sample in inputs]).detach())


@pytest.mark.parametrize("pool", POOLS)
@settings(max_examples=8)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 90)), min_size=1, max_size=5), fill=st.integers(0, 255)
)
def test_alone_padded_and_packed_inputs_have_the_same_vector(pool, sizes, fill):
    model, samples = helpers.build_model(**pool), make_images(sizes)
    alone, (canvas, slot_sizes) = torch.cat([model.embed([image]) for image in samples]), pad_images(samples, fill)
    assert_same(model.embed(samples), alone)
    assert_same(model.embed(canvas, sizes=slot_sizes), alone)
    assert_same(model.embed(canvas, sizes=slot_sizes, batch_patches=3), alone)


def test_nan_in_the_padding_reaches_neither_vectors_nor_gradients(model):
    samples = make_images([(16, 40), (9, 16), (30, 70)])
    canvas, sizes = pad_images(samples)
    padding = pad_images([np.zeros_like(image) for image in samples], fill=1)[0].bool()
    pixels = model.encoder.normalize_pixels(canvas).masked_fill(padding, torch.nan).requires_grad_()
    for options in ({"sizes": sizes}, {"padding_mask": padding[..., 0]}, {"pad_value": torch.nan}):
        vectors = model(pixels, **options)
        assert_same(vectors, model.embed(samples))
        to_pixels, *others = torch.autograd.grad(vectors[:, 0].sum(), [pixels, *model.parameters()])
        assert all(gradient.isfinite().all() for gradient in others)
        assert (to_pixels[padding] == 0).all() and (to_pixels[~padding] != 0).all()


def test_leading_dimensions_empty_slots_and_inferred_sizes(model):
    samples = make_images([(16, 48), (16, 80), (0, 0), (16, 16), (0, 0), (16, 32)])
    samples[1][:, 16:32] = 0
    canvas, sizes = pad_images(samples)
    features = model.encode(canvas.unflatten(0, (2, 3)), pad_value=0)
    tokens, valid_mask = features.padded()
    assert features.lengths.tolist() == valid_mask.sum(-1).tolist() == [[3, 5, 0], [1, 0, 2]]
    assert (
        tokens.shape == (2, 3, 5, 32)
        and (tokens[~valid_mask] == 0).all()
        and torch.equal(tokens[valid_mask], features.tokens)
    )
    assert (features.pooled[0, 2] == 0).all() and (features.pooled[1, 1] == 0).all()
    assert_same(features.pooled[0, 1], model.embed([samples[1]])[0])
    assert_same(model.embed(canvas[1], sizes=sizes[1]), features.pooled[0, 1])
    assert model.embed([]).shape == (0, 32) and not model.embed(canvas[2:3], sizes=sizes[2:3]).any()


@pytest.mark.parametrize(("model_channels", "image_channels"), [(1, 3), (3, 1)])
def test_all_forms_of_an_image_agree_for_any_channel_count(model_channels, image_channels):
    model, (image,) = helpers.build_model(channels=model_channels), make_images([(20, 40)], image_channels)
    forms = [image, torch.from_numpy(image).permute(2, 0, 1), Image.fromarray(image.squeeze())]
    assert_same(model.embed(forms), model.embed(*pad_images([image])[:1], sizes=torch.tensor([[20, 40]])).expand(3, -1))


def test_repeated_texts_are_encoded_once(model):
    patch_counts = []
    with model.encoder.embeds.register_forward_hook(lambda _, inputs, __: patch_counts.append(len(inputs[0]))):
        features = model.encode(["word", "a", "word"] * 50)
    assert patch_counts == [features.lengths[:2].sum()]
    assert_same(features.tokens, torch.cat([model.encode([text]).tokens for text in ("word", "a", "word")] * 50))


def test_word_vectors_are_the_means_of_their_patches(model):
    inputs = ["some longer words", ["Hà Nội", "is"], ""]
    for sample, words in zip(inputs, model.encode(inputs).words(), strict=True):
        tokens, spans = model.encode([sample]).tokens, inkmae.render(sample).spans
        assert len(words) == len(sample.split() if isinstance(sample, str) else sample)
        for vector, (start, stop) in zip(words, spans, strict=True):
            assert_same(vector, tokens[start:stop].mean(0))


def test_layers_equal_timms_intermediates_and_later_blocks_do_not_run(tmp_path, model):
    inkmae.save(model, tmp_path)
    stock, x = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval(), model.preprocess("some words")[None]
    expected = stock.forward_intermediates(x, [0, 1], norm=True, output_fmt="NLC", intermediates_only=True)
    assert_same([features.tokens[None] for features in model.encode_layers(["some words"], [1, -1])], expected)
    with model.encoder.blocks[1].register_forward_hook(lambda *_: pytest.fail("the second block ran")):
        assert_same(model.embed(["some words"], layer=1), expected[0].mean(1).detach())


def test_a_loaded_model_is_an_ordinary_module(tmp_path, model):
    inkmae.save(model, tmp_path)
    loaded = inkmae.load(tmp_path)
    assert not loaded.training and {weight.dtype for weight in loaded.parameters()} == {torch.float32}
    for clone in (copy.deepcopy(loaded).train(), pickle.loads(pickle.dumps(loaded))):
        assert torch.equal(clone.embed(TEXTS), model.embed(TEXTS))
    assert_same(loaded.bfloat16().embed(TEXTS).float(), model.embed(TEXTS), 0.1)


def test_rendering_and_sizing_are_saved_with_the_model(tmp_path):
    sizing = SizingConfig("tiles", tile_size=32, thumbnail=True)
    model = inkmae.Model(helpers.build_encoder(), Renderer(RenderConfig("bigrams", font_size=11)), sizing)
    inkmae.save(model, tmp_path)
    inputs, stock = (
        ["some words", *make_images([(32, 64)])],
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True),
    )
    assert torch.equal(inkmae.load(tmp_path).embed(inputs), model.embed(inputs))
    assert model.preprocess(inputs[1]).shape == (3, 1, 32, 32)
    assert_same(stock.eval()(model.preprocess(inputs[1])).mean(0).detach(), model.embed(inputs)[1])


def test_load_rejects_a_newer_or_damaged_directory(tmp_path, model):
    inkmae.save(model, tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(inkmae.UserError, match=r"model\.safetensors is missing or damaged"):
        inkmae.load(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["inkmae"]["format_version"] = 99
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(inkmae.UserError, match=r"format version 99.*Upgrade"):
        inkmae.load(tmp_path)


def test_invalid_arguments_raise_user_errors(model):
    for call, message in [
        (lambda: model.embed(torch.zeros(2, 1, 16, 64), pad_value=0), "channels last"),
        (lambda: model.embed(["a"], layer=3), "from 0 to 2"),
        (lambda: model.embed(torch.zeros(1, 16, 16 * 32_769, 1), pad_value=1), "limit is 32,768"),
        (lambda: model.logits(["a"]), "no linear classifier"),
    ]:
        with pytest.raises(inkmae.UserError, match=message):
            call()


def build_windowed_model(layout="bigrams"):
    return inkmae.Model(
        helpers.build_encoder(), Renderer(RenderConfig(layout)), SizingConfig(), pretrained_patches=12
    ).eval()


def test_a_long_text_is_the_length_weighted_mean_of_its_windows():
    model = build_windowed_model()
    text = " ".join(helpers.WORDS)
    window_lengths = []
    with pytest.MonkeyPatch.context() as patch:
        pool = model.encoder.pool
        patch.setattr(
            model.encoder, "pool", lambda x, batch: window_lengths.append(batch.grids[:, 1]) or pool(x, batch)
        )
        features = model.encode([text])
    assert max(np.concatenate(window_lengths)) <= 12 < features.lengths[0]
    strip = inkmae.render(text, layout="bigrams")
    boundaries = find_window_boundaries(strip, 12)
    assert set(boundaries[:-1]) <= {start for start, _ in strip.spans}
    windows = model.encode([strip.pixels[:, 16 * start : 16 * stop, None] for start, stop in pairwise(boundaries)])
    assert_same(features.tokens, windows.tokens)
    assert_same([features.pooled[0], model.embed(text)], [windows.tokens.mean(0)] * 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_windows_keep_every_patch_and_word_and_do_not_affect_other_inputs(layout):
    model = build_windowed_model(layout)
    inputs = [
        "a word",
        helpers.PROSE,
        "中文" * 20,
        ["Hà Nội"] * 9,
        "שלום עולם " * 9,
        helpers.PROSE,
        *make_images([(16, 320)]),
    ]
    features = model.encode(inputs)
    assert features.lengths.tolist() == list(map(model.preprocessor.count_patches, inputs))
    assert_same(features.tokens, torch.cat([model.encode([sample]).tokens for sample in inputs]))
    assert_same(model.embed(inputs, batch_patches=20), torch.cat([model.embed([sample]) for sample in inputs]))
    assert [len(words) for words in model.encode(inputs[:5]).words()] == [2, len(helpers.WORDS), 1, 9, 18]
    model(inputs).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_a_long_pair_is_embedded_in_windows_that_show_both_texts():
    model = build_windowed_model()
    words_per_window = 10 // model.preprocessor.count_patches("word")  # "to" and the separator take a patch each
    assert_same(model.embed([("to", "word " * 60)]), model.embed([("to", "word " * words_per_window)]))
    with pytest.raises(inkmae.UserError, match="trained on at most 12"):
        model.encode([("to", "word " * 60)])


def test_preprocess_rejects_a_text_longer_than_the_trained_length():
    with pytest.raises(inkmae.UserError, match="trained on at most 12"):
        build_windowed_model().preprocess(helpers.PROSE)


def test_starter_embeds_a_repeated_sentence_near_the_sentence():
    sentence = "The committee approved the new budget after a long debate. "
    short, repeated = inkmae.load("starter").embed([sentence, sentence * (3600 // len(sentence))])
    assert torch.cosine_similarity(short, repeated, 0) > 0.8


def test_embed_streams_a_file(tmp_path, model, monkeypatch):
    monkeypatch.setattr("inkmae.inference.embed.CHUNK_ROWS", 7)
    inkmae.save(model, tmp_path / "model")
    texts = helpers.make_sentences(20)
    (tmp_path / "in.csv").write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts)))
    for name in ("out.npy", "out.parquet"):
        helpers.run_command(
            "embed", "--model", tmp_path / "model", "--input", tmp_path / "in.csv", "--output", tmp_path / name
        )
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["input"] == texts
    assert_same([torch.tensor(table["vector"]), torch.tensor(np.load(tmp_path / "out.npy"))], [model.embed(texts)] * 2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_padded_gpu_batch_matches_the_cpu(model):
    canvas, sizes = pad_images(make_images([(16, 48), (0, 0), (30, 70)]))
    vectors = copy.deepcopy(model).cuda().embed(canvas.cuda(), sizes=sizes.cuda())
    assert_same(vectors.cpu(), model.embed(canvas, sizes=sizes), 1e-4)
