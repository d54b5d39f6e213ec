import tarfile

import pytest
from PIL import Image

from inkmae.data.io import Table, write_table
from inkmae.data.labeled.examples import Prediction, read_examples, read_inputs
from inkmae.data.labeled.sources import Columns, select_split
from inkmae.util.errors import UserError

TEXTS = ["north gate", "old road", "mill lane"]
CLASSES = ["invoice", "letter", "invoice"]


def write_files(root, contents):
    """Write {name: text}, with an image wherever the text is None, and return the paths."""
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new("L", (4, 4)).save(root / name)
        else:
            (root / name).write_text(text, "utf-8")
    return [root / name for name in contents]


def read_pairs(source, target_type, **options):
    return [example[:2] for example in read_examples(str(source), Columns(**options), target_type).examples]


def build_pairs(images, targets):
    return [([image], target) for image, target in zip(images, targets, strict=True)]


@pytest.fixture
def images(tmp_path):
    return write_files(tmp_path, dict.fromkeys(["a/0.png", "a/1.png", "b/2.png"]))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("column", "target_type", "targets"),
    [("label", "class", CLASSES), ("text", "text", TEXTS), ("Inhalt", "text", TEXTS), ("age", "number", [1.5, 9, 2])],
)
def test_metadata_provides_the_labels(tmp_path, images, suffix, column, target_type, targets):
    metadata = tmp_path / f"metadata{suffix}"
    write_table(metadata, {"file_name": ["a/0.png", "a/1.png", "b/2.png"], column: targets})
    assert read_pairs(tmp_path, target_type) == read_pairs(metadata, target_type) == build_pairs(images, targets)
    assert list(read_inputs(str(tmp_path))) == [[image] for image in images]


def test_each_subdirectory_may_have_its_own_metadata(tmp_path, images, caplog):
    write_files(tmp_path, {"a/metadata.csv": "file_name,label\n1.png,x", "b/metadata.csv": "file_name,label\n2.png,y"})
    assert read_pairs(tmp_path, "class") == build_pairs(images[1:], "xy")
    assert "3 images, but only the 2 rows" in caplog.text


def test_another_table_of_the_images_is_not_ignored(tmp_path, images):
    write_files(tmp_path, {"labels.csv": "image,label\na/0.png,x\n"})
    with pytest.raises(UserError, match=r"labels\.csv lists the images"):
        read_pairs(tmp_path, "class")
    assert read_pairs(tmp_path / "*/*.png", "class") == build_pairs(images, "aab")


def test_two_possible_transcription_columns_need_a_flag(tmp_path, images):
    (table,) = write_files(tmp_path, {"t.csv": "image,text,label\na/0.png,north gate,x\n"})
    with pytest.raises(UserError, match="Pass --label"):
        read_pairs(table, "text")


@pytest.mark.parametrize("name", ["t.txt", "t.csv"])
@pytest.mark.parametrize("separator", ["\t", ",", "|"])
@pytest.mark.parametrize("slash", "/\\")
def test_lists_of_paths_and_texts(tmp_path, images, name, separator, slash):
    lines = (
        f"{file.parent.name}{slash}{file.name}{separator}{text}\n" for file, text in zip(images, TEXTS, strict=True)
    )
    (path,) = write_files(tmp_path, {name: "".join(lines)})
    assert read_pairs(path, "text") == read_pairs(path, "text", text=["1"], label="2") == build_pairs(images, TEXTS)


def test_lists_separated_by_spaces(tmp_path, images):
    (path,) = write_files(tmp_path, {"t.txt": "a/0.png 0\na/1.png 1\nb/2.png 2\n"})
    assert read_pairs(path, "class") == build_pairs(images, "012")
    (path,) = write_files(tmp_path, {"t.txt": "a/0.png Well, yes\na/1.png No, sir\nb/2.png So, then\n"})
    assert read_pairs(path, "text") == build_pairs(images, ["Well, yes", "No, sir", "So, then"])


@pytest.mark.parametrize("pattern", ["{0}/{1}.gt.txt", "{0}/{1}.txt", "{0}/{1}.png.txt", "truth/{1}.gt.txt"])
def test_a_text_file_for_each_image(tmp_path, images, pattern, caplog):
    names = [pattern.format(image.parent.name, image.stem) for image in images]
    write_files(tmp_path, {name: f"{text}\n" for name, text in zip(names, TEXTS, strict=True)})
    assert read_pairs(tmp_path, "text") == build_pairs(images, TEXTS)
    assert read_pairs(tmp_path, "class") == build_pairs(images, TEXTS if ".gt." in pattern else "aab")
    assert len(list(read_inputs(str(tmp_path)))) == 3 and not caplog.messages


