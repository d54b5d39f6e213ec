"""Reading the training, dev and test data of a fine-tuning run."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from ...data.inputs import describe_input, get_input_kind
from ...data.io.fingerprints import compute_digest
from ...data.labeled.examples import Columns, Example
from ...data.labeled.sources import get_source_name, select_split
from ...inference.migrations import get_task_overrides
from ...tasks import Classify, Task, Transcribe, TranscribeLines, find_task
from ...tasks.splits import compute_content_key, read_evaluation_examples, split_train_dev
from ...util.errors import UserError, require
from .config import FinetuneConfig
from .demo_task import write_demo_task

log = logging.getLogger("inkmae")


class Splits(NamedTuple):
    """The examples of a run.

    Attributes:
        task: The task, fitted to the training examples.
        columns: How the training data was read. The model stores this.
        train: The training examples.
        evaluation: The examples of "dev", and of "test" if there are any.
    """

    task: Task
    columns: Columns
    train: list[Example]
    evaluation: dict[str, list[Example]]

    @property
    def input_kind(self) -> str:
        """One of "single texts", "pairs of texts" and "images"."""
        return get_input_kind(self.train[0].input)

    def compute_fingerprint(self) -> str:
        """Hash the texts, image names and targets of the training and dev examples. Checkpoints store the result."""
        examples = *self.train, *self.evaluation["dev"]
        return compute_digest((describe_input(example.input), example.target) for example in examples)

    def hash_image_content(self) -> str:
        """Hash the content of the training and dev images."""
        return compute_digest(compute_content_key(example.input) for example in (*self.train, *self.evaluation["dev"]))


def read_splits(config: FinetuneConfig) -> Splits:
    """Read the data that `config` names, and fit its task to the training examples.

    Args:
        config: Without `dev`, a dev set is split off the training data. Without `train`, the demo task is used.

    Returns:
        The fitted task and the examples of each split.
    """
    if config.train is None:
        config = write_demo_task(config)
    task_class = find_task(config.task)
    label_format: dict[str, Any] = {
        "label_separator": config.label_separator or None,
        "unlabeled": tuple(config.unlabeled),
    }
    options = Columns(skip_errors=config.skip_errors, classes=config.classes, header=config.header, **label_format)
    train_options = options._replace(text=config.text, label=config.label)
    source = task_class.read(select_split(config.train, "train"), train_options)
    train, evaluation = list(source.examples), {}
    if config.dev is None:
        compute_key = describe_input if config.release_defaults else compute_content_key
        name = get_source_name(config.train)
        train, evaluation["dev"] = split_train_dev(train, name, config.task == "classify", compute_key)
    if task_class is Transcribe and config.sizing.strategy == "line" and get_input_kind(train[0].input) == "images":
        task_class = TranscribeLines
    task = _set_positive_label(task_class.fit(train), config.positive_label)
    vars(task).update(get_task_overrides(task.name, config.release_defaults))
    columns = source.columns._replace(**label_format)
    options = options._replace(remembered=columns)
    for split, data in {"dev": config.dev, "test": config.test}.items():
        if data is not None:
            evaluation[split] = read_evaluation_examples(task, select_split(data, split), options)
    sizes = (f"{split} {len(examples):,}" for split, examples in ({"train": train} | evaluation).items())
    log.info("Examples: %s.", ", ".join(sizes))
    return Splits(task, columns, train, evaluation)


def _set_positive_label(task: Task, label: str) -> Task:
    """Return `task` with the positive `label` of binary_f1, which must be one of its classes."""
    if not label:
        return task
    if not isinstance(task, Classify) or task.name == "multilabel":
        raise UserError(f"--positive_label has no effect on the task {task.name}. Leave it out.")
    require(label in task.labels, f'--positive_label "{label}" is none of the classes ({", ".join(task.labels):.200}).')
    return replace(task, positive_label=label)
