"""Reading questions about passages: SQuAD's JSON, or a table with one question per row, as on the Hugging Face Hub."""

import ast
import json
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...util.errors import UserError, require
from ..io.files import RowErrorPolicy, get_suffix, open_atomic_output, read_lines
from ..io.values import NULL, Record
from .examples import Example, ExampleSource, Prediction, build_table_source
from .labels import drop_incomplete
from .sources import Columns, Source, is_table, open_table

log = logging.getLogger("inkmae")

MIN_ARTICLES_TO_GROUP = 20
"""With fewer articles, a dev set is split off by passage and not by article."""

_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON holds a lone one where an emoji was truncated

type Rows = list[tuple[str, Record]]  # the location of each question, and its "question", "context" and "answers"


class Answer(NamedTuple):
    """A span of a passage. Its `repr` is part of the data fingerprint of stored runs."""

    text: str
    start: int  # in characters


def read_squad(source: Source, columns: Columns, labeled: bool) -> ExampleSource:
    """Read examples whose input is (question, passage), and whose target is a list of answers, empty if none exists."""
    if not is_table(source) and get_suffix(source) != ".tsv":
        return _read_json(str(source), columns, labeled)
    table = open_table(source, columns, labeled)
    names, label = columns.resolve_remembered(table)[:2]
    names = [table.resolve_column(name, "--text") for name in names or ["question", "context"]]
    require(len(names) == 2, "--text needs two columns for this task: the question, then the passage.")
    label = table.resolve_column(label or "answers", "--label") if labeled else None
    keys = {"question": names[0], "context": names[1], "answers": label or ""}
    rows = ((location, row | {k: row.get(keys[k], NULL) for k in keys}) for location, row in table.iter_records())
    if labeled:
        return ExampleSource(_build_examples([*rows], table.name, columns, table.error_policy), Columns(names, label))
    return build_table_source(table, (_get_texts(row, location) for location, row in rows), Columns(names))


def _read_json(path: str, columns: Columns, labeled: bool) -> ExampleSource:
    """Read SQuAD's JSON as the rows of a table. Predictions are written as added keys of each question."""
    require(not any(columns[:2]), f"{path} is SQuAD's JSON, which has no columns. Remove --text and --label.")
    source_text = "\n".join(read_lines(path))
    questions, rows = [], []
    try:
        content = json.loads(source_text)
        for article in content if isinstance(content, list) else content["data"]:
            is_flat = "question" in article  # Hugging Face's scripts put the questions directly under "data"
            for paragraph in [{**article, "qas": [article]}] if is_flat else article["paragraphs"]:
                for question in paragraph["qas"]:
                    row = question | {"question": question["question"], "context": paragraph["context"]}
                    row["title"] = article.get("title")
                    rows.append((f"{path}: question {question.get('id', len(rows) + 1)!s:.40}", row))
                    questions.append(question)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). SQuAD's format is needed.") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} departs from SQuAD's format at its question {len(rows) + 1} ({error}). It needs data > "
            "paragraphs > context and qas, each with a question, and answers with text and answer_start."
        ) from error
    require(rows, f"{path} has no questions. Check that it is the right file.")
    if labeled:
        return ExampleSource(_build_examples(rows, path, columns, columns.build_error_policy()), Columns())

    def write_predictions(output: Path, predictions: Iterable[Prediction]) -> None:
        for question, (label, confidence) in zip(questions, predictions, strict=True):
            question.update(prediction=label, confidence=confidence)
        try:
            text = json.dumps(content, ensure_ascii=False, indent=1)
        except RecursionError as error:
            raise UserError(f"{path} is nested too deeply. SQuAD's format is needed.") from error
        with open_atomic_output(output) as stream:
            stream.write(text.encode(errors="backslashreplace"))  # writes a lone surrogate as its JSON escape

    examples = [Example(_get_texts(row, location)) for location, row in rows]
    return ExampleSource(examples, Columns(), write_predictions, [".json"])


def _get_texts(row: Record, location: str | None = None) -> tuple[str, ...]:
    """Return the question and the passage, with U+FFFD for each lone surrogate. Errors name `location`, if given."""
    texts = row["question"], row["context"]
    cause = "has a question or passage that is not a string"
    require(all(isinstance(text, str) for text in texts), f"{location} {cause}. Correct it." if location else cause)
    return tuple(_SURROGATE.sub("\ufffd", text) for text in texts)


