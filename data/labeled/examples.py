"""Examples, and `read_examples`, which reads them from every table and directory layout."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..images.listing import find_image_columns, read_row_images
from ..inputs import Input, get_texts
from ..io import Table, infer_label_column, infer_text_columns
from ..io.table import TABLE_SUFFIXES
from ..io.values import NULL, Record, get_decimal_marks, parse_numbers
from . import labels
from .directories import open_directory
from .sources import Columns, Source, is_path, open_table, select_split, to_column_names

type TargetType = Literal["class", "label_set", "number", "text"]
"""A "label_set" is a list of labels. So is a "class", if the column holds lists or --label_separator is set."""


class Example(NamedTuple):
    """One input with its target.

    Attributes:
        input: A string, a list of words, a tuple of two texts, or a list of images.
        target: What the task learns, such as a label or a number. None when predicting.
        group: Examples of one group are never divided between train and dev. By default, equal inputs form a group.
    """

    input: Input
    target: Any = None
    group: str | None = None


class Prediction(NamedTuple):
    """A predicted label with its confidence. For tagging and parsing, both are lists with an entry for each word."""

    label: Any
    confidence: Any = None


class ExampleSource(NamedTuple):
    """The examples of a source. If they are unlabeled, `write` writes the source again with a prediction for each."""

    examples: Iterable[Example]
    columns: Columns
    write: Any = None  # takes the output path and the predictions: a list if `examples` is one, and else an iterator
    suffixes: Sequence[str] = ()  # the formats that `write` supports, the default first


def build_prediction_cells(prediction: Prediction) -> Record:
    """Return the cell `prediction`, and `confidence` if the task has one."""
    label, confidence = prediction
    return {"prediction": label} if confidence is None else {"prediction": label, "confidence": confidence}


def build_table_source(
    table: Table, inputs: Iterable[Input], columns: Columns, build_cells: Callable[..., Record] = build_prediction_cells
) -> ExampleSource:
    """Return unlabeled examples whose predictions are written as the cells that `build_cells` adds to each row."""

    def write_predictions(output: Path, predictions: Iterable[Prediction]) -> None:
        table.write(output, map(build_cells, predictions))

    return ExampleSource(map(Example, inputs), columns, write_predictions, [table.suffix, *TABLE_SUFFIXES])


def read_examples(source: Source, columns: Columns, target_type: TargetType | None) -> ExampleSource:
    """Read an example from each row of a table, file of a directory, or item of a Dataset.

    Args:
        source: Anything that `open_table` or `open_directory` accepts.
        columns: The reader's options.
        target_type: How to parse the labels. With None, the inputs are streamed and no row is dropped.
    """
    source = select_split(source, "train") if target_type else source
    table = open_directory(str(source), columns, target_type) if is_path(source) else None
    table = table or open_table(source, columns, target_type is not None)
    selected, inputs = _select_inputs(table, columns, target_type)
    if not target_type:
        return build_table_source(table, inputs, selected)
    pairs = zip(inputs, _read_targets(table, selected.label or "label", columns, target_type), strict=True)
    examples = [Example(*pair) for pair in pairs if pair[0] is not None]
    examples = labels.drop_incomplete(examples, table.name, keep_empty_texts=target_type == "text")
    if target_type == "number":
        *others, last = (example.target for example in examples)
        if abs(last) > 3 * max(map(abs, others), default=math.inf) and math.isclose(last, sum(others), rel_tol=1e-4):
            location = f"the last row of {table.name}"
            table.error_policy.report(location, "holds the sum of the labels", "Remove the row of totals")
            examples.pop()
    table.error_policy.log_skipped()
    return ExampleSource(examples, selected)


def read_inputs(
    source: Source, text: str | Sequence[str] = (), remembered: Columns | None = None, header: bool | None = None
) -> Iterator[Input]:
    """Stream the input of each example, in order."""
    columns = Columns(to_column_names(text), remembered=remembered, header=header)
    return (example.input for example in read_examples(source, columns, None).examples)


def _select_inputs(table: Table, columns: Columns, target_type: TargetType | None) -> tuple[Columns, Iterable[Input]]:
    """Return the input and label columns, and the inputs."""
    if table.inputs is not None:
        return Columns(), table.inputs
    names, label = columns.resolve_remembered(table)[:2]
    image_columns = find_image_columns(table)
    names = [table.resolve_column(name, "--text") for name in names] or image_columns
    if target_type == "text" and len(table.columns) == 1 and not image_columns:
        names, label = table.columns, table.columns[0]  # learning to read: each text is its own label
    elif target_type:
        label = table.resolve_column(label, "--label") if label else infer_label_column(table, target_type, names)
    names = names or infer_text_columns(table, label)
    read = read_row_images if set(names) <= set(image_columns) else _read_row_texts
    return Columns(names, label), read(table, names)


def _read_row_texts(table: Table, names: Sequence[str]) -> Iterator[Input | None]:
    """Yield the text or pair of each row, or None for a skipped row."""
    for location, record in table.iter_records(names[0] if len(names) == 1 else None):
        texts = tuple("" if (cell := record.get(name, NULL)) is NULL else cell for name in names)
        if get_texts(texts) is None:
            table.error_policy.report(location, f"has no text in column {' or '.join(names)}", "Check --text")
            yield None
        else:
            yield texts[0] if len(texts) == 1 else texts


def _read_targets(table: Table, column: str, columns: Columns, target_type: TargetType) -> Sequence[Any]:
    """Return the target of each row, or None for a row without a label."""
    names = table.get_class_names(column)
    cells = labels.mask_unlabeled(table.read_column(column), columns)
    if target_type in ("class", "label_set"):
        rows = labels.split_label_sets(cells, table.name, columns, required=target_type == "label_set")
        if rows is not None:
            return labels.parse_label_sets(rows, table.name, columns, names)
    for row, cell in enumerate(cells):
        if not isinstance(cell, str) or (target_type == "class" and labels.parse_list(cell) is not None):
            table.error_policy.report(table.locations[row], f"has no single label in column {column}", "Check --label")
            cells[row] = NULL
    if target_type == "class":
        return labels.parse_classes(cells, table.name, columns, names)
    if names:
        by_index = labels.map_class_indices(set(cells), names, table.name)
        cells = [by_index.get(cell, NULL) for cell in cells]
    if target_type == "text":
        has_text = any(map(str.strip, cells))  # an empty text is the label of a blank image, unless all are empty
        return [unicodedata.normalize("NFC", cell.strip()) if has_text and cell is not NULL else None for cell in cells]
    numbers = {row: cell for row, cell in enumerate(cells) if get_decimal_marks(cell)}
    for row, cell in enumerate(cells):
        if row not in numbers and cell.strip().casefold() not in labels.MISSING_NUMBERS:
            cause = f'has "{cell:.40}" in column "{column}", which is not a finite number'
            table.error_policy.report(table.locations[row], cause, "Correct or remove the row")
    scores = parse_numbers(numbers, column, lambda row: table.locations[row])
    is_hidden = set(scores.values()) == {-1}  # as GLUE hides its test scores
    return [None if is_hidden else scores.get(row) for row in range(len(cells))]
