"""The identity and the held-out split of image directories."""

import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from inkmae.data.images import samples
from inkmae.data.images.config import SizingConfig
from inkmae.data.images.loader import ImageLoader
from inkmae.data.images.sources import open_images
from inkmae.util.errors import UserError
from inkmae.util.seeds import hash_seeds

LOADER = ImageLoader(SizingConfig(), 16, 1)


@pytest.fixture
def directory(tmp_path):
    """Return a directory with three copies of each of ten images. BMP files of one size have one byte count."""
    (directory := tmp_path / "images").mkdir()
    for index in range(30):
        Image.new("L", (16, 16), index % 10).save(directory / f"{index}.bmp")
    return directory


def load_levels(dataset):
    indices = np.arange(len(dataset))
    return set(dataset.load(indices, hash_seeds(indices)).pixels[:, 0].tolist())


def test_the_identity_changes_with_pixels_but_not_with_the_location(directory, monkeypatch):
    before = open_images(str(directory), LOADER, 0).train
    copy = shutil.copytree(directory, directory.with_name("copy"))
    assert open_images(str(copy), LOADER, 0).train.identity == before.identity
    Image.new("L", (16, 16), 99).save(copy / "3.bmp")
    after = open_images(str(copy), LOADER, 0).train
    assert after.identity != before.identity and after.fingerprint == before.fingerprint
    monkeypatch.delattr(samples, "hash_image")  # a second start reads no image
    assert open_images(str(directory), LOADER, 0).train.identity == before.identity


@pytest.mark.parametrize("group_copies", [True, False])
def test_copies_stay_in_one_split(directory, group_copies):
    source = open_images(str(directory), LOADER, 0.5, group_copies=group_copies)
    assert len(source.train) + len(source.held_out) == 30 and len(source.held_out)
    assert load_levels(source.train).isdisjoint(load_levels(source.held_out)) == group_copies


def test_a_pickled_dataset_excludes_the_index(directory):
    train = open_images(str(directory), LOADER, 0).train
    assert load_levels(train) == load_levels(pickle.loads(pickled := pickle.dumps(train)))
    assert b".bmp" not in pickled


def test_multi_page_files_are_rejected_before_training(directory):
    Image.new("L", (16, 16), 50).save(directory / "pages.tif", save_all=True, append_images=[Image.new("L", (16, 16))])
    with pytest.raises(UserError, match=r"pages\.tif .* several pages"):
        open_images(str(directory), LOADER, 0)
    loader = ImageLoader(SizingConfig(multi_frame="first"), 16, 1)
    assert 50 in load_levels(open_images(str(directory), loader, 0).train)
