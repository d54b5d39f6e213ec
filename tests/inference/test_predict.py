import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image

import inkmae
from inkmae.data.inputs import get_input_kind
from inkmae.data.io import Table, write_table
from inkmae.data.labeled.examples import Example, Prediction
from inkmae.data.labeled.sources import Columns
from inkmae.data.labeled.squad import Answer
from inkmae.inference.model import Model, TaskMetadata
from inkmae.tasks import Classify, find_task

import helpers

TEXTS = ["good film here", "", "a bad film", "an awful, awful film"]


def build_model(task, text=("text",), input_kind="single texts", seed=0):
    base = helpers.build_model()
    torch.manual_seed(seed)
    metadata = TaskMetadata(task, Columns(list(text), "label"), 512, input_kind)
    return Model(base.encoder, base.preprocessor.renderer, base.preprocessor.images.sizing, metadata).eval()


@pytest.fixture(scope="module")
def predictor():
    return inkmae.Predictor(build_model(Classify(["+", "-"])))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl.gz", ".parquet"])
def test_row_i_gets_prediction_i_and_reads_back(tmp_path, monkeypatch, predictor, suffix):
    monkeypatch.setattr("inkmae.inference.predict.CHUNK_ROWS", 3)
    write_table(tmp_path / f"in{suffix}", {"text": TEXTS})
    output = predictor.label_file(tmp_path / f"in{suffix}", tmp_path / f"out{suffix}")
    alone = [predictor([text])[0] for text in TEXTS]
    assert Table(output).read_column("prediction") == [label for label, _ in alone]
    assert list(map(float, Table(output).read_column("confidence"))) == pytest.approx(
        [confidence for _, confidence in alone], abs=1e-5
    )
    assert predictor.evaluate(output, label="prediction")["accuracy"] == 1


def test_label_file_replaces_only_its_own_output_for_the_same_input(tmp_path, monkeypatch, predictor):
    monkeypatch.chdir(tmp_path)
    for name in ["reviews.2024.csv", "reviews.2025.csv", "other/reviews.2025.csv", "notes.csv"]:
        write_table(name, {"text": TEXTS})
    outputs = [predictor.label_file(f"reviews.{year}.csv").name for year in (2024, 2025, 2025)]
    assert outputs == [f"reviews.{year}.predicted.csv" for year in (2024, 2025, 2025)]
    for output in [None, "notes.csv", "other/reviews.2025.csv"]:
        with pytest.raises(inkmae.UserError, match="another --output"):
            predictor.label_file("other/reviews.2025.csv", output)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_label_file_streams_its_input(tmp_path, monkeypatch, predictor, suffix):
    monkeypatch.setattr("inkmae.inference.predict.CHUNK_ROWS", 50)
    monkeypatch.setattr("inkmae.data.io.delimited.SAMPLE_LINES", 50)
    monkeypatch.setattr("inkmae.inference.predict.predict_examples", lambda _, rows: [Prediction("+", 1.0)] * len(rows))
    write_table(tmp_path / f"in{suffix}", {"text": [f"{row} {'x' * 2000}" for row in range(5000)]})
    tracemalloc.start()
    predictor.label_file(tmp_path / f"in{suffix}", tmp_path / f"out{suffix}")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000 * 2000 / 2


def test_a_data_frame_has_a_result_for_each_row(predictor):
    frame = pytest.importorskip("pandas").DataFrame({"id": range(4), "text": TEXTS, "note": TEXTS[::-1]})
    assert inkmae.predict(predictor.model, frame) == predictor(TEXTS)
    assert predictor(frame, text="note") == predictor(TEXTS[::-1])
    assert predictor(frame[:0]) == []
    assert torch.equal(predictor.model.embed(frame), predictor.model.embed(TEXTS))
    with pytest.raises(inkmae.UserError, match="no list of inputs"):
        predictor.model.embed({"text": TEXTS})


def test_embed_covers_a_row_beyond_the_patch_limit(tmp_path, monkeypatch, predictor):
    monkeypatch.setattr("inkmae.inference.batching.MAX_PATCHES", 600)
    inkmae.save(predictor.model, tmp_path / "model")
    texts = [*TEXTS[:2], "word " * 400, *TEXTS[2:]]
    write_table(tmp_path / "in.csv", {"text": texts})
    files = "--input", tmp_path / "in.csv", "--output", tmp_path / "v.npy"
    helpers.run_command("embed", "--model", tmp_path / "model", *files)
    vectors = torch.tensor(np.load(tmp_path / "v.npy"))
    helpers.assert_same(vectors, torch.cat([predictor.model.embed([text]) for text in texts]))


def test_embed_logs_an_oversized_image_and_keeps_the_other_rows(tmp_path, monkeypatch, predictor, caplog):
    monkeypatch.setattr("inkmae.inference.batching.MAX_PATCHES", 3)
    inkmae.save(predictor.model, tmp_path / "model")
    (tmp_path / "images").mkdir()
    paths = [tmp_path / "images" / f"{name}.png" for name in "abc"]
    for path, image in zip(paths, helpers.make_images([(16, 32), (32, 32), (16, 16)], 3), strict=True):
        Image.fromarray(image).save(path)
    files = "--input", tmp_path / "images", "--output", tmp_path / "v.npy"
    helpers.run_command("embed", "--model", tmp_path / "model", *files)
    vectors = np.load(tmp_path / "v.npy")
    assert np.isnan(vectors[1]).all()
    helpers.assert_same(torch.tensor(vectors[::2]), predictor.model.embed(paths[::2]))
    assert "row 2 (images/b.png)" in caplog.text


