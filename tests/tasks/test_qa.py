"""Question answering: readers, answer boundaries, and metrics."""

import json
import random
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import regex
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.text import squad

from inkmae.data.collate import pack_nonempty_samples
from inkmae.data.inputs import Preprocessor
from inkmae.data.io import write_table
from inkmae.data.labeled.examples import Columns, Example, Prediction
from inkmae.data.labeled.squad import Answer
from inkmae.data.text.config import LayoutName, RenderConfig
from inkmae.data.text.renderer import Renderer
from inkmae.tasks import QuestionAnswering
from inkmae.util.errors import UserError
from inkmae.util.seeds import hash_seeds

import helpers

PASSAGES = [
    "고양이가 우유를 마셨다. 1839년 바그너는 괴테의 《파우스트》을 처음 읽고",
    "猫はバターをなめた。コーヒーは2杯、「東京タワー」で飲んだ。",
    "黑豹队的防守只丢了 308分，在联赛中排名第六（NFL）。",
    "وبالإضافة إلى ذلك، لم يتخلَّ الدفاع (Panthers) سوى عن 308 نقاط والكتاب.",
    'Its "illicit" little-known Europeans paid $1,100.5 (41%) in the U.S., didn\'t they?',
]
PREPROCESSORS = {layout: Preprocessor(Renderer(RenderConfig(layout)), None) for layout in get_args(LayoutName)}


def predict_with_oracle_logits(task, example, preprocessor, limit):
    windows = task.build_windows(example, preprocessor, limit)
    spans = []
    for window in windows:
        length = preprocessor.count_patches(window.input)
        assert length <= limit
        scores = np.full((length * task.slots, 2), -30.0)
        scores[window.target, [0, 1]] = 0
        spans.append(task.find_best_span(window, scores))
    return task.decode_outputs(example, windows, spans).label


@pytest.mark.parametrize("layout", PREPROCESSORS)
@given(passage=st.sampled_from(PASSAGES), seed=st.integers(0, 10**6), limit=st.sampled_from([32, 512]))
def test_any_grapheme_span_can_be_predicted(layout, passage, seed, limit):
    generator = random.Random(seed)
    graphemes = list(regex.finditer(r"(?!\s)\X", passage))
    first = generator.randrange(len(graphemes))
    start, stop = graphemes[first].start(), generator.choice(graphemes[first : first + 5]).end()
    example = Example(("?", passage), [Answer(passage[start:stop], start)])
    task = QuestionAnswering.fit([example])
    assert predict_with_oracle_logits(task, example, PREPROCESSORS[layout], limit) == passage[start:stop]


@pytest.mark.parametrize("language", ["en", "ar", "zh"])
def test_oracle_logits_reproduce_xquad_answers(shared, language):
    examples = QuestionAnswering.read(str(shared / f"qa/xquad/xquad.{language}.json"), Columns()).examples[::30]
    task = QuestionAnswering.fit(examples)
    predicted = [predict_with_oracle_logits(task, example, PREPROCESSORS["monospace"], 256) for example in examples]
    assert predicted == [example.target[0].text for example in examples]


def test_default_fields_equal_those_of_a_fitted_task():
    fitted = QuestionAnswering.fit([Example(("?", "a"), [Answer("a", 0)])])
    assert QuestionAnswering() == fitted == QuestionAnswering(slots=16, longest_answer=128)


def test_head_with_one_slot_predicts_whole_words():
    example = Example(("?", PASSAGES[0]), [Answer("우유", 5)])
    assert QuestionAnswering(slots=1).head(8).out_features == 2
    assert predict_with_oracle_logits(QuestionAnswering(slots=1), example, PREPROCESSORS["monospace"], 512) == "우유를"


