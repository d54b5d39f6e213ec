"""Pretraining's data, from paths and from memory."""

import pickle
import random
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from inkmae.data.corpus.config import CorpusConfig
from inkmae.data.datasets import is_image_source, open_source
from inkmae.data.images.config import SizingConfig
from inkmae.data.images.loader import ImageLoader
from inkmae.data.text.renderer import Renderer
from inkmae.util.errors import UserError
from inkmae.util.seeds import hash_seeds

LOADER = ImageLoader(SizingConfig(), 16, 3)
ARRAYS = [np.random.default_rng(i).integers(0, 256, (16 + i, 50 - i, 3), np.uint8) for i in range(8)]
TENSORS = [torch.from_numpy(array).movedim(-1, 0) for array in ARRAYS]
PIL_IMAGES = list(map(Image.fromarray, ARRAYS))
TEXTS = [f"This is line number {number} of the text." for number in range(8)]


def encode_png(image):
    image.save(file := BytesIO(), "PNG")
    return file.getvalue()


def open_data(data, held_out=0.0, column=None):
    return open_source(data, CorpusConfig(held_out=held_out, column=column), Renderer(), LOADER)


def load_all(samples, seed=0):
    indices = np.arange(len(samples))
    patches = samples.load(indices, hash_seeds(seed, indices))
    assert samples.count_patches(indices, hash_seeds(seed, indices)).sum() == len(patches.pixels)
    return patches


class RandomDataset(torch.utils.data.Dataset):
    def __init__(self, resize=False):
        self.resize = resize

    def __len__(self):
        return 4

    def __getitem__(self, index):
        width = random.randint(16, 999) if self.resize else 20
        return torch.rand(3, 16, width) * random.random() * np.random.rand(), index


@pytest.mark.parametrize(
    "data",
    [
        ARRAYS,
        PIL_IMAGES,
        TENSORS,
        [(tensor / 255, "label") for tensor in TENSORS],
        [{"caption": "some words", "image": image} for image in PIL_IMAGES],
    ],
)
def test_images_in_any_form_are_the_same_source(data):
    assert is_image_source(data)
    source = pickle.loads(pickle.dumps(open_data(data)))
    np.testing.assert_equal(load_all(source.train), LOADER.load_patches([[array] for array in ARRAYS]))
    assert source.train.fingerprint == open_data(ARRAYS).train.fingerprint
    assert source.train.identity == open_data(ARRAYS).train.identity != open_data(ARRAYS[1:]).train.identity


def test_content_determines_the_fingerprint_and_the_held_out_split():
    assert open_data([255 - ARRAYS[0], *ARRAYS[1:]]).train.fingerprint != open_data(ARRAYS).train.fingerprint
    train, held_out = open_data(ARRAYS * 2, held_out=0.5)[1:3]
    assert len(train) + len(held_out) == 16 and len(held_out)
    assert {row % 8 for row in train.rows}.isdisjoint(row % 8 for row in held_out.rows)


def test_sample_seeds_control_a_datasets_own_transforms():
    state = torch.get_rng_state()
    first, second = open_data(RandomDataset()).train, open_data(RandomDataset()).train
    assert first.fingerprint == second.fingerprint
    np.testing.assert_equal(load_all(first), load_all(second))
    assert not np.array_equal(load_all(first).pixels, load_all(first, seed=1).pixels)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    "data",
    [
        TEXTS,
        np.array(TEXTS),
        [text.split() for text in TEXTS],
        [(text, 0) for text in TEXTS],
        [{"id": number, "text": text} for number, text in enumerate(TEXTS)],
    ],
)
def test_texts_in_any_form_are_the_same_source(data):
    assert not is_image_source(data)
    assert open_data(data).train.read_texts(np.arange(8)) == TEXTS


def test_the_column_chooses_between_a_tables_text_and_its_images(tmp_path):
    table = pa.table({"image": list(map(encode_png, PIL_IMAGES)), "caption": TEXTS})
    pq.write_table(table, tmp_path / "both.parquet")
    for data in (tmp_path / "both.parquet", table.to_pylist()):
        assert open_data(data, column="caption").train.read_texts(np.arange(8)) == TEXTS
        for column in (None, "image", "the column of another source"):
            assert open_data(data, column=column).train.patches == open_data(ARRAYS).train.patches


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "is empty"),
        (iter(TEXTS), "map-style"),
        ({"train": TEXTS}, "one split"),
        (["a text", None], r"list\[1\] is None"),
        (["a text", PIL_IMAGES[0]], r"list\[1\] is an image"),
        ([(TENSORS[0] / 255 - 0.45) / 0.22], "without Normalize"),
        (RandomDataset(resize=True), "changes its size"),
    ],
)
def test_invalid_data_is_rejected_with_the_cause(data, message):
    with pytest.raises(UserError, match=message):
        load_all(open_data(data).train)
