"""Parsing of label cells into classes, label sets and tags, whatever the format. None stands for no label.

A row loses its label only if the format or the user says so: a null, an empty cell, a `ClassLabel`'s -1, or a value
of --unlabeled. A cell that can be read in two ways is an error that names the flag which decides it.
"""

import ast
import logging
import re
import shlex
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from ...util.errors import UserError, require
from ..inputs import get_texts
from ..io.values import NULL
from .sources import Columns

log = logging.getLogger("inkmae")

NULL_SPELLINGS = {"<na>", "#n/a"}  # how pandas and Excel write a null
MISSING_NUMBERS = NULL_SPELLINGS | {"", "nan", "na", "n/a", "null", "none", "?", "-"}
PLACEHOLDERS = {"-1", "-100", "-", "nan", "unsup"}  # "unsup" is IMDB's directory of unlabeled texts
SEPARATORS = ",;|#"
WEAK_SEPARATORS = " /+&:"  # these are common within one label, so they need stronger evidence

_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,17})(\.\d{1,18}|,\d\d?)?", re.ASCII)
_ITEM = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|-?\d++(?:\.\d*+)?(?:e[-+]\d++)?|[Tt]rue|[Ff]alse""")
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})[,\s]*+)*+\]")
_BIT = re.compile(r"[01](\.0*)?(e\+0+)?|true|false", re.IGNORECASE)


def parse_list(cell: Any) -> list[str] | None:
    """Return the items of a list, also of one that JSON, Python or NumPy spelled out in a CSV cell; else None."""
    if isinstance(cell, list):
        return cell if all(isinstance(item, str) for item in cell) else None
    if isinstance(cell, str) and _LIST.fullmatch(cell.strip()):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) if item[0] in "\"'" else item for item in _ITEM.findall(cell)]
    return None


def mask_unlabeled(cells: Sequence[Any], columns: Columns) -> list[Any]:
    """Replace the values of --unlabeled by `NULL`."""
    keys = {_normalize_label(str(value), fold_case=False) for value in columns.unlabeled}
    return [NULL if keys and isinstance(c, str) and _normalize_label(c, fold_case=False) in keys else c for c in cells]


def parse_classes(cells: Sequence[str], location: object, columns: Columns, names: Sequence[str] = ()) -> list[Any]:
    """Return the class of each cell. With `names`, as of a `ClassLabel`, the cells are indices into them."""
    if not (names or columns.known_labels or columns.label_separator):
        _reject_joined_labels(set(cells), location, columns, expect_sets=False)
    classes = _map_classes(Counter(cells), location, columns, names)
    return [classes.get(cell) for cell in cells]


def split_label_sets(cells: Sequence[Any], location: object, columns: Columns, required: bool) -> list[Any] | None:
    """Return the list of labels in each cell; or None if the column holds single labels and sets are not `required`."""
    lists = [parse_list(_to_list_syntax(cell)) for cell in cells]
    singles = {c for c, items in zip(cells, lists, strict=True) if items is None and isinstance(c, str) and c.strip()}
    holds_lists = 2 * (len(lists) - lists.count(None)) > sum(cell != "" for cell in cells)
    separator = columns.label_separator
    if not (required or separator or holds_lists or any(isinstance(c, list) and parse_list(c) for c in cells)):
        return None
    is_valid = all(isinstance(cell, str) or items is not None for cell, items in zip(cells, lists, strict=True))
    require(is_valid, f"{location} has label cells that are neither labels nor lists of labels. Check --label.")
    if separator:
        parts = (None if c is NULL else list(filter(None, _split_label(str(c), separator))) for c in cells)
        return [split if items is None else items for split, items in zip(parts, lists, strict=True)]
    _reject_joined_labels(singles, location, columns, expect_sets=True)
    # Beside [] or one-hot vectors, which can spell the empty set, a blank cell has no label.
    require(
        [] in lists or _is_one_hot(lists) or all(c is NULL or str(c).strip() for c in cells),
        f'{location} has blank cells, which may mean an empty set of labels or no label. Pass --unlabeled "" to '
        "leave those rows out, or write [] in them.",
    )
    return [[c] if items is None and c in singles else items for c, items in zip(cells, lists, strict=True)]


def parse_label_sets(rows: Sequence[Any], location: object, columns: Columns, names: Sequence[str] = ()) -> list[Any]:
    """Return the sorted labels of each list. One-hot vectors yield the positions of their ones."""
    vectors = [row for row in rows if row]
    has_repeats = any(len(set(row)) < len(row) for row in vectors)
    if _is_one_hot(rows) and (has_repeats or not names):
        require(len(set(map(len, vectors))) == 1, f"{location} has one-hot vectors of different lengths. Correct them.")
        rows, names = [row and [str(n) for n, bit in enumerate(row) if bit.strip()[0] in "1Tt"] for row in rows], ()
    elif not names and any(re.fullmatch(r"0?\.\d*[1-9]\d*(e-\d+)?", cell) for row in vectors for cell in row):
        raise UserError(f"{location} has lists of fractions, which are not labels. Threshold them to 0 and 1.")
    classes = _map_classes(Counter(cell for row in rows for cell in row or ()), location, columns, names)
    return [row and (sorted({classes[cell] for cell in row if cell in classes}) or None) for row in rows]


def parse_word_tags(
    sentences: Sequence[Sequence[str]], location: object, columns: Columns, names: Sequence[str] = ()
) -> list[list[str] | None]:
    """Return the tags of each sentence, or None if a word has none. Treebanks use "-" and case within their tags."""
    ignored = {"-100"}.difference(columns.classes, columns.known_labels)  # the index that torch's losses ignore
    columns = columns._replace(unlabeled=[*columns.unlabeled, *ignored])
    counts = Counter(tag for sentence in sentences for tag in sentence)
    spellings = {tag: tag for tag in counts}
    if not names and all(tag.upper() in ("O", "", "-100") or tag[1:2] == "-" for tag in counts):
        # In an entity scheme, case carries no meaning: use each tag's commonest spelling.
        commonest = {tag.upper(): tag for tag in sorted(counts, key=lambda tag: (-counts[tag], tag), reverse=True)}
        commonest["O"] = "o" if "o" in columns.known_labels else "O"
        spellings = {tag: tag if tag in columns.classes else commonest[tag.upper()] for tag in counts}
    merged = Counter(spellings[tag] for tag in counts.elements())
    tags = _map_classes(merged, location, columns, names, are_tags=True)
    rows = ([tags.get(spellings[tag]) for tag in sentence] for sentence in sentences)
    return [None if None in row else row for row in rows]  # pyright: ignore[reportReturnType]


def drop_incomplete[Row: Sequence[Any]](examples: list[Row], location: object, keep_empty_texts: bool) -> list[Row]:
    """Drop and count the examples whose target is None, and those with an empty text, such as a row of totals."""
    labeled = [example for example in examples if example[1] is not None]
    require(
        labeled,
        f"{location} has no labels (only blanks or placeholders such as -1), so it cannot be trained on or scored. "
        "Pass a labeled file, or label this one with `inkmae predict`.",
    )
    kept = [e for e in labeled if keep_empty_texts or all("".join(text).strip() for text in get_texts(e[0]) or ())]
    require(kept, f"{location} has an empty text in every row. Check --text.")
    for before, after, cause in ((examples, labeled, "no label"), (labeled, kept, "an empty text")):
        if count := len(before) - len(after):
            log.warning(f"{location}: left out {count:,} of {len(before):,} examples, which have {cause}.")
    return kept


def map_class_indices(cells: Iterable[str], names: Sequence[str], location: object) -> dict[str, str]:
    """Map the cells that are indices to their `names`. Empty cells and negative indices mean no label."""
    by_index = {str(index): name for index, name in enumerate(names)}
    indices = {cell: _normalize_label(cell) for cell in cells if cell and not cell.startswith("-")}
    invalid = sorted(set(indices.values()) - by_index.keys())
    require(not invalid, f"{location} names {len(names)} classes, but has the labels {_quote(invalid)}. Correct them.")
    return {cell: by_index[index] for cell, index in indices.items()}


def _normalize_label(label: str, fold_case: bool = True) -> str:
    """Return the key that spellings of one label share: "1" for "1.0" and "+1", but not for "01"."""
    label = unicodedata.normalize("NFC", label.strip())
    if _NUMBER.fullmatch(label):
        return f"{Decimal(label.replace(',', '.')).normalize():f}"
    if len(label) == 1 or not fold_case:  # "A" and "a" are two classes in character recognition
        return label
    return unicodedata.normalize("NFKC", label).casefold()


def _to_list_syntax(cell: Any) -> Any:
    """Respell a Python tuple or set of strings, and NumPy's scalars within a list, as a plain list."""
    if not isinstance(cell, str) or cell[:1] not in "[({":
        return cell
    cell = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell)
    return f"[{cell[1:-1]}]" if re.fullmatch(r"\(\)|[({]'.*[)}]", cell) else cell


