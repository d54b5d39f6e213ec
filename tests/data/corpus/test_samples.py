"""The samples of a corpus, for each input format and unit."""

import gzip
import pickle
import unicodedata
from collections import Counter

import numpy as np
import pytest

from inkmae.data.corpus import samples
from inkmae.data.corpus.config import CorpusConfig
from inkmae.data.corpus.prepare import open_corpus, open_texts
from inkmae.data.io import write_table
from inkmae.data.text.config import RenderConfig
from inkmae.data.text.renderer import Renderer
from inkmae.util.errors import UserError
from inkmae.util.seeds import hash_seeds

NO_HELD_OUT = CorpusConfig(held_out=0)


def read_all_texts(split):
    return split.read_texts(np.arange(len(split)))


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl", "a.jsonl.zst", "a.csv", "a.TSV.gz", "a.parquet"])
def test_every_format_yields_same_samples(tmp_path, sentences, renderer, name):
    path = tmp_path / name
    if ".txt" in name:
        content = "\r\n\r\n".join(sentences).encode("utf-8-sig")
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    else:
        write_table(path, {"id": range(300), "url": [f"x.org/{n}" for n in range(300)], "Inhalt": sentences})
    assert read_all_texts(open_corpus(str(tmp_path), NO_HELD_OUT, renderer).train) == sentences


def test_hugging_face_dataset_with_splits(tmp_path, sentences, renderer, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "downloads")
    directory = tmp_path / "set"
    write_table(directory / "test.jsonl", {"text": ["held back"]})
    for lines in (sentences, sentences[:9]):
        write_table(directory / "train.jsonl", {"text": lines})
        assert read_all_texts(open_corpus(f"hf:{directory}", NO_HELD_OUT, renderer).train) == lines
    assert read_all_texts(open_corpus(f"hf:{directory}::test", NO_HELD_OUT, renderer).train) == ["held back"]
    with pytest.raises(UserError, match="cannot be loaded"):
        open_corpus(f"hf:{directory}::nil", NO_HELD_OUT, renderer)


