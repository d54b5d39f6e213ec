"""CSV, TSV and .txt tables: detection of their delimiter, quoting and header, and reading and writing of their rows.

`csv.Sniffer` counts characters, so apostrophes, commas in prose and single-column files mislead it. Instead, the `csv`
module parses the head of the file with each candidate delimiter, and the most regular result wins.
"""

import codecs
import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import dropwhile
from pathlib import Path
from statistics import fmean, mode
from typing import Any, NamedTuple

from . import files
from .columns import CONVENTIONAL_STEMS, deduplicate_names, get_stem
from .files import MAX_ROW, RowErrorPolicy, get_suffix, read_raw_lines
from .values import Record, Records, get_decimal_marks, is_numeric, to_cell, to_json

log = logging.getLogger("inkmae")

DELIMITERS = "\t;|,"  # a tie goes to the first: a character that is rare in text is regular only as a delimiter
DEFAULT_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
NO_DELIMITER = "\x1f"  # for single-column files
HEAD_LINES = 1000
SAMPLE_LINES = 200_000  # searched for quotes; a later line that contradicts them is an error
MAX_TITLE_ROWS = 10
IMAGE_NAME = r"\S+\.(?i:jpe?g|png|webp|bmp|gif|tiff?|p[pgb]m|avif)"
FORMULA = re.compile(r"'*\s*[-=+@]")  # a cell that starts like this is written after an apostrophe, for spreadsheets
PLAIN_TEXT = re.compile(r"(?P<text>.*)")
LINE_FORMATS = [  # for .txt files without a delimiter: fastText's format, and lists of images
    re.compile(r"(?P<label>(?:__label__\S+\s*)+)(?P<text>.*)"),
    re.compile(rf"(?P<image>{IMAGE_NAME})(?: +|$)(?P<label>.*)"),
]

# Words per character in the scripts that do not separate words: Han; kana; Thai, Lao, Myanmar and Khmer.
_WORDS_PER_CHARACTER = {"[\u3400-\u9fff]": 1 / 2, "[\u3041-\u30ff]": 1 / 3, "[\u0e00-\u109f\u1780-\u17ff]": 1 / 5}


class Row(NamedTuple):
    """A parsed row with the line on which it starts."""

    line: int
    cells: list[str]
    error: str = ""  # why its quoting cannot be parsed


class Dialect(NamedTuple):
    """How a CSV, TSV or .txt file is written."""

    delimiter: str
    quoted: bool = True  # whether a quote at the start of a cell is syntax, and not text
    skip_initial_space: bool = False
    has_sep_line: bool = False  # whether the file starts with Excel's "sep=;"
    has_bom: bool = False
    newline: str = "\n"
    start_line: int = 1  # of the header, or else of the first row
    header: tuple[str, ...] = ()
    column_count: int = 1
    ambiguous_row: Row | None = None  # the first row, if it could be either a header or data
    line_format: re.Pattern[str] | None = None  # splits each line instead of a delimiter

    @property
    def columns(self) -> list[str]:
        """The column names. An unnamed column is named by its 1-based number, unless another has that name."""
        header = [name.strip() for name in self.header] or [""] * self.column_count
        names = (name or ("unnamed" if str(n) in header else str(n)) for n, name in enumerate(header, 1))
        return deduplicate_names(self.line_format.groupindex if self.line_format else names)


def read_delimited(path: Path, dialect: Dialect, errors: RowErrorPolicy, keep_empty: bool) -> Records:
    """Read the rows of a CSV or TSV file. In a file that inkmae may have written, formulas are unescaped."""
    name, columns, width = str(path), dialect.columns, dialect.column_count
    min_width = max((number for number, cell in enumerate(dialect.header, 1) if cell.strip()), default=width)
    may_be_escaped = not dialect.header or not {"prediction", "predicted"}.isdisjoint(dialect.header)
    for line, cells, error in parse_rows(read_raw_lines(path, MAX_ROW), dialect, keep_empty=keep_empty):
        location = f"{name}:{line}"
        if may_be_escaped:
            cells = [cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell for cell in cells]
        if error:
            errors.report(location, f"has broken quoting ({error})", 'Close the quote, and write an inner quote as ""')
        elif errors.report_undecodable("".join(cells), path, line) or (dialect.header and line == dialect.start_line):
            continue
        elif width > 1 and tuple(cells) == dialect.header:
            errors.report(location, "repeats the header, as concatenated files do", "Remove the line")
        elif len(cells) < min_width or any(map(str.strip, cells[width:])):  # trailing delimiters are harmless
            remedy = f"Add the missing cells, or quote any cell that contains {dialect.delimiter!r}"
            errors.report(location, f"has {len(cells)} cell(s), but the table has {width} column(s)", remedy)
        else:
            yield location, dict(zip(columns, cells + [""] * (width - len(cells)), strict=False))