def _split_label(label: str, separator: str) -> list[str]:
    """Split a label, without any enclosing brackets, into stripped parts."""
    return [part.strip() for part in re.sub(r"^\[(.*)\]$", r"\1", label.strip()).split(separator)]


def _is_one_hot(rows: Sequence[list[str] | None]) -> bool:
    """Return whether all items are bits, in lists that have a common length above 1 or repeat an item."""
    vectors = [row for row in rows if row]
    if not vectors or not all(_BIT.fullmatch(cell.strip()) for cell in {cell for row in vectors for cell in row}):
        return False
    return min(map(len, vectors)) > 1 or any(len(set(row)) < len(row) for row in vectors)


def _reject_joined_labels(labels: Collection[str], location: object, columns: Columns, expect_sets: bool) -> None:
    """Raise an error if labels look like several that are joined by a separator, unless --classes lists one of them."""
    atoms = {label.strip() for label in (*labels, *columns.known_labels)}
    for separator in SEPARATORS + WEAK_SEPARATORS:
        split = {label: _split_label(label, separator) for label in sorted(labels)}
        joined = {label: parts for label, parts in split.items() if len(parts) > 1 and all(parts)}
        joined = {label: parts for label, parts in joined.items() if label not in columns.known_labels}
        # A spreadsheet with decimal commas writes the class 1 as "1,0".
        if not joined.keys().isdisjoint(columns.classes) or all(re.fullmatch(r"-?\d+,0+", label) for label in joined):
            continue
        orders = Counter(tuple(sorted(parts)) for parts in set(map(tuple, joined.values())))
        positions = Counter(part for part, _ in {(p, i) for parts in joined.values() for i, p in enumerate(parts)})
        for label, parts in joined.items():
            recombines = atoms.issuperset(parts) or orders[tuple(sorted(parts))] > 1
            shares_part = any(part in atoms or positions[part] > 1 for part in parts)
            require(
                not (recombines or (separator in SEPARATORS and (expect_sets or shares_part))),
                f'{location}: "{label:.60}" may be one label or several. Pass --label_separator "{separator}" to split '
                f'it, or --classes "{label}" to keep such labels whole.',
            )


