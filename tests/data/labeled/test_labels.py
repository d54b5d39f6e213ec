import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inkmae.data.io import Table, write_table
from inkmae.data.labeled.examples import read_examples
from inkmae.data.labeled.labels import parse_classes, parse_label_sets, parse_list, parse_word_tags
from inkmae.data.labeled.sources import Columns
from inkmae.tasks import find_task
from inkmae.util.errors import UserError


def with_known_labels(*known):
    return Columns(remembered=Columns(classes=known))


def read_targets(path, target_type="class", columns=None):
    return [example.target for example in read_examples(str(path), columns or Columns(), target_type).examples]


@pytest.fixture
def read_column(tmp_path):
    """Return a function that writes cells as the label column of a table, and reads their targets."""

    def write_and_read(cells, target_type="class", suffix=".csv", **options):
        write_table(tmp_path / f"t{suffix}", {"text": [f"row {n}" for n in range(len(cells))], "label": cells})
        return read_targets(tmp_path / f"t{suffix}", target_type, Columns(**options))

    return write_and_read


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("0|1|0|1||<NA>|#N/A|NaN", ["0", "1", "0", "1", None, None, None, None]),
        ("0.0|1.0|1|2,0", ["0", "1", "1", "2"]),
        ("NA|EU|None|null", ["NA", "EU", "None", "null"]),
        ("-1|+1|+1", ["-1", "+1", "+1"]),
        ("-2|-1|0|1|2", ["-2", "-1", "0", "1", "2"]),
        ("+|-|0", ["+", "-", "0"]),
        ("pos|pos |ｐｏｓ| NEG", ["pos", "pos", "pos", "NEG"]),
        ("A|a", ["A", "a"]),
        ("1.1|1.10|1.0", ["1.1", "1.10", "1.0"]),
        ("01|1|001", ["01", "1", "001"]),
        (
            "C|C#|C++|Sci/Tech|toxic|not toxic|a;x|a;y",
            ["C", "C#", "C++", "Sci/Tech", "toxic", "not toxic", "a;x", "a;y"],
        ),
    ],
)
def test_unambiguous_training_labels(cells, expected):
    assert parse_classes(cells.split("|"), "f", Columns()) == expected


@pytest.mark.parametrize(
    ("others", "value"),
    [("0 1", "-1"), ("0 1 2", "-1"), ("yes no", "-"), ("eng deu", "nan"), ("0 1", "NA"), ("pos neg", "unsup")],
)
@pytest.mark.parametrize("count", [1, 50])
def test_a_placeholder_needs_a_flag_however_frequent(others, value, count):
    others = others.split()
    cells = others * 20 + [value] * count
    with pytest.raises(UserError, match=f"--unlabeled {value} .*--classes {value} "):
        parse_classes(cells, "f", Columns())
    with pytest.raises(UserError, match=f"--unlabeled {value} "):
        parse_classes(cells, "f", with_known_labels(*others))
    for columns in (Columns(classes=[value]), with_known_labels(value, *others)):
        assert parse_classes(cells, "f", columns) == cells
    for columns in (Columns(unlabeled=[value]), Columns(classes=others)):
        assert parse_classes(cells, "f", columns) == others * 20 + [None] * count


def test_labels_that_differ_in_case_need_a_flag():
    cells = ["Co", "CO", "CO", "Fe"]
    with pytest.raises(UserError, match=r'"CO", "Co" may be one class or several.*--classes'):
        parse_classes(cells, "f", Columns())
    assert parse_classes(cells, "f", Columns(classes=["Co", "CO"])) == cells
    assert parse_classes(cells, "f", Columns(classes=["Co"])) == ["Co", "Co", "Co", "Fe"]


@pytest.mark.parametrize("separator", [",", ", ", ";", "|", "#", " ", "+", "/"])
@pytest.mark.parametrize("names", ["abc", "012"])
def test_joined_labels_need_a_flag(read_column, separator, names):
    a, b, c = names
    cells = [c, a + separator + b, b + separator + a, a]
    with pytest.raises(UserError, match=re.escape(f'"{cells[1]}" may be one label or several. Pass --label_separator')):
        read_column(cells)
    assert read_column([*cells, ""], label_separator=separator) == [[c], [a, b], [a, b], [a], []]
    assert read_column([*cells, ""], label_separator=separator, unlabeled=[""]) == [[c], [a, b], [a, b], [a]]
    assert read_column(cells, classes=[cells[1]])[:2] == cells[:2]


@pytest.mark.parametrize(
    "rows",
    [
        ["[0. 0. 1.]", "[1. 1. 0.]"],
        ["[0.e+00 0.e+00 1.e+00]", "[1.0, 1.0, 0.0]"],
        ["[False False  True]", "[True, True, False]"],
        ["[np.int64(0), np.int64(0), np.int64(1)]", "[1, 1, 0]"],
        [[False, False, True], [True, True, False]],
    ],
)
def test_one_hot_vectors_mark_labels_by_position(read_column, rows):
    assert read_column([*rows, []], suffix=".jsonl") == read_column([*rows, [], ""]) == [["2"], ["0", "1"], []]


