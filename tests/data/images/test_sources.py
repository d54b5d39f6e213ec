import json
import os
import pickle
import shutil
import tarfile
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from inkmae.data.images import samples
from inkmae.data.images.config import AugmentConfig, SizingConfig
from inkmae.data.images.listing import find_image_columns, read_row_images
from inkmae.data.images.loader import ImageLoader
from inkmae.data.images.sources import contains_images, find_images, open_images
from inkmae.data.io import Table
from inkmae.util.errors import UserError
from inkmae.util.seeds import hash_seeds

LOADER = ImageLoader(SizingConfig(), 16, 1)
IMAGES = [np.random.default_rng(i).integers(0, 256, (16 + i, 50 - i), np.uint8) for i in range(12)]
LABELS = ["cat"] * 6 + ["dog"] * 6
NAMES = [f"{label}/{i:02}.{'PNG' if i % 2 else 'png'}" for i, label in enumerate(LABELS)]


def encode_image(pixels, format="PNG"):
    Image.fromarray(pixels).save(file := BytesIO(), format)
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, BytesIO(data))


def load_all(dataset):
    ids = np.arange(len(dataset))
    return dataset.load(ids, hash_seeds(ids))


@pytest.fixture
def root(tmp_path):
    """The same images in every form."""
    data = [encode_image(image) for image in IMAGES]
    for name, content in zip([*NAMES, ".DS_Store", "LICENSE.txt"], [*data, b"\0", b"text"], strict=True):
        (tmp_path / "directory" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "directory" / name).write_bytes(content)
    (tmp_path / "shards").mkdir()
    for shard in (0, 1):
        members = {"._stray.png": b"\0"}
        for i in range(6 * shard, 6 * shard + 6):
            image = encode_image(IMAGES[i], ["PNG", "TIFF", "BMP"][i % 3])
            members |= {f"{i}.cls": f"{LABELS[i]}\n".encode(), f"{i}.left.png": image, f"{i}.json": b"{}"}
        write_tar(tmp_path / f"shards/{shard}.tar", members)
    paths = [f"directory/{name}" for name in NAMES]
    (tmp_path / "paths.csv").write_text("file,label\n" + "".join(map("{},{}\n".format, paths, LABELS)))
    (tmp_path / "lists.jsonl").write_text("".join(json.dumps({"x": paths[i : i + 4]}) + "\n" for i in (0, 4, 8)))
    pq.write_table(pa.table({"name": NAMES, "blob": data, "hash": [b"12"] * 12}), tmp_path / "bytes.parquet")
    structs = [{"bytes": data[i], "path": "x.png"} if i % 2 else {"bytes": None, "path": paths[i]} for i in range(12)]
    (tmp_path / "parts").mkdir()
    pq.write_table(pa.table({"image": structs}), tmp_path / "structs.parquet")
    for part in (0, 1):
        pq.write_table(pa.table({"image": data[6 * part : 6 * part + 6]}), tmp_path / f"parts/{part}.parquet")
    return tmp_path


@pytest.mark.parametrize(
    ("form", "labels"),
    [(form, LABELS) for form in ("directory", "directory/*/*", "parts/../directory", "shards", "shards/*.tar")]
    + [(form, None) for form in ("paths.csv", "lists.jsonl", "bytes.parquet", "structs.parquet", "parts")],
)
def test_every_layout_yields_the_same_samples(root, form, labels):
    path, expected = str(root / form), LOADER.load_patches([[image] for image in IMAGES])
    assert contains_images(path)
    listing = pickle.loads(pickle.dumps(find_images(path)))
    assert listing.labels == labels
    assert [LOADER.read_size(image) for image in listing.images] == [image.shape for image in IMAGES]
    np.testing.assert_equal(LOADER.load_patches([[image] for image in listing.images]), expected)

    train, held_out = pickle.loads(pickle.dumps(open_images(path, LOADER, 0)))[1:3]
    np.testing.assert_equal(load_all(train), expected)
    assert (train.patches, held_out.patches, len(held_out)) == (len(expected.pixels), 0, 0)


