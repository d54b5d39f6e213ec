"""The options of a reader, and opening of any source as a `Table`: files, a DataFrame or a Dataset."""

import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...util.errors import UserError, require
from ..io import Table, hub
from ..io.columns import Kind, classify_columns
from ..io.files import RowErrorPolicy, detect_format
from .memory_tables import DatasetTable, MemoryTable, is_labeled_item, read_dataset

type Source = Any
"""A path, a glob, hf:NAME[:CONFIG[:SPLIT]], a DataFrame, a Hugging Face `Dataset`, or a sequence of (input, target)."""


class Columns(NamedTuple):
    """How to read a source of examples. Each field but `remembered` is the flag of the same name."""

    text: Sequence[str] = ()
    label: str | None = None
    remembered: "Columns | None" = None  # the training file's columns, used where this file has them too
    skip_errors: bool = False
    classes: Sequence[str] = ()  # labels that are classes exactly as spelled
    header: bool | None = None  # whether the first row names the columns
    label_separator: str | None = None  # splits a cell into several labels
    unlabeled: Sequence[str] = ()  # cell values that mean that a row has no label

    @property
    def known_labels(self) -> Sequence[str]:
        """The labels of the training file, when another file is read."""
        return self.remembered.classes if self.remembered else ()

    def build_error_policy(self, labeled: bool = True) -> RowErrorPolicy:
        """Return the policy for invalid rows. A file to predict on never loses a row."""
        return RowErrorPolicy(self.skip_errors, "--skip_errors true") if labeled else RowErrorPolicy()

    def resolve_remembered(self, table: Table) -> "Columns":
        """Fill in `text` and `label` with the remembered columns, where they are unset and `table` has those."""
        text, label = (self.remembered or Columns())[:2]
        names = {name.casefold() for name in table.columns}
        # A number says nothing about a column's content, so it carries over only to a table with the same layout.
        same_layout = all(map(str.isdigit, names)) and ("0" not in names or "0" in (*text, label))  # pandas' start
        if same_layout and (kinds := classify_columns(table.head)):
            min_kind = max(kind for kind in (Kind.FRACTION, Kind.CATEGORY, Kind.WORD) if kind <= max(kinds.values()))
            same_layout = all(kinds.get(name, -1) >= min_kind for name in text if name.isdigit())
        names = {name for name in names if same_layout or not name.isdigit()}
        text = text if names.issuperset(map(str.casefold, text)) else ()
        label = label if label and label.casefold() in names else None
        return self._replace(text=self.text or text, label=self.label or label)


def _is_instance(source: object, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional library, without importing the library."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], name))


def _is_map_style(source: object) -> bool:
    """Return whether `source` is a sequence of items, such as a list or a map-style Dataset."""
    if isinstance(source, str | bytes | Mapping) or _is_instance(source, "torch.utils.data", "IterableDataset"):
        return False
    return hasattr(source, "__len__") and hasattr(source, "__getitem__") and not hasattr(source, "columns")


def is_in_memory(source: Source) -> bool:
    """Return whether `source` holds rows, as opposed to bare inputs: a DataFrame, a `Dataset` or labeled items."""
    if _is_instance(source, "pandas", "DataFrame") or _is_instance(source, "datasets", "Dataset"):
        return True
    return _is_map_style(source) and not hasattr(source, "ndim") and len(source) > 0 and is_labeled_item(source[0])


def is_path(source: Source) -> bool:
    """Return whether `source` names a file, a directory or a glob, other than a Hugging Face data set."""
    return isinstance(source, str | Path) and not hub.is_hub_dataset(str(source))


def is_table(source: Source) -> bool:
    """Return whether a source can only be a table. A TSV or text file might also hold CoNLL columns."""
    if not is_path(source):
        return True
    path = Path(source).expanduser()
    is_glob = not path.exists() and "*" in str(path)
    return is_glob or path.is_dir() or detect_format(path) in (".csv", ".jsonl", ".parquet")


def require_input_list(inputs: object, text: str | Sequence[str]) -> None:
    """Reject an object that would iterate over its column names, and `text=` for a list, which has no columns."""
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):
        raise UserError(f"{get_source_name(inputs)} is no list of inputs. Pass one of its columns, or a DataFrame.")
    require(not text, "text= names columns, which only a DataFrame or a Dataset has. Omit it.")


