"""The values in table cells. Every scalar is a string, and a number has a decimal point or a decimal comma."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...util.errors import UserError

type Record = dict[str, Any]
type Records = Iterator[tuple[str, Record]]  # each with its location: "file:line", or the row's number for the line

MAX_NESTING_DEPTH = 100

_SPACES = " '’\u00a0\u202f"  # thousands separators under either decimal mark
_GROUPING = {".": "," + _SPACES, ",": "." + _SPACES}
_PATTERNS = {
    mark: re.compile(rf"[-+−]?((\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?")
    for mark, group in _GROUPING.items()
}


class _Null(str):
    __slots__ = ()


NULL = _Null()
"""The cell for a null, a NaN or a missing key. It equals "", and `cell is NULL` distinguishes it from an empty text."""


def to_cell(value: Any, depth: int = 0) -> Any:
    """Convert each scalar in `value` to a string, or to `NULL` if it is missing. Bytes stay bytes."""
    if isinstance(value, str | bytes):
        return value
    if depth > MAX_NESTING_DEPTH:
        raise RecursionError
    if isinstance(value, list | tuple):
        return [to_cell(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {key: to_cell(item, depth + 1) for key, item in value.items()}
    return NULL if value is None or value != value else str(value).lower() if isinstance(value, bool) else str(value)


def to_json(value: Any, path: object) -> str:
    """Serialize `value` for the text file `path`."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise UserError(f"{path} cannot hold a cell ({error}). Write .parquet instead.") from error


def get_decimal_marks(cell: Any) -> set[str]:
    """Return the decimal marks under which a cell is a number: both for "12" and "1,234", none for "n/a"."""
    return {mark for mark, pattern in _PATTERNS.items() if isinstance(cell, str) and pattern.fullmatch(cell.strip())}


def is_numeric(cells: Sequence[str]) -> bool:
    """Return whether a column holds numbers. A stray "n/a" is allowed, so that it is reported later with its line."""
    return sum(bool(get_decimal_marks(cell)) for cell in cells) > 0.8 * len(cells)


def parse_numbers(cells: dict[int, str], column: str, get_location: Callable[[int], str]) -> dict[int, float]:
    """Parse numbers, keyed by row, that share a decimal mark. "1,234" is an error unless another cell decides it."""

    def build_error(row: int, cause: str) -> UserError:
        return UserError(f'{get_location(row)} has "{cells[row]:.40}" in column "{column}", {cause}.')

    marks = set(_PATTERNS)
    for row, cell in cells.items():
        if not (marks := marks & get_decimal_marks(cell)):
            raise build_error(row, "but earlier rows have another decimal mark. Use the same one throughout")
    mark = "." if "." in marks else ","
    translation = str.maketrans("−" + mark, "-.", _GROUPING[mark])
    values = {row: float(cell.translate(translation)) for row, cell in cells.items()}
    for row, cell in cells.items():
        if len(marks) == 2 and "," in cell:
            raise build_error(row, "where the comma may mark decimals or thousands. Use a decimal point, or no mark")
        if not math.isfinite(values[row]):
            raise build_error(row, "which is not a finite number. Correct or remove the row")
    return values