def read_text_lines(path: Path, line_format: re.Pattern[str], errors: RowErrorPolicy, keep_empty: bool) -> Records:
    """Read a record from each line. `keep_empty` keeps the blank lines of plain text, except those at its end."""
    name, previous = str(path), 0
    for number, line in files.read_numbered_lines(path, errors, MAX_ROW):
        if not line.strip():
            continue
        if line_format is PLAIN_TEXT:
            yield from ((f"{name}:{blank}", {"text": ""}) for blank in range(previous + 1, number) if keep_empty)
            yield f"{name}:{number}", {"text": line}
        elif match := line_format.fullmatch(line.strip()):
            labels = re.findall(r"__label__(\S+)", match["label"]) or [match["label"]]
            yield f"{name}:{number}", match.groupdict() | {"label": labels if labels[1:] else labels[0]}
        else:
            expected = " and ".join(line_format.groupindex)
            errors.report(f"{name}:{number}", f"lacks the {expected} that the first lines have", "Correct the line")
        previous = number


def write_delimited(path: Path, rows: Iterable[Sequence[Any]], dialect: Dialect, head: Sequence[Record] = ()) -> None:
    """Write rows in `dialect`, with the decimal mark that the records `head` use."""
    delimiter = dialect.delimiter.replace(NO_DELIMITER, DEFAULT_DELIMITERS.get(get_suffix(path), ","))
    marks = [get_decimal_marks(cell) for record in head for cell in record.values()]
    decimal_mark = "," if {","} in marks and {"."} not in marks else "."

    def format_cell(value: Any) -> str:
        if isinstance(value, float):
            return str(value).replace(".", decimal_mark)
        text = to_json(value, path) if isinstance(value, list | tuple | dict | bytes) else to_cell(value)
        text = text.replace("\r\n", "\n").replace("\r", "\n")  # the csv module leaves a lone "\r" unquoted
        return f"'{text}" if FORMULA.match(text) and not get_decimal_marks(text) else text

    with files.open_atomic_output(path) as stream:
        file = codecs.getwriter("utf-8")(stream)
        file.write("\ufeff" * dialect.has_bom + f"sep={delimiter}{dialect.newline}" * dialect.has_sep_line)
        writer = csv.writer(file, delimiter=delimiter, lineterminator=dialect.newline)
        writer.writerows(map(format_cell, row) for row in rows)


def parse_rows(lines: Iterable[str], dialect: Dialect, strict: bool = True, keep_empty: bool = False) -> Iterator[Row]:
    """Yield the rows. As in pandas, a blank line is never a row, but `""` or `,` is one under `keep_empty`."""
    csv.field_size_limit(MAX_ROW)
    quoting = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=dialect.skip_initial_space, strict=strict
    )
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield Row(line, [], str(error))
        else:
            is_row = any(map(str.strip, cells)) or (keep_empty and len(cells) >= dialect.column_count)
            if is_row and line >= dialect.start_line:
                yield Row(line, cells)


def sniff_dialect(path: Path, has_header: bool | None = None, known_names: Collection[str] = ()) -> Dialect:
    """Return the file's dialect. Unless `has_header` is given, a first row with one of `known_names` is the header."""
    chunks = files.iter_chunks(read_raw_lines(path, MAX_ROW), SAMPLE_LINES)
    sample = next(chunks, [])
    is_complete = next(chunks, None) is None
    is_txt = get_suffix(path) == ".txt"
    head = sample[:HEAD_LINES]
    if head and (sep_line := re.fullmatch(r'"?sep=([^\w"])"?\W*', head[0], re.IGNORECASE)):
        candidates = [Dialect(sep_line[1], has_sep_line=True, start_line=2)]
    else:
        candidates = [Dialect(delimiter) for delimiter in DELIMITERS]
    if scored := [result for candidate in candidates if (result := _score_dialect(head, candidate, is_txt))]:
        dialect = _detect_quoting(max(scored, key=lambda result: result[0])[1], sample, is_complete)
    elif not is_txt:
        dialect = _detect_quoting(candidates[0]._replace(delimiter=NO_DELIMITER), sample, is_complete)
        dialect = _detect_single_column_header(head, dialect)
    elif has_header:
        dialect = Dialect(NO_DELIMITER, quoted=False)
    else:
        lines = [line.strip() for line in head if line.strip()][:20]
        line_formats = (pattern for pattern in LINE_FORMATS if lines and all(map(pattern.fullmatch, lines)))
        return Dialect(NO_DELIMITER, line_format=next(line_formats, PLAIN_TEXT))
    with files.open_bytes(path) as stream:
        raw = stream.read(1 << 16).partition(b"\n")[0]
    dialect = dialect._replace(has_bom=raw.startswith(codecs.BOM_UTF8), newline="\r\n" if raw[-1:] == b"\r" else "\n")
    line, cells, _ = next(parse_rows(sample, dialect, strict=False), Row(1, []))
    if has_header is False:
        return dialect._replace(start_line=1 + dialect.has_sep_line, header=(), ambiguous_row=None)
    if has_header or any(cell.strip().casefold() in known_names for cell in cells):
        dialect = dialect._replace(start_line=line, header=tuple(cells), column_count=len(cells), ambiguous_row=None)
    if any(map(str.isalnum, "".join(head[dialect.has_sep_line : dialect.start_line - 1]))):
        log.warning(f"{path}: the header is on line {dialect.start_line}; the lines above it are a title.")
    return dialect


