"""Streaming of tables in every format: `Table` reads them, and writes them again with added columns."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, islice, starmap, zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...util.errors import UserError, require
from . import files
from .columns import deduplicate_names, find_column, list_columns
from .delimited import DEFAULT_DELIMITERS, Dialect, read_delimited, read_text_lines, sniff_dialect, write_delimited
from .files import MAX_ROW, RowErrorPolicy
from .fingerprints import get_file_stamp
from .hub import read_class_label_names
from .values import NULL, Record, Records, to_cell, to_json

type Rows = Iterable[Sequence[Any]]

TABLE_SUFFIXES = (*DEFAULT_DELIMITERS, ".jsonl", ".parquet")
ARROW_BATCH_ROWS = 256  # few, because a cell may hold a whole image or book
HEAD_ROWS = 500

_JSON = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)  # numbers keep their spelling


class Table:
    """The rows of CSV, TSV, JSON Lines, Parquet or text files. They are streamed, and cells are strings as written.

    Args:
        path: A file, or a directory or glob of shards with the same format and columns.
        errors: The policy for invalid rows. By default they raise a `UserError`.
        header: Whether the first row of a delimited or text file names the columns. By default it is detected.
        known_names: Case-folded column names, any of which marks the first row as the header.
        shards: The files to read, if not all those at `path`.
    """

    keep_empty = False  # whether rows without any content are yielded
    option_format = "--{} "  # how errors spell an option: as a flag, or as a Python keyword
    inputs: Iterable[Any] | None = None  # if set, no column is selected, and the targets are in the column "label"

    def __init__(
        self,
        path: str | Path,
        errors: RowErrorPolicy | None = None,
        header: bool | None = None,
        known_names: Collection[str] = (),
        shards: Sequence[Path] = (),
    ) -> None:
        file = Path(path).expanduser()
        self.shards = shards or ([file] if file.is_file() else files.find_data_files(str(path), TABLE_SUFFIXES))
        self.name = str(path if self.shards[1:] else self.shards[0])
        self.error_policy = errors or RowErrorPolicy()
        self.directories = {str(shard): shard.absolute().parent for shard in self.shards}  # the bases of paths in cells
        self.suffix, *other_suffixes = dict.fromkeys(map(files.detect_format, self.shards))
        require(
            self.suffix in TABLE_SUFFIXES,
            f"{path} is not a table. Save it as one of: {', '.join(TABLE_SUFFIXES)}. "
            "Only --task tag and --task parse read CoNLL, and only --task qa reads SQuAD's JSON.",
        )
        require(not other_suffixes, f"{path} has {self.suffix} files and other formats. Pass a narrower glob.")
        is_text = self.suffix in DEFAULT_DELIMITERS
        self.dialects = {shard: sniff_dialect(shard, header, known_names) for shard in self.shards if is_text}

    @cached_property
    def head(self) -> list[Record]:
        """The first rows, from which columns are inferred."""
        return next(files.iter_chunks((record for _, record in self.iter_records()), HEAD_ROWS), [])

    @cached_property
    def fingerprint(self) -> object:
        """A value that changes whenever the rows may have changed."""
        return [get_file_stamp(shard.absolute()) for shard in self.shards], list(self.dialects.values())

    @cached_property
    def columns(self) -> list[str]:
        """The column names, which all shards must share. In JSON Lines, any line may add one."""
        if self.suffix == ".jsonl":
            return list_columns(record for _, record in self.iter_records())
        names = [dialect.columns for dialect in self.dialects.values()] or [s.names for s in self._read_schemas()]
        for shard, shard_names in zip(self.shards, names, strict=True):
            require(shard_names == names[0], f"{shard} has other columns than {self.shards[0]}. Pass a narrower glob.")
        return names[0]

    @cached_property
    def locations(self) -> list[str]:
        """The location of each row."""
        return [location for location, _ in self.iter_records(next(iter(self.columns), None))]

    def iter_records(self, only: str | None = None) -> Records:
        """Yield (location, record). JSON records may lack columns, and all columns but `only` may be omitted."""
        for shard in self.shards:
            if self.suffix == ".parquet":
                yield from read_arrow_records(shard, _read_batches(shard, only))
            elif self.suffix == ".jsonl":
                yield from self._read_json(shard)
            elif line_format := self.dialects[shard].line_format:
                yield from read_text_lines(shard, line_format, self.error_policy, self.keep_empty)
            else:
                yield from read_delimited(shard, self.dialects[shard], self.error_policy, self.keep_empty)

    def iter_batches(self) -> Iterator[Any]:
        """Yield the Arrow batches of a table in Parquet format."""
        return chain.from_iterable(map(_read_batches, self.shards))

    def iter_rows(self) -> Iterator[Record]:
        """Yield every record with every column."""
        defaults = dict.fromkeys(self.columns, NULL)
        return (defaults | record for _, record in self.iter_records())

    def resolve_column(self, name: str, flag: str | None = None) -> str:
        """Return the column that a user means by a name or number, which was passed with `flag`."""
        option = flag and self.option_format.format(flag.lstrip("-")).strip()
        return find_column(name, self.columns, self.name, option)

    def read_column(self, name: str) -> list[Any]:
        """Return all cells of a column."""
        name = self.resolve_column(name)
        return [record.get(name, NULL) for _, record in self.iter_records(name)]

    def get_class_names(self, column: str) -> list[str]:
        """Return the names of the class indices in a column, if the table stores them."""
        first, *others = [read_class_label_names(schema, column) for schema in self._read_schemas()] or [[]]
        require(all(names == first for names in others), f"{self.name}: the shards name their classes differently.")
        return first

    def write(self, path: str | Path, added: Iterable[Record]) -> None:
        """Stream the rows to `path`, each with its `added` cells, whose names get "_2" appended if they are taken.

        The format is this table's, unless the suffix of `path` names another. In its own format, a delimited file
        keeps its style but not its title, and JSON Lines and Parquet keep their types.
        """
        path, added = Path(path), iter(added)
        first = next(added)
        names = deduplicate_names([*self.columns, *first])[len(self.columns) :]
        extras = (list(_to_python(map(cells.get, first))) for cells in chain([first], added))
        rows = ([*row.values(), *extra] for row, extra in zip(self.iter_rows(), extras, strict=True))
        suffix = files.get_suffix(path) if files.get_suffix(path) in TABLE_SUFFIXES else self.suffix
        dialect = next(iter(self.dialects.values()), None)
        if suffix == self.suffix == ".parquet":
            _write_parquet(path, names, ((batch, [*islice(extras, len(batch))]) for batch in self.iter_batches()))
        elif suffix == self.suffix == ".jsonl":
            objects = (line.strip() for shard in self.shards for line in files.read_lines(shard) if line.strip())
            _write_json_lines(path, names, zip(objects, extras, strict=True))
        elif suffix == self.suffix and dialect and not dialect.line_format:
            header = [[*dialect.header, *names]] if dialect.header else []
            write_delimited(path, chain(header, rows), dialect, self.head)
        else:  # other formats cannot store class names, so the names replace the indices
            classes = [{str(n): name for n, name in enumerate(self.get_class_names(column))} for column in self.columns]
            named = ([by.get(str(cell), cell) if by else cell for cell, by in zip_longest(r, classes)] for r in rows)
            write_rows(path, suffix, [*self.columns, *names], named)

    def _read_schemas(self) -> Iterator[pa.Schema]:
        """Yield the Arrow schema of each shard, if the format is Parquet."""
        for shard in self.shards if self.suffix == ".parquet" else ():
            with _open_parquet(shard) as file:
                yield file.schema_arrow

    def _read_json(self, path: Path) -> Records:
        """Read the objects of a JSON Lines file."""
        name, remedy = str(path), 'Write one {"text": "..."} object per line'
        for number, line in files.read_numbered_lines(path, self.error_policy, MAX_ROW):
            if not line.strip():
                continue
            try:
                record = to_cell(_JSON.decode(line))
                if "\\ud" in line or "\\uD" in line:  # JSON can spell a lone surrogate, which is not a character
                    json.dumps(record, ensure_ascii=False).encode()
                cause = "" if isinstance(record, dict) else "not an object"
            except json.JSONDecodeError as error:
                record, cause = {}, f"{error.msg.removesuffix(' at')} at column {error.colno}"
            except (UnicodeEncodeError, RecursionError) as error:
                record, cause = {}, "nested too deeply" if isinstance(error, RecursionError) else "a lone surrogate"
            if cause:
                self.error_policy.report(f"{name}:{number}", f"is broken JSON ({cause})", remedy)
            else:
                yield f"{name}:{number}", record


def write_table(path: str | Path, columns: Mapping[str, Iterable[Any]]) -> None:
    """Write columns of equal length in the format that the suffix of `path` names."""
    suffix = files.get_suffix(path)
    require(suffix in TABLE_SUFFIXES, f"{path} names no table format. End it in one of: {', '.join(TABLE_SUFFIXES)}.")
    write_rows(Path(path), suffix, list(columns), zip(*map(_to_python, columns.values()), strict=True))


def write_rows(path: Path, suffix: str, names: list[str], rows: Rows) -> None:
    """Write rows with the columns `names`, in the format of `suffix`."""
    if suffix in DEFAULT_DELIMITERS:
        write_delimited(path, chain([names], rows), Dialect(DEFAULT_DELIMITERS[suffix]))
    elif suffix == ".jsonl":
        _write_json_lines(path, names, (("{}", row) for row in rows))
    else:
        _write_parquet(path, names, ((pa.table({}), chunk) for chunk in files.iter_chunks(rows, 16 * ARROW_BATCH_ROWS)))


def read_arrow_records(name: object, batches: Iterable[Any]) -> Records:
    """Convert the Arrow batches of the table `name` to records."""
    prefix, rows = f"{name}:", (row for batch in batches for row in batch.to_pylist())
    return ((f"{prefix}{number}", to_cell(row)) for number, row in enumerate(rows, 1))


def _read_batches(path: Path, only: str | None = None) -> Iterator[Any]:
    """Yield the Arrow batches of a Parquet file, with all columns or `only` one."""
    with _open_parquet(path) as file:
        yield from file.iter_batches(ARROW_BATCH_ROWS, columns=only and [only], use_threads=False)


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file. One that is compressed as a whole is read into memory, since Parquet needs seeking."""
    with files.wrap_read_errors(path), path.open("rb") as file:
        source = file
        if files.get_codec(path) and file.read(4) != b"PAR1":  # such a suffix often names only the columns' compression
            with files.open_bytes(path) as stream:
                source = pa.BufferReader(stream.read())
        yield pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)


