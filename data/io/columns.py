"""Selection of columns: by flag, else by conventional name, else as the only one of its kind. Several are an error."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ...util.errors import UserError
from .values import Record, is_numeric

if TYPE_CHECKING:
    from .table import Table

log = logging.getLogger("inkmae")

TEXT = {"text", "sentence", "sent", "content", "body", "document", "passage", "paragraph", "review", "comment"}
TEXT |= {"tweet", "message", "utterance", "query", "question", "premise", "hypothesis", "word", "words", "tokens"}
CLASS = {"label", "labels", "target", "class", "category", "intent", "topic", "sentiment"}
SCORE = {"label", "labels", "target", "score", "rating", "similarity"}
TRANSCRIPT = {"label", "labels", "target", "text", "sentence", "word", "words", "caption", "gt", "ground truth"}
TRANSCRIPT |= {"transcript", "transcription"}
ID = {"id", "idx", "index", "uid", "uuid", "guid", "unnamed"}
OTHER = {"title", "answer", "context", "image", "path", "file", "file name", "url", "prediction"}
CONVENTIONAL_STEMS = TEXT | CLASS | SCORE | ID | OTHER
PAIRS = [("premise", "hypothesis"), ("query", "passage"), ("query", "document")]
PAIRS += [("question", second) for second in ("sentence", "passage", "context", "answer")]
MIN_ROWS_FOR_UNIQUE = 20  # fewer rows may all differ, or ascend, by chance


class Kind(IntEnum):
    """What a column holds, from the least to the most like a text."""

    FRACTION = 0
    INTEGER = 1
    SYMBOL = 2  # no letters, such as dates
    CATEGORY = 3  # single words that repeat
    PHRASE = 4  # two or three words that repeat
    WORD = 5
    SENTENCE = 6


def split_name(name: str) -> list[str]:
    """Return the lowercase words of a name: ["pair", "id"] for "pair_ID", "pairId" and "Pair ID"."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def get_stem(name: str) -> str:
    """Return a name without its index within a pair: "sentence" for "Sentence1" and "sentence_B"."""
    return re.sub(r" (\d|a|b|pair)$", "", " ".join(split_name(name)))


