"""Sentences with a tag or a dependency arc for each word: reading them, and writing predictions back."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, tee
from pathlib import Path
from typing import Any, NamedTuple

from ...util.errors import UserError, require
from ..io import Table, infer_text_columns
from ..io.files import RowErrorPolicy, get_suffix, list_files, open_atomic_output, read_lines
from ..io.table import write_rows
from ..io.values import Record
from . import conll
from .conll import CONLLU_FIELDS, DEPREL, HEAD, MISC, TAG_COLUMNS, UPOS, WORD_COLUMNS, ConllFile, Sentence
from .examples import Example, ExampleSource, Prediction, build_table_source
from .labels import drop_incomplete, parse_list, parse_word_tags
from .sources import Columns, Source, open_table, require_one_split
from .tag_schemes import warn_about_stray_tags

log = logging.getLogger("inkmae")

CONLLU_SUFFIXES = [".conllu", ".conll", ".txt"]
NO_PREDICTION = Prediction([], [])

_SERIALIZED_SPANS = re.compile(r"""\[\s*(array\()?[\[({]\s*["'\d]|\{["']""")

type Tokenizer = Callable[[str], list[str]]
type Annotations = tuple[list[AnnotatedSentence], Columns]  # with the text and label columns that were read


class Tree(list[tuple[int, str]]):
    """The (head, relation) of each word, where head 0 is the root. `tags` are the parts of speech, or "_"."""

    def __init__(self, arcs: Iterable[tuple[int, str]], tags: list[str]) -> None:
        super().__init__(arcs)
        self.tags = [tag or "_" for tag in tags]


class AnnotatedSentence(NamedTuple):
    """A sentence with its labels as the file spells them."""

    words: list[str]
    labels: list[list[str]]  # [columns, words]: the tags; or the parts of speech, heads and relations
    locations: list[str]  # the "file:line" of each word


def read_labeled_sentences(source: Source, columns: Columns, trees: bool) -> ExampleSource:
    """Read examples whose input is a list of words, and whose target is a `Tree` if `trees`, else a list of tags."""
    is_pattern = isinstance(source, str) and not Path(source).expanduser().is_file()
    paths = [p for p in list_files(source) if get_suffix(p).startswith(conll.CONLL_SUFFIXES)] if is_pattern else []
    if paths or conll.detect_sentence_format(source, columns, labeled=True) == "conll":
        name, class_names, errors = str(source), [], columns.build_error_policy()
        paths = paths or [Path(source).expanduser()]
        require_one_split(name, paths)
        shards = [_read_conll(path, columns, trees, errors) for path in paths]
        sentences, selected = [sentence for shard, _ in shards for sentence in shard], shards[0][1]
    else:
        table = open_table(source, columns)
        sentences, selected = _read_table(table, columns, trees)
        name, class_names, errors = table.name, table.get_class_names(selected.label or ""), table.error_policy
    words = [word for sentence in sentences for word in sentence.words]
    require(any(map(str.strip, words)), f"{name} has no words. Check that it is the right file.")
    if (prefix := re.match(r"[a-z]{2,3}:", words[0])) and all(word.startswith(prefix[0]) for word in words):
        log.warning('%s: every word starts with "%s", which the model will see. Remove it.', name, prefix[0])
    sentences = [sentence for sentence in sentences if not trees or _check_heads(sentence, errors)]
    errors.log_skipped()
    # CoNLL-U writes "_" for an unspecified head or part of speech. In other fields, such as FEATS, "_" is a value.
    blanks = {"_", ""} if trees or (selected.label or "").lower() in ("upos", "xpos") else set()
    rows = [[""] if blanks.issuperset(labels[1 if trees else 0]) else labels[-1] for _, labels, _ in sentences]
    targets = parse_word_tags(rows, name, columns, class_names)
    examples = [
        Example(words, Tree(zip(map(int, labels[1]), target, strict=True), labels[0]) if trees and target else target)
        for (words, labels, _), target in zip(sentences, targets, strict=True)
    ]
    examples = drop_incomplete(examples, name, keep_empty_texts=True)
    if not trees:
        warn_about_stray_tags([tags or [] for tags in targets], [sentence.locations for sentence in sentences])
        if all(tag.isdigit() for example in examples for tag in example.target):
            log.warning("%s: the tags are numbers. For entity F1, replace them by names such as B-PER.", name)
    return ExampleSource(examples, selected)


def _check_heads(sentence: AnnotatedSentence, errors: RowErrorPolicy) -> bool:
    """Return whether the heads are unspecified, or in range with a root. If not, report the sentence to `errors`."""
    heads = sentence.labels[1]
    valid_heads = set(map(str, range(len(heads) + 1)))
    invalid = [index for index, head in enumerate(heads) if head not in valid_heads or head == str(index + 1)]
    if set(heads) <= {"_", ""} or ("0" in heads and not invalid):
        return True
    cause = "has a HEAD that is neither 0 nor another word's ID" if invalid else "starts a sentence without a HEAD of 0"
    errors.report(sentence.locations[min(invalid, default=0)], cause, "Correct it")
    return False


def _read_conll(path: Path, columns: Columns, trees: bool, errors: RowErrorPolicy) -> Annotations:
    """Read the sentences of a CoNLL-U or CoNLL column file."""
    file = ConllFile(path, columns, labeled=True)
    require(file.is_conllu or not trees, f"{path} is not CoNLL-U, with ten fields per word. Parsing needs it.")
    trained = [name for name in file.names if name == (columns.remembered or Columns()).label]
    named = trained or [name for name in file.names if name.lower() in TAG_COLUMNS] or file.names
    indices = [UPOS, HEAD, DEPREL] if trees else [file.find_index(columns.label or named[-1], "--label")]
    require(file.word_index not in indices, f"{path} has no tags. Put a tab and a tag after each word.")
    sentences, prefix = [], f"{path}:"
    for first_line_number, _, words, fields in file.read_sentences(errors):
        labels = [[word_fields[index] for word_fields in fields.values()] for index in indices]
        if words:
            sentences.append(AnnotatedSentence(words, labels, [f"{prefix}{first_line_number + n}" for n in fields]))
    name = file.names[indices[-1]]
    has_tags = trees or not sentences or any(set(sentence.labels[0]) != {"_"} for sentence in sentences)
    require(has_tags, f'{path} has only "_" in its column {name}. Pass --label with another column.')
    return sentences, Columns(columns.text, None if trees else name if file.is_conllu else columns.label)


def _read_table(table: Table, columns: Columns, trees: bool) -> Annotations:
    """Read the sentence of each row. An empty label cell labels each word ""."""
    text, label = _find_word_column(table, columns), columns.resolve_remembered(table).label
    label = _find_list_column(table, label, ["deprel"] if trees else TAG_COLUMNS, "--label")
    upos = next((name for name in table.columns if name.lower() == "upos"), "upos")
    label_names = [upos, table.resolve_column("head"), label] if trees else [label]
    sentences, has_sentences = [], False
    for location, row in table.iter_records():
        words, cell = _split_cell(row.get(text, "")), row.get(label, "")
        if _SERIALIZED_SPANS.match(cell) if isinstance(cell, str) else parse_list(cell) is None:
            raise UserError(
                f'{location}: column "{label}" holds character spans or other nested values ({cell!s:.40}), but '
                "each word needs one label. Convert the spans to a list of tags such as B-PER, or pass --label COLUMN.",
            )
        labels = [_split_cell(row.get(name, "")) or [""] * len(words) for name in label_names]
        has_sentences = has_sentences or len(words) > 1 or isinstance(row.get(text), list)
        if counts := set(map(len, labels)) - {len(words)}:
            table.error_policy.report(location, f"has {len(words)} words but {min(counts)} tags", "Write one tag each")
        elif words:
            sentences.append(AnnotatedSentence(words, labels, [location] * len(words)))
    require(
        has_sentences,
        f"{table.name} has one word in each row, but a row must hold a sentence. Save it as .conll instead, with tabs "
        "between the columns and a blank line after each sentence.",
    )
    return sentences, Columns([text], label)


def _split_cell(cell: Any, tokenizer: Tokenizer = str.split) -> list[str]:
    """Return the items of a cell that holds a list, and otherwise the tokens of its text."""
    items = parse_list(cell)
    return tokenizer(str(cell)) if items is None else items


def _find_list_column(table: Table, name: str | None, conventional_names: Sequence[str], flag: str) -> str:
    """Return the column `name`, or else the only one with a conventional name, preferring lists to texts."""
    named = [column for column in table.columns if column.lower() in conventional_names]
    named = [column for column in named if any(parse_list(row.get(column)) for row in table.head)] or named
    message = f"{table.name}: cannot tell which column to use (it has: {', '.join(table.columns)}). Pass {flag} COLUMN."
    require(name or len(named) == 1, message)
    return table.resolve_column(name or named[0], flag)


def _find_word_column(table: Table, columns: Columns) -> str:
    """Return the name of the column that holds the sentences."""
    names = columns.resolve_remembered(table).text
    if not names and not any(name.lower() in WORD_COLUMNS for name in table.columns):
        names = infer_text_columns(table)
    require(len(names) <= 1, f"{table.name}: the words must be in one column, not {len(names)}. Pass --text COLUMN.")
    return _find_list_column(table, names[0] if names else None, WORD_COLUMNS, "--text")


def read_unlabeled_sentences(source: Source, columns: Columns, tokenizer: Tokenizer, trees: bool) -> ExampleSource:
    """Stream lists of words, together with a writer for their predictions: arcs if `trees`, else tags.

    CoNLL columns get their tags as added columns. Otherwise CoNLL becomes CoNLL-U, and prose CoNLL-U or a table.
    """
    file_format = conll.detect_sentence_format(source, columns, labeled=False)
    if file_format == "table":
        return _stream_table(open_table(source, columns, False), columns, tokenizer, trees)
    path = Path(source).expanduser()
    trained = ((columns.remembered or Columns()).label or "").lower()
    tag_index = None if trees else CONLLU_FIELDS.index(trained) if trained in CONLLU_FIELDS[2:] else MISC
    file = ConllFile(path, columns, labeled=False) if file_format == "conll" else None
    keeps_columns = file and not (file.is_conllu or trees)
    prose = (Sentence(number, [line], tokenizer(line), {}) for number, line in enumerate(read_lines(path), 1))
    # `peeked` is released on return, so that `tee` buffers only the sentences that await their predictions.
    peeked, inputs, sentences = tee(file.read_sentences(RowErrorPolicy()) if file else prose, 3)
    require(any(sentence.words for sentence in peeked), f"{path} has no words. Check that it is the right file.")

    def write_predictions(output: Path, predictions: Iterable[Prediction]) -> None:
        pairs = zip(sentences, chain(predictions, [NO_PREDICTION]), strict=False)  # the last may have no words
        if not file and get_suffix(output) not in CONLLU_SUFFIXES:
            rows = ([s.lines[0], *_build_cells(s.words, prediction, trees).values()] for s, prediction in pairs)
            return write_rows(output, get_suffix(output), ["text", *_build_cells([], NO_PREDICTION, trees)], rows)
        with open_atomic_output(output) as stream:
            for number, (sentence, prediction) in enumerate(pairs, 1):
                if keeps_columns:
                    lines = _format_columns(sentence, prediction)
                else:
                    sentence = sentence if file and file.is_conllu else _convert_to_conllu(sentence, number)
                    lines = _format_conllu(sentence, prediction, tag_index)
                stream.write("".join(f"{line}\n" for line in lines).encode())

    suffixes = CONLLU_SUFFIXES if file else [*CONLLU_SUFFIXES, ".jsonl", ".csv", ".tsv", ".parquet"]
    suffixes = [get_suffix(path), ".conll", ".txt"] if keeps_columns else suffixes
    examples = (Example(sentence.words) for sentence in inputs if sentence.words or not file)
    return ExampleSource(examples, Columns(), write_predictions, suffixes)


def _stream_table(table: Table, columns: Columns, tokenizer: Tokenizer, trees: bool) -> ExampleSource:
    """Stream one sentence per row. Text that has a tag for each word is split at whitespace, not by `tokenizer`."""
    name, label = _find_word_column(table, columns), columns.resolve_remembered(table).label
    tag_columns = [other for other in table.columns if other.lower() in TAG_COLUMNS or other == label]
    word_counts, *tag_counts = ([len(_split_cell(row.get(c, ""))) for row in table.head] for c in [name, *tag_columns])
    has_lists = any(parse_list(row.get(name)) for row in table.head)
    if name.lower() in conll.TOKENIZED_COLUMNS or (word_counts in tag_counts and max(word_counts) > 1):
        tokenizer = str.split
        if not has_lists:
            log.info("%s: column %s is read as whitespace-separated words.", table.name, name)
    inputs, sentences = tee(_split_cell(row[name], tokenizer) for row in table.iter_rows())

    def build_cells(prediction: Prediction) -> Record:
        cells = _build_cells(next(sentences), prediction, trees)
        return {column: cell for column, cell in cells.items() if not (has_lists and column == "words")}

    return build_table_source(table, inputs, Columns([name]), build_cells)


def _build_cells(words: list[str], prediction: Prediction, trees: bool) -> Record:
    """Return the cells that a sentence's prediction adds to its row, by column name."""
    labels, confidences = prediction
    arcs = {"heads": [head for head, _ in labels], "prediction": [relation for _, relation in labels]} if trees else {}
    return {"words": words, **(arcs or {"prediction": labels}), "confidence": confidences}


def _convert_to_conllu(sentence: Sentence, sentence_id: int) -> Sentence:
    """Return a line of prose, or the words of CoNLL columns, as an unannotated CoNLL-U sentence."""
    text = " ".join(sentence.words if sentence.fields else sentence.lines)
    comments = [f"# sent_id = {sentence_id}", f"# text = {' '.join(text.split())}"] if sentence.words else []
    rows, stop = [], 0
    for word_id, word in enumerate(sentence.words, 1):
        stop = text.index(word, stop) + len(word)
        misc = "SpaceAfter=No" if text[stop : stop + 1].strip() else "_"
        rows.append([str(word_id), " ".join(word.split()) or "_", *"_" * 7, misc])
    return sentence._replace(lines=[*comments, *map("\t".join, rows)], fields=dict(enumerate(rows, len(comments))))


def _format_conllu(sentence: Sentence, prediction: Prediction, tag_index: int | None) -> list[str]:
    """Return the lines of `sentence` with predicted fields, and with each word's confidence in MISC.

    A tag replaces the field `tag_index`, or is added as `Tag=` if that is MISC. If `tag_index` is None, the labels
    are arcs, which replace HEAD and DEPREL. A sentence without a prediction keeps its lines.
    """
    lines = list(sentence.lines)
    for (index, fields), label, confidence in zip(sentence.fields.items(), *prediction, strict=bool(prediction.label)):
        changes = {HEAD: str(label[0]), DEPREL: label[1]} if tag_index is None else {tag_index: label}
        for field_index, value in changes.items():
            _require_writable(value, r"[^\S ]|\|" if field_index == MISC else r"\s")
        added = {"Confidence": f"{confidence:.4f}"} | ({"Tag": label} if tag_index == MISC else {})
        kept = [item for item in fields[MISC].split("|") if item.partition("=")[0] not in ("_", *added)]
        changes[MISC] = "|".join([*map("=".join, added.items()), *kept])
        lines[index] = "\t".join(changes.get(i, field) or "_" for i, field in enumerate(fields))
    return [*filter(str.strip, lines), *[""] * bool(sentence.words)]


def _format_columns(sentence: Sentence, prediction: Prediction) -> list[str]:
    """Return the lines of `sentence` with each word's tag and confidence appended, or "_" without a prediction."""
    lines = list(sentence.lines)
    tags, confidences = prediction if prediction.label else (["_"] * len(sentence.words), [0] * len(sentence.words))
    for (index, fields), tag, confidence in zip(sentence.fields.items(), tags, confidences, strict=True):
        line = lines[index].rstrip()
        separator = " " if " " in line and "\t" not in line and len(fields) > 1 else "\t"
        _require_writable(tag, r"\s" if separator == " " else r"[^\S ]")
        lines[index] = separator.join([line, tag, f"{confidence:.4f}"])
    return lines


def _require_writable(label: str, forbidden_pattern: str) -> None:
    """Raise a `UserError` if `label` contains a separator of the output format."""
    if re.search(forbidden_pattern, label):
        remedy = "Predict on a table or on plain sentences, with an --output that ends in .jsonl"
        raise UserError(f"the label {label!r} would break the columns of a CoNLL file. {remedy}.")
