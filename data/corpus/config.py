"""The settings of a text corpus."""

import math
from dataclasses import dataclass, field
from typing import Literal

from ...util.errors import require
from ...util.settings import check_choices

Unit = Literal["lines", "words", "fill"]

MAX_PATCHES = 65_535
"""Patch counts are stored in 16 bits."""


@dataclass(frozen=True)
class CorpusConfig:
    """How text files are split into samples."""

    unit: Unit = "lines"
    """What a sample is. lines: a line. words: a word. fill: text joined to fill the strip, within one document (a .txt
    file, or a row of any other file)."""
    max_patches: int = 128
    """Maximum length of a sample, in patches. Longer text is split into several samples, never dropped."""
    held_out: float = 0.02
    """Fraction of the text that is excluded from training and used to measure the held-out loss."""
    column: str | None = None
    """Name or number of the text column in tables and JSON lines. Default: inferred, if unambiguous."""
    skip_errors: bool = False
    """Skip and count lines with invalid JSON, undecodable bytes or a wrong cell count, instead of failing."""
    weights: list[float] = field(default_factory=list)
    """One sampling weight for each --data path. Default: their sizes."""
    temperature: float = 1.0
    """Weights are raised to the power 1 / temperature, so values above 1 favor the small sources."""

    def __post_init__(self) -> None:
        check_choices(self, "corpus")
        require(
            1 <= self.max_patches <= MAX_PATCHES,
            f"corpus.max_patches is {self.max_patches}. Choose a number from 1 to {MAX_PATCHES:,}.",
        )
        require(0 <= self.held_out < 1, f"corpus.held_out is {self.held_out}. Choose a fraction in [0, 1).")
        require(
            all(0 < weight < math.inf for weight in self.weights),
            f"corpus.weights is {self.weights}. Pass a positive weight for each --data path.",
        )
        require(self.temperature > 0, f"corpus.temperature is {self.temperature}. Choose a number above 0.")
