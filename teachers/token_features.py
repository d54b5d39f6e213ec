"""Distillation of contextual token features."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..data.patches import Source
from .alignment import PatchTextAlignment, find_corpus, select_sample_texts
from .config import TeacherConfig
from .feature_store import FeatureStore, TokenRows, compute_cache_key, load_or_compute_tensors
from .objective import DistillationLoss, DistillationTargets
from .text_encoder import QuantizedPCA, TeacherCheckpoint, TextEncoder, Tokenizer

PCA_TEXT_COUNT = 1000
"""The number of texts that the principal components are fitted on."""


class TokenFeatures:
    """A teacher whose target for a visible patch is the features of the token that holds its first character.

    Under `config.store`, the constructor computes any missing features of `sources`, on `device` and in `dtype`.
    """

    name = "teacher"

    def __init__(
        self, config: TeacherConfig, sources: Sequence[Source], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.config = config
        self.checkpoint = TeacherCheckpoint.from_name(config.model or "")
        self.revision = self.checkpoint.revision
        get_tokenizer = cache(lambda: Tokenizer(self.checkpoint))  # neither is loaded if everything is stored
        get_encoder = cache(lambda: TextEncoder(self.checkpoint, config.layer).to(device))

        def fit_pca() -> dict[str, Tensor]:
            tokens = get_tokenizer()(select_sample_texts(sources, PCA_TEXT_COUNT))
            features = get_encoder()(tokens.sequences)[tokens.content_indices]
            return QuantizedPCA.from_features(features, config.dims)._asdict()

        def compute_rows(texts: list[str]) -> TokenRows:
            tokens = get_tokenizer()(texts)
            features = get_encoder().to(dtype)(tokens.sequences)[tokens.content_indices]
            return tokens.text_indices, tokens.spans, self.pca(features).cpu().numpy()

        key = compute_cache_key(self.revision, sources, config.layer, config.dims)
        self.pca = QuantizedPCA(**load_or_compute_tensors(key, fit_pca))
        self.tokenizer = None if config.store else get_tokenizer()
        self.stores: dict[str, FeatureStore] = {}  # by the fingerprint of the corpus
        for source in sources:
            for corpus in filter(None, map(find_corpus, (source.train, source.held_out))):
                store = self.stores[corpus.fingerprint] = FeatureStore(corpus, key, len(self.pca.scale))
                if config.store:
                    store.ensure_complete(corpus, source.name, compute_rows)

    def build_targets(self, alignments: Sequence[PatchTextAlignment]) -> DistillationTargets:
        """Return the targets of all aligned patches, except those of the corpus of single words."""
        alignments = [alignment for alignment in alignments if alignment.corpus.fingerprint in self.stores]
        if self.tokenizer:
            return build_online_targets(alignments, self.tokenizer)
        parts = []
        for alignment in alignments:
            text_indices, spans, vectors = self.stores[alignment.corpus.fingerprint].read_rows(alignment.sample_indices)
            patch_indices, token_indices = alignment.match_spans(text_indices, spans)
            parts.append((patch_indices, vectors[token_indices]))
        return DistillationTargets.from_parts(parts, len(self.pca.scale))

    def build_objective(self, dim: int) -> DistillationLoss:
        """Return the loss on these targets, for an encoder of width `dim`."""
        if self.config.store:
            return DistillationLoss(self.name, self.config.weight, dim, self.pca.scale)
        return OnlineDistillationLoss(self, dim)


def build_online_targets(alignments: Sequence[PatchTextAlignment], tokenizer: Tokenizer) -> DistillationTargets:
    """Return targets whose `vectors` are the teacher's input sequences and the index of each patch's token."""
    sequences = []
    patch_indices = [np.zeros(0, np.int64)]
    token_indices = [np.zeros(0, np.int64)]
    for alignment in alignments:
        tokens = tokenizer(alignment.texts)
        patches, matches = alignment.match_spans(tokens.text_indices, tokens.spans)
        patch_indices.append(patches)
        token_indices.append(sum(map(len, sequences)) + tokens.content_indices[matches])
        sequences += tokens.sequences
    teacher_inputs = sequences, np.concatenate(token_indices)
    return DistillationTargets(torch.from_numpy(np.concatenate(patch_indices)), teacher_inputs)


class OnlineDistillationLoss(DistillationLoss):
    """The loss of `teacher.store: false`, which runs the teacher in every step."""

    def __init__(self, teacher: TokenFeatures, dim: int) -> None:
        super().__init__(teacher.name, teacher.config.weight, dim, teacher.pca.scale)
        with torch.random.fork_rng(devices=[]):
            self.teacher = TextEncoder(teacher.checkpoint, teacher.config.layer)
        self.pca = teacher.pca

    def get_vectors(self, targets: DistillationTargets) -> Tensor:
        """Run the teacher on the sequences in `targets`, and return the int8 features [count, dims]."""
        sequences, token_indices = targets.vectors
        if not sequences:
            return self.scale.new_zeros(0, len(self.scale))
        return self.pca(self.teacher(sequences)[token_indices])