TASK_EXAMPLES = {
    "classify": [Example("a text", "a"), Example("more", "b")],
    "classify pairs": [Example(("a", "text"), "a"), Example(("one", "more"), "b")],
    "classify multilabel": [Example("a text", ["a"]), Example("more", ["a", "b"])],
    "regress": [Example("a text", 1.0), Example("more", 2.0)],
    "transcribe": [Example("a text", "a text")],
    "tag": [Example(["a", "text"], ["DET", "NOUN"])],
    "parse": [Example(["a", "text"], [(2, "det"), (0, "root")])],
    "qa": [Example(("Who?", "The fox."), [Answer("fox", 4)])],
}


@pytest.mark.parametrize("name", TASK_EXAMPLES)
def test_a_blank_input_keeps_its_row_and_gets_no_label(name):
    examples = TASK_EXAMPLES[name]
    task = find_task(name.split()[0]).fit(examples)
    predictor = inkmae.Predictor(build_model(task, input_kind=get_input_kind(examples[0].input)))
    blanks = ["", " \t\n", "\u200b", "\ufeff\xa0", None, float("nan"), pd.NA, ("", ""), (None, " "), []]
    *empty, last = predictor([*blanks, examples[0].input])
    assert list(map(repr, empty)) == [repr(task.get_empty_prediction())] * len(blanks)
    assert [last] == predictor([examples[0].input])
    if isinstance(examples[0].input, tuple):
        assert predictor([("", "The fox."), ("Who?", None)]) == [task.get_empty_prediction()] * 2


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_blank_row_of_a_file_gets_no_label(tmp_path, predictor, suffix):
    write_table(tmp_path / f"in{suffix}", {"id": list("1234"), "text": ["", "a film", " ", "\u200b"]})
    output = predictor.label_file(tmp_path / f"in{suffix}", tmp_path / f"out{suffix}")
    assert Table(output).read_column("prediction") == ["", predictor(["a film"])[0].label, "", ""]


def test_a_tagger_does_not_label_an_invisible_line_of_a_file(tmp_path):
    predictor = inkmae.Predictor(build_model(find_task("tag").fit(TASK_EXAMPLES["tag"])))
    (tmp_path / "in.txt").write_text("A fox jumps over it.\n\u200b\nA dog is quite lazy.\n", encoding="utf-8")
    lines = predictor.label_file(tmp_path / "in.txt", tmp_path / "out.conllu").read_text(encoding="utf-8").splitlines()
    words = [line.split("\t")[1] for line in lines if "\t" in line]
    assert " ".join(words) == "A fox jumps over it . A dog is quite lazy ."


def test_the_predictor_and_the_card_name_the_order_of_a_pair(tmp_path):
    inkmae.save(build_model(Classify(["a", "b"]), ["premise", "hypothesis"], "pairs of texts"), tmp_path)
    predictor = inkmae.Predictor(tmp_path)
    assert predictor.input_columns == ("premise", "hypothesis") and "('premise', 'hypothesis')" in repr(predictor)
    assert '["premise", "hypothesis"]' in ModelCard.load(tmp_path / "README.md").text
    with pytest.raises(inkmae.UserError, match=r"order of a pair is \(premise, hypothesis\)"):
        predictor(["one text"])


def test_the_card_of_an_image_classifier_has_scores_and_no_pipeline(tmp_path):
    inkmae.save(build_model(Classify(["a", "b"]), [], "images"), tmp_path, {"dev": {"n": 8, "<a|b>": np.float64(0.5)}})
    card = ModelCard.load(tmp_path / "README.md")
    assert "image-classification" not in card.content
    assert [(result.metric_type, result.metric_value) for result in card.data.eval_results] == [("<a|b>", 0.5)]
    assert "| dev | n | 8 |\n| dev | &#60;a&#124;b&#62; | 0.5000 |" in card.text


def test_evaluate_reports_mean_and_std_of_seeds_under_noise(tmp_path, capsys):
    texts = helpers.make_sentences(30)
    models = [build_model(Classify(["a", "b"]), seed=seed) for seed in range(3)]
    for seed, model in enumerate(models):
        inkmae.save(model, tmp_path / f"seed-{seed}" / "model")
    targets = np.array(list("aab" * 10))
    write_table(tmp_path / "t.csv", {"text": texts, "label": targets})
    helpers.run_command(
        "evaluate", "--model", tmp_path, "--test", tmp_path / "t.csv", "--noise", "upper", "--device", "cpu"
    )
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    assert [line["noise"] for line in lines] == [None, "upper"]
    for line, inputs in zip(lines, [texts, [text.upper() for text in texts]], strict=True):
        scores = [np.mean(targets == [label for label, _ in inkmae.predict(model, inputs)]) for model in models]
        assert (line["accuracy"], line["std"]["accuracy"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