def _score_dialect(head: list[str], dialect: Dialect, is_txt: bool) -> tuple[tuple[bool, float], Dialect] | None:
    """Return how well a delimiter explains the head, and the completed dialect; or None if it yields no table."""
    if not (later_cells := [cell for row in parse_rows(head, dialect, strict=False) for cell in row.cells[1:]]):
        return None
    dialect = dialect._replace(skip_initial_space=all(cell.startswith(" ") for cell in later_cells))
    dialect = _detect_quoting(dialect, head, is_complete=len(head) < HEAD_LINES)
    if not (rows := list(parse_rows(head, dialect, strict=False))):
        return None
    start, has_header = _find_header(rows)
    cells = [row.cells for row in rows[start:]]
    header = () if has_header is False else tuple(cells[0])
    width = len(header) or mode(map(len, cells))
    regularity = fmean(len(row) == width for row in cells)
    is_named = any(map(_is_conventional, header)) and (start == 0 or regularity > 0.5)

    if is_txt:  # prose is the default here, so the evidence must be strong
        is_regular = len(cells) > 1 and min(regularity, fmean(_count_filled(row) > 1 for row in cells)) >= 0.75
        is_table = is_regular and (is_named or dialect.delimiter == "\t" or _has_image_name(cells[-1][:1]))
    else:  # in prose a space follows a comma, and the rest is neither a number nor a repeated label
        unspaced = fmean(any(not cell.startswith(" ") for cell in row[1:]) for row in cells)
        has_labels = any(is_numeric(c) or len(c) >= max(4, 2 * len(set(c))) for c in _get_columns(cells, width))
        is_table = is_named or (regularity >= 0.9 and has_labels) or (unspaced > 0.5 and not dialect.skip_initial_space)
    has_single_name = len(rows[0].cells) == 1 and _is_conventional(rows[0].cells[0])
    if width < 2 or not is_table or (has_single_name and not is_named and dialect.delimiter != "\t"):
        return None
    dialect = dialect._replace(start_line=rows[start].line, header=header, column_count=width)
    return (is_named, regularity), dialect._replace(ambiguous_row=rows[start] if has_header is None else None)


def _detect_quoting(dialect: Dialect, lines: list[str], is_complete: bool) -> Dialect:
    """Treat quotes as text if that yields a regular table, whereas treating them as syntax fails or merges rows.

    Many TSV files use no quoting, and a text that opens with a quote must not swallow the rows after it.
    """
    if not any('"' in line for line in lines):
        return dialect._replace(quoted=True)
    quoted, bare = ([len(row.cells) for row in parse_rows(lines, dialect._replace(quoted=q))] for q in (True, False))
    fails = 0 in (quoted if is_complete else quoted[:-1])  # the sample may end inside a quoted cell
    merges = dialect.delimiter == "\t" and len(quoted) < len(bare)
    is_regular = len(set(dropwhile(lambda width: width == 1, bare))) <= 1  # below any title
    return dialect._replace(quoted=not (is_regular and (fails or merges)))


