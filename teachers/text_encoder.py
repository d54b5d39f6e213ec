"""A frozen Hugging Face text encoder with its tokenizer, and the quantized PCA of its features."""

import hashlib
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import huggingface_hub
import numpy as np
import torch
from torch import Tensor, nn

from ..data.io.fingerprints import compute_digest
from ..data.sampler import split_by_token_budget
from ..util.errors import UserError, require
from ..util.seeds import Ints

MAX_TOKENS = 510
"""A longer text is split into several sequences."""
BATCH_TOKENS = 4096
LEVELS_PER_STD = 32
"""Quantization levels per standard deviation, so that int8 covers four standard deviations on each side."""


class TeacherCheckpoint(NamedTuple):
    """A teacher's files, pinned to one revision."""

    name: str  # a directory or a hub name
    revision: str  # a hash of the directory's files, or the hub commit

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Resolve the current revision of `name`. Without a connection, that of a hub model is the cached one."""
        directory = Path(name).expanduser()
        if directory.is_dir():
            files = [file for file in sorted(directory.glob("[!.]*")) if file.is_file() and file.suffix != ".md"]
            return cls(str(directory), compute_digest((file.name, hash_file(file)) for file in files))
        try:
            return cls(name, Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name)
        except (OSError, ValueError) as error:
            raise build_load_error(name, error) from error

    def load_pretrained(self, auto_class: str, **options: Any) -> Any:
        """Call `from_pretrained` of the transformers class named `auto_class`, without running the model's own code."""
        try:
            import transformers
        except ImportError as error:
            raise UserError("a teacher needs the transformers library. Run: pip install 'inkmae[teachers]'") from error
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # it would list the weights of the layers that are removed
        try:
            load = getattr(transformers, auto_class).from_pretrained
            return load(self.name, revision=self.revision, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            raise build_load_error(self.name, error) from error
        finally:
            transformers.logging.set_verbosity(verbosity)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def build_load_error(name: str, error: Exception) -> UserError:
    """Return a one-line error for a teacher that transformers or the hub cannot provide."""
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return UserError(f"the teacher {name} cannot be loaded ({cause}). Name a Hugging Face text encoder.")


class TokenizedTexts(NamedTuple):
    """Texts as sequences of token ids. *Content* tokens are those that are neither special nor unknown."""

    sequences: list[list[int]]
    content_indices: Ints  # [content]: indices into the concatenation of `sequences`
    text_indices: Ints  # [content]: the text that each belongs to
    spans: Ints  # [content, 2]: its character range in that text


class Tokenizer:
    """A teacher's tokenizer, which also returns the character span of each token."""

    def __init__(self, checkpoint: TeacherCheckpoint) -> None:
        self.tokenizer = checkpoint.load_pretrained("AutoTokenizer")
        require(
            self.tokenizer.is_fast,
            f"the tokenizer of {checkpoint.name} returns no character offsets. Choose another teacher.",
        )

    def __call__(self, texts: Sequence[str]) -> TokenizedTexts:
        """Tokenize `texts`. One that exceeds the teacher's maximum length becomes several sequences."""
        encoded = self.tokenizer(
            list(texts),
            truncation=True,
            max_length=min(MAX_TOKENS, self.tokenizer.model_max_length),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        sequences = encoded["input_ids"]
        spans = np.array([span for row in encoded["offset_mapping"] for span in row], np.int64).reshape(-1, 2)
        text_indices = np.repeat(encoded["overflow_to_sample_mapping"], list(map(len, sequences)))
        is_known = np.concatenate(sequences) != self.tokenizer.unk_token_id
        content = np.flatnonzero((spans[:, 1] > spans[:, 0]) & is_known)
        return TokenizedTexts(sequences, content, text_indices[content], spans[content])


class TextEncoder(nn.Module):
    """The first `layer` layers of a frozen text model, by default all. Of an encoder-decoder, only the encoder."""

    def __init__(self, checkpoint: TeacherCheckpoint, layer: int | None = None) -> None:
        super().__init__()
        not_text = f"the teacher {checkpoint.name} is not a text model. Name a Hugging Face text encoder."
        config = checkpoint.load_pretrained("AutoConfig")
        require(hasattr(config, "num_hidden_layers"), not_text)
        depth = config.num_hidden_layers
        require((layer or 0) <= depth, f"{checkpoint.name} has {depth} layers. Lower --teacher.layer.")
        config.num_hidden_layers = depth if layer is None else layer
        model = checkpoint.load_pretrained("AutoModel", config=config, dtype=torch.float32)
        parameters = inspect.signature(model.forward).parameters
        require("input_ids" in parameters, not_text)
        self.model = model.get_encoder() if "decoder_input_ids" in parameters else model
        self.requires_grad_(False).eval()

    @torch.no_grad()
    def forward(self, sequences: list[list[int]]) -> Tensor:
        """Return [tokens, dim] for the concatenation of `sequences`, which are batched by length."""
        lengths = np.array(list(map(len, sequences)))
        order = lengths.argsort(kind="stable")
        features: list[Any] = [None] * len(sequences)
        for batch in split_by_token_budget(lengths[order], BATCH_TOKENS):
            indices = order[batch].tolist()
            valid_mask = np.arange(lengths[indices].max()) < lengths[indices, None]
            token_ids = np.full(valid_mask.shape, self.model.config.pad_token_id or 0)
            token_ids[valid_mask] = np.concatenate([sequences[index] for index in indices])
            token_ids, valid_mask = (torch.from_numpy(array).to(self.model.device) for array in (token_ids, valid_mask))
            hidden = self.model(input_ids=token_ids, attention_mask=valid_mask.long()).last_hidden_state
            for index, row in zip(indices, hidden, strict=True):
                features[index] = row[: lengths[index]]
        return torch.cat(features).float()


class QuantizedPCA(NamedTuple):
    """Standardizes features, projects them on their first principal components, and quantizes those to int8."""

    mean: Tensor  # [features]
    projection: Tensor  # [features, dims]
    scale: Tensor  # [dims]: dequantizes the components, whose mean variance is then 1

    @classmethod
    def from_features(cls, features: Tensor, dims: int) -> Self:
        """Fit at most `dims` components to `features` [count, features]."""
        features = features.cpu().double()
        require(len(features) > 1, "the teacher's vocabulary covers none of this text. Choose one for its language.")
        std, mean = torch.std_mean(features, 0)
        std = std.clamp(min=1e-6)
        variances, components = torch.linalg.eigh(((features - mean) / std).T.cov())
        deviations = variances.flip(0)[:dims].clamp(min=1e-6).sqrt()
        components = components.flip(1)[:, :dims]
        components *= components.sum(0).sign()  # so that every machine gets the same signs
        projection = components / std[:, None] / deviations * LEVELS_PER_STD
        scale = deviations / deviations.square().mean().sqrt() / LEVELS_PER_STD
        return cls(mean.float(), projection.float(), scale.float())

    def __call__(self, features: Tensor) -> Tensor:
        """Convert [count, features] to int8 [count, dims]."""
        with torch.autocast(features.device.type, enabled=False):
            components = (features - self.mean.to(features.device)) @ self.projection.to(features.device)
        return components.round().clamp(-127, 127).to(torch.int8)
