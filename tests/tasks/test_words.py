"""Tagging and parsing: reading, tokenization, writing predictions, and entity schemes."""

import logging
import random
from itertools import islice, product

import conllu
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from seqeval import scheme

from inkmae.data.io import write_table
from inkmae.data.labeled.examples import Columns, Example, Prediction
from inkmae.data.labeled.labels import parse_list
from inkmae.data.labeled.prose import hash_word, tokenize
from inkmae.data.labeled.sources import open_table
from inkmae.data.labeled.tag_schemes import extract_entities, is_entity_scheme
from inkmae.tasks import Parse, Tag
from inkmae.util.errors import UserError

BIO = ["O", "B-A", "I-A", "B-B", "I-B"]
SCHEMES = {"iob1": "IIII", "bio": "BIIB", "bioes": "BIES", "bmes": "BMES", "bilou": "BILU"}
"""The letters of an entity's first, middle, last and only word."""


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return str(tmp_path / name)

    return write_file


def sample_spans(generator):
    return [(generator.choice(["A", "B", None]), generator.randint(1, 3)) for _ in range(generator.randint(1, 5))]


def encode_spans(spans, name):
    first, middle, last, only = SCHEMES[name]
    tags = []
    for entity_type, length in spans:
        letters = only if length == 1 else first + middle * (length - 2) + last
        if name == "iob1" and tags and tags[-1][2:] == entity_type:
            letters = "B" + letters[1:]
        tags += [f"{letter}-{entity_type}" if entity_type else "O" for letter in letters]
    return tags


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tags", [BIO, [*BIO, "E-A", "S-A", "S-B"]])
@given(seed=st.integers(0, 1000))
def test_entity_metrics_match_seqeval(tags, seed):
    generator = random.Random(seed)
    targets = [generator.choices(tags, k=generator.randint(1, 9)) for _ in range(8)]
    predicted = [[generator.choice([tag, tag, generator.choice(tags)]) for tag in sentence] for sentence in targets]
    scores = Tag(tags).score(targets, predicted)
    for name in ("accuracy", "precision", "recall", "f1"):
        assert scores[name] == pytest.approx(getattr(seqeval, f"{name}_score")(targets, predicted))


@given(seed=st.integers(0, 1000))
def test_all_schemes_decode_to_the_same_entities(seed):
    spans = sample_spans(random.Random(seed))
    (oracle,) = scheme.Entities([encode_spans(spans, "bilou")], scheme.BILOU).entities
    for name in SCHEMES:
        assert list(extract_entities(encode_spans(spans, name))) == [
            (entity.tag, entity.start, entity.end) for entity in oracle
        ]


@pytest.mark.parametrize("name", SCHEMES)
def test_decoding_returns_the_most_likely_valid_sequence(name):
    generator = random.Random(0)
    sentences = [encode_spans(sample_spans(generator), name) for _ in range(200)]
    task = Tag.fit(
        [Example([], tags) for tags in [*sentences, ["O", f"{SCHEMES[name][1]}-A"]]]
    )  # with one annotation error
    lengths = [(3,), (1, 2), (2, 1), (1, 1, 1)]
    valid = [
        encode_spans(list(zip(entity_types, sizes, strict=False)), name)
        for sizes in lengths
        for entity_types in product(["A", "B", None], repeat=3)
    ]
    assert task.metric == "f1"
    for logits in np.random.default_rng(0).normal(size=(20, 3, len(task.labels))):
        totals = [logits[range(3), [task.label_indices[tag] for tag in tags]].sum() for tags in valid]
        assert task.decode_outputs(None, [], [logits]).label == valid[np.argmax(totals)]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B M E S", True),
        ("O PER-B PER-I", True),
        ("O B-PER X", True),
        ("N V E M I B S", False),
        ("NOUN -LRB- B-", False),
    ],
)
def test_parts_of_speech_are_not_an_entity_scheme(tags, expected):
    assert is_entity_scheme(tags.split()) == expected


def test_stray_tag_is_logged_and_entity_f1_is_computed(write_file, caplog):
    examples = Tag.read(write_file("a.conll", "Anna B-PER\nlives O\nin X\nParis B-LOC\n"), Columns()).examples
    assert 'a.conll:3: the tag "X"' in caplog.text
    assert Tag.fit(examples).score([examples[0].target], [["B-PER", "O", "O", "O"]])["f1"] == pytest.approx(2 / 3)