def test_loss_and_decoding_use_the_same_slots():
    torch.manual_seed(0)
    model = helpers.build_model()
    passage = "unbelievable 우유를"
    examples = [
        Example(("a?", passage), [Answer("believ", 2)]),
        Example(("and what was drunk?", passage), [Answer("우유", 13)]),
        Example(("who?", "nobody is here"), []),
    ]
    task = QuestionAnswering.fit(examples)
    windows = [window for example in examples for window in task.build_windows(example, model.preprocessor, 64)]
    batch, _ = pack_nonempty_samples(
        model.preprocessor.load_patches([window.input for window in windows]), hash_seeds([0, 1, 2])
    )
    head = task.head(model.encoder.config.dim)
    optimizer = torch.optim.Adam([*head.parameters(), *model.encoder.parameters()], 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        task.compute_loss(model.encoder, head, batch, task.collate_targets(windows)[0]).backward()
        optimizer.step()
    with torch.no_grad():
        spans = task.compute_outputs(model.encoder, head, batch, windows)
    predicted = [task.decode_outputs(example, [], [span]).label for example, span in zip(examples, spans, strict=True)]
    assert predicted == ["believ", "우유", ""]


def test_model_abstains_only_if_no_window_has_the_answer():
    passage = "x " * 100 + "fox " + "y " * 100
    examples = [Example(("?", passage), [Answer("fox", 200)]), Example(("?", passage), [])]
    task = QuestionAnswering.fit(examples)
    assert [predict_with_oracle_logits(task, example, PREPROCESSORS["words"], 32) for example in examples] == [
        "fox",
        "",
    ]


def test_metrics_match_torchmetrics_squad(shared):
    examples = QuestionAnswering.read(str(shared / "qa/xquad/xquad.en.json"), Columns()).examples
    generator = random.Random(0)
    targets = [example.target for example in examples]
    predicted = [
        passage[max(0, start - generator.choice([0, 0, 4, 20])) : start + len(text) + generator.choice([0, 1, 9])]
        for (_, passage), ((text, start),), _ in examples
    ]
    expected = squad(
        [{"id": str(n), "prediction_text": text} for n, text in enumerate(predicted)],
        [{"id": str(n), "answers": {"text": [answers[0].text]}} for n, answers in enumerate(targets)],
    )
    scores = QuestionAnswering().score(targets, predicted)
    assert scores == pytest.approx({name: value.item() / 100 for name, value in expected.items()}, abs=1e-4)


def test_unanswerable_questions_are_scored_as_in_squad_2():
    targets = [[Answer("the red fox", 0)], [Answer("dog", 0)], [], [], []]
    assert QuestionAnswering().score(targets, ["fox", "", "", "fox", "the"]) == pytest.approx(
        {
            "exact_match": 2 / 5,
            "f1": (2 / 3 + 2) / 5,
            "has_answer_exact_match": 0,
            "has_answer_f1": 1 / 3,
            "no_answer_exact_match": 2 / 3,
            "no_answer_f1": 2 / 3,
        }
    )


def write_json(path, passage, *questions):
    entries = [{"id": str(number), "question": "who?"} | question for number, question in enumerate(questions)]
    path.write_text(json.dumps({"data": [{"paragraphs": [{"context": passage, "qas": entries}]}]}), encoding="utf-8")
    return str(path)


def build_answer(text, start):
    return {"answers": [{"text": text, "answer_start": start}]}


@pytest.mark.parametrize("name", ["a.json", "flat.json", "a.jsonl", "a.parquet", "a.csv"])
def test_all_squad_2_formats_yield_the_same_examples(tmp_path, name):
    path = tmp_path / name
    rows = [
        {"question": "who?", "context": "a cat, a cat", "answers": {"text": texts, "answer_start": starts}}
        for texts, starts in ((["cat"], [9]), ([], []))
    ]
    if name == "a.json":
        unanswerable = {"answers": [], "is_impossible": True, "plausible_answers": build_answer("cat", 2)["answers"]}
        write_json(path, "a cat, a cat", build_answer("cat", 9), unanswerable)
    elif name == "flat.json":
        path.write_text(json.dumps({"data": rows}, indent=1), encoding="utf-8")
    elif name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        write_table(path, {name: [row[name] for row in rows] for name in rows[0]})
    examples = QuestionAnswering.read(str(path), Columns()).examples
    assert [example[:2] for example in examples] == [
        (("who?", "a cat, a cat"), target) for target in ([("cat", 9)], [])
    ]


def test_byte_offsets_are_converted_and_counted(tmp_path, caplog):
    path = write_json(
        tmp_path / "a.json",
        "Вчера тут спал кот, а потом пришёл кот.",
        build_answer("кот", 27),
        build_answer(" кот", 34),
    )
    assert [example.target for example in QuestionAnswering.read(path, Columns()).examples] == [
        [("кот", 15)],
        [("кот", 35)],
    ]
    assert "1 question(s) have an answer that is not at its answer_start" in caplog.text


def test_invalid_answers_raise_or_are_skipped_and_counted(tmp_path, caplog):
    path = write_json(
        tmp_path / "a.json", "a cat", build_answer("dog", 2), build_answer("cat", 2), build_answer("cat", "x"), {}
    )
    with pytest.raises(UserError, match=r"question 0 has the answer 'dog'.*--skip_errors true"):
        QuestionAnswering.read(path, Columns())
    assert len(QuestionAnswering.read(path, Columns(skip_errors=True)).examples) == 1
    assert "Skipped 2 " in caplog.text and "left out 1 " in caplog.text


def write_answers(path, *answers):
    write_table(path, {"question": ["who?"] * len(answers), "context": ["a cat"] * len(answers), "answers": answers})
    return str(path)


@pytest.mark.parametrize(
    ("name", "blank"), [("a.csv", ""), ("a.tsv", " "), ("a.jsonl", None), ("a.parquet", None), ("a.jsonl", [""])]
)
def test_blank_answer_is_unanswerable_unless_declared_unlabeled(tmp_path, caplog, name, blank):
    path = write_answers(tmp_path / name, "cat", blank, blank)
    assert [example.target for example in QuestionAnswering.read(path, Columns()).examples] == [[("cat", 2)], [], []]
    assert ("2 question(s) with a blank answer" in caplog.text) == (blank != [""])
    assert len(QuestionAnswering.read(path, Columns(unlabeled=[""])).examples) == 1
    assert "left out 2 of 3" in caplog.text


def test_file_with_only_blank_answers_is_rejected(tmp_path):
    with pytest.raises(UserError, match="has no labels"):
        QuestionAnswering.read(write_answers(tmp_path / "a.csv", "", ""), Columns())


def test_placeholder_answer_is_an_error_unless_declared_unlabeled(tmp_path):
    path = write_answers(tmp_path / "a.csv", "cat", "N/A")
    with pytest.raises(UserError, match="not in its passage"):
        QuestionAnswering.read(path, Columns())
    assert len(QuestionAnswering.read(path, Columns(unlabeled=["N/A"])).examples) == 1


def test_empty_question_or_passage_is_left_out_and_counted(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("question,context,answers\nwho?,a cat,cat\n,a cat,cat\nwho?, ,\n", encoding="utf-8")
    assert len(QuestionAnswering.read(str(tmp_path / "a.csv"), Columns()).examples) == 1
    assert "left out 2 of 3" in caplog.text


def test_withheld_answers_are_not_scored(tmp_path):
    with pytest.raises(UserError, match="has no labels"):
        QuestionAnswering.read(write_json(tmp_path / "a.json", "a cat", {"answers": []}), Columns())


def test_lone_surrogate_is_preserved_in_the_output(tmp_path):
    file = QuestionAnswering.read(write_json(tmp_path / "a.json", "cut \ud83d here", {}), Columns(), labeled=False)
    assert [example.input for example in file.examples] == [("who?", "cut \ufffd here")]
    file.write(tmp_path / "b.json", [Prediction("here", 0.5)])
    (paragraph,) = json.loads((tmp_path / "b.json").read_bytes())["data"][0]["paragraphs"]
    assert paragraph["context"] == "cut \ud83d here" and paragraph["qas"][0]["prediction"] == "here"


@pytest.mark.parametrize(
    "content", ["[" * 200_000, '{"data":' * 100_000, '{"data": 1}', "[1]", "{", "9" * 5000], ids=range(6)
)
def test_invalid_json_raises_a_one_line_error(tmp_path, content):
    (tmp_path / "a.json").write_text(content, encoding="utf-8")
    with pytest.raises(UserError, match=r"^[^\n]{10,400}$"):
        QuestionAnswering.read(str(tmp_path / "a.json"), Columns())