def _build_examples(rows: Rows, name: str, columns: Columns, errors: RowErrorPolicy) -> list[Example]:
    """Return the labeled examples, and log how many questions were unanswerable, corrected or left out."""
    groups_by_article = len({str(row.get("title") or "") for _, row in rows}) >= MIN_ARTICLES_TO_GROUP
    examples, moved_locations = [], []
    blank_count, has_labels = 0, False
    for location, row in rows:
        flag = str(row.get("is_impossible")).lower()  # of SQuAD 2.0
        cell = NULL if row.get("answers", "") is None else row.get("answers")  # null is blank, and None no label
        try:
            question, passage = _get_texts(row)
            stated = [] if flag in ("true", "1") else _parse_answers(cell, passage, columns, flag in ("false", "0"))
            answers = stated and [_locate_answer(text, start, passage) for text, start in stated]
        except UserError as error:
            errors.report(location, str(error), "Correct it")
            continue
        if any(start is not None and not passage.startswith(text, start) for text, start in stated or ()):
            moved_locations.append(location)
        blank_count += answers == [] and isinstance(cell, str) and not cell.strip()
        has_labels = has_labels or bool(answers) or flag in ("true", "1")  # not so if a test file withholds them
        group = str(row["title"]) if groups_by_article and row.get("title") else passage
        examples.append(Example((question, passage), answers, group))
    errors.log_skipped()
    if moved_locations:
        log.warning(
            f"{len(moved_locations):,} question(s) have an answer that is not at its answer_start, the first at "
            f"{moved_locations[0]}. Each was moved to that byte offset if its text is there, else to the nearest match."
        )
    if blank_count and has_labels:
        log.warning(
            f"{name}: {blank_count:,} question(s) with a blank answer are read as unanswerable. "
            'If they are not annotated, pass --unlabeled "" to leave them out.'
        )
    return drop_incomplete(examples if has_labels else [], name, keep_empty_texts=False)


def _parse_answers(cell: Any, passage: str, columns: Columns, answerable: bool) -> list[tuple[str, int | None]] | None:
    """Return each answer's (text, stated offset): an empty list if there is none, and None if there is no label."""
    if cell is None:
        return None
    if isinstance(cell, str) and cell.startswith(("{", "[")) and cell not in passage:
        for parse in (json.loads, ast.literal_eval):  # JSON or pandas wrote the answers into one CSV cell
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                cell = parse(cell)
                break
        else:
            require("array(" not in cell, "has the repr of NumPy arrays as its answers (Parquet stores arrays)")
    try:
        if isinstance(cell, Mapping) and isinstance(cell["text"], list):
            pairs = list(zip(cell["text"], cell.get("answer_start") or [None] * len(cell["text"]), strict=True))
        else:
            items = [{"text": a} if isinstance(a, str) else a for a in (cell if isinstance(cell, list) else [cell])]
            pairs = [(item["text"], item.get("answer_start")) for item in items]
        pairs = [(_SURROGATE.sub("\ufffd", text), None if n in (None, "") else int(float(n))) for text, n in pairs]
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise UserError("has answers without a text and an integer answer_start") from error
    if pairs and all(text.strip() in columns.unlabeled for text, _ in pairs):
        return None
    return [(text, start) for text, start in pairs if text.strip()] or (None if answerable else [])


def _locate_answer(text: str, start: int | None, passage: str) -> Answer:
    """Return the stripped answer at `start` in characters, else at `start` in bytes, else at the nearest match."""
    stripped = text.strip()
    require(stripped in passage, f"has the answer {text!r:.60}, which is not in its passage")
    start = min(max(start or 0, 0), 4 * len(passage))
    indent = len(text) - len(text.lstrip())
    for offset in (start, len(passage.encode()[:start].decode(errors="ignore"))):
        if passage.startswith(stripped, offset + indent):
            return Answer(stripped, offset + indent)
    offsets = [passage.find(stripped, start), passage.rfind(stripped, 0, start + len(stripped))]
    return Answer(stripped, min((offset for offset in offsets if offset >= 0), key=lambda offset: abs(offset - start)))
