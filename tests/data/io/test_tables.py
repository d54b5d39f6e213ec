import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inkmae.data.io import Table, infer_label_column, infer_text_columns, write_table
from inkmae.data.labeled.examples import read_examples
from inkmae.data.labeled.sources import Columns
from inkmae.util.errors import UserError

ROWS = [
    ["It's late, isn't it?", "NA"],
    ['"Never", she said; he left', "007"],
    ["two\nlines, with\ta tab", "null"],
    ["  naïve 中文 ", "007"],
    ["null", "NA"],
    ["'Tis a fine day, and a long one", "null"],
]


@pytest.fixture
def table(tmp_path):
    def write_and_open(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Table(tmp_path / name)

    return write_and_open


def format_csv(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return out.getvalue()


def read_cells(table):
    return [list(row.values()) for row in table.iter_rows()]


def read_scores(table, label="score"):
    return [example.target for example in read_examples(table, Columns(label=label), "number").examples]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("header", [["text", "label"], [" Text ", "LABEL"], ["Anfrage", "Art"]])
@pytest.mark.parametrize("opening", ["", "\ufeff", "sep={0}\n", "Our data\n", "Our data{0}\n{0}\n"])
def test_dialects_and_titles(table, delimiter, header, opening):
    body = format_csv([header, *ROWS[:2], [], ["", ""], *ROWS[2:]], delimiter=delimiter, lineterminator="\r\n")
    read = table(opening.format(delimiter) + body)
    assert read.columns == [name.strip() for name in header]
    assert read_cells(read) == ROWS


@pytest.mark.parametrize("title", ["May, 2024\n\n", "Source,survey\nYear,2024\n,\n", "# exported, unchecked\n"])
def test_a_title_as_wide_as_the_table_is_skipped_with_a_warning(table, title, caplog):
    assert read_cells(table(title + format_csv([["text", "label"], *ROWS]))) == ROWS
    assert "the lines above it are a title" in caplog.text


@pytest.mark.parametrize("delimiter", ",;\t")
def test_columns_without_a_header_are_numbered(table, delimiter):
    read = table(format_csv(ROWS, delimiter=delimiter))
    assert (read.columns, read_cells(read)) == (["1", "2"], ROWS)


@given(
    st.lists(st.tuples(st.text("ab ,;|\t\n\"'=é", min_size=1), st.sampled_from(["x", "NA", "0"])), max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter, quoting):
    rows = [*rows, ("a\tb", "x")]  # shows that a TSV file uses quoting, which a line break alone would not
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(format_csv([["text", "label"], *rows], delimiter=delimiter, quoting=quoting), "utf-8")
    assert read_cells(Table(path)) == list(map(list, rows))


@pytest.mark.parametrize("texts", [['"Open only', "plain", 'closed here"'], ['"Hi" he said', "plain", '"Whole"']])
def test_a_tsv_without_quoting_keeps_its_quotes_and_rows(table, texts):
    texts = ["filler"] * 1500 + texts
    assert table("text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts), "t.tsv").read_column("text") == texts


@pytest.mark.parametrize("header", ["text\n", "Anfrage\n", "Our data\n\ntext\n", ""])
@pytest.mark.parametrize("quote", [False, True])
def test_one_column(table, header, quote):
    texts = ["Well, hello", "Yes, it's me", "No; not you", "One, two, three", "So, there"]
    read = table(header + (format_csv([[text] for text in texts]) if quote else "\n".join(texts)))
    assert read_cells(read) == [[text] for text in texts]


@pytest.mark.parametrize(
    "texts",
    [
        ["Well, hello", "Yes, indeed", "No, never"],
        ["\tAn indented paragraph.", "\tAnother one."],
        ["One\ttab here", "but none here", "or here"],
        ["text", "apple", '"pear'],
        ["1,000 men", "2,000 women"],
    ],
)
def test_prose_is_no_table(table, texts):
    read = table("\n\n".join(texts), "t.txt")
    assert (read.columns, read.read_column("text")) == (["text"], texts)
    assert read.locations[1].endswith("t.txt:3")


@pytest.mark.parametrize("content", ["text\tlabel\nA cat.\tx\nA dog.\ty\n", "text,label\nA cat.,x\nA dog.,y\n"])
def test_a_txt_file_may_hold_a_table(table, content):
    assert read_cells(table(content, "t.txt")) == [["A cat.", "x"], ["A dog.", "y"]]


def test_spaces_and_trailing_delimiters(table):
    assert read_cells(table('text, label\n"a, b", x\nc, "y, z"\n')) == [["a, b", "x"], ["c", "y, z"]]
    assert read_cells(table('"Yes, I do.",x\n')) == [["Yes, I do.", "x"]]
    assert read_cells(table("text,label\na,x,\nb,y,,\n")) == [["a", "x"], ["b", "y"]]
    assert table(",text,text\n0,a b,c d\n1,e f,g h\n").columns == ["1", "text", "text_2"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", 'text,label\n"a\nb",x\nc,d,y\n', r"t.csv:4 has 3 cell"),
        ("t.csv", "text,label\na,x\nb\nc,y\n", r"t.csv:3 has 1 cell"),
        ("t.csv", "Frage,Art\na, b,x\nc, d, e,y\nf, g, h, i,z\n", r"t.csv:2 has 3 cell"),
        ("t.csv", 'text,label\n"a, b",x\n"open,y\nc,z\n', r"t.csv:3 has broken quoting"),
        ("t.csv", "text,label\na,x\ntext,label\nb,y\n", r"t.csv:3 repeats the header"),
        ("t.csv", b"text,label\ncaf\xe9,x\n", r"t.csv:2 is not UTF-8"),
        ("t.csv", "text,label\na,x\n".encode("utf-16"), r"t.csv:1 is not UTF-8"),
        ("t.jsonl", '{"text": "a"}\n\n{"text": \n', r"t.jsonl:3 is broken JSON"),
        ("t.jsonl", '["a"]\n', r"t.jsonl:1 is broken JSON"),
        ("t.jsonl", '{"text": "\\ud83d"}\n', r"t.jsonl:1 .*surrogate"),
        pytest.param("t.jsonl", "[" * 100_000, r"t.jsonl:1 .*nested", id="deep"),
        pytest.param("t.jsonl", '{"a":' * 300 + "1" + "}" * 300, r"t.jsonl:1 .*nested", id="deep but valid"),
        ("t.parquet", "text\n", r"t.parquet cannot be read"),
        ("t.xlsx", "", r"Save it as one of: \.csv"),
    ],
)
def test_broken_files_name_the_line(table, name, content, message):
    with pytest.raises(UserError, match=message):
        read_cells(table(content, name))


def test_json_and_parquet_cells(table, tmp_path):
    read = table('{"a": 1.10, "b": ["x", 2], "c": null}\n{"a": true, "d": "007"}\n', "t.jsonl")
    assert read_cells(read) == [["1.10", ["x", "2"], "", ""], ["true", "", "", "007"]]
    pq.write_table(pa.table({"a": [7, None], "b": [["x"], []], "c": [b"\xff", b""]}), tmp_path / "t.parquet")
    assert read_cells(Table(tmp_path / "t.parquet")) == [["7", ["x"], b"\xff"], ["", [], b""]]
    assert table(gzip.compress((tmp_path / "t.parquet").read_bytes()), "t.parquet.gz").read_column("a") == ["7", ""]


def test_columns_are_found_by_name_or_number(table):
    read = table("Text,category\na b,x\n")
    assert [read.resolve_column(name, "--label") for name in ["text", " CATEGORY", "2"]] == [
        "Text",
        "category",
        "category",
    ]
    with pytest.raises(UserError, match=r'no column "label" \(it has: Text, category\). Pass --label'):
        read.resolve_column("label", "--label")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["4,5", "1,234", "-3"], [4.5, 1.234, -3]),
        (["1.234", " 2e-1", "−.5"], [1.234, 0.2, -0.5]),
        (["1.234,5", "1 000"], [1234.5, 1000]),
        (["1,234.5", "1,000"], [1234.5, 1000]),
        (["2", "1,234"], ':3 has "1,234" .* decimals or thousands'),
        (["0,5", "0.5"], ':3 has "0.5" .* another decimal mark'),
        *((["1", cell], f':3 has "{cell}" .* not a finite number') for cell in ["inf", "1e999", "1_0"]),
        *((["1", missing], [1]) for missing in ["NaN", ""]),
    ],
)
def test_numbers(table, written, expected):
    read = table(format_csv([["text", "score"], *(["a b", cell] for cell in written)], delimiter=";"))
    if isinstance(expected, list):
        assert read_scores(read) == expected
    else:
        with pytest.raises(UserError, match=expected):
            read_scores(read)


