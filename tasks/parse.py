"""Dependency parsing with a biaffine head and single-root maximum spanning tree decoding."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.batch import Batch, Segments, to_device
from ..data.labeled.examples import Example, Prediction
from ..data.labeled.sentences import Tree
from ..models.encoder import Encoder
from ..util.seeds import Ints
from .heads.spanning_tree import find_best_tree
from .heads.word_context import WordLayout
from .task import IGNORE_INDEX, ErrorRecord, Window, build_label_set, sum_cross_entropy
from .words import WordTask, format_word_in_context

type Arc = tuple[int, str]  # (head, relation), where words count from 1 and head 0 is the root

MAX_DISTANCE = 10
"""The distance between a word and its head is clamped to this number of words for the distance bias."""


class Biaffine(nn.Module):
    """Scores arcs and their relations. Each word also predicts a bias for the distance to its head, in words."""

    def __init__(self, dim: int, relation_count: int) -> None:
        super().__init__()
        self.root = nn.Parameter(torch.randn(1, dim))
        self.dependent = nn.Linear(dim, dim)
        self.governor = nn.Linear(dim, dim)
        self.arc = nn.Linear(dim, dim)
        self.distance = nn.Linear(dim, 2 * MAX_DISTANCE + 1)
        self.relation = nn.Sequential(nn.Linear(3 * dim, dim), nn.GELU(), nn.Linear(dim, relation_count))

    def score_arcs(self, words: Tensor, sentences: Segments) -> Tensor:
        """Return logits [words, 1 + longest sentence] over each word's heads: the root, then its sentence's words."""
        dependents = F.gelu(self.dependent(words))
        governors = F.gelu(self.governor(torch.cat([self.root, words])))
        queries = self.arc(dependents)
        pairs = sentences.pad(queries)[0] @ sentences.pad(governors[1:])[0].mT
        positions = sentences.compute_positions()
        head_positions = torch.arange(sentences.max_length, device=words.device)
        offsets = head_positions - positions[:, None]
        scale = words.shape[1] ** -0.5
        scores = torch.cat([queries @ governors[:1].T, pairs[sentences.segment_indices, positions]], 1) * scale
        # No arc has offset 0, so the root uses that entry of the distance bias.
        distance_indices = F.pad(offsets.clamp(-MAX_DISTANCE, MAX_DISTANCE), (1, 0)) + MAX_DISTANCE
        scores = scores + self.distance(dependents).gather(1, distance_indices)
        invalid = (offsets == 0) | (head_positions >= sentences.cu_seqlens.diff()[sentences.segment_indices, None])
        return scores.masked_fill(F.pad(invalid, (1, 0)), -torch.inf)

    def score_relations(self, words: Tensor, sentences: Segments, heads: Tensor) -> Tensor:
        """Return logits [words, relations] for the arcs from `words` [words, dim] to their `heads` [words]."""
        rows = torch.where(heads > 0, sentences.cu_seqlens[sentences.segment_indices] + heads, 0)
        governors = torch.cat([self.root, words]).index_select(0, rows)
        return self.relation(torch.cat([words, governors, words * governors], 1))


@dataclass
class Parse(WordTask):
    """Predicts a dependency tree, as the (head, relation) of each word. `labels` are the relations.

    Attributes:
        parts_of_speech: The tags of an auxiliary training loss. Empty if the training file has none.
    """

    name = "parse"
    metric = "las"
    has_trees = True

    parts_of_speech: list[str] = field(default_factory=list)

    @classmethod
    def fit(cls, examples: Sequence[Example]) -> Self:
        """Return the task with the relations and parts of speech of the training examples."""
        relations = (relation for example in examples for _, relation in example.target)
        labels = build_label_set(chain(["root", "dep"], relations))
        tags = build_label_set(tag for example in examples for tag in get_parts_of_speech(example.target))
        return cls(labels, tags if len(tags) > 1 else [], **cls.fit_word_fields(examples))

    def build_output_layers(self, dim: int) -> nn.Module:
        """Return a `Biaffine` head, with a part-of-speech classifier as its attribute `tagger` if there are tags."""
        head = Biaffine(dim, len(self.labels))
        if self.parts_of_speech:
            head.tagger = nn.Linear(dim, len(self.parts_of_speech))
        return head

    def encode_labels(self, target: Sequence[Arc], word_range: slice) -> Ints:
        """Return each word's head within the window, relation and any part of speech. Outside heads are ignored."""
        arcs = np.array([(head, self.label_indices[relation]) for head, relation in target[word_range]])
        heads = arcs[:, 0]
        is_outside = (heads != 0) & ((heads <= word_range.start) | (heads > word_range.stop))
        heads[heads != 0] -= word_range.start
        arcs[is_outside] = IGNORE_INDEX
        if not self.parts_of_speech:
            return arcs
        return np.column_stack([arcs, list(map(self.parts_of_speech.index, get_parts_of_speech(target)[word_range]))])

    def compute_word_loss(self, head: Any, vectors: Tensor, sentences: Segments, labels: Tensor) -> Tensor:
        """Return the summed cross-entropy of heads, of relations given the target heads, and of parts of speech."""
        heads = labels[:, 0]
        loss = sum_cross_entropy(head.score_arcs(vectors, sentences), heads)
        loss = loss + self.compute_label_loss(head.score_relations(vectors, sentences, heads), labels[:, 1])
        return loss + self.compute_label_loss(head.tagger(vectors), labels[:, 2]) if self.parts_of_speech else loss

    def compute_outputs(
        self, encoder: Encoder, head: Biaffine, batch: Batch, windows: Sequence[Window]
    ) -> list[np.ndarray]:
        """Return [words, 3] for each window: the head, the relation index, and their joint probability."""
        vectors, sentences = self.encode_words(encoder, head, batch, WordLayout.from_windows(windows))
        boundaries = sentences.lengths.cumsum()[:-1]
        with torch.autocast(vectors.device.type, enabled=False):
            arcs = head.score_arcs(vectors, sentences).log_softmax(1)
            sentence_scores = np.split(arcs.cpu().numpy(), boundaries)
            trees = [find_best_tree(scores[:, : len(scores) + 1]) for scores in sentence_scores]
            heads = to_device(np.concatenate(trees), arcs.device)
            relations = head.score_relations(vectors, sentences, heads).log_softmax(1)
        is_root = torch.arange(len(self.labels), device=arcs.device) == self.label_indices["root"]
        relation_scores, relation = relations.masked_fill(is_root != (heads == 0)[:, None], -torch.inf).max(1)
        confidence = (relation_scores + arcs.gather(1, heads[:, None])[:, 0]).exp()
        return np.split(torch.stack([heads, relation, confidence], 1).cpu().numpy(), boundaries)

    def decode_outputs(self, example: Example, windows: Sequence[Window], outputs: Sequence[np.ndarray]) -> Prediction:
        """Join the windows' trees, attaching the root of each later window to that of the first as "dep"."""
        arcs: list[Arc] = []
        for output in outputs:
            offset = len(arcs)
            root_arc = (arcs.index((0, "root")) + 1, "dep") if arcs else (0, "root")
            pairs = output[:, :2].astype(int).tolist()
            arcs += [(offset + head, self.labels[relation]) if head else root_arc for head, relation in pairs]
        return Prediction(arcs, [confidence for output in outputs for confidence in output[:, 2].tolist()])

    def score(self, targets: Sequence[list[Arc]], predicted: Sequence[list[Arc]]) -> dict[str, float]:
        """Return UAS and LAS as in CoNLL 2018: with punctuation, and without subtypes. A missing arc is wrong."""
        word_count = sum(map(len, targets))
        pairs = (pair for trees in zip(targets, predicted, strict=True) for pair in zip(*trees, strict=False))
        attached = [(a, b) for a, b in pairs if a[0] == b[0]]
        labeled_count = sum(strip_subtype(a[1]) == strip_subtype(b[1]) for a, b in attached)
        return {"words": word_count, "uas": len(attached) / word_count, "las": labeled_count / word_count}

    def iter_error_records(self, example: Example, prediction: Prediction) -> Iterator[ErrorRecord]:
        """Yield a record for each predicted arc, whose error is its confidence if its head or relation is wrong."""
        words = ["ROOT", *example.input]
        for index, (expected, arc, confidence) in enumerate(zip(example.target, *prediction, strict=False)):
            relations = strip_subtype(expected[1]), strip_subtype(arc[1])
            context = format_word_in_context(example.input, index)
            text = f"{context} (head: {words[expected[0]]}, predicted: {words[arc[0]]})"
            yield ErrorRecord(text, *relations, (expected[0] != arc[0] or relations[0] != relations[1]) * confidence)

    def predict_baseline(self, train: Sequence[Example], examples: Sequence[Example]) -> list[list[Arc]]:
        """Attach every word to its neighbor on the more frequent side, with that side's most frequent relation."""
        counts = Counter(
            (head - index, relation)
            for example in train
            for index, (head, relation) in enumerate(example.target, 1)
            if head and abs(head - index) == 1
        )
        offset = max((1, -1), key=lambda side: sum(count for arc, count in counts.items() if arc[0] == side))
        relation = next((relation for (side, relation), _ in counts.most_common() if side == offset), "dep")
        return [
            [(i + offset, relation) if 1 <= i + offset <= length else (0, "root") for i in range(1, length + 1)]
            for length in (len(example.input) for example in examples)
        ]


def get_parts_of_speech(target: Sequence[Arc]) -> list[str]:
    """Return the part of speech of each word of a tree, or "_" if it has none."""
    return target.tags if isinstance(target, Tree) else ["_"] * len(target)


def strip_subtype(relation: str) -> str:
    """Return the universal relation, such as "nsubj" for "nsubj:pass"."""
    return relation.partition(":")[0]
