"""Extractive question answering. The input is the question, a separator, and a sliding window of the passage.

A patch may hold several characters, so each patch has several *slots*: logits for an answer's start and end.

A model abstains only if its training file had unanswerable questions. SQuAD's F1 splits at spaces, so in Chinese it is
close to exact match.
"""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
import regex
import torch
from einops import rearrange
from torch import Tensor, nn

from ..data.batch import Batch
from ..data.inputs import Input, Preprocessor
from ..data.labeled.examples import Columns, Example, ExampleSource, Prediction
from ..data.labeled.prose import UNSPACED
from ..data.labeled.sources import Source
from ..data.labeled.squad import Answer, read_squad
from ..data.text.renderer import Renderer
from ..models.encoder import Encoder
from ..util.errors import require
from ..util.seeds import Ints
from .task import ErrorRecord, Task, Window, sum_cross_entropy

WITHIN_WORD_BIAS = -2.0
GRAPHEME = regex.compile(r"(?!\s)\X")
WORD = regex.compile(rf"(?=[{UNSPACED}])\X|(?:(?![{UNSPACED}])[\w\p{{Sc}}%])+")
ONE_SLOT_WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*|(?:(?!\p{Han})[\w\p{Sc}%])+"
)
"""The units of an answer if the head has one slot per patch."""


class AnswerUnits(NamedTuple):
    """The graphemes or words at which an answer can start or end. Each array is [units], in reading order."""

    start: Ints  # character offsets
    stop: Ints
    start_slot: Ints  # patch * slots + slot
    end_slot: Ints


class WindowSlots(NamedTuple):
    """The `positions` of a window: the meaning of its slots."""

    null_slot: int  # the separator's first slot, which means that the window has no answer
    units: AnswerUnits


class Span(NamedTuple):
    """The best answer in a window, in character offsets of the passage. Spans are ordered by probability."""

    log_probability: float
    start: int
    stop: int
    null_log_probability: float