COLUMNS = {
    "i": lambda n: n + 1,
    "t": lambda n: f"This is sentence number {n}.",
    "z": lambda n: f"这是一个没有空格的句子{n}",
    "w": lambda n: f"word{n}",
    "c": lambda n: ["card arrival", "lost"][n % 2],
    "k": lambda n: n % 3,
    "f": lambda n: n * 7 % 11 / 4,
}


@pytest.mark.parametrize(
    ("header", "kinds", "texts", "label", "score"),
    [
        ("nr,Anfrage,Art", "itc", ["Anfrage"], "Art", None),
        ("句子,类别", "zk", ["句子"], "类别", "类别"),
        ("name,origin", "wc", ["name"], "origin", None),
        ("pair_ID,Satz A,Satz B,Wert,Urteil", "kttfc", ["Satz A", "Satz B"], "Urteil", "Wert"),
        ("premise,hypothesis,label,label_text", "ttkc", ["premise", "hypothesis"], "label", "label"),
        ("hypothesis,label,premise", "tct", ["premise", "hypothesis"], "label", None),
        ("sentence2,sentence1,label", "ttc", ["sentence1", "sentence2"], "label", None),
        ("Satz_B,Satz_A,label", "ttc", ["Satz_A", "Satz_B"], "label", None),
        ("text_pair,text,label", "ttc", ["text", "text_pair"], "label", None),
        ("answer,label,question", "tct", ["question", "answer"], "label", None),
        ("passage,label,query", "tct", ["query", "passage"], "label", None),
        ("title,text,lang,source", "ttcc", ["text"], None, None),
        ("text,text_pair,x,y", "ttff", ["text", "text_pair"], None, None),
        ("headline,review,stars", "ttk", None, "stars", "stars"),
        ("category", "c", None, "category", None),
    ],
)
def test_columns_are_inferred_or_listed(table, header, kinds, texts, label, score):
    read = table(f"{header}\n" + format_csv([[COLUMNS[kind](n) for kind in kinds] for n in range(30)]))
    calls = [
        (infer_text_columns, [], texts),
        (infer_label_column, ["class"], label),
        (infer_label_column, ["number"], score),
    ]
    for function, arguments, expected in calls:
        if expected:
            assert function(read, *arguments) == expected
        else:
            with pytest.raises(UserError, match=rf"it has: {header.replace(',', ', ')}\). Pass --"):
                function(read, *arguments)