def test_text_is_not_detected_as_images(root):
    (books := root / "books").mkdir()
    (books / "one.txt").write_text("Once upon a time.\n" * 500)
    (root / "links.csv").write_text("text,url\nA cat sat.,https://example.org/a.png\n")
    assert not any(map(contains_images, [str(books), str(root / "links.csv"), str(root / "absent"), "hf:some/name"]))
    for name in NAMES:
        (root / "directory" / name).with_suffix(".txt").write_text("A caption.")
        (root / "directory" / name).with_suffix(".gt.txt").write_text("A transcription.")
    (root / "directory/metadata.csv").write_text(f"file_name,text\n{NAMES[0]},A caption.\n", encoding="utf-8")
    assert contains_images(str(root / "directory"))


@pytest.mark.parametrize("cover", ["cover.png", "book.png"])
def test_a_directory_of_text_and_images_drops_neither(tmp_path, cover):
    (tmp_path / "book.txt").write_text("Once upon a time.\n" * 1000, encoding="utf-8")
    (tmp_path / cover).write_bytes(encode_image(IMAGES[0]))
    with pytest.raises(UserError, match=rf"book.txt.*{cover}") as error:
        contains_images(str(tmp_path))
    assert [contains_images(pattern) for pattern in str(error.value).split('"')[1::2]] == [False, True]


@pytest.mark.parametrize(
    ("members", "labels"),
    [
        ("cam.1.png cam.1.cls=0 cam.2.png cam.2.cls=1", ["0", "1"]),
        ("cam.1.cls=0 cam.2.png cam.1.png", ["", "0"]),
        ("a.png a.cls=0 b.png b.cls=1 a.png a.cls=2", ["0", "1", "2"]),
        ("a.left.png a.right.png a.target.cls=7", ["7", "7"]),
        ("a.png a.cls=0 a.png", None),
        ("a.png a.1.cls=0 a.2.cls=1", None),
    ],
)
def test_images_never_take_each_others_labels(tmp_path, members, labels):
    parts = [member.partition("=") for member in members.split()]
    write_tar(tmp_path / "0.tar", [(name, label.encode() or encode_image(IMAGES[0])) for name, _, label in parts])
    if labels:
        assert find_images(str(tmp_path)).labels == labels
    else:
        with pytest.raises(UserError, match=r"which \.cls member"):
            find_images(str(tmp_path))


def test_rows_keep_their_images(root):
    table = Table(root / "lists.jsonl")
    rows = read_row_images(table, find_image_columns(table))
    assert rows == [[root / "directory" / name for name in NAMES[i : i + 4]] for i in (0, 4, 8)]
    assert find_image_columns(Table(root / "bytes.parquet")) == ["blob"]
    (root / "gap.csv").write_text("image,label\na.png,cat\nb.png,cat\n,dog\n")
    assert find_image_columns(Table(root / "gap.csv")) == ["image"]
    with pytest.raises(UserError, match=r"gap.csv:4 has no image"):
        read_row_images(Table(root / "gap.csv"), ["image"])


def test_lengths_match_the_loaded_patches_and_only_training_is_augmented(root):
    loader = ImageLoader(SizingConfig("tiles", tile_size=16), 16, 3, AugmentConfig(crop_scale=0.2, grid_jitter=0.5))
    sides = open_images(str(root / "directory"), loader, 0.5)[1:3]
    for side, augmented in zip(sides, (True, False), strict=True):
        ids = np.arange(len(side))[::-1]
        patches = side.load(ids, hash_seeds(ids))
        assert (
            side.count_patches(ids, hash_seeds(ids)).tolist()
            == np.bincount(patches.sample_indices, patches.grids.prod(1)).tolist()
        )
        assert np.array_equal(patches.pixels, side.load(ids, hash_seeds(1, ids)).pixels) != augmented


