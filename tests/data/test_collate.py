"""Random masks, padding masks and transforms in the collator."""

import re
from itertools import pairwise

import numpy as np
import pytest
import torch
from accelerate.utils import send_to_device
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from inkmae import MaskingCollator, UserError, unmask
from inkmae.data.config import MaskConfig
from inkmae.data.corpus.config import CorpusConfig
from inkmae.data.corpus.prepare import open_corpus
from inkmae.data.masking import draw_mask
from inkmae.data.padding import get_content_sizes
from inkmae.data.patches import RgbDataset, patchify, unpatchify
from inkmae.data.sampler import MixtureSampler
from inkmae.data.text.config import RenderConfig
from inkmae.data.text.renderer import Renderer
from inkmae.util.seeds import hash_seeds

from helpers import build_autoencoder, make_images, pad_images

MASK_KINDS = ["random", "span", "block"]
for_each_kind = pytest.mark.parametrize("kind", MASK_KINDS)


def draw_masks(grid, config, count=2000):
    return draw_mask(np.array([grid] * count), hash_seeds(np.arange(count)), config).reshape(count, *grid)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(16, 112), (32, 128), (128, 32), (16, 16), (1, 1), (17, 47)])
def test_unpatchify_inverts_patchify_without_cropping(size, channels):
    (image,) = make_images([size], channels)
    pixels, ((rows, columns),), _ = patchify([image], 16)
    restored = unpatchify(pixels, rows, 16)
    assert (rows, columns) == (-(-size[0] // 16), -(-size[1] // 16))
    assert (restored[: size[0], : size[1]] == image).all()
    assert (restored[size[0] :] == 255).all() and (restored[:, size[1] :] == 255).all()


@for_each_kind
@pytest.mark.parametrize("ratio", [0.25, 0.75])
@pytest.mark.parametrize("length", [1, 2, 3, 40])
def test_the_ratio_holds_in_expectation_and_a_patch_stays_visible(kind, ratio, length):
    counts = draw_masks((1, length), MaskConfig(kind, ratio)).sum((1, 2))
    assert counts.max() < length and counts.max() - counts.min() <= 1
    assert counts.mean() == pytest.approx(min(ratio * length, length - 1), abs=0.04)


@for_each_kind
@given(
    grids=st.lists(st.tuples(st.integers(1, 6), st.integers(1, 30)), min_size=1, max_size=6),
    ratio=st.floats(0.01, 0.99),
)
def test_a_mask_does_not_depend_on_other_samples(kind, grids, ratio):
    grids, seeds, config = np.array(grids), hash_seeds(np.arange(len(grids))), MaskConfig(kind, ratio)
    alone = [draw_mask(grids[[n]], seeds[[n]], config) for n in range(len(grids))]
    assert (draw_mask(grids, seeds, config) == np.concatenate(alone)).all()
    assert all(abs(mask.sum() - ratio * len(mask)) <= 1 and not mask.all() for mask in alone)


@for_each_kind
def test_every_position_is_masked_about_equally_often(kind):
    frequencies = draw_masks((1, 60), MaskConfig(kind, 0.25)).mean(0)
    assert frequencies.min() > 0.05 and abs(frequencies[0, 6:-6] - 0.25).max() < 0.06


def test_spans_follow_their_weights_and_keep_their_distance():
    lengths = []
    for mask in draw_masks((1, 529), MaskConfig("span", 0.25), 100):
        spans = [match.span() for match in re.finditer(b"\1+", mask.tobytes())]
        lengths += [stop - start for start, stop in spans]
        assert all(c - b >= max(b - a, d - c) for (a, b), (c, d) in pairwise(spans))
    assert np.bincount(lengths)[1:] / len(lengths) == pytest.approx([0.2, 0.2, 0.2, 0.2, 0.1, 0.1], abs=0.03)


def test_block_masks_are_correlated_along_both_axes():
    for kind, low, high in (("block", 0.75, 1), ("random", 0.45, 0.55)):
        drawn = draw_masks((14, 14), MaskConfig(kind, 0.5), 100)
        assert low < (drawn[:, 1:] == drawn[:, :-1]).mean() < high
        assert low < (drawn[:, :, 1:] == drawn[:, :, :-1]).mean() < high


def test_lists_sizes_and_padding_masks_yield_the_same_batch():
    arrays = make_images([(16, 80), (33, 20), (16, 16)], 3)
    arrays[0][:, 16:32], arrays[0][:, 64:] = 0, 255  # black and white patches are content
    canvas, sizes = pad_images(arrays)
    padding = pad_images([np.zeros_like(array) for array in arrays], fill=1)[0][..., 0].bool()
    calls = [(arrays,), (canvas, sizes), (canvas, None, padding)]
    for batch in (MaskingCollator(MaskConfig("random", 0.5), seed=3)(*arguments) for arguments in calls):
        restored = torch.cat([batch.visible.patches, batch.targets])[batch.restore_index]
        assert (restored.numpy() == patchify(arrays, 16).pixels).all()
        assert torch.equal(restored[batch.masked_index], batch.targets)
        assert torch.equal(batch.coords[batch.visible_index], batch.visible.coords)
        assert batch.valid_segments.cu_seqlens.tolist() == [0, 5, 11, 12]


def test_the_collator_is_seeded_and_draws_new_masks_on_each_call():
    first, second, arrays = MaskingCollator(), MaskingCollator(), make_images([(16, 640)])
    a, b, again = (collator(arrays).masked_index.tolist() for collator in (first, first, second))
    assert a == again != b


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"sizes": torch.tensor([[16, 33]])}, "between"),
        ({"sizes": torch.tensor([16, 16])}, "shape"),
        ({"padding_mask": (torch.arange(32) < 16).expand(1, 16, 32)}, "true on padding"),
    ],
)
def test_invalid_padding_arguments_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        get_content_sizes(torch.zeros(1, 16, 32, 1), **options)


