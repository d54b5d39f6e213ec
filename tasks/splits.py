"""Splitting examples into a training and a dev set, and reading evaluation sets."""

import hashlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import regex

from ..data.images.decoding import UnreadableImageError
from ..data.inputs import Input, describe_input, hash_images
from ..data.labeled.examples import Columns, Example
from ..data.labeled.sources import Source
from ..util.errors import require
from .task import LabelTask, Task

DEV_FRACTION = 0.1
MAX_DEV_EXAMPLES = 1000

_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")


def read_evaluation_examples(task: Task, source: Source, columns: Columns) -> list[Example]:
    """Read labeled examples to evaluate `task` on.

    Labels are spelled as in training, and `label_separator` and `unlabeled` default to those of `columns.remembered`.
    """
    remembered = columns.remembered or Columns()
    columns = columns._replace(
        remembered=remembered._replace(classes=task.labels if isinstance(task, LabelTask) else ()),
        label_separator=columns.label_separator or remembered.label_separator,
        unlabeled=columns.unlabeled or remembered.unlabeled,
    )
    return list(task.read(source, columns).examples)


def compute_content_key(sample: Input) -> str:
    """Return a key that is equal for duplicate inputs.

    Images are compared by content. Texts are compared without case, Unicode form, spacing and invisible characters.
    """
    try:
        if hashes := hash_images(sample):
            return " ".join(hashes)
    except UnreadableImageError:  # reported when it is loaded
        return describe_input(sample)
    text = _INVISIBLE.sub("", describe_input(sample)).upper().casefold()  # `upper` also merges the dotless i
    return " ".join(unicodedata.normalize("NFC", text).split())


def split_train_dev(
    examples: Sequence[Example],
    source_name: str,
    by_class: bool = False,
    compute_key: Callable[[Input], str] = compute_content_key,
) -> tuple[list[Example], list[Example]]:
    """Split off `DEV_FRACTION` of `examples` as a dev set. The result depends on neither a seed nor their order.

    Args:
        examples: The labeled examples.
        source_name: Names their file in errors.
        by_class: Whether every class must keep a training example.
        compute_key: Examples stay on one side if this is equal for their `group`, or without one for their input.

    Returns:
        The training and the dev examples, each in the original order.
    """
    identifiers = [example.group or example.input for example in examples]
    groups: dict[str, list[int]] = defaultdict(list)
    for index, identifier in enumerate(identifiers):
        groups[compute_key(identifier)].append(index)
    hashes = [hashlib.sha256(text.encode(errors="replace")).digest() for text in map(describe_input, identifiers)]
    targets = [example.target if by_class else [] for example in examples]
    classes = [target if isinstance(target, list) else [target] for target in targets]
    remaining_counts = Counter(label for labels in classes for label in labels)
    dev_size = min(max(DEV_FRACTION * len(examples), 1), MAX_DEV_EXAMPLES)
    dev_indices: set[int] = set()
    for group in sorted(groups.values(), key=lambda indices: min(hashes[index] for index in indices)):
        if len(dev_indices) >= dev_size:
            break
        counts = Counter(label for index in group for label in classes[index])
        if len(group) <= len(examples) / 2 and all(remaining_counts[label] > n for label, n in counts.items()):
            dev_indices.update(group)
            remaining_counts.subtract(counts)
    require(dev_indices, f"{source_name} has too few different examples for a dev split. Add more, or pass --dev FILE.")
    train = [example for index, example in enumerate(examples) if index not in dev_indices]
    return train, [examples[index] for index in sorted(dev_indices)]
