"""Metrics against independent implementations, and readers on real files."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from inkmae.data.batch import Segments
from inkmae.data.images.config import SizingConfig
from inkmae.data.images.loader import ImageLoader
from inkmae.data.images.tiled import build_cross_attention_masks, collate_tiled, get_tile_sizes, load_tiled_input
from inkmae.data.labeled.examples import Columns, Example
from inkmae.tasks import Parse, Transcribe, find_task
from inkmae.tasks.heads.text_decoder import END
from inkmae.tasks.splits import split_train_dev
from inkmae.tasks.task import split_input

import helpers
from helpers import assert_same


def test_metrics_on_worked_examples():
    targets, predicted = (
        [(2, "nmod:poss"), (0, "root"), (2, "obj"), (2, "punct")],
        [(2, "nmod"), (0, "root"), (2, "obl"), (3, "punct")],
    )
    assert Parse([]).score([targets], [predicted]) == {"words": 4, "uas": 3 / 4, "las": 2 / 4}
    assert Transcribe(9).score(["kitten", "né"], ["sitting", "né"]) == {
        "cer": 3 / 8,
        "wer": 1 / 2,
        "exact_match": 1 / 2,
    }


@given(st.integers(1, 300), st.integers(1, 300), st.integers(16, 64))
def test_parts_of_a_pair_fit_the_limit_and_lose_no_word(first, second, limit):
    pair = tuple(" ".join(f"{side}{n}" for n in range(count)) for side, count in (("a", first), ("b", second)))
    preprocessor = helpers.build_model().preprocessor
    parts = split_input(pair, preprocessor, limit)
    assert all(preprocessor.count_patches(part) <= limit for part in parts)
    assert {word for part in parts for text in part for word in text.split()} == set(" ".join(pair).split())


def test_dev_split_shares_no_input_with_train_and_ignores_the_order():
    examples = [Example(f"text {number % 100}", number) for number in range(300)]
    train, dev = split_train_dev(examples, "")
    assert len(dev) == 30 and len(train) == 270 and not {e.input for e in train} & {e.input for e in dev}
    assert split_train_dev(examples[::-1], "")[1] == dev[::-1]


def test_dev_split_leaves_every_class_and_most_examples_to_train_on():
    examples = [Example(f"text {number}", number // 2) for number in range(400)] + [Example("-", 0)] * 600
    train, dev = split_train_dev(examples, "", by_class=True)
    assert len(dev) == 100 and len({example.target for example in train}) == 200


def test_character_error_rate_ignores_the_unicode_form():
    assert Transcribe(9).score(["ne\u0301", "né"], ["né", "ne\u0301"]) == {"cer": 0, "wer": 0, "exact_match": 1}
    assert Transcribe(9).score(["ne\u0301"], ["ne"])["cer"] == 1 / 2


@pytest.mark.parametrize(
    "make_variant",
    [str.upper, lambda text: text.replace("é", "e\u0301"), lambda text: f" \u200b{text}".replace(" ", "  ")],
)
def test_dev_split_keeps_variants_of_a_text_on_one_side(make_variant):
    examples = [Example(change(f"café {index}"), index) for index in range(50) for change in (str, make_variant)]
    train, dev = split_train_dev(examples, "")
    assert len(dev) == 10 and not {example.target for example in train} & {example.target for example in dev}


def test_dev_split_keeps_copies_of_an_image_on_one_side(tmp_path):
    for index in range(60):
        Image.new("L", (4, 4), index % 20).save(tmp_path / f"{index}.png")
    train, dev = split_train_dev([Example([tmp_path / f"{index}.png"], index % 20) for index in range(60)], "")
    assert len(dev) == 6 and not {example.target for example in train} & {example.target for example in dev}


def test_generation_equals_teacher_forcing():
    torch.manual_seed(0)
    decoder, sources, memory = Transcribe(5).head(32), Segments.from_lengths(np.array([3, 7])), torch.randn(10, 32)
    generated, scores = decoder.generate(memory, sources, 5)
    previous = torch.cat([torch.full((2, 1), END), generated[:, :-1]], 1)
    log_probabilities, best = (
        decoder(previous.flatten(), Segments.from_lengths(np.array([6, 6])), memory, sources).log_softmax(1).max(1)
    )
    assert torch.equal(best, generated.flatten())
    assert_same(log_probabilities.view(2, 6).sum(1), scores, 1e-4)


def test_text_logits_do_not_depend_on_padded_tiles_or_images():
    model, decoder = helpers.build_model(channels=3), Transcribe(5).head(32)
    loader, samples = ImageLoader(SizingConfig("tiles", tile_size=32, max_tiles=4), 16, 3), []
    for images in (helpers.make_images([(32, 64)], 3), helpers.make_images([(64, 64), (32, 32)], 3)):
        tokens, tiles = [9] * len(images) + [1, 2], load_tiled_input(images, loader)
        masks = build_cross_attention_masks(tokens, tiles["images"], 9, 4)
        samples.append({"tokens": tokens, "labels": tokens, "encoder_input": tiles, "encoder_mask": masks})

    def compute_first_logits(batch):
        features = model.encode(batch["encoder_input"]["images"].movedim(-3, -1), sizes=get_tile_sizes(batch))
        count, length = batch["tokens"].shape
        sources = Segments.from_lengths(features.lengths.reshape(count, -1).sum(1))
        return decoder(
            batch["tokens"].flatten(), Segments.from_lengths(np.full(count, length)), features.tokens, sources
        )[:3]

    padded_batch = collate_tiled(samples, pad_max_images=3, pad_max_tiles=6)
    padded_batch["encoder_input"]["images"][get_tile_sizes(padded_batch)[..., 0] == 0] = 99
    assert_same(compute_first_logits(padded_batch), compute_first_logits(collate_tiled(samples[:1])))


@pytest.mark.parametrize(
    ("task", "path", "count"),
    [
        ("classify", "classification/banking77/test.csv", 3080),
        ("classify", "classification/sib200/tha_Thai/dev.tsv", 99),
        ("classify", "pairs/sick/SICK_trial.txt", 500),
        ("classify", "images/flowers", 125),
        ("regress", "regression/stsb/stsb-en-test.csv", 1379),
        ("tag", "ner/masakhaner/amh/dev.txt", 250),
        ("tag", "ner/masakhaner/swa/train.txt", 2109),
        ("tag", "ner/masakhaner/yor/test.txt", 645),
        ("tag", "ud/UD_Vietnamese-VTB/vi_vtb-ud-test.conllu", 800),
        ("parse", "ud/UD_English-EWT/en_ewt-ud-dev.conllu", 2001),
        ("parse", "ud/UD_Coptic-Scriptorium/cop_scriptorium-ud-dev.conllu", 381),
        ("qa", "qa/xquad/xquad.zh.json", 1190),
    ],
)
def test_real_files_read_as_they_are(shared, task, path, count):
    assert len(find_task(task).read(str(shared / path), Columns()).examples) == count
