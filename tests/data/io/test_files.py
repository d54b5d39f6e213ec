import gzip

import pyarrow as pa
import pytest

from inkmae.data.io import files
from inkmae.data.io.files import (
    RowErrorPolicy,
    find_data_files,
    get_suffix,
    iter_chunks,
    list_files,
    open_atomic_output,
    read_lines,
    read_numbered_lines,
)
from inkmae.util.errors import UserError

COMPRESS = {"": bytes, ".gz": gzip.compress, ".zst": lambda data: pa.compress(data, "zstd", asbytes=True)}


@pytest.fixture
def directory(tmp_path):
    for name in ["b.TXT", "a.txt.gz", "in/c.txt", "README.txt", "license_plates.txt", "x.pdf", ".h.txt", ".git/d.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def test_a_directory_yields_its_data_files_and_logs_the_rest(directory, caplog):
    (directory / "in" / "loop").symlink_to(directory)
    names = [file.relative_to(directory).as_posix() for file in find_data_files(str(directory), [".txt"])]
    assert names == ["a.txt.gz", "b.TXT", "in/c.txt", "license_plates.txt"]
    assert len(caplog.messages) == 1
    assert "skipped 2 file(s)" in caplog.text and "README.txt" in caplog.text


def test_globs_and_single_files(directory):
    assert (
        find_data_files(f"{directory}/**/c.*", [".txt"])
        == find_data_files(f"{directory}/i*", [".txt"])
        == [directory / "in/c.txt"]
    )
    (directory / "[1].txt").touch()
    for name in ["README.txt", "[1].txt"]:
        assert find_data_files(str(directory / name), [".txt"]) == [directory / name]


@pytest.mark.parametrize(("path", "cause"), [("nil", "no file"), ("x.pdf", "unsupported"), ("*.pdf", "no data")])
def test_nothing_usable_is_an_error(directory, path, cause):
    with pytest.raises(UserError, match=cause):
        find_data_files(str(directory / path), [".txt"])


def test_suffix_ignores_case_and_compression():
    assert [get_suffix(name) for name in ["a.b.JSONL.GZ", "a.txt.zst", "a.Csv", "a.gz"]] == [
        ".jsonl",
        ".txt",
        ".csv",
        "",
    ]


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_lines_are_the_same_however_saved(tmp_path, suffix, end, encoding):
    expected = ["één", "", " a\x0cb\u2028c\x00 ", "中"]
    path = tmp_path / f"a.txt{suffix}"
    path.write_bytes(COMPRESS[suffix](end.join(expected).encode(encoding)))
    assert list(read_lines(path)) == expected


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_concatenated_archives_are_read_and_truncated_ones_rejected(tmp_path, suffix):
    path, part = tmp_path / f"a.txt{suffix}", COMPRESS[suffix](b"one\ntwo\n")
    path.write_bytes(part * 2)
    assert list(read_lines(path)) == ["one", "two"] * 2
    path.write_bytes(part[:-5])
    with pytest.raises(UserError, match="cannot be read"):
        list(read_lines(path))


def test_an_undecodable_byte_names_its_line_or_is_counted(tmp_path, caplog):
    path = tmp_path / "a.txt"
    path.write_bytes(b"good\n" * 5000 + b"caf\xe9\nlast\n")
    with pytest.raises(UserError, match=r"a\.txt:5001 is not UTF-8 \(byte 0xe9\)"):
        list(read_lines(path))
    errors = RowErrorPolicy(skip=True)
    assert [line for _, line in read_numbered_lines(path, errors)] == ["good"] * 5000 + ["last"]
    errors.log_skipped()
    assert "Skipped 1 invalid row" in caplog.text


def test_a_line_over_the_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE", 100)
    (tmp_path / "a.txt").write_text("x" * 1000, "utf-8")
    with pytest.raises(UserError, match="more than 100 characters"):
        list(read_lines(tmp_path / "a.txt"))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old", "utf-8")
    with pytest.raises(KeyError), open_atomic_output(path) as stream:
        stream.write(b"new")
        raise KeyError
    assert [file.read_text("utf-8") for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("pattern", ["", "*", "**/*.*", "**"])
def test_output_directories_are_never_data(tmp_path, pattern):
    run = ["config.yaml", "log.jsonl", "dev_errors.csv", "model/config.json", "model/model.safetensors"]
    written = [*run, *(f"runs/a/{name}" for name in [*run, "seed-1/x.csv"]), "c/corpus.json", "c/train.text.bin"]
    data = ["a.txt", "more/config.yaml", "more/b.jsonl", "other/log.jsonl"]
    for name in written + data:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert set(list_files(str(tmp_path / pattern))) == {tmp_path / name for name in data}
    assert list(list_files(str(tmp_path / "log.jsonl"))) == [tmp_path / "log.jsonl"]


def test_json_lines_are_found_under_other_names(tmp_path):
    line = b'{"id": "1", "text": "A river flows."}\n'
    (tmp_path / "c4.json.gz").write_bytes(gzip.compress(line))
    (tmp_path / "wiki_00").write_bytes(line)
    (tmp_path / "info.json").write_bytes(b'{"rows": 2}\n')
    (tmp_path / "deep.json").write_bytes(b"[" * 100_000)
    (tmp_path / "binary").write_bytes(b"\xff\x00")
    assert [file.name for file in find_data_files(str(tmp_path), [".jsonl"])] == ["c4.json.gz", "wiki_00"]


@pytest.mark.parametrize(
    ("content", "advice"), [(b"PAR1\xff", "parquet"), (gzip.compress(b"a"), r"add \.gz"), (b"PK\3\4\xff", "workbook")]
)
def test_the_error_for_a_binary_file_names_its_remedy(tmp_path, content, advice):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=advice):
        list(read_lines(tmp_path / "a.txt"))


def test_chunks_of_long_rows_are_short(monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW", 10)
    rows = ["a", "b", "c", {"text": ["x" * 11]}, "d"]
    assert list(iter_chunks(rows, 3)) == [rows[:3], rows[3:4], rows[4:]]