def _detect_single_column_header(head: list[str], dialect: Dialect) -> Dialect:
    """Accept a conventional name, or one word above sentences. Two or three words above sentences are ambiguous."""
    if not (rows := list(parse_rows(head, dialect, strict=False))):
        return dialect
    first, *below = cells = [row.cells[0].strip() for row in rows]
    gaps = _find_gaps(rows)
    is_word = first == "0" or (first.isidentifier() and _count_words(first) <= 1)
    stands_out = is_word and below and all(_count_words(cell[:99]) > 1 or is_numeric([cell]) for cell in below)
    for index in [0, *gaps] if len(gaps) == 1 and gaps[0] < MAX_TITLE_ROWS else [0]:
        if _could_be_name(cells[index]) and (_is_conventional(cells[index]) or (index == 0 and stands_out)):
            return dialect._replace(start_line=rows[index].line, header=tuple(rows[index].cells))
    is_ambiguous = _could_be_name(first) and sum(map(_could_be_name, below)) < len(below) / 2
    return dialect._replace(ambiguous_row=rows[0] if is_ambiguous else None)


def _find_header(rows: list[Row]) -> tuple[int, bool | None]:
    """Return the index of the first row below any title, and whether it is a header, or None if that is ambiguous."""
    cells = [row.cells for row in rows]
    width, gaps = mode(map(len, cells)), _find_gaps(rows)
    result = None
    for index, row in enumerate(cells[:MAX_TITLE_ROWS]):
        is_named = len(row) > 1 and (any(map(_is_conventional, row)) or _is_pandas_numbering(row))
        is_title = _count_filled(row) == 1 or (index + 1 in gaps and _count_filled(row) < width) or row[0][:1] == "#"
        if is_named and (result is None or index in gaps) and _is_header(row, cells[index + 1 :]):
            return index, True
        if result is None and not is_title:
            result = index, _is_header(row, cells[index + 1 :])
    return result if result and result[1] is not False else (0, False)


def _is_header(row: list[str], below: list[list[str]]) -> bool | None:
    """Return whether a row's cells differ in kind from those below them, or None if it could be names or data."""
    columns = _get_columns([other for other in below if other != row], len(row))
    pairs = [(cell, column) for cell, column in zip(row, columns, strict=True) if cell.strip()]
    if all(_is_conventional(cell) and _could_be_name(cell) for cell, _ in pairs):
        return True
    if _is_pandas_numbering(row):
        return not all(is_numeric(column) for _, column in pairs)
    if _has_image_name(row) or any(is_numeric([cell]) or cell in column for cell, column in pairs):
        return False
    if any(_could_be_name(cell) and (_is_conventional(cell) or is_numeric(column)) for cell, column in pairs):
        return all(len(cell) <= 100 and not cell.rstrip().endswith(".") for cell, _ in pairs)
    if not below or not all(_could_be_name(cell) for cell, _ in pairs):
        return False
    # Short, unique cells mark a header only if the rows below seldom consist of such cells too.
    counts = Counter(cell for other in below for cell in other)
    similar = [other for other in below if all(_could_be_name(cell) and counts[cell] == 1 for cell in other)]
    return sum(len(other) == len(row) and not _has_image_name(other) for other in similar) <= len(below) / 20 or None


def _find_gaps(rows: list[Row]) -> list[int]:
    """Return the indices of the rows that a blank line separates from the previous row."""
    end_lines = [row.line + "".join(row.cells).count("\n") for row in rows]
    return [index for index in range(1, len(rows)) if rows[index].line > end_lines[index - 1] + 1]


def _count_words(text: str) -> float:
    """Estimate the number of words, also in scripts without spaces."""
    unspaced = sum(len(re.findall(script, text)) * weight for script, weight in _WORDS_PER_CHARACTER.items())
    return max(len(text.split()), unspaced)


def _could_be_name(cell: str) -> bool:
    """Return whether a cell is short enough for a column name, and does not end like a sentence."""
    return len(cell) <= 40 and _count_words(cell) <= 3 and not re.search(r"[.!?。！？]\s*$", cell)


def _is_conventional(cell: str) -> bool:
    """Return whether a cell is a conventional column name."""
    return get_stem(cell) in CONVENTIONAL_STEMS


def _has_image_name(cells: list[str]) -> bool:
    """Return whether a cell ends in the name of an image file."""
    return any(re.fullmatch(IMAGE_NAME, cell[-20:].rpartition(" ")[2]) for cell in cells)


def _is_pandas_numbering(row: list[str]) -> bool:
    """Return whether this is pandas' header for unnamed columns: 0, 1, 2, after a blank for the index."""
    return row[row[0] == "" :] == list(map(str, range(_count_filled(row))))


def _count_filled(cells: list[str]) -> int:
    """Return the number of non-blank cells."""
    return sum(bool(cell.strip()) for cell in cells)


def _get_columns(rows: list[list[str]], width: int) -> list[list[str]]:
    """Return the non-blank cells of each column, from the rows that have `width` cells."""
    return [[row[index] for row in rows if len(row) == width and row[index].strip()] for index in range(width)]