def _map_classes(
    counts: Counter[str], location: object, columns: Columns, names: Sequence[str], are_tags: bool = False
) -> dict[str, str]:
    """Map each distinct cell that has a label to its class, as the training file spells it."""
    known = columns.known_labels
    if names and known and set(known).isdisjoint(names) and any(map(str.isdigit, map(_normalize_label, known))):
        names = list(map(str, range(len(names))))  # a model that learned the indices is scored on the indices
    labels = map_class_indices(counts, names, location) if names else {cell: cell for cell in counts}
    masked = mask_unlabeled(list(labels.values()), columns)
    labels = {cell: label.strip() for cell, label in zip(labels, masked, strict=True) if label.strip()}
    missing = () if names else _find_missing(set(labels.values()), location, columns, are_tags)
    labels = {cell: label for cell, label in labels.items() if label not in missing}
    label_counts: Counter[str] = Counter()
    for cell, label in labels.items():
        label_counts[label] += counts[cell]
    if known:
        spellings = _match_known_labels(label_counts, location, known)
    else:
        spellings = _merge_spellings(label_counts, location, columns.classes, fold_case=not (are_tags or names))
    return {cell: spellings[label] for cell, label in labels.items()}


def _find_missing(labels: set[str], location: object, columns: Columns, are_tags: bool) -> set[str]:
    """Return the labels, such as -1, that stand for no label. One that may equally be a class is an error."""
    placeholders = {"-1", "nan"} if are_tags else PLACEHOLDERS
    declared = set(map(_normalize_label, [*columns.known_labels, *columns.classes]))
    keys = {label: _normalize_label(label) for label in labels}
    others, null_keys = set(keys.values()) - placeholders - MISSING_NUMBERS, NULL_SPELLINGS
    if not are_tags and all(map(_NUMBER.fullmatch, others or declared)):
        # Beside words, "NA" may be North America, and "nan" is the code of Min Nan.
        placeholders, null_keys = placeholders | MISSING_NUMBERS, NULL_SPELLINGS | {"nan"}
    nulls = {label for label, key in keys.items() if key in null_keys - declared}
    keys = {label: key for label, key in keys.items() if label not in nulls}
    others = set(keys.values()) - placeholders
    if not (columns.known_labels or columns.classes):
        # The end of a scale is a class, and so is the only alternative to a single other class.
        declared |= {"-"} if "+" in others else set()
        declared |= {"-1"} if any(re.match(r"-\d", key) for key in others) else set()
        declared |= set(keys.values()) if len(others) == 1 and len(set(keys.values())) == 2 else set()
    undecided = sorted(label for label, key in keys.items() if key in placeholders - declared)
    lists_all_classes = columns.classes and others <= set(map(_normalize_label, columns.classes))
    if 0 < len(undecided) < len(keys) and not lists_all_classes:
        values = " ".join(map(shlex.quote, undecided))
        alternative = "" if columns.known_labels else f", or --classes {values} to learn it"
        raise UserError(
            f"{location} has the label {_quote(undecided)}, which may be a class or mean no label. "
            f"Pass --unlabeled {values} to leave those rows out{alternative}."
        )
    return nulls.union(undecided)