def _write_parquet(path: Path, names: list[str], chunks: Iterable[tuple[Any, Rows]]) -> None:
    """Write each (Arrow batch, rows) as the batch with the rows added as the columns `names`, typed as in the first."""

    def append_columns(batch: Any, rows: Rows) -> pa.Table:
        added = [pa.array(column) for column in zip(*rows, strict=True)]
        added = [new.cast(pa.list_(pa.string())) if new.type == pa.list_(pa.null()) else new for new in added]
        return pa.table([*batch.columns, *added], [*batch.schema.names, *names], metadata=batch.schema.metadata)

    tables = starmap(append_columns, chunks)
    try:
        first = next(tables, pa.table({}))
        with files.open_atomic_output(path) as stream, pq.ParquetWriter(stream, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(first.schema))
    except pa.ArrowException as error:
        raise UserError(f"{path}: a column mixes types ({error}). Write .jsonl instead.") from error


def _write_json_lines(path: Path, names: list[str], rows: Iterable[tuple[str, Sequence[Any]]]) -> None:
    """Write each (JSON object, values) as the object's source text with the values added as the members `names`."""
    with files.open_atomic_output(path) as stream:
        for source, values in rows:
            members = [source[1:-1].strip(), to_json(dict(zip(names, values, strict=True)), path)[1:-1]]
            stream.write(f"{{{', '.join(filter(None, members))}}}\n".encode())


def _to_python(values: Iterable[Any]) -> Iterator[Any]:
    """Convert NumPy and torch values to Python scalars and lists."""
    return (value.tolist() if hasattr(value, "tolist") else value for value in values)
