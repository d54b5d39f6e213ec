"""Preparing, reusing, resuming and rejecting a corpus."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

from inkmae.data.corpus import shards
from inkmae.data.corpus.config import CorpusConfig
from inkmae.data.corpus.prepare import open_corpus
from inkmae.data.text.config import RenderConfig
from inkmae.data.text.renderer import Renderer
from inkmae.util.errors import UserError

CONFIG = CorpusConfig(held_out=0.1)

KILLED_PREPARATION_SCRIPT = """
import multiprocessing, os, pathlib, sys
from inkmae.data.corpus import prepare, shards, store

shards.SHARD_CHARACTERS = 3000
save = store.Manifest.save

def exit_before_saving(manifest, directory):
    if manifest.shards == 4:
        os._exit(9 if multiprocessing.active_children() and "torch" not in sys.modules else 1)
    save(manifest, directory)

store.Manifest.save = exit_before_saving
prepare.open_corpus(sys.argv[1], prepare.CorpusConfig(held_out=0.1), prepare.Renderer(), pathlib.Path(sys.argv[2]), 2)
"""


@pytest.fixture
def built_shards(monkeypatch):
    """One entry for each shard that this process has built."""
    calls, build = [], shards.build_shard
    monkeypatch.setattr(shards, "build_shard", lambda *args, **kwargs: calls.append(1) or build(*args, **kwargs))
    return calls


def read_data_files(directory):
    return {file.name: file.read_bytes() for file in directory.glob("*.bin")}


def test_cache_is_reused_only_for_same_files_and_settings(book, renderer, built_shards):
    first = open_corpus(str(book), CONFIG, renderer)
    open_corpus(str(book), replace(CONFIG, weights=[2.0], temperature=3.0), renderer)
    assert len(built_shards) == 1
    for change in [{"unit": "words"}, {"max_patches": 9}, {"held_out": 0.5}]:
        assert len(open_corpus(str(book), replace(CONFIG, **change), renderer).train) != len(first.train)
    assert open_corpus(str(book), CONFIG, Renderer(RenderConfig("continuous"))).train.patches < first.train.patches


@pytest.mark.parametrize("output", [None, "prepared"])
def test_edit_with_same_size_and_mtime_is_detected(book, renderer, output):
    output = output and book.parent / output
    before, status = open_corpus(str(book), CONFIG, renderer, output).train, book.stat()
    book.write_bytes(book.read_bytes().replace(b"a", b"z"))
    os.utime(book, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = open_corpus(str(book), CONFIG, renderer, output).train
    assert ["z" in "".join(split.read_texts(np.arange(50))) for split in (before, after)] == [False, True]
    assert before.fingerprint != after.fingerprint
    if output:
        with pytest.raises(UserError, match="prepared again"):
            pickle.loads(pickle.dumps(before))


def test_moved_files_keep_their_fingerprint(book, renderer):
    before = open_corpus(str(book), CONFIG, renderer)
    after = open_corpus(str(book.rename(book.with_name("moved.txt"))), CONFIG, renderer)
    assert before.train.fingerprint == after.train.fingerprint != after.held_out.fingerprint


def test_prepared_directory_is_self_contained_and_validated(book, renderer, tmp_path):
    raw = open_corpus(str(book), CONFIG, renderer, tmp_path / "out")
    book.unlink()
    directory = shutil.copytree(tmp_path / "out", tmp_path / "copy")
    assert open_corpus(str(directory), CONFIG, renderer).train.read_texts([0, 7]) == raw.train.read_texts([0, 7])
    with pytest.raises(UserError, match=r"prepared with corpus\.unit lines, but this run has fill"):
        open_corpus(str(directory), replace(CONFIG, unit="fill"), renderer)
    with pytest.raises(UserError, match=r"prepared with render\.layout monospace, but this run has bigrams"):
        open_corpus(str(directory), CONFIG, Renderer(RenderConfig("bigrams")))
    (directory / "train.text.bin").write_bytes(b"cut")
    with pytest.raises(UserError, match="truncated"):
        open_corpus(str(directory), CONFIG, renderer)
    manifest = directory / "corpus.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="format version 99"):
        open_corpus(str(directory), CONFIG, renderer)


def test_output_with_other_files_is_rejected_and_unchanged(book, renderer):
    with pytest.raises(UserError, match="contains other files"):
        open_corpus(str(book), CONFIG, renderer, book.parent)
    assert list(book.parent.iterdir()) == [book]


def test_killed_parallel_preparation_resumes_to_same_bytes(book, renderer, tmp_path, small_shards, built_shards):
    open_corpus(str(book), CONFIG, renderer, tmp_path / "uninterrupted", workers=1)
    total, directory = len(built_shards), tmp_path / "killed"
    # The pipes close only after the workers have exited too.
    run = subprocess.run(
        [sys.executable, "-c", KILLED_PREPARATION_SCRIPT, book, directory], capture_output=True, timeout=120
    )
    assert run.returncode == 9, run.stderr
    with pytest.raises(UserError, match="only partly prepared"):
        open_corpus(str(directory), CONFIG, renderer)
    open_corpus(str(book), CONFIG, renderer, directory, workers=1)
    assert len(built_shards) == 2 * total - 3
    assert read_data_files(directory) == read_data_files(tmp_path / "uninterrupted")


def test_worker_count_does_not_change_output(book, renderer, tmp_path, small_shards):
    for workers in (1, 2):
        open_corpus(str(book), replace(CONFIG, unit="fill"), renderer, tmp_path / str(workers), workers)
    assert read_data_files(tmp_path / "1") == read_data_files(tmp_path / "2") != {}


def test_concurrent_runs_prepare_once(book, renderer, built_shards):
    with ThreadPoolExecutor(3) as pool:
        sources = list(pool.map(lambda _: open_corpus(str(book), CONFIG, renderer), range(3)))
    assert len(built_shards) == len({source.train.fingerprint for source in sources}) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="counts file descriptors")
def test_file_descriptor_count_is_independent_of_file_count(tmp_path, sentences, renderer, small_shards):
    for index, sentence in enumerate(sentences):
        (tmp_path / f"{index}.txt").write_text(sentence, "utf-8")
    before = psutil.Process().num_fds()
    source = open_corpus(str(tmp_path), CONFIG, renderer, workers=1)
    assert len(source.train) + len(source.held_out) == 300
    assert psutil.Process().num_fds() <= before + 6


def test_prepared_directory_is_overwritten_only_from_same_input_path(book, renderer, tmp_path):
    other = shutil.copyfile(book, tmp_path / "other.txt")
    open_corpus(str(book), CONFIG, renderer, tmp_path / "out")
    book.write_text("Changed text.", "utf-8")
    assert open_corpus(str(book), CONFIG, renderer, tmp_path / "out").train.read_texts([0]) == ["Changed text."]
    with pytest.raises(UserError, match="contains another corpus"):
        open_corpus(str(other), CONFIG, renderer, tmp_path / "out")


def test_format_1_lengths_are_corrected_for_mongolian_suffixes(renderer, tmp_path):
    lines = ["plain", "ᠭᠡᠷ\u202fᠲᠦ\u202fᠪᠡᠨ", "Ça va\u202f?"]
    config = CorpusConfig(held_out=0)
    (tmp_path / "text.txt").write_text("\n".join(lines), "utf-8")
    directory = tmp_path / "old"
    fingerprint = open_corpus(str(tmp_path / "text.txt"), config, renderer, directory).train.fingerprint
    format_1_lengths = [renderer.length(line.replace("\u202f", " ")) for line in lines]
    np.array(format_1_lengths, "<u2").tofile(directory / "train.lengths.bin")
    manifest = json.loads((directory / "corpus.json").read_bytes()) | {"format": 1}
    (directory / "corpus.json").write_text(json.dumps(manifest), "utf-8")
    before = read_data_files(directory)
    train = pickle.loads(pickle.dumps(open_corpus(str(directory), config, renderer).train))
    indices, seeds = np.arange(3), np.zeros(3, np.uint64)
    assert (
        train.count_patches(indices, seeds).tolist()
        == train.load(indices, seeds).grids[:, 1].tolist()
        != format_1_lengths
    )
    assert (train.fingerprint, read_data_files(directory)) == (fingerprint, before)


def test_only_first_process_of_distributed_launch_loads_dataset(renderer, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": ["One line.", "Another line."]}).save_to_disk(tmp_path / "saved")
    monkeypatch.setenv("WORLD_SIZE", "2")
    first = open_corpus(str(tmp_path / "saved"), CONFIG, renderer)
    monkeypatch.delattr(datasets, "load_from_disk")
    assert open_corpus(str(tmp_path / "saved"), CONFIG, renderer).train.fingerprint == first.train.fingerprint
