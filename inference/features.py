"""The result type of `Model.encode`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.batch import Segments, average_spans, compute_offsets
from ..data.inputs import Input, get_texts
from ..data.text.renderer import Renderer
from ..util.errors import require
from ..util.seeds import Ints


@dataclass
class Features:
    """The encoder's output for some inputs, whose leading dimensions are `...` below."""

    pooled: Tensor
    """[..., dim]: a vector for each input, and zeros for an empty slot."""
    tokens: Tensor
    """[patches, dim]: a vector for each valid patch, input after input, in row-major order. No class tokens."""
    lengths: Ints
    """[...]: the number of patches of each input."""
    inputs: Sequence[Input] | None
    renderer: Renderer

    def padded(self) -> tuple[Tensor, Tensor]:
        """Return the tokens as [..., longest, dim] with zero padding, and a mask [..., longest], true where valid."""
        tokens, valid_mask = Segments.from_lengths(self.lengths.ravel(), self.tokens.device).pad(self.tokens)
        shape = *self.lengths.shape, valid_mask.shape[1]
        return tokens.reshape(*shape, tokens.shape[2]), valid_mask.reshape(shape)

    def words(self) -> list[Tensor]:
        """Return [words, dim] for each text: the mean of each word's tokens."""
        texts = [get_texts(sample) for sample in self.inputs or []]
        require(self.inputs is not None and all(texts), "only texts have words. For images, use .tokens or .padded().")
        spans = [np.array(self.renderer.render(*parts or ()).spans, np.int64).reshape(-1, 2) for parts in texts]
        shifted = [span + offset for span, offset in zip(spans, compute_offsets(self.lengths.ravel()), strict=True)]
        means = average_spans(self.tokens, np.concatenate(shifted)) if spans else torch.empty(0)
        return list(means.split([len(span) for span in spans]))