def test_missing_scheme_letters_and_language_prefixes_are_logged(write_file, caplog):
    Tag.read(write_file("a.txt", "en:Ulm\tLOC\nen:sleeps\tO\nen:well\tO\n"), Columns())
    assert "no entity F1" in caplog.text and 'every word starts with "en:"' in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "word tag\nEU B-ORG\n# O\n",
        "# newdoc\nEU B-ORG\n# O",
        "## made by hand\nEU\tB-ORG\n#\tO",
        "#\tnotebook\t[2031]\nEU\tB-ORG\n#\tO",
        "1\tEU\tB-ORG\n2\t#\tO\n\n\n",
        "id\ttoken\tner\n1\tEU\tB-ORG\t\n2\t#\tO\t\n\t\t\n",
        "My tags\n\ntag\tword\tnote\nB-ORG\tEU\tok\nO\t#\tok\n",
        '"word"\t"tag"\n"EU"\t"B-ORG"\n"#"\t"O"\n',
        "# id = A\nEU  B-ORG \n# O",
        "## doc-4-news\t<EU:ORG> #\nEU\tB-ORG\n#\tO",
        "## columns: CHAR\tNE_TAG\n## doc-5\t눈\nEU\tB-ORG\n#\tO",
        "# sent_id\t4\n# text\tEU\nEU\tB-ORG\n#\tO",
        "#doc-6\tEU RULES\n#doc-7\t我喜欢猫\nEU\tB-ORG\n#\tO",
        "#\tnotebook\t[2031]\n1\tEU\tB-ORG\n2\t#\tO",
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.tsv"])
def test_headers_comments_and_word_numbers_are_not_words(write_file, name, content):
    assert Tag.read(write_file(name, content), Columns()).examples == [Example(["EU", "#"], ["B-ORG", "O"])]


@pytest.mark.parametrize("line", ["#Ulm\tB-LOC", "#Ulm ht", "#\tsym", "# O", "#東京\t名詞", "# 1\tO"])
def test_hashtag_at_sentence_start_is_a_word(write_file, line):
    (example,) = Tag.read(write_file("a.conll", f"{line}\nis\tO\n猫\t名詞\n"), Columns()).examples
    assert example.input == [line[: -len(line.split()[-1]) - 1], "is", "猫"]


@pytest.mark.parametrize("name", ["a.conll", "a.tsv"])
def test_ambiguous_header_requires_the_header_flag(write_file, name):
    path = write_file(name, "word\tgold\nEU\tB-ORG\n")
    with pytest.raises(UserError, match="--header"):
        Tag.read(path, Columns())
    assert Tag.read(path, Columns(header=True)).examples == [Example(["EU"], ["B-ORG"])]
    assert Tag.read(path, Columns(header=False)).examples == [Example(["word", "EU"], ["gold", "B-ORG"])]


