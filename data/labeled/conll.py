"""Detection and streaming of CoNLL-U and CoNLL columns, which both have one word per line.

A sentence keeps its source lines, for error locations and for writing predictions back. `conllu.parse_incr` has no
line numbers, accepts lines with missing fields, and drops comments without "=".
"""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from statistics import mode
from typing import Literal, NamedTuple

import regex

from ...util.errors import require
from ..io.columns import find_column
from ..io.files import RowErrorPolicy, get_suffix, iter_chunks, read_raw_lines
from .prose import UNSPACED
from .sources import Columns, Source, is_table

log = logging.getLogger("inkmae")

CONLLU_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
UPOS, HEAD, DEPREL, MISC = map(CONLLU_FIELDS.index, ("upos", "head", "deprel", "misc"))
CONLL_SUFFIXES = (".conll", ".iob", ".bio", ".bmes")  # a suffix that starts like this states one word per line
TOKENIZED_COLUMNS = ("tokens", "words", "token", "word", "forms", "form")
WORD_COLUMNS = (*TOKENIZED_COLUMNS, "text", "sentence")
TAG_COLUMNS = ("tags", "tag", "labels", "label", "ner_tags", "ner_tag", "ner", "pos_tags", "pos_tag", "pos", "upos")
SAMPLE_LINE_COUNT = 1000
MAX_TITLE_LINES = 3

_QUOTED = re.compile('"(?:[^"]|"")+"')
_CONLLU_NON_WORD = re.compile(r"#|\d+[-.][1-9]\d*\t")
_TAG_LIKE = regex.compile(r"[BI]-.*|(?=.*[A-Z])[^a-z\P{ASCII}]+")  # an entity tag, or ASCII in capitals
_COMMON_TAG = re.compile("[BI]-.*|O|ADJ|ADP|ADV|AUX|[CS]CONJ|DET|INTJ|NOUN|NUM|PART|PRON|PROPN|PUNCT|SYM|VERB")
_SENTENCE_END = regex.compile(r"[\p{L}\p{M}][\p{Sentence_Terminal}…]+[\p{Pe}\p{Pf}\"']*$")
_UNSPACED_START = regex.compile(rf"[{UNSPACED}]{{3}}")
_UNSPACED_SENTENCE = regex.compile(rf"[{UNSPACED}]\p{{Terminal_Punctuation}}|(?:(?=[{UNSPACED}])\X){{10}}")

type Fields = list[str]
type Format = Literal["table", "conll", "prose"]


class Sentence(NamedTuple):
    """The source lines of a sentence, and its words."""

    first_line_number: int
    lines: list[str]  # including the blank lines and comments above the first word
    words: list[str]
    fields: dict[int, Fields]  # of each word, keyed by its index in `lines`


def detect_sentence_format(source: Source, columns: Columns, labeled: bool) -> Format:
    """Return the format that the suffix, --text or the first lines imply. Raise a `UserError` if it is ambiguous."""
    if is_table(source):
        return "table"
    path, suffix = Path(source).expanduser(), get_suffix(source)
    require(suffix != ".json", f"{path} must be CoNLL-U, CoNLL columns, or JSON lines with a sentence on each.")
    if suffix.startswith(CONLL_SUFFIXES):
        return "conll"
    lines = _sample_lines(path)
    shape = "".join("x" if line.strip() else " " for line in lines).strip()
    has_blocks = " " in shape and "xx" in shape  # blank lines separate blocks, and one of these has several lines
    lines = [line for line in lines if line.strip()]
    rows = list(map(_split_fields, lines))
    text_flag = next(iter(columns.text), "").lower()
    header = re.split(r"\s*[\t,;|]\s*", lines[0].lower().replace('"', "").strip()) if lines else []
    has_name = not set(header).isdisjoint([text_flag] if text_flag else WORD_COLUMNS)
    has_header = has_name if columns.header is None else columns.header
    if text_flag == "text" and not (has_header or labeled or suffix == ".tsv"):
        return "prose"
    if sum("\t" in line.strip() for line in lines) > len(lines) / 2:
        result = _detect_tabbed_format(rows, has_blocks, has_header, text_flag)
        remedy = "Name it .conll if each line is a word, or pass --text COLUMN if each line is a sentence."
    elif has_header and not text_flag.isdigit() and " " not in "".join(header) and not has_blocks:
        return "table"
    elif labeled or text_flag.isdigit():
        return "conll"
    else:
        require(text_flag in ("", "text"), f"{path} has no header. Pass --text text for prose, or a column's number.")
        result = "prose" if text_flag else _detect_spaced_format(rows, has_blocks, columns.known_labels)
        remedy = "Pass --text 1 if each line is a word with its columns, or --text text if each line is a sentence."
    require(result or labeled, f"{path} may hold a word or a sentence on each line. {remedy}")
    if not (labeled or text_flag):
        log.info("%s is read as a %s on each line.", path, "word" if result == "conll" else "sentence")
    return result or "conll"