@dataclass
class QuestionAnswering(Task):
    """Predicts the span of a passage that answers a question, or "" if there is none.

    Attributes:
        slots: Start and end logits per patch. The first half are for word boundaries, and the second half for
            boundaries within a word or at punctuation.
        longest_answer: The maximum length of a predicted answer, in patches.
        abstains: Whether the training file had unanswerable questions.
    """

    name = "qa"
    metric = "f1"
    uses_pooling = False
    supports_noise = False

    slots: int = 16
    longest_answer: int = 128
    abstains: bool = False

    @classmethod
    def read(cls, source: Source, columns: Columns, labeled: bool = True) -> ExampleSource:
        """Read SQuAD's JSON, or a table of questions, passages and answers."""
        return read_squad(source, columns, labeled)

    @classmethod
    def fit(cls, examples: Sequence[Example]) -> Self:
        """Return the task, which abstains if any training question is unanswerable."""
        return cls(abstains=not all(example.target for example in examples))

    def convert_input(self, sample: Input) -> tuple[str, str]:
        """Return `sample` as a (question, passage) tuple."""
        require(isinstance(sample, tuple | list) and len(sample) == 2, "each input must be a (question, passage) pair.")
        return sample[0], sample[1]

    def head(self, dim: int) -> nn.Module:
        """Return a linear layer whose initial bias favors word boundaries, which a small file would not teach it."""
        head = nn.Linear(dim, 2 * self.slots)
        if self.slots > 1:
            nn.init.constant_(head.bias[self.slots :], WITHIN_WORD_BIAS)
        return head

    def build_windows(self, example: Example, preprocessor: Preprocessor, limit: int) -> list[Window]:
        """Pair the question, truncated to half of `limit`, with overlapping parts of the passage.

        A window's target is the (start slot, end slot) of the first answer, or the null slot if it lacks that answer.
        """
        renderer = preprocessor.renderer
        question, passage = example.input
        question, *truncated = renderer.split(question, limit // 2) or [""]
        separator_index = renderer.length(question)
        null_slot = separator_index * self.slots
        windows = []
        for start, stop in split_passage(passage, renderer, limit - separator_index - 1):
            text = passage[start:stop]
            offsets = start, start, null_slot + self.slots, null_slot + self.slots
            units = AnswerUnits(*map(np.add, locate_units(text, renderer, self.slots), offsets))
            answer_slots = find_answer_slots(example.target[0], units) if example.target else None
            target = answer_slots or (null_slot, null_slot)
            truncated_count = int(bool(truncated) and not windows)  # a question counts once
            windows.append(Window((question, text), target, WindowSlots(null_slot, units), truncated_count))
        return windows

    def collate_targets(self, windows: Sequence[Window]) -> tuple[Tensor, int]:
        """Return the start and end slots [windows, 2], and their number."""
        return torch.tensor([window.target for window in windows]), 2 * len(windows)

    def compute_logits(self, encoder: Encoder, head: nn.Module, batch: Batch) -> Tensor:
        """Return the start and end logits [windows, longest window * slots, 2], with -inf for padding."""
        logits, valid_mask = batch.segments.pad(head(encoder(batch).patches).float())
        logits = logits.masked_fill(~valid_mask[..., None], -torch.inf)
        return rearrange(logits, "window patch (slot side) -> window (patch slot) side", side=2)

    def compute_loss(self, encoder: Encoder, head: nn.Module, batch: Batch, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy of the start and end slots."""
        return sum_cross_entropy(self.compute_logits(encoder, head, batch), targets)

    def compute_outputs(self, encoder: Encoder, head: nn.Module, batch: Batch, windows: Sequence[Window]) -> list[Span]:
        """Return the best span of each window."""
        log_probs = self.compute_logits(encoder, head, batch).log_softmax(1).cpu().numpy()
        return list(map(self.find_best_span, windows, log_probs))

    def find_best_span(self, window: Window, log_probs: np.ndarray) -> Span:
        """Return the most likely span of at most `longest_answer` patches, given `log_probs` [patches * slots, 2]."""
        null_slot, units = window.positions
        start_scores = log_probs[units.start_slot, 0]
        end_scores = log_probs[units.end_slot, 1]
        # Prune the starts and ends that cannot be part of a span that beats the best single unit.
        lower_bound = (start_scores + end_scores).max()
        first = np.flatnonzero(start_scores + end_scores.max() >= lower_bound)[:, None]
        last = np.flatnonzero(end_scores + start_scores.max() >= lower_bound)
        patch_distances = abs(units.end_slot[last] // self.slots - units.start_slot[first] // self.slots)
        is_valid = (first == last) | (first < last) & (patch_distances < self.longest_answer)
        totals = np.where(is_valid, start_scores[first] + end_scores[last], -np.inf)
        row, column = np.unravel_index(totals.argmax(), totals.shape)
        start, stop = int(units.start[first[row, 0]]), int(units.stop[last[column]])
        return Span(float(totals[row, column]), start, stop, float(log_probs[null_slot].sum()))

    def decode_outputs(self, example: Example, windows: Sequence[Window], outputs: Sequence[Span]) -> Prediction:
        """Return the text of the best span, or "" if, as in BERT, the lowest null score of all windows is higher."""
        best = max(outputs)
        null_log_probability = min(span.null_log_probability for span in outputs)
        if self.abstains and null_log_probability > best.log_probability:
            return Prediction("", float(np.exp(null_log_probability)))
        return Prediction(example.input[1][best.start : best.stop], float(np.exp(best.log_probability)))

    def score(self, targets: Sequence[list[Answer]], predicted: Sequence[str]) -> dict[str, float]:
        """Return SQuAD 2.0's exact match and F1, also for answerable and unanswerable questions if both occur."""
        pairs = list(zip(targets, predicted, strict=True))
        answerable = [pair for pair in pairs if pair[0]]
        unanswerable = [pair for pair in pairs if not pair[0]]
        subsets = {"": pairs} | ({"has_answer_": answerable, "no_answer_": unanswerable} if unanswerable else {})
        return {
            prefix + name: fmean(metric(*pair) for pair in subset)
            for prefix, subset in subsets.items()
            for name, metric in (("exact_match", is_exact_match), ("f1", compute_f1))
            if subset
        }

    def iter_error_records(self, example: Example, prediction: Prediction) -> Iterator[ErrorRecord]:
        """Yield one record, whose error is the confidence times (1 - F1)."""
        error = (1 - compute_f1(example.target, prediction.label)) * prediction.confidence
        yield ErrorRecord(example.input[0], example.target[0].text if example.target else "", prediction.label, error)

    def predict_baseline(self, train: Sequence[Example], examples: Sequence[Example]) -> list[str]:
        """Always abstain if the task can, and otherwise predict as many leading words as the median answer has."""
        if self.abstains:
            return [""] * len(examples)
        word_count = int(np.median([len(example.target[0].text.split()) for example in train]))
        return [" ".join(example.input[1].split()[:word_count]) for example in examples]


def split_passage(passage: str, renderer: Renderer, max_patches: int) -> list[tuple[int, int]]:
    """Return character ranges of at most `max_patches` patches, each overlapping the next by half."""
    if renderer.length(passage) <= max_patches:
        return [(0, len(passage))]
    halves = []
    stop = 0
    for half in renderer.split(passage, (max_patches - 1) // 2):
        start = passage.index(half, stop)
        stop = start + len(half)
        halves.append((start, stop))
    return [(first[0], second[1]) for first, second in zip(halves, halves[1:] or halves, strict=False)]


def locate_units(text: str, renderer: Renderer, slots: int) -> AnswerUnits:
    """Return the offsets and slots of the graphemes of `text`, or its words if `slots` is 1. Blank text is one unit."""
    start, stop = find_match_spans(GRAPHEME if slots > 1 else ONE_SLOT_WORD, text)
    if not len(start):
        return AnswerUnits(*np.array([[0], [len(text)], [0], [0]]))
    char_spans = renderer.render(text).char_spans
    first, last = np.clip([char_spans[start, 0], char_spans[stop - 1, 1] - 1], 0, renderer.length(text) - 1)
    if slots == 1:
        return AnswerUnits(start, stop, first, last)
    word_starts, word_stops = find_match_spans(WORD, text)
    start_slot = assign_slots(first, np.isin(start, word_starts), slots)
    end_slot = assign_slots(last[::-1], np.isin(stop, word_stops)[::-1], slots)[::-1]
    return AnswerUnits(start, stop, start_slot, end_slot)


def find_match_spans(pattern: regex.Pattern[str], text: str) -> Ints:
    """Return the starts and the stops of all matches, as [2, matches]."""
    return np.array([match.span() for match in pattern.finditer(text)], np.int64).reshape(-1, 2).T


def assign_slots(patch_indices: Ints, is_word_boundary: np.ndarray, slots: int) -> Ints:
    """Return a slot for each boundary: the next free one in its half of its patch's slots, or that half's last."""
    half = slots // 2
    first_slots = patch_indices * slots + half * ~is_word_boundary
    order = first_slots.argsort(kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - first_slots[order].searchsorted(first_slots[order])
    return first_slots + ranks.clip(max=half - 1)


def find_answer_slots(answer: Answer, units: AnswerUnits) -> tuple[int, int] | None:
    """Return the start slot and the end slot of `answer`, or None if `units` do not cover it."""
    stop = answer.start + len(answer.text)
    if answer.start < units.start[0] or stop > units.stop[-1]:
        return None
    inside = np.flatnonzero((units.stop > answer.start) & (units.start < stop))
    return (int(units.start_slot[inside[0]]), int(units.end_slot[inside[-1]])) if len(inside) else None


def normalize_answer(answer: str) -> list[str]:
    """Return the tokens that SQuAD compares: lower case, without ASCII punctuation and English articles."""
    text = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def list_expected_tokens(answers: Sequence[Answer]) -> list[list[str]]:
    """Return the tokens of each nonempty expected answer, or one empty answer if there is none."""
    return [tokens for answer in answers if (tokens := normalize_answer(answer.text))] or [[]]


def is_exact_match(answers: Sequence[Answer], prediction: str) -> bool:
    """Return whether `prediction` equals an expected answer after normalization."""
    return normalize_answer(prediction) in list_expected_tokens(answers)


def compute_f1(answers: Sequence[Answer], prediction: str) -> float:
    """Return the highest token F1 between `prediction` and an expected answer."""
    tokens = Counter(normalize_answer(prediction))
    return max(
        2 * (expected & tokens).total() / (expected.total() + tokens.total()) if expected or tokens else 1.0
        for expected in map(Counter, list_expected_tokens(answers))
    )