def list_columns(records: Iterable[Record]) -> list[str]:
    """Return the keys of all records, in order of first occurrence."""
    return list({name: None for record in records for name in record})


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Append "_2", "_3" and so on to each name that repeats an earlier one, ignoring case."""
    unique: dict[str, str] = {}
    counts: dict[str, int] = {}
    for name in names:
        candidate = name
        while candidate.casefold() in unique:
            counts[name] = counts.get(name, 1) + 1
            candidate = f"{name}_{counts[name]}"
        unique[candidate.casefold()] = candidate
    return list(unique.values())


def find_column(name: str, columns: Sequence[str], location: object, flag: str | None) -> str:
    """Return the column with this name, ignoring case, or else with this 1-based number. The error names `flag`."""
    numbered = {str(number): column for number, column in enumerate(columns, 1)}
    aliases = numbered | {column.strip().casefold(): column for column in reversed(columns)}
    if (column := name if name in columns else aliases.get(name.strip().casefold())) is not None:
        return column
    remedy = f"Pass {flag} with one of these." if flag else "Add or rename a column."
    raise UserError(f'{location} has no column "{name}" (it has: {", ".join(columns)}). {remedy}')


def build_inference_error(role: str, location: object, columns: Sequence[str], option: str) -> UserError:
    """Return the error that asks for `option` because the column for `role` cannot be inferred."""
    names = ", ".join(columns)
    return UserError(f"{location}: cannot infer which column holds the {role} (it has: {names}). Pass {option}.")


def infer_text_columns(table: "Table", label: str | None = None) -> list[str]:
    """Return the text column, or the two of a pair in conventional order. The column `label` is no candidate."""
    names = find_text_candidates(table.head, label)
    stems = tuple("" if name.isdigit() else get_stem(name) for name in names)
    if len(names) == 2 and stems[0] == stems[1]:
        names = sorted(names, key=split_name) if stems[0] else names
    elif stems[::-1] in PAIRS:
        names.reverse()
    elif len(names) != 1 and stems not in PAIRS:
        option = f"{table.option_format.format('text')}COLUMN, or two columns for a pair"
        raise build_inference_error("text", table.name, table.columns, option)
    log.info(f"{table.name}: the text is in column {' and '.join(names)}.")
    return names


def infer_label_column(table: "Table", target_type: str, inputs: Collection[str] = ()) -> str:
    """Return the column, other than `inputs`, with the labels of a `target_type`: "number", "text", or else classes."""
    kinds = {name: kind for name, kind in classify_columns(table.head).items() if name not in inputs}
    names = [name for name in table.columns if name not in inputs]
    if target_type == "text" and inputs:
        conventional, by_kind = TRANSCRIPT, list(kinds)
    elif target_type == "number":
        names = [name for name in names if kinds.get(name, Kind.SYMBOL) <= Kind.SYMBOL]
        conventional, by_kind = SCORE, [name for name in kinds if kinds[name] <= Kind.INTEGER]
    else:
        texts = [] if inputs and len(kinds) == 1 else find_text_candidates(table.head)
        by_kind = [name for name in kinds if kinds[name] != Kind.FRACTION and name not in texts]
        conventional, by_kind = CLASS, [name for name in by_kind if not _is_unique(_sample_cells(table.head, name))]
    names = [name for name in names if get_stem(name) in conventional]
    names = [name for name in names if name in kinds] or names or by_kind  # an empty column is the last to count
    if conventional is not TRANSCRIPT:
        names = [name for name in names if split_name(name) == ["label"]] or names
    if len(names) != 1:
        role = "numeric label" if target_type == "number" else "label"
        raise build_inference_error(role, table.name, table.columns, f"{table.option_format.format('label')}COLUMN")
    log.info(f"{table.name}: the label is in column {names[0]}.")
    return names[0]


def find_text_candidates(head: Sequence[Record], label: str | None = None) -> list[str]:
    """Return the column "text", or else those with a conventional name or sentences, or else those most like text."""
    kinds = {name: kind for name, kind in classify_columns(head).items() if name != label}
    kinds = {name: kind for name, kind in kinds.items() if get_stem(name) not in CLASS}
    named_text = [name for name in kinds if get_stem(name) == "text"]
    if len(head[0]) == len(kinds) == 1 or [split_name(name) for name in named_text] == [["text"]]:
        return named_text or list(kinds)
    names = [name for name, kind in kinds.items() if get_stem(name) in TEXT or kind == Kind.SENTENCE]
    return names or [name for name, kind in kinds.items() if kind == max(Kind.PHRASE, *kinds.values())]


def classify_columns(head: Sequence[Record]) -> dict[str, Kind]:
    """Return the kind of each column that holds scalars or lists, except row identifiers beside other columns."""
    names, kinds = list_columns(head), {}
    for name in names:
        cells = _sample_cells(head, name)
        if not cells or (len(names) > 1 and _is_row_identifier(name, cells)):
            continue
        if is_numeric(cells):
            is_fractional = any(cell.replace(",", ".").partition(".")[2].strip("0") for cell in cells)
            kinds[name] = Kind.FRACTION if is_fractional else Kind.INTEGER
        elif fmean(any(map(str.isalpha, cell)) for cell in cells) <= 0.5:
            kinds[name] = Kind.SYMBOL
        else:  # scripts without spaces have about one word per three characters
            word_count = fmean(max(len(cell.split()), sum(char >= "\u0e00" for char in cell) / 3) for cell in cells)
            repeats = len(set(cells)) <= len(cells) / 2 and word_count < 4
            single_word, multiword = (Kind.CATEGORY, Kind.PHRASE) if repeats else (Kind.WORD, Kind.SENTENCE)
            kinds[name] = multiword if word_count >= 2 else single_word
    return kinds


def _sample_cells(head: Sequence[Record], name: str) -> list[str]:
    """Return the start of each non-blank cell of a column. The items of a list count as words."""

    def get_start(cell: Any) -> str:
        if isinstance(cell, list):
            return " ".join(map(get_start, cell[:50])).strip()
        return cell[:300].strip() if isinstance(cell, str) else ""

    return [text for record in head if (text := get_start(record.get(name)))]


def _is_unique(cells: list[str]) -> bool:
    """Return whether all cells differ, and are too many for that to be chance."""
    return len(set(cells)) == len(cells) >= MIN_ROWS_FOR_UNIQUE


def _is_row_identifier(name: str, cells: list[str]) -> bool:
    """Return True for "pair_ID" but not "label_id", and for integers that are consecutive or ascend for long."""
    words, numbers = set(split_name(name)), [int(cell) for cell in cells if cell.isdecimal()]
    ascending = len(numbers) == len(cells) > 2 and numbers == sorted(set(numbers))
    is_index = ascending and (_is_unique(cells) or numbers[-1] - numbers[0] == len(cells) - 1)
    return is_index or bool(words & ID and not words & CLASS)