def _detect_tabbed_format(rows: list[Fields], has_blocks: bool, has_header: bool, text_flag: str) -> Format | None:
    """Return "conll" if tab-separated cells are words, "table" if they are sentences, or None if that is ambiguous."""
    if len(rows[0]) == len(CONLLU_FIELDS) and rows[0][0][:1].isdigit() and not rows[0][HEAD].strip("_0123456789"):
        return "conll"
    rows = [row[int(text_flag) - 1 : int(text_flag)] if text_flag.isdecimal() else row for row in rows[has_header:]]
    phrase_count = sum(any(" " in cell or _UNSPACED_SENTENCE.search(cell) for cell in row) for row in rows)
    if not phrase_count or (has_blocks and phrase_count <= len(rows) / 2):  # some languages have spaces in words
        return "conll"
    return "table" if has_header or text_flag or any(cell.count(" ") >= 4 for row in rows for cell in row) else None


def _detect_spaced_format(rows: list[Fields], has_blocks: bool, known_tags: Collection[str]) -> Format | None:
    """Return "conll" if each line is a word with its tags, "prose" if it is a sentence, or None if ambiguous."""

    def match_most_lines(predicate: Callable[[str], object]) -> bool:
        return sum(bool(predicate(fields[-1])) for fields in rows) > len(rows) / 2

    if not rows or match_most_lines(_SENTENCE_END.search):
        return "prose"
    width = mode(map(len, rows))
    is_rectangular = sum(len(fields) == width for fields in rows) >= 0.9 * len(rows)
    if width > 1 and match_most_lines(lambda tag: tag in known_tags or _COMMON_TAG.fullmatch(tag)):
        has_only_tags = all(not field.islower() for fields in rows for field in fields[1:-1])
        return "conll" if is_rectangular and (width == 2 or has_blocks or has_only_tags) else None
    if not is_rectangular or (len(rows) == 1 if width > 1 else match_most_lines(_UNSPACED_SENTENCE.search)):
        return "prose"
    if width == 1:
        return None if match_most_lines(_UNSPACED_START.match) and not has_blocks else "conll"
    if has_blocks:
        return "conll" if width == 2 and len({fields[-1] for fields in rows}) < len(rows) else None
    return None if width == 2 or match_most_lines(_TAG_LIKE.fullmatch) else "prose"


def _sample_lines(path: Path) -> list[str]:
    """Return the first lines of a file, without comments and document markers."""
    lines = (line.removesuffix("\n") for line in read_raw_lines(path) if not line.startswith(("#", "-DOCSTART-")))
    return next(iter_chunks(lines, SAMPLE_LINE_COUNT), [])


def _split_fields(line: str) -> Fields:
    """Split a line at tabs, or else at spaces. Between tabs, a field may contain spaces, be blank, or be quoted."""
    if "\t" in line.rstrip():
        fields = (field.strip(" ") for field in line.rstrip().split("\t"))
        return [field[1:-1].replace('""', '"') if _QUOTED.fullmatch(field) else field for field in fields]
    return re.split(" +", line.strip(" \t"))


def _count_header_rows(path: Path, rows: list[Fields], has_header: bool | None) -> int:
    """Return the number of leading rows that are a header and its title. `has_header` is the value of --header."""
    if has_header is False or not rows:
        return 0
    names = [{field.lower() for field in fields} for fields in rows[: MAX_TITLE_LINES + 1]]
    matches = [(bool(row & {*WORD_COLUMNS}), bool(row & {*TAG_COLUMNS})) for row in names]
    count = matches.index((True, True)) + 1 if (True, True) in matches else 0
    if count > 1 and all(fields[-1] != rows[count - 1][-1] for fields in rows[count:]):
        log.warning("%s: the lines above the header are read as a title.", path)
        return count
    is_word = len(rows[0]) == 1 or _TAG_LIKE.fullmatch(rows[0][-1]) or any(row[-1] == rows[0][-1] for row in rows[1:])
    require(
        has_header or count == 1 or is_word or not any(matches[0]),
        f'{path}: "{" ".join(rows[0]):.60}" may be a header or a tagged word. Pass --header true or --header false.',
    )
    return int(has_header or count == 1)


