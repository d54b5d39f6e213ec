"""Transcription: from images or rendered text to a string."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np
import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn

from ..data.batch import Batch, Segments
from ..data.inputs import Preprocessor, describe_input
from ..data.labeled.examples import Example, Prediction
from ..models.config import TransformerConfig
from ..models.encoder import Encoder
from ..util.errors import require
from .heads.text_decoder import END, TextDecoder
from .task import ErrorRecord, Task, Window, sum_cross_entropy

MAX_BYTES = 8192


@dataclass
class TranscriptionTask(Task):
    """What both kinds of transcription share: one window for each example, and the error rates."""

    metric = "cer"
    label_kind = "text"
    uses_pooling = False
    supports_noise = False

    def build_windows(self, example: Example, preprocessor: Preprocessor, limit: int) -> list[Window]:
        """Return the example as one window, since its target cannot be aligned with parts of its input."""
        return [Window(example.input, example.target)]

    def decode_outputs(self, example: Example, windows: Sequence[Window], outputs: Sequence[Prediction]) -> Prediction:
        """Return the prediction of the example's only window."""
        return outputs[0]

    def score(self, targets: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
        """Return the character and word error rates (all edits over all target units) and exact match, after NFC."""
        targets, predicted = ([unicodedata.normalize("NFC", text) for text in texts] for texts in (targets, predicted))
        edits = list(map(count_edits, targets, predicted))
        word_edits = sum(Levenshtein.distance(a.split(), b.split()) for a, b in zip(targets, predicted, strict=True))
        return {
            "cer": sum(edits) / max(sum(map(len, targets)), 1),
            "wer": word_edits / max(sum(len(text.split()) for text in targets), 1),
            "exact_match": fmean(edit == 0 for edit in edits),
        }

    def iter_error_records(self, example: Example, prediction: Prediction) -> Iterator[ErrorRecord]:
        """Yield one record with the edit distance."""
        edits = count_edits(example.target, prediction.label)
        yield ErrorRecord(describe_input(example.input), example.target, prediction.label, edits)

    def predict_baseline(self, train: Sequence[Example], examples: Sequence[Example]) -> list[str]:
        """Predict the most frequent target of `train`."""
        return [Counter(example.target for example in train).most_common(1)[0][0]] * len(examples)


@dataclass
class Transcribe(TranscriptionTask):
    """Transcription of any image or text by an autoregressive byte decoder, trained with teacher forcing."""

    name = "transcribe"

    longest: int  # the maximum length of a prediction in bytes

    @classmethod
    def fit(cls, examples: Sequence[Example]) -> Self:
        """Return the task, which generates up to twice the bytes of the longest target plus 16."""
        longest = max(len(example.target.encode()) for example in examples)
        require(
            longest <= MAX_BYTES, f"a label has {longest:,} bytes, and the limit is {MAX_BYTES:,}. Split the example."
        )
        return cls(2 * longest + 16)

    def head(self, dim: int) -> nn.Module:
        """Return a `TextDecoder` whose size grows with `dim`, up to width 256 and depth 2."""
        width = min(256, -(-dim // 32) * 32)
        return TextDecoder(TransformerConfig(width, 1 + (dim > 192), width // 32, rope_temperature=100), dim)

    def collate_targets(self, windows: Sequence[Window]) -> tuple[tuple[Tensor, Segments], int]:
        """Return the targets' concatenated bytes with their segments, and the byte count."""
        texts = [[*window.target.encode(), END] for window in windows]
        next_bytes = torch.tensor([byte for text in texts for byte in text])
        return (next_bytes, Segments.from_lengths(np.array([len(text) for text in texts]))), len(next_bytes)

    def compute_loss(
        self, encoder: Encoder, head: TextDecoder, batch: Batch, targets: tuple[Tensor, Segments]
    ) -> Tensor:
        """Return the summed next-byte cross-entropy."""
        next_bytes, texts = targets
        previous_bytes = next_bytes.roll(1)  # the END of each text becomes the start token of the next
        return sum_cross_entropy(
            head(previous_bytes, texts, encoder(batch).patches, batch.group_by_sample()), next_bytes
        )

    def compute_outputs(
        self, encoder: Encoder, head: TextDecoder, batch: Batch, windows: Sequence[Window]
    ) -> list[Prediction]:
        """Decode each window greedily, and return its text and that text's probability."""
        generated, scores = head.generate(encoder(batch).patches, batch.group_by_sample(), self.longest)
        texts = [bytes(byte for byte in row if byte != END).decode(errors="replace") for row in generated.tolist()]
        return list(map(Prediction, texts, scores.exp().tolist()))


def count_edits(target: str, predicted: str) -> int:
    """Return the Levenshtein distance between the NFC forms of two texts."""
    return Levenshtein.distance(unicodedata.normalize("NFC", target), unicodedata.normalize("NFC", predicted))
