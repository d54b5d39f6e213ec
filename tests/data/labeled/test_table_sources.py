import numpy as np
import pytest
import torch
from PIL import Image

from inkmae.data.images.decoding import open_image
from inkmae.data.io import Table, write_table
from inkmae.data.labeled.examples import Example, read_examples, read_inputs
from inkmae.data.labeled.sources import Columns, is_in_memory, open_table, select_split
from inkmae.util.errors import UserError

TEXTS = ["good film here", "bad film here", "awful film here"]
LABELS = ["pos", "neg", "neg"]


def write_file(directory, content, name="t.csv"):
    (directory / name).write_bytes(content.encode())
    return str(directory / name)


def read_pairs(source, target_type="class", **options):
    return [example[:2] for example in read_examples(source, Columns(**options), target_type).examples]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'text\na b\n""\n\nc d\n'),
        ("t.csv", "text,label\r\na b,x\r\n,\r\nc d,y\r\n\r\n"),
        ("t.csv", ",text\n0,a b\n1,\n2,c d\n"),
        ("t.tsv", "text\tlabel\na b\tx\n\t\nc d\ty\n"),
        ("t.txt", "a b\n\nc d\n\n"),
        ("t.jsonl", '{"text": "a b"}\n{"text": NaN}\n{"text": "c d"}\n'),
    ],
)
def test_an_empty_text_keeps_its_row(tmp_path, name, content):
    assert list(read_inputs(write_file(tmp_path, content, name))) == ["a b", "", "c d"]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (",text\n", "{n},{text}"),
        ("", "{n},{text}"),
        ("", "{id},{text}"),
        ("0,1\n", "{text},{label}"),
        (",0\n", "{n},{text}"),
    ],
)
def test_a_remembered_number_never_selects_another_column(tmp_path, header, row):
    rows = [row.format(n=n, id=7 * n % 5, text=f"{TEXTS[n % 3]} {n}", label=LABELS[n % 3]) for n in range(6)]
    file = read_examples(write_file(tmp_path, header + "\n".join(rows)), Columns(remembered=Columns(["1"], "2")), None)
    assert [example.input for example in file.examples] == [f"{TEXTS[n % 3]} {n}" for n in range(6)]


def test_an_ambiguous_single_column_header_needs_a_flag(tmp_path):
    texts = ["Customer feedback", "My card has not arrived", "The refund was late"]
    path = write_file(tmp_path, "\n".join(texts))
    with pytest.raises(UserError, match=r"Customer feedback.*--header true or false"):
        read_inputs(path)
    assert list(read_inputs(path, "customer feedback")) == texts[1:]
    assert list(read_inputs(path, "1")) == list(read_inputs(path, header=False)) == texts
    assert list(read_inputs(path, header=True)) == texts[1:]


@pytest.mark.parametrize("name", ["t.tsv", "t.txt"])
def test_an_ambiguous_header_needs_a_flag(tmp_path, name):
    rows = [("cat", "Katze"), ("dog", "Hund"), ("cow", "Kuh"), ("hen", "Henne")]
    path = write_file(tmp_path, "".join(f"{a}\t{b}\n" for a, b in rows), name)
    with pytest.raises(UserError, match=r'"cat, Katze".*--header true or false'):
        read_examples(path, Columns(["1"], "2"), "text")
    assert read_pairs(path, "text", text=["1"], header=False) == rows
    assert read_pairs(path, "text", text=["1"], header=True) == read_pairs(path, "text", text=["cat"]) == rows[1:]


def test_the_header_flag_overrides_detection(tmp_path):
    assert read_pairs(write_file(tmp_path, "text,label\na b,x\n"), text=["1"], label="2", header=False) == [
        ("text", "label"),
        ("a b", "x"),
    ]
    assert list(read_inputs(write_file(tmp_path, "Reviews\na b\n", "t.txt"), header=True)) == ["a b"]


def test_fasttext_files(tmp_path):
    path = write_file(tmp_path, "__label__a one text\n__label__b more, text\n", "t.txt")
    assert read_pairs(path) == [("one text", "a"), ("more, text", "b")]
    assert list(read_inputs(path)) == ["one text", "more, text"]
    path = write_file(tmp_path, "__label__b __label__a one text\n__label__b more text\n__label__a last text", "t.txt")
    assert [target for _, target in read_pairs(path)] == [["a", "b"], ["b"], ["a"]]


def test_remembered_columns_keep_their_order(tmp_path):
    path = write_file(tmp_path, '{"hypothesis": "h h", "label": "x", "premise": "p p"}\n', "t.jsonl")
    assert read_examples(path, Columns(), "class").columns.text == ["premise", "hypothesis"]
    assert list(read_inputs(path, remembered=Columns(["hypothesis", "premise"]))) == [("h h", "p p")]