def test_missing_and_unused_transcriptions_are_counted(tmp_path, caplog):
    contents = {"a/0.bin.png": None, "b/0.png": None, "a/0.gt.txt": "north gate", "a/9.gt.txt": "old road"}
    image, *_ = write_files(tmp_path, contents)
    assert read_pairs(tmp_path, "text") == [([image], "north gate")]
    assert "left out 1 of 2" in caplog.text and "1 text file(s) belong to no image" in caplog.text


def test_a_shard_provides_transcriptions(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for file in write_files(tmp_path, {"0.png": None, "0.txt": TEXTS[0], "1.png": None, "1.txt": TEXTS[1]}):
            tar.add(file, file.name)
    assert [text for _, text in read_pairs(tmp_path / "0.tar", "text")] == TEXTS[:2]


def test_split_directories_are_not_classes(tmp_path):
    images = write_files(tmp_path, dict.fromkeys(["train/a/0.png", "train/b/1.png", "val/a/2.png"]))
    assert read_pairs(tmp_path, "class") == build_pairs(images[:2], "ab")
    assert read_pairs(select_split(tmp_path, "dev"), "class") == build_pairs(images[2:], "a")
    assert len(list(read_inputs(str(tmp_path)))) == 3
    with pytest.raises(UserError, match="no test split"):
        select_split(tmp_path, "test")
    with pytest.raises(UserError, match="spans split directories"):
        read_pairs(tmp_path / "**/*.png", "class")
    write_files(tmp_path, {"metadata.csv": "file_name,label\ntrain/a/0.png,x\n"})
    with pytest.raises(UserError, match=r"described by .*metadata\.csv"):
        read_pairs(tmp_path, "class")


def test_train_may_be_a_class(tmp_path):
    images = write_files(tmp_path, dict.fromkeys(["bus/0.png", "train/1.png"]))
    assert read_pairs(tmp_path, "class") == build_pairs(images, ["bus", "train"])


@pytest.mark.parametrize("suffix", [".txt", ""])
def test_a_directory_of_documents_for_each_class(tmp_path, suffix):
    texts = ["Bad.\n\nVery bad.", "Good.", "Fine."]
    names = [f"data/{name}{suffix}" for name in ("neg/0", "pos/1", "pos/2")]
    files = write_files(tmp_path, {name: f"{text}\n" for name, text in zip(names, texts, strict=True)})
    expected = list(zip(texts, ["neg", "pos", "pos"], strict=True))
    assert read_pairs(tmp_path / "data", "class") == read_pairs(tmp_path / "data/*/*", "class") == expected
    unlabeled = read_examples(str(tmp_path / "data"), Columns(), None)
    unlabeled.write(tmp_path / "o.csv", (Prediction(example.input[:4], 1.0) for example in unlabeled.examples))
    assert [list(row.values()) for row in Table(tmp_path / "o.csv").iter_rows()] == [
        [str(file), text[:4], "1.0"] for file, text in zip(files, texts, strict=True)
    ]


def test_an_undecodable_document_is_named_or_skipped_and_counted(tmp_path, caplog):
    *_, invalid = write_files(tmp_path, {"neg/0.txt": "Bad.", "pos/1.txt": "Good.", "pos/2.txt": ""})
    invalid.write_bytes(b"caf\xe9")
    with pytest.raises(UserError, match=r"2\.txt:1 is not UTF-8"):
        read_pairs(tmp_path, "class")
    assert read_pairs(tmp_path, "class", skip_errors=True) == [("Bad.", "neg"), ("Good.", "pos")]
    assert "Skipped 1 invalid row" in caplog.text


def test_text_files_in_subdirectories_may_still_be_shards_or_lines(tmp_path):
    write_files(tmp_path, {"a/0.txt": "text\tlabel\na b\tx\n", "b/1.txt": "text\tlabel\nc d\ty\n"})
    assert read_pairs(tmp_path, "class") == [("a b", "x"), ("c d", "y")]
    write_files(tmp_path, {"a/0.txt": "a b\nc d\n", "b/1.txt": "e f\n"})
    assert list(read_inputs(f"{tmp_path}/*/*.txt")) == ["a b", "c d", "e f"]


def test_real_scans(shared):
    root = shared / "scans/fraktur"
    examples = {image: text for (image,), text in read_pairs(root, "text")}
    listed = {image: text for (image,), text in read_pairs(root / "train-100.csv", "text")}
    assert (len(examples), len(listed)) == (4884, 100) and listed.items() <= examples.items()