@pytest.mark.parametrize(("cells", "cause"), [(["[0, 0, 1]", "[1, 0]"], "lengths"), (["[0.2, 0.8]"], "fractions")])
def test_other_vectors_are_not_labels(read_column, cells, cause):
    with pytest.raises(UserError, match=cause):
        read_column(cells)


def test_a_blank_among_label_lists_needs_a_flag_but_a_null_does_not(read_column):
    cells = [["a", "b"], ["b"]]
    with pytest.raises(UserError, match='--unlabeled ""'):
        read_column([*cells, ""])
    assert read_column([*cells, ""], unlabeled=[""]) == read_column([*cells, None], suffix=".jsonl") == cells
    assert read_column(["('a', 'b')", "{'b'}"]) == read_column(["[a, b]", "[b]"], label_separator=",") == cells


def test_text_targets_are_composed_and_a_null_is_no_label(read_column):
    assert read_column(["cafe\u0301", "", None, "-"], "text", ".jsonl") == ["caf\u00e9", "", "-"]


def test_unlabeled_applies_to_numbers(read_column):
    assert read_column([-1.0, 2.5, -99.0], "number", unlabeled=["-99"]) == [-1, 2.5]


def test_regression_on_a_class_label_uses_its_names(tmp_path):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["1", "2", "3"]}}}}
    columns = {"text": ["a b", "c d", "e f"], "label": [2, -1, 0]}
    pq.write_table(pa.table(columns, metadata={"huggingface": json.dumps(features)}), tmp_path / "a.parquet")
    assert read_targets(tmp_path / "a.parquet", "number") == [3, 1]


@pytest.mark.parametrize(
    ("known", "cells", "expected"),
    [
        (["0", "1"], ["1.0", "0.0", ""], ["1", "0", None]),
        (["0.0", "1.0"], ["1", "0.0"], ["1.0", "0.0"]),
        (["-1", "+1"], ["-1", "1"], ["-1", "+1"]),
        (["+", "-"], ["-"], ["-"]),
        (["pos", "neg"], ["POS"], ["pos"]),
    ],
)
def test_scored_labels_are_spelled_as_in_training(known, cells, expected):
    assert parse_classes(cells, "f", with_known_labels(*known)) == expected


def test_labels_that_training_lacks_are_named(caplog):
    assert parse_classes(["a", "zebra", "zebra"], "f", with_known_labels("a", "b")) == ["a", "zebra", "zebra"]
    assert 'no label "zebra", so 2 label(s)' in caplog.text
    with pytest.raises(UserError, match=r'none of the labels.*"0", "1".*"neg", "pos"'):
        parse_classes(["0", "1"], "f", with_known_labels("neg", "pos"))


