"""Line transcription by connectionist temporal classification (CTC), on packed tokens.

Frames run from left to right, so labels are in visual order. Texts are in logical order and NFC.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ...data.text.visual_order import convert_to_logical, convert_to_visual

BLANK = 0
MIN_FRAMES_PER_PATCH, MAX_FRAMES_PER_PATCH = 2, 8


class Alphabet:
    """NFC code points. `characters[i]` has the label i + 1, since label 0 is the blank."""

    def __init__(self, characters: Sequence[str]) -> None:
        self.characters = list(characters)
        self.labels = {character: label for label, character in enumerate(self.characters, 1)}
        self.class_count = len(self.characters) + 1

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> "Alphabet":
        """Return the alphabet of all characters in `texts`."""
        return cls(sorted({character for text in texts for character in convert_to_visual(normalize_text(text))}))

    def encode_text(self, text: str) -> list[int]:
        """Return the labels in visual order. Characters outside the alphabet, as in held-out texts, are omitted."""
        visual = convert_to_visual(normalize_text(text))
        return [self.labels[character] for character in visual if character in self.labels]

    def decode_labels(self, labels: Iterable[int]) -> str:
        """Return the text, in logical order, of labels in visual order."""
        return normalize_text(convert_to_logical("".join(self.characters[label - 1] for label in labels)))


class CtcHead(nn.Module):
    """A convolution over three patches that stays within each segment, GELU, and a projection to frames."""

    def __init__(self, dim: int, class_count: int, frames_per_patch: int = 2) -> None:
        super().__init__()
        self.frames_per_patch = frames_per_patch
        self.conv = nn.Linear(3 * dim, 2 * dim)
        self.proj = nn.Linear(2 * dim, frames_per_patch * class_count)
        for layer in (self.conv, self.proj):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, tokens: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        """Map `tokens` [sum(lengths), dim] to each segment's log-probabilities [frames, class_count], in fp32."""
        is_first = np.zeros((len(tokens) + 1, 1), np.bool_)
        is_first[np.cumsum([0, *lengths])] = True
        is_boundary = torch.from_numpy(is_first).to(tokens.device)
        previous = tokens.roll(1, 0).masked_fill(is_boundary[:-1], 0)
        following = tokens.roll(-1, 0).masked_fill(is_boundary[1:], 0)
        logits = self.proj(F.gelu(self.conv(torch.cat([previous, tokens, following], 1))))
        frames = logits.unflatten(1, (self.frames_per_patch, -1)).flatten(0, 1).float().log_softmax(1)
        return list(frames.split([length * self.frames_per_patch for length in lengths]))


def count_required_frames(labels: Sequence[int]) -> int:
    """CTC needs a frame for each label, and a blank frame between equal neighbors."""
    return len(labels) + sum(left == right for left, right in pairwise(labels))


def choose_frames_per_patch(targets: Sequence[Sequence[int]], patch_counts: Sequence[int]) -> int:
    """Return a frame rate that fits 99% of the training lines, with 25% to spare for augmentation."""
    rates = np.array([count_required_frames(labels) for labels in targets]) / np.maximum(patch_counts, 1)
    return int(np.clip(ceil(1.25 * np.quantile(rates, 0.99)), MIN_FRAMES_PER_PATCH, MAX_FRAMES_PER_PATCH))


def compute_ctc_loss(log_probs: Sequence[Tensor], targets: Sequence[Sequence[int]]) -> Tensor:
    """Return the negative log-likelihood, summed over lines. Each line must have at least one frame.

    If a line has fewer frames than its labels require, each frame is repeated until they fit, so that the line has a
    finite loss and a gradient. Decoding still emits at most one character per frame.
    """
    repeats = [ceil(count_required_frames(labels) / len(line)) for line, labels in zip(log_probs, targets, strict=True)]
    lines = [line.repeat_interleave(n, 0) if n > 1 else line for line, n in zip(log_probs, repeats, strict=True)]
    labels = torch.tensor([label for target in targets for label in target], dtype=torch.long, device=lines[0].device)
    frame_counts = torch.tensor([len(line) for line in lines])
    label_counts = torch.tensor([len(target) for target in targets])
    return F.ctc_loss(pad_sequence(lines), labels, frame_counts, label_counts, BLANK, reduction="sum")


def decode_greedy(log_probs: Tensor, alphabet: Alphabet) -> tuple[str, float]:
    """Decode the best path through one line's `log_probs` [frames, class_count].

    Returns:
        The text, and the lowest peak probability of any of its characters. For an empty text, that of the blank.
    """
    if not len(log_probs):
        return "", 0.0
    scores, path = (values.cpu().numpy() for values in log_probs.detach().max(1))
    run_starts = np.flatnonzero(np.diff(path, prepend=-1))
    is_character = path[run_starts] != BLANK
    peaks = np.maximum.reduceat(scores, run_starts)[is_character] if is_character.any() else scores
    return alphabet.decode_labels(path[run_starts][is_character].tolist()), float(np.exp(peaks.min()))


def normalize_text(text: str) -> str:
    """Apply NFC, strip, and collapse whitespace: a strip shows neither line breaks nor the number of spaces."""
    return unicodedata.normalize("NFC", " ".join(text.split()))
