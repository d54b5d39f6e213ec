"""Settings of the distillation objectives."""

from dataclasses import dataclass

from ..util.errors import require


@dataclass(frozen=True)
class TeacherConfig:
    """Each visible patch of text predicts the features of the teacher's token that holds its first character."""

    model: str | None = None
    """A Hugging Face text encoder, by hub name or directory. Default: no such objective."""
    layer: int | None = None
    """The number of its layers to run. Default: all."""
    weight: float = 3.0
    """The weight of this loss."""
    dims: int = 128
    """The features are reduced to this many principal components, which take a byte each."""
    store: bool = True
    """Compute the features once and store them with the prepared corpus. false runs the teacher in every step."""

    def __post_init__(self) -> None:
        require(self.layer is None or self.layer >= 0, f"teacher.layer must be 0 or more, not {self.layer}.")
        require(self.weight > 0 and self.dims > 0, "teacher.weight and teacher.dims must be above 0.")


@dataclass(frozen=True)
class WordsConfig:
    """Each visible patch of a common word predicts the teacher's vector of that word without context."""

    model: str | None = None
    """A Hugging Face text encoder, by hub name or directory. Default: no such objective."""
    weight: float = 2.0
    """The weight of this loss."""
    dims: int = 128
    """The vectors are reduced to this many principal components."""
    count: int = 30000
    """The vocabulary size: this many of the data's most frequent words have a vector."""
    share: float = 0.3
    """The fraction of the patches that is single words from that vocabulary, so that rare words are seen too."""

    def __post_init__(self) -> None:
        require(min(self.weight, self.dims, self.count) > 0, "words.weight, .dims and .count must be above 0.")
        require(0 <= self.share < 1, f"words.share must be at least 0 and below 1, not {self.share}.")