def build_word_batch(dtype=torch.uint8):
    """Return zero-padded word images [2, 3, 16, 40, 1] with two empty slots, their sizes, and the unpadded images."""
    sizes = torch.tensor([[[16, 40], [16, 5], [16, 32]], [[9, 17], [0, 0], [0, 0]]])
    words = [torch.from_numpy(image | 1).to(dtype) for image in make_images(sizes.flatten(0, 1)[:4].tolist())]
    canvas = torch.zeros(6, 16, 40, 1, dtype=dtype)
    for slot, word in zip(canvas, words, strict=False):
        slot[: word.shape[0], : word.shape[1]] = word
    return canvas.unflatten(0, (2, 3)), sizes, words


def mask_odd_patches(sample, generator):
    return np.arange(len(sample.patches)) % 2 == 1


def invert_random_patches(sample, generator):
    inverted = generator.random(len(sample.patches)) < 0.5
    return sample.with_patches(np.where(inverted[:, None], 255 - sample.patches, sample.patches)), inverted


@pytest.mark.parametrize("mask", [MaskConfig("random", 0.5), mask_odd_patches])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
def test_padded_word_images_with_empty_slots_equal_the_list(dtype, mask):
    canvas, sizes, words = build_word_batch(dtype)
    expected = MaskingCollator(mask)(words)
    for padding in ({"sizes": sizes}, {"pad_value": 0}, {"padding_mask": canvas[..., 0] == 0}):
        batch = MaskingCollator(mask)(canvas, **padding)
        assert batch.targets.dtype == dtype and len(batch.targets)
        assert torch.equal(batch.targets.float(), expected.targets.float())
        assert torch.equal(batch.visible.patches.float(), expected.visible.patches.float())
        assert batch.visible.sample_indices.tolist() == [0, 1, 2, 3] and len(batch.visible.keys) == 6


@pytest.mark.parametrize("transform", [None, invert_random_patches])
@pytest.mark.parametrize("mask", [MaskConfig(), mask_odd_patches])
def test_a_batch_of_only_empty_slots_has_no_patches(mask, transform):
    batch = MaskingCollator(mask, transform=transform)(torch.zeros(2, 3, 16, 16, 1), pad_value=0)
    assert batch.targets.shape == batch.visible.patches.shape == (0, 256)