@pytest.mark.parametrize(
    "spans",
    [
        [[0, 3, "PER"]],
        [(0, 3, "PER")],
        [["PER", 0, 3]],
        [{"start": 0, "end": 3, "label": "PER"}],
        {"entities": [[0, 3, "PER"]]},
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_character_spans_are_rejected(tmp_path, name, spans):
    cell = repr(spans) if name == "a.csv" else spans
    write_table(tmp_path / name, {"text": ["No name here", "Ada walked home"], "label": [[], cell]})
    with pytest.raises(UserError, match="character spans"):
        Tag.read(str(tmp_path / name), Columns(skip_errors=True))


def test_brackets_are_valid_tags(write_file):
    (example,) = Tag.read(write_file("a.csv", "tokens,tags\n[ ( 1 ),[ ( CD )\n"), Columns()).examples
    assert example.target == ["[", "(", "CD", ")"]


@pytest.mark.parametrize("tag", ["-", "_", "-1", "nan"])
def test_placeholder_tags_are_dropped_only_by_the_unlabeled_flag(write_file, tag):
    path = write_file("a.conll", f"a\tX\nb\tY\n\nc\tX\nd\t{tag}\n")
    assert len(Tag.read(path, Columns(unlabeled=[tag])).examples) == 1
    assert len(Tag.read(path, Columns(classes=[tag] if tag in ("-1", "nan") else [])).examples) == 2


@pytest.mark.parametrize("content", ["산\tB-LC\n \tO\n위\tO", "산 B-LC\n  O\n위 O", "산 B-LC\n\u3000 O\n위 O"])
def test_whitespace_token_is_a_word(write_file, content):
    ((words, tags, _),) = Tag.read(write_file("a.tsv", content), Columns()).examples
    assert [word.strip() for word in words] == ["산", "", "위"] and tags == ["B-LC", "O", "O"]


def test_remembered_column_number_applies_only_to_a_column_of_words(write_file):
    first = Tag.read(write_file("a.txt", "1 box NOUN x\n2 it PRON x\n"), Columns(["2"], "3"))
    later = Columns(remembered=first.columns._replace(classes=["NOUN", "PRON"]))
    expected = [Example(["box", "it"], ["NOUN", "PRON"])]
    assert first.examples == Tag.read(write_file("b.txt", "1 box NOUN x\n2 it PRON x\n"), later).examples == expected
    assert Tag.read(write_file("c.txt", "box NOUN\nit PRON\n"), later).examples == expected


def format_tree(*heads):
    return "".join(f"{n}\tw\t_\tX\t_\t_\t{head}\tdep\t_\t_\n" for n, head in enumerate(heads, 1)) + "\n"


@pytest.mark.parametrize(
    ("task", "name", "content", "line"),
    [
        (Tag, "a.conll", "a O\nb O\n\nc O\nd\ne O\n\nf O\n", 5),
        (Tag, "a.jsonl", "".join(f'{{"tokens": ["a", "b"], "tags": {tags}}}\n' for tags in ([1, 1], [1], [2, 1])), 2),
        (Parse, "a.conllu", format_tree(0) + format_tree(0, 3) + format_tree(2, 0), 4),
        (Parse, "a.conllu", format_tree(0) + format_tree(2, 1) + format_tree(2, 0), 3),
        (Parse, "a.conllu", format_tree(0) + format_tree(0, 1).replace("2", "-", 1) + format_tree(2, 0), 4),
    ],
)
def test_invalid_sentence_raises_or_is_skipped_and_counted(write_file, caplog, task, name, content, line):
    with pytest.raises(UserError, match=f"{name}:{line} .*--skip_errors true"):
        task.read(write_file(name, content), Columns())
    assert len(task.read(write_file(name, content), Columns(skip_errors=True)).examples) == 2
    assert caplog.text.count("Skipped 1 ") == 1


def test_class_label_indices_are_mapped_to_tag_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner_tags": datasets.List(datasets.ClassLabel(names=BIO)),
    }
    rows = {"tokens": [["a", "b"], ["c"]], "ner_tags": [[1, 2], [-1]]}
    datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet(tmp_path / "a.parquet")
    assert Tag.read(str(tmp_path / "a.parquet"), Columns()).examples == [Example(["a", "b"], ["B-A", "I-A"])]


@pytest.mark.parametrize(
    "row", ['"[\'it\', ""\'s""]","[\'O\', \'B-A\']"', "\"['it' \"\"'s\"\"]\",['O' 'B-A']", "it 's,O B-A"]
)
def test_serialized_lists_in_csv_cells_are_parsed(write_file, row):
    assert Tag.read(write_file("a.csv", f"tokens,tags\n{row}\n"), Columns()).examples == [
        Example(["it", "'s"], ["O", "B-A"])
    ]


def test_trees_are_read_from_a_table(write_file):
    path = write_file("a.jsonl", '{"tokens": ["a", "b"], "head": [2, 0], "deprel": ["det", "root"]}')
    assert Parse.read(path, Columns()).examples == [Example(["a", "b"], [(2, "det"), (0, "root")])]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Hello, my dog barks.", "Hello , my dog barks ."),
        ("Mr. O'Neil's dog can't, and we’re (not) sorry...", "Mr. O'Neil 's dog ca n't , and we ’re ( not ) sorry ..."),
        ("$1,000.50 is 5% at 10:30 in the U.S.", "$ 1,000.50 is 5 % at 10:30 in the U.S."),
        ("(See https://a.org/x?y=1), a@b.org or #tag!", "( See https://a.org/x?y=1 ) , a@b.org or #tag !"),
        ("L'eau qu'il a aujourd'hui", "L' eau qu' il a aujourd'hui"),
        ("do n't , he 's", "do n't , he 's"),
        ("我有3.5个GPU。バターを", "我 有 3.5 个 GPU 。 バター を"),
        ("नमस्ते। كتاب، Ọ̀yọ́ 👩‍👩‍👧", "नमस्ते । كتاب ، Ọ̀yọ́ 👩‍👩‍👧"),
    ],
)
def test_tokenization_follows_treebank_conventions(text, words):
    assert tokenize(text) == words.split()