class ConllFile:
    """A CoNLL-U or CoNLL column file, whose layout is detected from its first lines.

    The words are in the column of --text, else of training, else with a conventional name, else the first after any ID.
    """

    def __init__(self, path: Path, columns: Columns, labeled: bool) -> None:
        require(len(columns.text) <= 1, f"{path}: the words must be in one column. Pass --text with one.")
        self.path = path
        rows = [_split_fields(line) for line in _sample_lines(path) if line.strip()]
        self.header_rows = rows[: _count_header_rows(path, rows, columns.header)]
        rows = rows[len(self.header_rows) :]
        width = mode(map(len, rows)) if rows else 2
        self.is_conllu = get_suffix(path) == ".conllu" or (width == len(CONLLU_FIELDS) and rows[0][0][:1].isdigit())
        self.is_numbered = bool(rows) and all(fields[0].isdigit() for fields in rows)
        self.sample_tags = {fields[-1] for fields in rows}
        self.names: list[str] = list(CONLLU_FIELDS if self.is_conllu else map(str, range(1, width + 1)))
        if self.header_rows and len(self.header_rows[-1]) == width and not self.is_conllu:
            self.names = self.header_rows[-1]
        cells = (pair for fields in rows if len(fields) == width for pair in zip(self.names, fields, strict=False))
        with_words = {name for name, cell in cells if not cell.isdigit() and cell not in columns.known_labels}
        names = [*columns.text, *(name for name in (columns.remembered or Columns()).text if name in with_words)]
        names += [name for name in self.names if name.lower() in WORD_COLUMNS]
        has_ids = self.is_numbered and width > 1 + labeled
        self.word_index = self.find_index(names[0], "--text") if names else int(has_ids)

    def find_index(self, name: str, flag: str) -> int:
        """Return the index of the column that a user means by a name or number, which was passed with `flag`."""
        return self.names.index(find_column(name, self.names, self.path, flag))

    def read_sentences(self, errors: RowErrorPolicy) -> Iterator[Sentence]:
        """Yield the sentences, except those with a line that is reported as invalid. The last may have no words."""
        sentence, is_invalid = Sentence(1, [], [], {}), False
        for number, raw_line in enumerate(read_raw_lines(self.path), 1):
            line = raw_line.removesuffix("\n")
            if not line.strip() and (sentence.words or is_invalid):
                if not is_invalid:
                    yield sentence
                sentence, is_invalid = Sentence(number, [], [], {}), False
            is_invalid = is_invalid or errors.report_undecodable(line, self.path, number)
            if line.strip() and not is_invalid and (fields := self._parse_line(line, is_first=not sentence.words)):
                word_id, width = len(sentence.words) + 1, len(self.names)
                if len(fields) != width or (self.is_conllu and fields[0] != str(word_id)):
                    cause = f"lacks the ID {word_id}" if len(fields) == width else f"does not have {width} column(s)"
                    remedy = "Put one word on each line, _ in empty columns, and a blank line after each sentence"
                    errors.report(f"{self.path}:{number}", cause, remedy)
                    is_invalid = True
                else:
                    sentence.words.append(fields[self.word_index])
                    sentence.fields[len(sentence.lines)] = fields
            sentence.lines.append(line)
        if not is_invalid:
            yield sentence

    def _parse_line(self, line: str, is_first: bool) -> Fields | None:
        """Return a word's fields, or None for a comment, header, document marker, multiword token or empty node."""
        if self.is_conllu:
            return None if _CONLLU_NON_WORD.match(line) else line.rstrip().split("\t")
        fields = _split_fields(line)
        if fields[0] == "-DOCSTART-" or (line.startswith("# ") and " = " in line):
            return None
        if is_first and (fields in self.header_rows or (line[0] == "#" and self._is_comment(line, fields))):
            return None
        is_space = line.startswith("  ") and len(fields) == len(self.names) - 1
        return ["", *fields] if is_space else fields

    def _is_comment(self, line: str, fields: Fields) -> bool:
        """Whether a line that starts a sentence with # is a comment, and not a word such as a hashtag with its tag."""
        if len(fields) != len(self.names) or len(fields) == 1 or fields[-1] in self.sample_tags:
            return len(fields) != len(self.names)
        if " " in fields[0] + fields[-1] or self.is_numbered:  # KLUE: "## ID<tab>sentence"
            return True
        has_tag = any(map(_TAG_LIKE.fullmatch, fields[1:]))
        return not has_tag and (line.lstrip("#")[0] == " " or not fields[-1].isascii())