@pytest.mark.parametrize("wrap", [lambda names: {"feature": names, "_type": "List"}, lambda names: [names]])
def test_class_label_names_are_kept_unless_a_model_learned_the_numbers(tmp_path, wrap, caplog):
    names = {"names": ["neg", "pos"], "_type": "ClassLabel"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": names, "all": wrap(names)}}})}
    columns = {"text": ["a b", "c d", "e f"], "label": [1, -1, 0], "all": [[1, 0], [], None]}
    pq.write_table(pa.table(columns, metadata=metadata), tmp_path / "t.parquet")
    assert read_targets(tmp_path / "t.parquet") == ["pos", "neg"]
    assert "left out 1 of 3" in caplog.text
    assert read_targets(tmp_path / "t.parquet", columns=with_known_labels("-1", "0", "1")) == ["1", "0"]
    assert read_targets(tmp_path / "t.parquet", columns=Columns(label="all")) == [["neg", "pos"], []]


@pytest.mark.parametrize(("target_type", "cell"), [("class", "-1"), ("class", ""), ("number", "-1.0"), ("text", "")])
def test_a_file_without_labels_is_not_scored(tmp_path, target_type, cell):
    (tmp_path / "t.csv").write_text(f"text,label\na b,{cell}\nc d,{cell}\n", "utf-8")
    with pytest.raises(UserError, match=r"t\.csv has no labels"):
        read_targets(tmp_path / "t.csv", target_type, with_known_labels("0", "1"))


def test_invalid_rows_are_named_or_skipped_and_counted(tmp_path, caplog):
    (tmp_path / "t.csv").write_text("text,label\na,-1\nb,\nc,NaN\nd,high\ne,1,2\nf,0.5\n", "utf-8")
    with pytest.raises(UserError, match=r"t\.csv:6 has 3 cell.*--skip_errors true"):
        read_targets(tmp_path / "t.csv", "number")
    assert read_targets(tmp_path / "t.csv", "number", Columns(label="label", skip_errors=True)) == [-1, 0.5]
    assert "Skipped 2 invalid row(s)" in caplog.text


def test_a_row_of_totals_is_not_learned(tmp_path):
    (tmp_path / "t.csv").write_text("id,review,score\n1,a b,1.5\n2,c d,NaN\n3,e f,2\nTotal,,3.5\n", "utf-8")
    assert read_targets(tmp_path / "t.csv", "number") == [1.5, 2]
    (tmp_path / "t.csv").write_text("sentence1,sentence2,score\na b,c d,1\ne f,g h,2\nTotal,,3\n", "utf-8")
    assert (
        read_targets(tmp_path / "t.csv", "number")
        == read_targets(tmp_path / "t.csv", "number", with_known_labels())
        == [1, 2]
    )
    (tmp_path / "t.csv").write_text("text,score\n" + "a b,1.5\n" * 10 + "Total,15\n", "utf-8")
    with pytest.raises(UserError, match="row of totals"):
        read_targets(tmp_path / "t.csv", "number")


def test_word_tags():
    sentences = [["B-PER", "o", "O", "O"], ["b-per", "B-PER"], ["O", "-100"]]
    assert parse_word_tags(sentences, "f", Columns()) == [["B-PER", "O", "O", "O"], ["B-PER", "B-PER"], None]
    assert parse_word_tags([["Vf", "VF", "-"]], "f", Columns()) == [["Vf", "VF", "-"]]
    assert parse_word_tags([["1", "0"], ["-1"]], "f", Columns(), ["O", "B-X"]) == [["B-X", "O"], None]
    with pytest.raises(UserError, match="--unlabeled nan"):
        parse_word_tags([["eng", "deu", "nan"]], "f", Columns())
    assert parse_word_tags([["eng"], ["nan"]], "f", Columns(unlabeled=["nan"])) == [["eng"], None]


def test_lists_of_labels():
    assert parse_label_sets([["b", "a", "a"], [], None], "f", Columns()) == [["a", "b"], [], None]
    assert parse_label_sets([["0", "1", "1"], ["0.0", "0", "0"]], "f", Columns()) == [["1", "2"], []]
    for spelled in ["['a', \"b's\"]", '["a","b\'s"]', "['a' \"b's\"]"]:
        assert parse_list(spelled) == ["a", "b's"]
    assert [parse_list(cell) for cell in ["[0 2]", "[]", "[PAD]", "a"]] == [["0", "2"], [], None, None]


def test_single_labels_among_lists_are_lists_of_one_and_joined_ones_are_rejected(tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("text,label\none text,\"['a', 'b']\"\nmore text,['b']\nlast text,a\n", encoding="utf-8")
    assert read_targets(file) == [["a", "b"], ["b"], ["a"]]
    file.write_text('text,label\none text,"joy,anger"\nmore text,joy\n', encoding="utf-8")
    with pytest.raises(UserError, match="one label or several"):
        read_targets(file, "label_set")
    assert read_targets(file, "label_set", Columns(classes=["joy,anger"])) == [["joy,anger"], ["joy"]]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("评论\n这部电影很好看\n太差了\n", ["这部电影很好看", "太差了"]),
        (
            "これはとても良い映画でした,良\nひどい映画だと思います,悪\n",
            ["これはとても良い映画でした", "ひどい映画だと思います"],
        ),
    ],
)
def test_headers_are_detected_in_scripts_without_spaces(tmp_path, content, texts):
    (tmp_path / "a.csv").write_text(content, encoding="utf-8")
    assert [example.input for example in read_examples(str(tmp_path / "a.csv"), Columns(["1"]), None).examples] == texts


def test_class_names_survive_conversion_from_parquet(tmp_path):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["neg", "pos"]}}}}
    table = pa.table(
        {"text": ["one text", "more text"], "label": [1, 0]}, metadata={"huggingface": json.dumps(features)}
    )
    pq.write_table(table, tmp_path / "a.parquet")
    Table(tmp_path / "a.parquet").write(tmp_path / "b.csv", [{}] * 2)
    assert read_targets(tmp_path / "b.csv") == ["pos", "neg"]


def test_an_untagged_sentence_of_a_treebank_is_left_out(tmp_path):
    lines = (f"1\tdog\t_\t{tag}" + "\t_" * 6 + "\n\n" for tag in ("NOUN", "_"))
    (tmp_path / "a.conllu").write_text("".join(lines), encoding="utf-8")
    assert [each.target for each in find_task("tag").read(str(tmp_path / "a.conllu"), Columns()).examples] == [["NOUN"]]


def test_answers_as_pandas_spells_them_in_a_csv_file(tmp_path):
    row = "Where?,He was born in Ulm.,\"{'text': ['Ulm'], 'answer_start': [15]}\""
    (tmp_path / "a.csv").write_text(f"question,context,answers\n{row}\n", encoding="utf-8")
    assert find_task("qa").read(str(tmp_path / "a.csv"), Columns()).examples[0].target == [("Ulm", 15)]
