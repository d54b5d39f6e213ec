"""Embedding of a file of any size, one chunk of rows at a time."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pyarrow import parquet
from torch import Tensor
from tqdm import tqdm

from ..data.images.decoding import UnreadableImageError
from ..data.inputs import MAX_PATCHES, Input, describe_input, get_texts
from ..data.io.files import iter_chunks
from ..data.io.outputs import guard_output
from ..data.labeled.examples import read_inputs
from ..util import hardware
from ..util.atomic import write_file_atomically
from ..util.errors import require
from .batching import CHUNK_ROWS, InputTooLongError
from .model import Model

log = logging.getLogger("inkmae")

type Chunks = Iterator[tuple[list[Input], NDArray]]
"""Inputs, and their vectors [rows, dim]."""


def embed_file(
    model: Model, source: str, output: Path, text: Sequence[str], header: bool | None, layer: int | None, precision: str
) -> int:
    """Write a vector for each row of `source` to `output`, and return the row count. See `inkmae embed --help`."""
    suffix = output.suffix.lower()
    require(suffix in (".npy", ".parquet"), f"{output} must end in .npy or .parquet.")
    dtype = hardware.resolve_dtype(precision, model.device)

    def embed_chunks() -> Chunks:
        first_row = 1
        with tqdm(desc="embedding", unit=" rows", delay=2, disable=None) as progress:
            for chunk in iter_chunks(read_inputs(source, text, header=header), CHUNK_ROWS):
                with hardware.autocast(model.device, dtype):
                    vectors = embed_chunk(model, chunk, layer, source, first_row)
                yield chunk, vectors.cpu().numpy()
                first_row += len(chunk)
                progress.update(len(chunk))

    with guard_output(output, [source]), write_file_atomically(output) as temporary_path:
        return (write_npy if suffix == ".npy" else write_parquet)(temporary_path, embed_chunks(), model.dim)


def embed_chunk(model: Model, samples: list[Input], layer: int | None, source: str, first_row: int) -> Tensor:
    """Return [rows, dim]. A corrupt or oversized image is logged and gets NaN, so that rows keep their indices."""
    with suppress(UnreadableImageError, InputTooLongError):
        return model.embed(samples, layer=layer)
    vectors = torch.full((len(samples), model.dim), torch.nan, device=model.device)
    text_rows = [row for row, sample in enumerate(samples) if get_texts(sample)]
    vectors[text_rows] = model.embed([samples[row] for row in text_rows], layer=layer)
    for row in sorted(set(range(len(samples))) - set(text_rows)):  # only decoding shows whether an image is corrupt
        try:
            vectors[row] = model.embed([samples[row]], layer=layer)[0]
        except UnreadableImageError as error:
            model.preprocessor.images.report_unreadable(error)
        except InputTooLongError:
            name = describe_input(samples[row])
            log.warning(f"{source}: row {first_row + row} ({name:.60}) has over {MAX_PATCHES:,} patches, and gets NaN.")
    return vectors


def write_npy(path: Path, chunks: Chunks, dim: int) -> int:
    """Write the vectors as one float32 array [rows, dim], and return the row count."""
    row_count = 0
    with path.open("wb") as file:

        def write_header() -> None:
            """NumPy pads the header for any row count, so it can be rewritten in place."""
            file.seek(0)
            header = {"descr": "<f4", "fortran_order": False, "shape": (row_count, dim)}
            np.lib.format.write_array_header_1_0(file, header)

        write_header()
        for _, vectors in chunks:
            file.write(vectors.astype("<f4").tobytes())
            row_count += len(vectors)
        write_header()
    return row_count


def write_parquet(path: Path, chunks: Chunks, dim: int) -> int:
    """Write a table with the columns `input` and `vector`, and return the row count."""
    row_count = 0
    schema = pa.schema({"input": pa.string(), "vector": pa.list_(pa.float32(), dim)})
    with parquet.ParquetWriter(path, schema) as writer:
        for inputs, vectors in chunks:
            columns = [list(map(describe_input, inputs)), pa.FixedSizeListArray.from_arrays(vectors.ravel(), dim)]
            writer.write_table(pa.table(columns, schema=schema))
            row_count += len(vectors)
    return row_count
