"""Text augmentation."""

import pickle
import unicodedata
from collections import Counter
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inkmae.data.corpus.config import CorpusConfig
from inkmae.data.corpus.prepare import open_corpus
from inkmae.data.datasets import wrap_with_noise
from inkmae.data.noise import Noise, NoiseConfig, add_noise
from inkmae.data.text.config import RenderConfig
from inkmae.data.text.renderer import Renderer
from inkmae.util.errors import UserError
from inkmae.util.seeds import hash_seeds

KINDS = get_args(Noise)
TEXT = "my card hasn't arrived, so please excuse the delay " * 40


@pytest.mark.parametrize("kind", KINDS)
def test_the_seed_determines_the_noise(kind):
    assert TEXT != add_noise(TEXT, kind, 1) == add_noise(TEXT, kind, np.uint64(1))
    assert (add_noise(TEXT, kind, 1) == add_noise(TEXT, kind, 2)) == (kind in ("upper", "title"))


@given(st.text("aßé İ中कि\u0301\n'1"), st.sampled_from(KINDS), st.integers(0, 2**64 - 1))
def test_words_are_neither_added_nor_lost(text, kind, seed):
    assert len(add_noise(text, kind, seed).split()) == len(text.split())


def test_each_kind_matches_its_description():
    assert add_noise("don't stop", "title") == "Don't Stop"
    assert add_noise((["a", "b"], "c"), "upper") == (["A", "B"], "C")
    assert add_noise([Path("a.png")], "upper") == [Path("a.png")]
    scripts = Counter(unicodedata.name(letter).split()[0] for letter in add_noise("apex" * 500, "lookalike"))
    assert scripts["CYRILLIC"] == pytest.approx(1000, rel=0.1)
    assert unicodedata.normalize("NFD", add_noise(TEXT, "accents")).encode("ascii", "ignore").decode() == TEXT
    assert add_noise("é" * 1000, "accents").count("e") == pytest.approx(200, rel=0.2)
    assert list(map(sorted, add_noise(TEXT, "shuffle").split())) == list(map(sorted, TEXT.split()))
    shorter = add_noise("कि" * 1000, "delete")
    assert shorter.count("कि") == len(shorter) / 2 == pytest.approx(900, rel=0.05)


def test_fractions_hold_and_cannot_exceed_one():
    noise = NoiseConfig(upper=0.2, title=0.1)
    counts = Counter(noise.apply("ab", seed) for seed in hash_seeds(np.arange(3000)).tolist())
    assert counts == pytest.approx({"ab": 2100, "AB": 600, "Ab": 300}, rel=0.15)
    with pytest.raises(UserError, match=r"add up to 1\.2"):
        NoiseConfig(upper=0.6, delete=0.6)


def test_noisy_lengths_match_the_loaded_patches_in_any_batch(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXT[start : start + 60] for start in range(40)), encoding="utf-8")
    renderer = Renderer(RenderConfig(augment_sizes=[9]))
    clean = open_corpus(str(tmp_path / "a.txt"), CorpusConfig(held_out=0), renderer).train
    noisy = wrap_with_noise(clean, NoiseConfig(upper=0.4, delete=0.4))
    indices = np.arange(len(clean))
    seeds = hash_seeds(indices)
    lengths = noisy.count_patches(indices, seeds)
    patches = noisy.load(indices, seeds)
    assert lengths.tolist() == patches.grids[:, 1].tolist() != clean.count_patches(indices, seeds).tolist()
    last = pickle.loads(pickle.dumps(noisy)).load(indices[-1:], seeds[-1:])
    assert np.array_equal(last.pixels, patches.pixels[-lengths[-1] :])
    assert wrap_with_noise(clean, NoiseConfig()) is clean