def test_writing_keeps_the_dialect_and_every_input_column(table):
    read = table('\ufeffsep=;\r\ntext;Prediction\r\n=1+1;-0,5\r\n"a;b";2\r\n')
    read.write(
        read.shards[0], [{"prediction": "@x", "confidence": np.float64(0.25)}, {"prediction": "-y", "confidence": -0.5}]
    )
    expected = "\ufeffsep=;\r\ntext;Prediction;prediction_2;confidence\r\n'=1+1;-0,5;'@x;0,25\r\n\"a;b\";2;'-y;-0,5\r\n"
    assert read.shards[0].read_bytes().decode() == expected


def test_writing_keeps_json_and_parquet_types(table, tmp_path):
    table('{"id": 7, "text": "=a"}\n\n{}\n', "t.jsonl").write(tmp_path / "o.jsonl", [{"p": 0.5}, {"p": "é"}])
    written = list(map(json.loads, (tmp_path / "o.jsonl").read_text("utf-8").splitlines()))
    assert written == [{"id": 7, "text": "=a", "p": 0.5}, {"p": "é"}]
    source = pa.table({"id": pa.array(range(5000), pa.int16()), "image": [b"\x00"] * 5000})
    pq.write_table(source, tmp_path / "t.parquet")
    Table(tmp_path / "t.parquet").write(tmp_path / "o.parquet", ({"p": n} for n in range(5000)))
    assert pq.read_table(tmp_path / "o.parquet") == source.append_column("p", [range(5000)])
    with pytest.raises(UserError, match=r"Write \.parquet instead"):
        Table(tmp_path / "t.parquet").write(tmp_path / "o.csv", [{}] * 5000)


@pytest.mark.parametrize("source", ["t.csv", "t.jsonl.gz", "t.parquet"])
@pytest.mark.parametrize("target", ["o.csv", "o.tsv.zst", "o.txt", "o.jsonl", "o.parquet"])
def test_any_format_converts_to_any_other(tmp_path, source, target):
    write_table(tmp_path / source, {"text": [row[0] for row in ROWS], "label": [row[1] for row in ROWS]})
    Table(tmp_path / source).write(tmp_path / target, ({"score": np.float32(n - 0.5)} for n in range(6)))
    assert read_cells(Table(tmp_path / target)) == [[*row, str(n - 0.5)] for n, row in enumerate(ROWS)]


@pytest.mark.parametrize(
    ("pattern", "counts", "texts", "label", "numeric"),
    [
        ("classification/banking77/*.csv", [3080, 10003], ["text"], "category", False),
        ("classification/sib200/*/*.tsv", [99, 204, 701] * 8, ["text"], "category", False),
        ("pairs/sick/SICK*", [4927, 4500, 500], ["sentence_A", "sentence_B"], "entailment_judgment", False),
        ("pairs/sick/SICK_trial.txt", [500], ["sentence_A", "sentence_B"], "relatedness_score", True),
        ("regression/stsb/*.csv", [1500, 1379, 5749], ["1", "2"], "3", True),
    ],
)
def test_real_tables_need_no_flags(shared, pattern, counts, texts, label, numeric):
    for path, count in zip(sorted(shared.glob(pattern)), counts, strict=True):
        read = Table(path)
        assert (infer_text_columns(read), infer_label_column(read, "number" if numeric else "class")) == (
            texts,
            label,
        )
        assert len(read_scores(read, label) if numeric else read.read_column(label)) == count


def test_real_prose_is_no_table(shared):
    assert {tuple(Table(path).columns) for path in shared.glob("pretrain/multilingual/*/*.txt")} == {("text",)}