def test_the_split_survives_moving_and_adding(root):
    before = open_images(str(root / "directory"), LOADER, 0.5)
    assert len(before.train) + len(before.held_out) == 12 and min(len(before.train), len(before.held_out)) > 0
    moved = shutil.copytree(root / "directory", root / "elsewhere")
    assert open_images(str(moved), LOADER, 0.5).train.fingerprint == before.train.fingerprint
    (moved / "added.png").write_bytes(encode_image(IMAGES[0]))
    after = open_images(str(moved), LOADER, 0.5)
    same = [old.fingerprint == new.fingerprint for old, new in zip(before[1:3], after[1:3], strict=True)]
    assert same.count(True) == 1
    assert len(open_images(str(moved / "added.png"), LOADER, 0.9999).train) == 1


@pytest.mark.parametrize("form", ["directory", "paths.csv"])
def test_the_index_is_reused_but_never_stale(root, monkeypatch, form):
    file, ids = root / "directory" / NAMES[0], np.array([0])
    file.write_bytes(encode_image(np.zeros((20, 20), np.uint8), "BMP"))
    assert open_images(str(root / form), LOADER, 0).train.count_patches(ids, hash_seeds(ids)) == [4]
    with monkeypatch.context() as patch:
        patch.delattr(samples, "open_image")
        assert len(open_images(str(root / form), LOADER, 0).train) == 12
    status = file.stat()
    file.write_bytes(encode_image(np.zeros((4, 100), np.uint8), "BMP"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file.stat().st_size == status.st_size
    assert open_images(str(root / form), LOADER, 0).train.count_patches(ids, hash_seeds(ids)) == [7]


def test_corrupt_images_are_named_counted_and_skipped(root, caplog):
    (root / "directory" / NAMES[0]).write_bytes(b"no image")
    (root / "directory" / NAMES[2]).write_bytes(encode_image(IMAGES[2])[:300])
    for _ in range(2):  # the second time from the cache
        caplog.clear()
        train = open_images(str(root / "directory"), LOADER, 0).train
        assert NAMES[0] in caplog.text and "left out 1 of 12" in caplog.text
    patches = load_all(train)
    assert NAMES[2] in caplog.text and "1 so far" in caplog.text
    assert patches.sample_indices.tolist() == [0, *range(2, 11)]
    np.testing.assert_array_equal(patches.pixels, LOADER.load_patches([[x] for x in IMAGES[1:2] + IMAGES[3:]]).pixels)
    assert [len(part) for part in train.load(np.array([1]), hash_seeds(0))] == [0, 0, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.png", b"no image", "no readable image"),
        ("bad.tar", b"no tar" * 100, "not a complete, uncompressed tar"),
        ("shard.tar.gz", b"", "Decompress it"),
        ("text.csv", b"text,label\nsome words,a\n", "no column of images"),
        ("wrong.csv", b"image,label\nabsent.png,a\n", "absent.png cannot be read"),
    ],
)
def test_a_source_without_images_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_images(str(tmp_path / name), LOADER, 0)


@pytest.mark.parametrize("damage", [lambda data: data[:1024] + b"?" * 512 + data[1536:], lambda data: data[:1700]])
def test_a_corrupt_shard_is_an_error_and_not_truncated(tmp_path, damage):
    write_tar(shard := tmp_path / "0.tar", {"a.png": encode_image(IMAGES[0][:2]), "b.png": encode_image(IMAGES[1])})
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(UserError, match="not a complete"):
        find_images(str(shard))


def test_real_flowers(shared):
    path = str(shared / "images/flowers")
    assert contains_images(path) and not contains_images(str(shared / "pretrain/en"))
    assert np.unique(find_images(path).labels, return_counts=True)[1].tolist() == [25] * 5
    train = open_images(path, LOADER, 0).train
    assert len(load_all(train).pixels) == train.patches