def test_escaped_cells_are_read_back(tmp_path):
    texts = ["@anna thanks", "- a point", "'=quoted", "-5", "'tis"]
    source = Table(write_file(tmp_path, "\n".join(["text", *texts])))
    source.write(tmp_path / "o.csv", ({"prediction": sign} for sign in "+-+-+"))
    assert "\n'@anna thanks,'+\n" in (tmp_path / "o.csv").read_text("utf-8")
    assert Table(tmp_path / "o.csv").read_column("text") == texts
    assert Table(tmp_path / "o.csv").read_column("prediction") == list("+-+-+")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_shards_are_one_table(tmp_path, suffix):
    for number, rows in enumerate([slice(2), slice(2, 3)]):
        write_table(tmp_path / f"train-{number}{suffix}", {"text": TEXTS[rows], "label": LABELS[rows]})
    assert read_pairs(f"{tmp_path}/train-*") == read_pairs(str(tmp_path)) == list(zip(TEXTS, LABELS, strict=True))
    table = open_table(f"{tmp_path}/train-*", Columns())
    assert f"train-1{suffix}:" in table.locations[2]
    table.write(tmp_path / f"test{suffix}", [{}] * 3)
    assert Table(tmp_path / f"test{suffix}").read_column("text") == TEXTS
    with pytest.raises(UserError, match="mixes train and test"):
        read_pairs(str(tmp_path))


@pytest.mark.parametrize(("name", "cause"), [("b.csv", r"b\.csv has other columns"), ("b.jsonl", "other formats")])
def test_shards_must_share_their_format_and_columns(tmp_path, name, cause):
    write_table(tmp_path / "a.csv", {"text": TEXTS, "label": LABELS})
    write_table(tmp_path / name, {"label": LABELS, "text": TEXTS})
    with pytest.raises(UserError, match=cause):
        read_pairs(str(tmp_path))


def test_a_data_frame_is_a_table():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"premise": TEXTS, "hypothesis": ["a b", None, "c d"], "label": [1, 0, np.nan]}, [9, 3, 5])
    assert read_pairs(frame) == [((TEXTS[0], "a b"), "1")]
    assert list(read_inputs(frame)) == [(TEXTS[0], "a b"), (TEXTS[1], ""), (TEXTS[2], "c d")]
    with pytest.raises(UserError, match="Pass text= with one of these"):
        read_inputs(frame, "other")
    words = pandas.DataFrame({"tokens": [np.array(["a", "b"]), ("c",)]})
    assert list(read_inputs(words)) == [["a", "b"], ["c"]]


def test_a_data_frame_may_hold_images():
    pandas = pytest.importorskip("pandas")
    for shade in (10, 200):  # the second must not be taken from the cache
        pixels = np.full((4, 6, 3), shade, np.uint8)
        frame = pandas.DataFrame({"image": [Image.fromarray(pixels), pixels], "label": ["a", "b"]})
        for (image,), _ in read_pairs(frame):
            assert np.array_equal(open_image(image).content, pixels)


def test_hugging_face_data_sets(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["pos", "neg"]))
    train = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 1]}, features)
    datasets.DatasetDict(train=train, test=train.select([2, 0])).save_to_disk(tmp_path)
    expected = list(zip(TEXTS, LABELS, strict=True))
    assert read_pairs(train) == read_pairs(str(tmp_path)) == read_pairs(str(tmp_path / "train")) == expected
    assert read_pairs(train.select([2, 0])) == read_pairs(select_split(str(tmp_path), "test")) == expected[::-2]
    with pytest.raises(UserError, match=r"no dev split \(it has: train, test\)"):
        select_split(str(tmp_path), "dev")
    with pytest.raises(UserError, match=r"with_transform.*map"):
        read_pairs(train.with_transform(lambda rows: rows))


@pytest.mark.parametrize(
    "rows",
    [
        [("a b", "x"), ("c d", "y")],
        [(("a b", "c"), "x"), (("d", "e f"), "y")],
        [(["a", "b"], ["x", "y"]), (["c"], [])],
    ],
)
def test_a_list_of_inputs_and_targets(rows):
    assert read_pairs(rows) == read_pairs(tuple(Example(*row) for row in rows)) == rows
    assert not is_in_memory(rows)  # to predict on, these are pairs of texts


def test_items_may_be_rows_but_not_triples():
    assert read_pairs([{"label": 1.5, "text": "a b"}], "number") == [("a b", 1.5)]
    with pytest.raises(UserError, match=r"the list\[0\] is not \(input, target\)"):
        read_pairs([("a", "b", "x")])


def test_a_torch_dataset_of_images_and_class_indices():
    images = torch.rand(4, 3, 5, 6, generator=torch.Generator().manual_seed(0))
    dataset = torch.utils.data.TensorDataset(images, torch.tensor([1, 0, -1, 1]))
    assert [label for _, label in read_pairs(dataset, unlabeled=["-1"])] == ["1", "0", "1"]
    dataset.classes = ["cat", "dog"]
    examples = read_pairs(torch.utils.data.Subset(dataset, [0, 1, 2]))
    assert [label for _, label in examples] == ["dog", "cat"]
    assert np.array_equal(Image.open(examples[1][0][0]), (images[1] * 255).round().permute(1, 2, 0))
    assert is_in_memory(dataset) and list(read_inputs(dataset))[:2] == [sample for sample, _ in examples]


def test_torchvision_image_folder(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    files = [tmp_path / "cat/0.png", tmp_path / "dog/1.png"]
    for file in files:
        file.parent.mkdir()
        Image.new("RGB", (8, 8)).save(file)
    assert read_pairs(torchvision.datasets.ImageFolder(tmp_path)) == [([file], file.parent.name) for file in files]
    cropped = read_pairs(torchvision.datasets.ImageFolder(tmp_path, lambda image: image.crop((0, 0, 3, 2)), abs))
    assert [(Image.open(file).size, label) for (file,), label in cropped] == [((3, 2), "0"), ((3, 2), "1")]
