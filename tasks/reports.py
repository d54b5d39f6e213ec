"""The error report and the confusion matrix of a fine-tuned model."""

import heapq
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..data.io import write_table
from ..data.labeled.examples import Example, Prediction
from .multilabel import MultiLabel
from .task import LabelTask, Task

MAX_REPORTED_ERRORS = 100
ERROR_COLUMNS = "input", "gold", "predicted", "error"
"""The header of the error report, in the order of the fields of `ErrorRecord`."""


def write_reports(
    directory: Path, split: str, task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]
) -> None:
    """Write SPLIT_errors.csv with the largest errors, and for single labels SPLIT_confusion.csv."""
    records = [record for pair in zip(examples, predictions, strict=True) for record in task.iter_error_records(*pair)]
    errors = (record for record in records if record.error > 0)
    largest = heapq.nlargest(MAX_REPORTED_ERRORS, errors, key=lambda record: record.error)
    columns = {name: [record[index] for record in largest] for index, name in enumerate(ERROR_COLUMNS)}
    write_table(directory / f"{split}_errors.csv", columns)
    if isinstance(task, LabelTask) and not isinstance(task, MultiLabel):
        counts = Counter((record.expected, record.predicted) for record in records)
        labels = sorted({label for pair in counts for label in pair})
        matrix = {predicted: [counts[expected, predicted] for expected in labels] for predicted in labels}
        write_table(directory / f"{split}_confusion.csv", {"gold \\ predicted": labels} | matrix)
