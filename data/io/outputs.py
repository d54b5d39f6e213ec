"""Overwrite protection: a command may replace only its own earlier result for the same inputs."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...util.atomic import write_text
from ...util.cache import get_cache_directory
from ...util.errors import require
from .fingerprints import get_file_stamp

HINT = "Pass another --output, or delete that file first."


@contextmanager
def guard_output(output: str | Path, inputs: Iterable[str | Path]) -> Iterator[None]:
    """Check that the block may write `output`, and then record in the cache which `inputs` it was written from."""
    output = Path(output)
    sources = sorted(str(Path(source).expanduser().resolve()) for source in inputs)
    record_file = get_cache_directory() / "outputs" / hashlib.sha256(bytes(output.resolve())).hexdigest()[:32]
    if output.exists():
        require(output.is_file(), f"{output} is not a file. Pass a file name as --output.")
        is_input = any(Path(source).exists() and output.samefile(source) for source in sources)
        require(not is_input, f"{output} is the input itself, which would be lost. Pass another --output.")
    if output.exists() and output.stat().st_size:  # an empty file, as mktemp creates it, may be replaced
        record = {}
        with suppress(OSError, ValueError):
            record = json.loads(record_file.read_bytes())
        is_unchanged = record.get("written") == list(get_file_stamp(output)[1:3])  # the size and mtime
        require(is_unchanged, f"{output} exists, and inkmae did not write its current content. {HINT}")
        previous = ", ".join(record["inputs"]) or "another input"
        require(record["inputs"] == sources, f"{output} holds the result for {previous}. {HINT}")
    yield
    with suppress(OSError):  # without a record, the next run merely refuses to replace the result
        write_text(record_file, json.dumps({"written": get_file_stamp(output)[1:3], "inputs": sources}))