@given(st.text("abnt N'’.,:-@#1\t猫ーเก\u0301\u200d\u202f\x00\x1c€👩"))
def test_tokenization_drops_only_whitespace(text):
    assume(text.replace("\u200d", "").strip())
    assert "".join("".join(tokenize(text, frozenset(["a b"]))).split()) == "".join(text.split())


def test_tokenization_merges_compounds_of_the_training_file():
    sentences = [["我", "喜欢", "e-mail", "học sinh", "well", "-", "known", "555-12"]] * 2 + [["well-known", "今天"]]
    task = Tag.fit([Example(words, ["X"] * len(words)) for words in sentences])
    assert task.compounds == sorted(map(hash_word, ["e-mail", "học sinh", "喜欢"]))  # and never the words themselves
    assert task.convert_input("我喜欢E-mail, học sinh.") == ["我", "喜欢", "E-mail", ",", "học sinh", "."]


def read_inputs(path, *text, task=None):
    return (task or Tag([])).read_inputs(path, Columns(text, remembered=Columns(classes=["NOUN", "VERB"])))


@pytest.mark.parametrize(
    ("name", "content", "text", "expected"),
    [
        ("a.csv", 'id,text\n1,"In Paris, now."\n2,\n3,Go', ["text"], "In Paris , now .||Go"),
        ("a.tsv", "id\tbody\n1\tDogs bark.\n2\tGo", ["body"], "Dogs bark .|Go"),
        ("a.tsv", "id\ttext\n1\t猫。\n2\t下雨。", [], "猫 。|下 雨 。"),
        ("a.txt", "id,text\n1,Dogs bark\n2,Go on", [], "Dogs bark|Go on"),
        ("a.jsonl", '{"text": "Go, now"}\n{"text": ""}', [], "Go , now|"),
        ("a.jsonl", '{"text": "well-known dogs", "tags": "A N"}', [], "well-known dogs"),
        ("a.conll", "Dogs noun\nbark verb\n\nAnna name\nsleeps verb", [], "Dogs bark|Anna sleeps"),
        ("a.txt", "Dogs noun\nbark verb\n\nAnna name\nsleeps verb", [], "Dogs bark|Anna sleeps"),
        ("a.txt", "EU NNP B-ORG\n, , O", [], "EU ,"),
        ("a.txt", "Dogs\nbark\n.\n\nGo", [], "Dogs bark .|Go"),
        ("a.txt", "học sinh\tN\nđi\tV\n\nvề\tV\nnhà\tN", [], "học sinh đi|về nhà"),
        ("a.txt", "I live in NYC", [], "I live in NYC"),
        ("a.txt", "Hello NYC", [], "Hello NYC"),
        ("a.txt", "Dogs bark.\n\u200b \u2060\nGo on.", [], "Dogs bark .||Go on ."),
        ("a.txt", "Dogs bark.\n\n#Cats sleep.\nGo on.", [], "Dogs bark .||#Cats sleep .|Go on ."),
        ("a.txt", "我喜欢猫。\n今天下雨。", [], "我 喜 欢 猫 。|今 天 下 雨 。"),
        ("a.txt", "Dogs bark\nCats sleep", ["text"], "Dogs bark|Cats sleep"),
        ("a.txt", "Dogs bark\nCats sleep", ["1"], "Dogs Cats"),
    ],
)
def test_tables_prose_and_conll_columns_are_detected(write_file, name, content, text, expected):
    examples = read_inputs(write_file(name, content), *text).examples
    assert "|".join(" ".join(example.input) for example in examples) == expected


@pytest.mark.parametrize(
    "content",
    ["Dogs bark\nCats sleep", "I live in NYC\nHe works at IBM", "HELLO WORLD\nGOOD DAY", "1\tGo on\n2\tDogs bark"],
)
def test_ambiguous_format_requires_the_text_flag(write_file, content):
    with pytest.raises(UserError, match="--text"):
        read_inputs(write_file("a.txt", content))


def test_detected_format_is_logged_once(write_file, caplog):
    with caplog.at_level(logging.INFO, "inkmae"):
        read_inputs(write_file("a.txt", "I live in NYC"))
    assert len(caplog.records) == 1 and "a sentence on each line" in caplog.text


