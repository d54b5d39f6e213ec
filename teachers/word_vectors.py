"""Distillation of word vectors without context."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import regex
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.batch import Segments
from ..data.patches import Source
from ..util.errors import require
from .alignment import PatchTextAlignment, select_sample_texts
from .config import WordsConfig
from .feature_store import compute_cache_key, load_or_compute_tensors
from .objective import DistillationLoss, DistillationTargets
from .text_encoder import QuantizedPCA, TeacherCheckpoint, TextEncoder, Tokenizer

WORD = regex.compile(r"\p{Han}|[[\p{L}\p{M}]--\p{Han}]+(?:['’]\p{L}+)?", regex.V1)
MAX_COUNTED_TEXTS = 500_000
"""Word frequencies are counted in at most this many texts."""
MAX_WORD_CHARACTERS = 40
"""A longer sequence of letters is a phrase in a script without spaces."""
FREQUENCY_EXPONENT = 0.4
"""Single words are sampled in proportion to their frequency to this power."""
CASES = [str.lower] * 8 + [str.capitalize, str.upper]
CHUNK_WORDS = 4096


class WordVectors:
    """A teacher whose target for a visible patch of a frequent word is the vector of that word without context.

    The constructor computes the vocabulary of `sources` and its vectors on `device`, unless they are cached.
    """

    name = "words"

    def __init__(self, config: WordsConfig, sources: Sequence[Source], device: torch.device) -> None:
        self.config = config
        checkpoint = TeacherCheckpoint.from_name(config.model or "")
        self.revision = checkpoint.revision
        key = compute_cache_key(self.revision, sources, self.name, config.dims, config.count)
        table = load_or_compute_tensors(key, lambda: compute_word_table(checkpoint, config, sources, device))
        self.vocabulary = {word: index for index, word in enumerate(bytes(table["words"].numpy()).decode().split("\n"))}
        self.counts = table["counts"].numpy()
        self.vectors = table["vectors"].numpy()
        self.scale = table["scale"]

    def build_targets(self, alignments: Sequence[PatchTextAlignment]) -> DistillationTargets:
        """Return the targets of the aligned patches whose word is in the vocabulary."""
        parts = []
        for alignment in alignments:
            occurrences = [
                (text_index, *word.span(), word_index)
                for text_index, text in enumerate(alignment.texts)
                for word in WORD.finditer(text)
                if (word_index := self.vocabulary.get(word[0].lower())) is not None
            ]
            words = np.array(occurrences, np.int64).reshape(-1, 4)
            patch_indices, matches = alignment.match_spans(words[:, 0], words[:, 1:3])
            parts.append((patch_indices, self.vectors[words[matches, 3]]))
        return DistillationTargets.from_parts(parts, len(self.scale))

    def build_objective(self, dim: int) -> DistillationLoss:
        """Return the loss on these targets, for an encoder of width `dim`."""
        return DistillationLoss(self.name, self.config.weight, dim, self.scale)

    def list_words(self) -> list[str]:
        """Return a corpus of single words. Each occurs at least once in each case, and frequent ones more often."""
        copies = np.rint(len(CASES) * (self.counts / self.counts.min()) ** FREQUENCY_EXPONENT).astype(int).tolist()
        words = zip(self.vocabulary, copies, strict=True)
        return [CASES[copy % len(CASES)](word) for word, count in words for copy in range(count)]


def compute_word_table(
    checkpoint: TeacherCheckpoint, config: WordsConfig, sources: Sequence[Source], device: torch.device
) -> dict[str, Tensor]:
    """Return the most frequent words of `sources` as UTF-8 lines, with their counts, int8 vectors and `scale`."""
    texts = select_sample_texts(sources, min(MAX_COUNTED_TEXTS, sum(len(source.train) for source in sources)))
    counts = Counter(word.lower() for text in texts for word in WORD.findall(text))
    words = [word for word, _ in counts.most_common(config.count) if len(word) <= MAX_WORD_CHARACTERS]
    require(len(words) > 1, "the data has too few words for --words.model. Omit that flag.")
    tokenizer = Tokenizer(checkpoint)
    words = [words[index] for index in np.unique(tokenizer(words).text_indices)]  # those with a known token
    require(len(words) > 1, f"{config.model} knows none of the data's words. Choose a teacher for its language.")
    encoder = TextEncoder(checkpoint).to(device)
    chunks = []
    for start in range(0, len(words), CHUNK_WORDS):
        sequences = tokenizer(words[start : start + CHUNK_WORDS]).sequences
        segments = Segments.from_lengths(np.array(list(map(len, sequences))), device)
        chunks.append(F.normalize(segments.mean(encoder(sequences))))
    vectors = torch.cat(chunks)
    pca = QuantizedPCA.from_features(vectors, config.dims)
    return {
        "words": torch.frombuffer(bytearray("\n".join(words).encode()), dtype=torch.uint8),
        "counts": torch.tensor([counts[word] for word in words]),
        "vectors": pca(vectors),
        "scale": pca.scale,
    }