@pytest.mark.parametrize("unit", ["lines", "words", "fill"])
def test_no_word_is_lost_and_every_sample_fits(book, sentences, renderer, unit, small_shards):
    source = open_corpus(str(book), CorpusConfig(unit, max_patches=20, held_out=0.2), renderer, workers=1)
    train, held_out = read_all_texts(source.train), read_all_texts(source.held_out)
    assert Counter(" ".join(train + held_out).split()) == Counter(" ".join(sentences).split())
    assert 0.1 < len(held_out) / len(train + held_out) < 0.3
    assert not set(train) & set(held_out)
    widths = [renderer.render(text).pixels.shape[1] // 16 for text in train]
    assert max(widths) <= 20 and sum(widths) == source.train.patches
    assert (unit == "words") == all(" " not in text for text in train)
    assert (unit == "fill") == (np.mean(widths) > 17)


def test_fill_stays_within_a_document(tmp_path, renderer):
    (tmp_path / "a.txt").write_text("one\n\ntwo\n")
    (tmp_path / "b.txt").write_text("three")
    (tmp_path / "c.csv").touch()
    write_table(tmp_path / "d.jsonl", {"text": ["four\nfive", None, ["six", "seven"]]})
    source = open_corpus(str(tmp_path), CorpusConfig("fill", held_out=0), renderer)
    assert read_all_texts(source.train) == ["one two", "three", "four five", "six seven"]


def test_held_out_split_is_same_for_every_source_and_unit(sentences, renderer):
    denormalized = [unicodedata.normalize("NFD", line).replace(" ", " \t") for line in reversed(sentences)]
    first = read_all_texts(open_texts("a", sentences, CorpusConfig(held_out=0.3), renderer).held_out)
    for unit in ("lines", "fill"):
        second = read_all_texts(open_texts("b", denormalized, CorpusConfig(unit, held_out=0.3), renderer).held_out)
        assert [" ".join(unicodedata.normalize("NFC", text).split()) for text in reversed(second)] == first


def test_single_line_is_trained_on_and_blank_corpus_is_rejected(renderer):
    source = open_texts("one", ["a line"], CorpusConfig(held_out=0.999), renderer)
    assert (read_all_texts(source.train), read_all_texts(source.held_out)) == (["a line"], [])
    with pytest.raises(UserError, match="blank contains no text"):
        open_texts("blank", [" \n\t"], NO_HELD_OUT, renderer)


def test_seed_determines_length_and_style(book, monkeypatch):
    monkeypatch.setattr(samples, "MAX_RESIDENT_BYTES", 0)
    renderer = Renderer(RenderConfig(augment_sizes=[8.0]))
    train = open_corpus(str(book), CorpusConfig(max_patches=30), renderer).train
    indices = np.random.default_rng(0).integers(len(train), size=40)
    seeds = hash_seeds(1, np.arange(40))
    pickled = pickle.dumps(train)
    assert len(pickled) < 1000
    loaded = pickle.loads(pickled).load(indices, seeds)
    assert loaded.grids[:, 1].tolist() == train.count_patches(indices, seeds).tolist()
    strips = np.split(loaded.pixels, np.cumsum(loaded.grids[:-1, 1]))
    styles = [
        [np.array_equal(strip, renderer.patches([text], [style]).pixels) for style in (0, 1)].index(True)
        for strip, text in zip(strips, train.read_texts(indices), strict=True)
    ]
    assert 10 < sum(styles) < 30


def test_control_characters_and_very_long_lines_are_preserved(tmp_path, renderer, small_shards):
    lines = ["a\x00b\x1b[0m \x7f", "\u200b", "x" * 100_000, "word " * 20_000]
    (tmp_path / "a.txt").write_text("\n".join(lines), "utf-8")
    train = open_corpus(str(tmp_path), NO_HELD_OUT, renderer, workers=1).train
    assert "".join(read_all_texts(train)).replace(" ", "") == "".join(lines).replace(" ", "")
    indices = np.arange(len(train))
    assert (
        1
        <= train.count_patches(indices, hash_seeds(indices)).min()
        <= train.count_patches(indices, hash_seeds(indices)).max()
        <= 128
    )
    assert (
        len(train.load(indices[:3], hash_seeds(indices[:3])).pixels)
        == train.count_patches(indices[:3], hash_seeds(indices[:3])).sum()
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"one\ncaf\xe9\ntwo\n"),
        ("a.jsonl", b'{"text": "one"}\n{"text": "cut\n{"text": "two"}\n'),
        ("a.jsonl", b'{"text": "one"}\n{"id": 3}\n{"text": "two"}\n'),
        ("a.csv", b"id,text\n1,too,many\n2,one\n3,two\n"),
    ],
)
def test_invalid_line_error_names_skip_errors_flag(tmp_path, renderer, caplog, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=rf"{name}:2 .*--corpus.skip_errors true"):
        open_corpus(str(tmp_path), NO_HELD_OUT, renderer)
    for _ in range(2):
        source = open_corpus(str(tmp_path), CorpusConfig(held_out=0, skip_errors=True), renderer)
        assert read_all_texts(source.train) == ["one", "two"]
    assert caplog.text.count("skipped 1 unreadable line") == 2


def test_uncovered_characters_are_reported_from_the_cache_too(renderer, caplog):
    for _ in range(2):
        open_texts("odd", ["a \U000f0000", "a \U000f0000"], NO_HELD_OUT, renderer)
    assert caplog.text.count("no font covers 2 character(s), most often U+F0000") == 2


def test_ambiguous_column_error_names_column_flag(tmp_path, renderer):
    write_table(tmp_path / "a.csv", {"english": ["a cat", "a dog"], "german": ["eine Katze", "ein Hund"]})
    with pytest.raises(UserError, match=r"it has: english, german\). Pass --corpus.column"):
        open_corpus(str(tmp_path), NO_HELD_OUT, renderer)
    source = open_corpus(str(tmp_path), CorpusConfig(held_out=0, column="German"), renderer)
    assert read_all_texts(source.train) == ["eine Katze", "ein Hund"]


@pytest.mark.parametrize(
    "setting", [{"unit": "line"}, {"max_patches": 0}, {"held_out": 1}, {"weights": [1, -1]}, {"temperature": 0}]
)
def test_invalid_setting_error_names_the_setting(setting):
    with pytest.raises(UserError, match=f"corpus.{next(iter(setting))} is"):
        CorpusConfig(**setting)