def write_constant_predictions(task, path, output, tag="X"):
    """Predict `tag` for each word, and for a parser the previous word as its head."""
    file = read_inputs(path, task=task)
    sizes = (len(example.input) for example in file.examples)
    predictions = (
        Prediction([(n, tag) if task.has_trees else tag for n in range(size)], [0.5] * size) for size in sizes
    )
    file.write(output, predictions)
    return output


@pytest.mark.parametrize("task", [Tag([]), Parse([])], ids=["tag", "parse"])
def test_conllu_output_reconstructs_the_prose(write_file, tmp_path, task):
    output = write_constant_predictions(
        task, write_file("a.txt", "Hello, my\tdog barks.\n\n猫 isn't here\n"), tmp_path / "b.conllu"
    )
    sentences = conllu.parse(output.read_text(encoding="utf-8"))
    assert [sentence.metadata["sent_id"] for sentence in sentences] == ["1", "3"]
    for sentence in sentences:
        text = "".join(word["form"] + " " * ("SpaceAfter" not in word["misc"]) for word in sentence)
        assert text.strip() == sentence.metadata["text"]
        assert sentence[1]["head"] == 1 if task.has_trees else sentence[1]["misc"]["Tag"] == "X"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [("a.conllu", format_tree(0), format_tree(0)), ("a.conll", "\u200b O\n", "\u200b O _ 0.0000\n")],
)
def test_sentence_without_prediction_is_written_without_labels(write_file, tmp_path, name, content, expected):
    task = Tag([])
    read_inputs(write_file(name, content), task=task).write(tmp_path / "b.conll", [task.get_empty_prediction()])
    assert (tmp_path / "b.conll").read_text(encoding="utf-8") == expected


def test_sentence_without_prediction_counts_as_wrong():
    assert Tag(["N"]).score([["N"], ["N", "N"]], [[], ["N", "N"]]) == {"words": 3, "accuracy": 2 / 3}
    assert Parse([]).score([[(0, "root")]] * 2, [[], [(0, "root")]]) == {"words": 2, "uas": 0.5, "las": 0.5}


def test_conll_output_preserves_every_input_line(write_file, tmp_path):
    output = write_constant_predictions(
        Tag([]), write_file("a.conll", "-DOCSTART- O\n\na O\n\n\n# id = 2\nb O\n\n"), tmp_path / "b.conll"
    )
    assert output.read_text(encoding="utf-8") == "-DOCSTART- O\n\na O X 0.5000\n\n\n# id = 2\nb O X 0.5000\n\n"


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("source", [("a.csv", "id,text\n1,\n2,Go now.\n"), ("a.txt", "\nGo now.\n")])
def test_table_output_is_aligned_with_input_rows(write_file, tmp_path, source, suffix):
    output = write_constant_predictions(Parse([]), write_file(*source), tmp_path / f"b{suffix}")
    rows = [
        (parse_list(row["words"]), parse_list(row["heads"]))
        for row in open_table(str(output), Columns(), False).iter_rows()
    ]
    assert rows == [([], []), (["Go", "now", "."], ["0", "1", "2"])]


@pytest.mark.parametrize("tag", ["X\tY", "Z\nW", "a|b"])
def test_tag_with_a_conllu_separator_is_rejected(write_file, tmp_path, tag):
    with pytest.raises(UserError, match=r"\.jsonl"):
        write_constant_predictions(Tag([]), write_file("a.conllu", format_tree(0)), tmp_path / "b.conllu", tag)
    assert not (tmp_path / "b.conllu").exists()


@pytest.mark.parametrize(("name", "unit"), [("a.conllu", format_tree(0)), ("a.txt", "Dogs bark loudly.\n")])
def test_prediction_inputs_are_streamed(tmp_path, name, unit):
    (tmp_path / name).write_bytes(unit.encode() * 5000 + b"\xff")
    examples = iter(read_inputs(str(tmp_path / name)).examples)
    assert len(list(islice(examples, 5000))) == 5000
    with pytest.raises(UserError, match="not UTF-8"):
        next(examples)


def test_conll_shards_are_concatenated_unless_they_mix_splits(write_file, tmp_path):
    write_file("train-1.conllu", format_tree(0))
    write_file("train-2.conllu", format_tree(2, 0))
    write_file("test.conllu", format_tree(0))
    assert [len(example.input) for example in Parse.read(str(tmp_path / "train-*"), Columns()).examples] == [1, 2]
    with pytest.raises(UserError, match="mixes"):
        Parse.read(str(tmp_path), Columns())
