import random

import pytest

from inkmae.data.corpus import shards
from inkmae.data.text.renderer import Renderer


@pytest.fixture(scope="session")
def renderer():
    return Renderer()


@pytest.fixture(scope="session")
def sentences():
    """300 lines of 1 to 30 words, some of them repeated."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdeé", k=rng.randint(1, 9))) for _ in range(200)]
    lines = [" ".join(rng.choices(words, k=rng.randint(1, 30))) for _ in range(250)]
    return lines + lines[:50]


@pytest.fixture
def book(tmp_path, sentences):
    path = tmp_path / "book.txt"
    path.write_text("\n".join(sentences), "utf-8")
    return path


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_CHARACTERS", 3000)