def _merge_spellings(counts: Counter[str], location: object, exact: Collection[str], fold_case: bool) -> dict[str, str]:
    """Map the spellings of a label to the one in `exact`, or to the commonest. A difference in case is an error."""
    has_codes = any(_NUMBER.fullmatch(label) and "." in _normalize_label(label) for label in counts)  # 1.1 and 1.10
    groups: dict[str, list[str]] = defaultdict(list)
    for label in sorted(counts, key=lambda label: (label not in exact, -counts[label], label)):
        groups[label if has_codes else _normalize_label(label, fold_case)].append(label)
    spellings = {}
    for group in groups.values():
        require(
            group[0] in exact or len({_normalize_label(unicodedata.normalize("NFKC", s), False) for s in group}) == 1,
            f"{location}: {_quote(group)} may be one class or several. Pass --classes with one spelling to merge them, "
            "or with each spelling to keep them apart.",
        )
        name = re.sub(r"[.,]0+$", "", group[0]) if not has_codes and _NUMBER.fullmatch(group[0]) else group[0]
        spellings |= {label: label if label in exact else name for label in group}
    return spellings


def _match_known_labels(counts: Counter[str], location: object, known: Sequence[str]) -> dict[str, str]:
    """Map labels to their spelling in the training file, and log those that it lacks."""
    exact, by_key = set(known), {_normalize_label(label): label for label in known}
    spellings = {label: label if label in exact else by_key.get(_normalize_label(label), label) for label in counts}
    if unknown := [label for label, _ in counts.most_common() if spellings[label] not in exact]:
        require(
            len(unknown) < len(counts),
            f"{location} has none of the labels of the training file: it has {_quote(unknown)}, and training had "
            f"{_quote(known)}. Use the same spellings, or check --label.",
        )
        count = sum(counts[label] for label in unknown)
        log.warning(f"{location}: training had no label {_quote(unknown)}, so {count:,} label(s) will count as wrong.")
    return spellings


def _quote(labels: Sequence[str], max_count: int = 8) -> str:
    """Format the first `max_count` labels for a message."""
    rest = f" and {len(labels) - max_count:,} more" if len(labels) > max_count else ""
    return ", ".join(f'"{label:.40}"' for label in labels[:max_count]) + rest