def test_normalized_floats_yield_the_same_loss_as_uint8():
    canvas, sizes, _ = build_word_batch()
    model = build_autoencoder()
    losses = [model(MaskingCollator(MaskConfig("random", 0.5))(x, sizes)) for x in (canvas, canvas / 127.5 - 1)]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([torch.zeros(3, 16, 16)],), "channels last"),
        (([np.zeros((4, 4), np.uint8), np.zeros((4, 4))],), "one dtype"),
        (([np.zeros((4, 4), np.int64)],), "must be uint8"),
        (([np.zeros((4, 4), np.uint8)], torch.tensor([[4, 4]])), "need a padded"),
    ],
)
def test_invalid_image_lists_are_rejected(arguments, message):
    with pytest.raises(UserError, match=message):
        MaskingCollator()(*arguments)


def test_to_and_accelerate_move_every_tensor():
    batch = MaskingCollator(transform=invert_random_patches)(make_images([(16, 80)]))
    for moved in (batch.to("meta"), send_to_device(batch, "meta"), batch.visible.to(torch.device("meta"))):
        assert {leaf.device.type for leaf in tree_leaves(moved) if torch.is_tensor(leaf)} == {"meta"}
    assert batch.to("meta").labels.is_meta and isinstance(batch.to("meta").visible.grids, np.ndarray)


@pytest.mark.parametrize(
    "mask",
    [MaskConfig(), *(MaskConfig(kind, 0) for kind in MASK_KINDS), lambda sample, _: np.zeros(sample.grid, bool)],
)
def test_transform_labels_match_the_transformed_patches(mask):
    arrays = make_images([(32, 80), (16, 160)], 3)
    batch, repeated = (MaskingCollator(mask, transform=invert_random_patches)(arrays) for _ in range(2))
    changed = (unmask(batch).patches != torch.from_numpy(patchify(arrays, 16).pixels)).any(1)
    assert torch.equal(batch.labels, changed) and torch.equal(repeated.labels, changed) and 0 < changed.sum() < 20
    assert (len(batch.targets) > 0) == (mask == MaskConfig())
    assert torch.equal(batch.masked_index, MaskingCollator(mask)(arrays).masked_index)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_transform_replaces_words_in_the_style_of_the_sample(tmp_path, channels):
    def replace_second_word(sample, generator):
        words = list(sample.strip.words)
        assert np.array_equal(sample.with_text(" ".join(words)).patches, sample.patches)
        words[1] = "replacement" * generator.integers(1, 4)
        replaced = sample.with_text(" ".join(words))
        labels = np.zeros(len(replaced.patches), np.int64)
        labels[slice(*replaced.strip.spans[1])] = 1
        return replaced, labels

    (tmp_path / "a.txt").write_text("".join(f"line a number {i}\n" for i in range(8)))
    renderer = Renderer(RenderConfig(augment_sizes=[9]))
    corpus = open_corpus(str(tmp_path / "a.txt"), CorpusConfig(held_out=0, unit="lines"), renderer).train
    sources = [corpus if channels == 1 else RgbDataset(corpus)]
    indices = MixtureSampler(sources, [1.0], 0).peek_samples(np.zeros(1, np.int64), 8)
    collator = MaskingCollator(transform=replace_second_word)
    batch = collator.collate(sources, indices)
    assert (batch.valid_segments.lengths > indices.lengths).all()
    assert batch.targets.shape[1] == 256 * channels and batch.labels.shape == batch.restore_index.shape
    last = collator.collate(sources, indices.take(slice(-1, None)))
    assert last.labels.any() and torch.equal(last.labels, batch.labels[-len(last.labels) :])
    assert torch.equal(last.targets, batch.targets[-len(last.targets) :])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda sample, _: sample, r"\(Sample, labels\)"),
        (lambda sample, _: (sample, [0]), "label for each of the new sample's 2 patches"),
        (lambda sample, _: (sample.with_patches(sample.patches / 2), [0, 0]), "uint8 patches"),
        (lambda sample, _: (sample.with_patches(sample.patches[:1]), [0]), "for the grid"),
        (lambda sample, _: (sample.with_text("a"), [0]), "needs a text sample"),
    ],
)
def test_invalid_transform_results_are_rejected(transform, message):
    with pytest.raises(UserError, match=message):
        MaskingCollator(transform=transform)(make_images([(16, 32)]))
