"""Alignment of patches with characters, and the collator that adds a teacher's targets to masked batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..data.batch import MaskedBatch, compute_offsets
from ..data.collate import MaskingCollator
from ..data.corpus.samples import TextSamples
from ..data.patches import PatchDataset, Source
from ..data.sampler import MixtureSampler, SampleIndices
from ..data.text.memo import MemoTable
from ..data.text.renderer import Renderer, Strip
from ..data.text.segmentation import WORD_PATTERN
from ..util.errors import require
from ..util.seeds import Ints

OFFSET_CACHE_BYTES = 128 << 20
"""Holds the character offsets of about 700,000 words. Recomputing one costs as much as rendering a sentence."""


class PatchTextAlignment(NamedTuple):
    """The texts of one source in a batch, and the character at which each of their visible patches starts."""

    corpus: TextSamples
    sample_indices: Ints  # [texts]: indices into `corpus`
    texts: list[str]  # without noise
    patch_indices: Ints  # [visible]: indices into the batch's visible patches
    character_indices: Ints  # [visible]: indices into the concatenation of `texts`

    def match_spans(self, text_indices: Ints, spans: Ints) -> tuple[Ints, Ints]:
        """Find the patches whose first character lies in one of `spans`.

        Args:
            text_indices: [spans]: the text that each span belongs to.
            spans: [spans, 2]: ascending character ranges within those texts.

        Returns:
            The indices of those patches among the batch's visible patches, and the index of each one's span.
        """
        spans = spans + compute_offsets(np.array(list(map(len, self.texts))))[text_indices, None]
        span_indices = np.searchsorted(spans[:, 0], self.character_indices, side="right") - 1
        inside = self.character_indices < np.append(spans[:, 1], 0)[span_indices]
        return self.patch_indices[inside], span_indices[inside]


class Teacher(Protocol):
    """A source of distillation targets. Loader workers receive a pickled copy, so it holds no model."""

    name: str
    revision: str  # identifies the weights: a hub commit, or a hash of a directory's files

    def build_targets(self, alignments: Sequence[PatchTextAlignment]) -> Any:
        """Return what the teacher's objective reads from `batch.aligned[name]`. This runs in loader workers."""


@dataclass
class DistillationCollator:
    """Wraps a masking collator, and adds each teacher's targets to its batches as `batch.aligned[teacher.name]`.

    Args:
        collator: Packs and masks the samples.
        teachers: May be empty, and the batches then stay unchanged.
    """

    collator: MaskingCollator
    teachers: Sequence[Teacher]
    offset_caches: dict[tuple[str, int], MemoTable] = field(default_factory=dict, init=False)  # by renderer and style

    def __post_init__(self) -> None:
        require(
            not self.teachers or getattr(self.collator, "transform", None) is None,
            "a transform changes the text that the teachers' targets describe. Use either a transform or a teacher.",
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the caches."""
        return type(self), (self.collator, self.teachers)

    @property
    def mask_name(self) -> str:
        """That of the wrapped collator."""
        return self.collator.mask_name

    @property
    def identity(self) -> dict[str, str]:
        """The revision of each teacher, by its name. A run resumes only with the same revisions."""
        return {teacher.name: teacher.revision for teacher in self.teachers}

    def collate(self, sources: Sequence[PatchDataset], indices: SampleIndices) -> MaskedBatch:
        """Return the masked batch of the samples that `indices` selects from `sources`, with the teachers' targets."""
        indices = indices.take(indices.source_indices.argsort(kind="stable"))  # the order of the batch
        batch = self.collator.collate(sources, indices)
        if not self.teachers:
            return batch
        visible_indices = np.full(len(batch.coords), -1)
        visible_indices[batch.visible_index] = np.arange(len(batch.visible_index))
        patch_sources = indices.source_indices[batch.visible.sample_indices].repeat(batch.valid_segments.lengths)
        alignments = []
        for index in np.unique(indices.source_indices).tolist():
            if (corpus := find_corpus(sources[index])) is not None:
                subset = indices.take(indices.source_indices == index)
                texts = corpus.read_texts(subset.indices)
                characters = self.find_character_indices(sources[index], corpus, subset, texts)
                patches = visible_indices[patch_sources == index]
                visible = patches >= 0
                alignment = PatchTextAlignment(corpus, subset.indices, texts, patches[visible], characters[visible])
                alignments.append(alignment)
        return batch._replace(aligned={teacher.name: teacher.build_targets(alignments) for teacher in self.teachers})

    def find_character_indices(self, source: Any, corpus: TextSamples, subset: SampleIndices, texts: list[str]) -> Ints:
        """Return [patches]: the index of each patch's first character in the concatenation of the clean `texts`.

        Noise preserves the number and order of words, so an offset in a noisy word is used in the clean word.
        """
        styles = corpus.select_styles(subset.seeds).tolist()
        characters = []
        text_start = 0
        for text, strip, style in zip(texts, source.render_strips(subset.indices, subset.seeds), styles, strict=True):
            spans = [word.span() for word in WORD_PATTERN.finditer(text)]
            for word_index, offset in self.find_word_offsets(strip, corpus.renderer, style):
                start, stop = spans[word_index]
                characters.append(text_start + min(start + offset, stop - 1))
            text_start += len(text)
        return np.array(characters, np.int64)

    def find_word_offsets(self, strip: Strip, renderer: Renderer, style: int) -> list[tuple[int, int]]:
        """Return (word index, character offset in that word) for the first character of each patch."""
        if renderer.config.layout == "continuous":
            word_starts = compute_offsets(np.array([len(word) + 1 for word in strip.words]))
            characters = find_first_characters(renderer.render(" ".join(strip.words), style=style))
            words = np.searchsorted(word_starts, characters, side="right") - 1
            return list(zip(words.tolist(), (characters - word_starts[words]).tolist(), strict=True))

        def measure_word(word: str) -> list[int]:  # in the other layouts, a word has the same patches in any position
            return find_first_characters(renderer.render(word, style=style)).tolist()

        key = renderer.fingerprint, style
        offsets = self.offset_caches.setdefault(key, MemoTable(measure_word, OFFSET_CACHE_BYTES))
        return [(index, offset) for index, word in enumerate(strip.words) for offset in offsets[word]]


def find_first_characters(strip: Strip) -> Ints:
    """Return [patches]: the index of each patch's first character. A blank patch gets the preceding character."""
    first, stop = strip.patch_chars.T
    return np.minimum(first, stop - 1).clip(min=0)


def select_sample_texts(sources: Sequence[Source], count: int) -> list[str]:
    """Return `count` texts, sampled with seed 0 from the mixture that training uses."""
    corpora = [(corpus, source.rate) for source in sources if (corpus := find_corpus(source.train)) is not None]
    rates = np.array([rate for _, rate in corpora])
    sampler = MixtureSampler([corpus for corpus, _ in corpora], rates / rates.sum(), seed=0)
    samples = sampler.peek_samples(np.zeros(len(rates), int), count)
    return [
        text
        for index, (corpus, _) in enumerate(corpora)
        for text in corpus.read_texts(samples.indices[samples.source_indices == index])
    ]


def find_corpus(samples: Any) -> TextSamples | None:
    """Return the text corpus under any noise or RGB wrappers of `samples`, or None for images."""
    clean = getattr(samples, "clean", samples)
    return clean if isinstance(clean, TextSamples) else None