def to_column_names(text: str | Sequence[str]) -> list[str]:
    """Convert one column name or number, or several, to a list of strings."""
    return [str(name) for name in ([text] if isinstance(text, str | int) else text)]


def get_source_name(source: Source) -> str:
    """Return the name of a source for messages."""
    return str(source) if isinstance(source, str | Path) else f"the {type(source).__name__}"


def are_split_names(names: Collection[str]) -> bool:
    """Return whether subdirectory names are splits: train, alone or beside dev or test. Otherwise they are classes."""
    splits = {split for split, aliases in hub.SPLIT_NAMES.items() for name in names if name.lower() in aliases}
    return "train" in splits and (len(splits) > 1 or len(names) == 1)


def require_one_split(name: str, paths: Sequence[Path]) -> None:
    """Reject files whose names belong to several splits, which would leak test data into training."""
    root = os.path.commonpath(paths)
    words = [set(re.findall("[a-z]+", str(path).removeprefix(root).lower())) for path in paths]
    differing = set.union(*words) - set.intersection(*words)
    splits = [split for split, aliases in hub.SPLIT_NAMES.items() if differing.intersection(aliases)]
    require(len(splits) < 2, f"{name} mixes {' and '.join(splits)} files. Pass a glob of one split's shards.")


def select_split(source: Source, split: str) -> Source:
    """Select train, dev or test from a `DatasetDict`, a Hugging Face data set, or a directory with one per split."""
    if _is_instance(source, "datasets", "DatasetDict"):
        return hub.get_split(source, split, get_source_name(source), 'dataset["SPLIT"]')
    if not isinstance(source, str | Path):
        return source
    if hub.is_hub_dataset(str(source)):
        return DatasetTable(hub.load_dataset(str(source), split), str(source))
    subdirectories = {path.name.lower(): str(path) for path in sorted(Path(source).expanduser().glob("[!.]*/"))}
    if are_split_names(subdirectories):
        return hub.get_split(subdirectories, split, str(source), str(Path(source, "SPLIT")))
    return str(source)


def open_table(source: Source, columns: Columns, labeled: bool = True, shards: Sequence[Path] = ()) -> Table:
    """Open a source, or only its files `shards`. An unlabeled table, which is predicted on, keeps its empty rows."""
    source = source if is_path(source) else select_split(source, "train")
    name = get_source_name(source)
    if isinstance(source, Table):
        table = source
    elif isinstance(source, str | Path):
        names = (*columns.text, columns.label or "", *(columns.remembered or Columns()).text)
        known_names = {name.strip().casefold() for name in names if name and not name.strip().isdigit()}
        table = Table(source, None, columns.header, known_names, shards)
        require_one_split(name, table.shards)
        for shard, dialect in table.dialects.items():
            if (row := dialect.ambiguous_row) and not (len(row.cells) == 1 and columns.text):  # --text 1 declares data
                first_row = f'{shard}:{row.line} ("{", ".join(row.cells):.60}")'
                raise UserError(f"{first_row} may be a header or data. Pass --header true or false.")
    elif _is_instance(source, "pandas", "DataFrame"):
        table = MemoryTable(name, list(source.items()))  # the index is not a column
    elif _is_instance(source, "datasets", "Dataset"):
        table = DatasetTable(source, name)
    else:
        require(_is_map_style(source), f"{name} is no table. Pass a path, a DataFrame or a map-style Dataset.")
        table = read_dataset(source, name)
    table.error_policy, table.keep_empty = columns.build_error_policy(labeled), not labeled
    require(table.head, f"{table.name} has no rows. Check that it is the right file.")
    return table
