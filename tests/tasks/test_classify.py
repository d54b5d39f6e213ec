"""Classification, multi-label classification, pairs and letter case, without training."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from inkmae.data.collate import pack_patches
from inkmae.data.labeled.examples import Example
from inkmae.data.noise import NoiseConfig
from inkmae.data.sampler import SampleIndices
from inkmae.data.text.config import RenderConfig
from inkmae.data.text.renderer import Renderer
from inkmae.tasks import Classify, MultiLabel, Tag
from inkmae.tasks.pairs import PairWords, measure_words, split_pairs
from inkmae.tasks.windows import WindowDataset, WindowedExamples
from inkmae.util.seeds import hash_seeds

import helpers
from helpers import assert_same, make_sentences

PAIRS = [("a dog", "the quick brown fox"), ("", "█"), ("seven wizards " * 9, "中文")]


@pytest.mark.parametrize(
    ("negative", "positive", "flag"),
    [
        ("0", "1", None),
        ("-1", "1", None),
        ("False", "True", None),
        ("no", "Yes", None),
        ("0", "1", "1"),
        ("1", "0", "0"),
        ("not_equivalent", "equivalent", "equivalent"),
    ],
)
def test_binary_f1_is_that_of_the_positive_label(negative, positive, flag):
    targets = [positive, positive, positive, negative, "unseen"]
    predicted = [positive, positive, negative, negative, positive]
    task = Classify(sorted([negative, positive]), positive_label=flag)
    assert task.score(targets, predicted)["binary_f1"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("labels", [["ham", "spam"], ["1", "2"], ["equivalent", "not_equivalent"], ["0", "1", "2"]])
def test_positive_label_is_never_guessed(labels):
    assert "binary_f1" not in Classify(labels).score(labels, labels)


def test_on_imbalanced_classes_a_model_that_has_learned_beats_the_constant_one():
    targets = list("aaaaaaabbb")
    task = Classify.fit([Example("text", label) for label in targets])
    constant, learned = (task.score(targets, list(labels)) for labels in ("aaaaaaaaaa", "aaaabbbbba"))
    assert constant["accuracy"] > learned["accuracy"] and constant[task.metric] < learned[task.metric]
    assert Classify.fit([Example("text", label) for label in "abab"]).metric == "accuracy"


def test_multi_label_scores_are_those_of_scikit_learn():
    targets = [["a", "b"], ["c"], [], ["a"]]
    predicted = [["a"], ["b", "c"], [], ["a"]]
    task = Classify.fit([Example("text", labels) for labels in targets])
    matrices = np.split(MultiLabelBinarizer().fit_transform(targets + predicted), 2)
    assert isinstance(task, MultiLabel) and not task.never_empty
    assert task.score(targets, predicted) == pytest.approx(
        {
            "micro_f1": metrics.f1_score(*matrices, average="micro"),
            "f1": metrics.f1_score(*matrices, average="macro"),
            "accuracy": metrics.accuracy_score(*matrices),
        }
    )


def test_no_label_is_predicted_only_if_training_had_examples_without():
    negative_logits = [np.array([-2.0, -1.0])]
    assert MultiLabel(["a", "b"]).decode_outputs(Example(""), [], negative_logits).label == []
    assert MultiLabel(["a", "b"], never_empty=True).decode_outputs(Example(""), [], negative_logits).label == ["b"]


def test_split_pairs_equal_single_texts_and_outputs_are_batch_independent():
    model = helpers.build_model()
    task = Classify(["a", "b", "c"], pairs_apart=True)
    head = helpers.perturb_weights(task.head(model.dim))
    windows = WindowedExamples.from_examples([Example(pair) for pair in PAIRS], task, model.preprocessor, 512).windows

    def make_batch(samples):
        return pack_patches(model.preprocessor.load_patches(samples), hash_seeds(np.arange(len(samples))))

    apart = split_pairs(make_batch(PAIRS), PairWords.from_windows(windows))
    alone = make_batch([text for pair in PAIRS for text in pair])
    assert apart.patches.equal(alone.patches) and apart.coords.equal(alone.coords)
    with torch.no_grad():
        together = task.compute_outputs(model.encoder, head, make_batch(PAIRS), windows)
        for pair, window, output in zip(PAIRS, windows, together, strict=True):
            assert_same(task.compute_outputs(model.encoder, head, make_batch([pair]), [window])[0], output)


def test_multi_label_keeps_a_label_that_only_one_window_shows():
    outputs = [np.array([7.0, -7.0])] + [np.array([-7.0, 7.0])] * 4
    assert MultiLabel(["a", "b"]).decode_outputs(Example(""), [], outputs).label == ["a", "b"]


@pytest.mark.parametrize("change_case", [str.upper, str.title])
def test_case_mark_keeps_the_pixels_of_lower_case_words_and_still_shows_the_case(change_case):
    renderer = Renderer(RenderConfig(mark_case=True))
    text = "my card has not arrived"
    lower, marked = renderer.render(text).pixels, renderer.render(change_case(text)).pixels
    assert np.array_equal(marked[:, : lower.shape[1]], lower) and marked.shape[1] == lower.shape[1] + 16
    assert renderer.length(change_case(text)) == len(renderer.patches([change_case(text)]).pixels)
    assert max(map(renderer.length, renderer.split(change_case(text) * 9, 16))) <= 16
    assert measure_words(change_case(text), renderer)[:-1].tolist() == measure_words(text, renderer)[:-1].tolist()


@pytest.mark.parametrize("text", ["camelCase", "gCepSamA", "made in the US", "Paris"])
def test_case_mark_draws_mixed_case_unchanged(text):
    assert np.array_equal(Renderer(RenderConfig(mark_case=True)).render(text).pixels, Renderer().render(text).pixels)


def test_lengths_and_word_positions_follow_the_noisy_text():
    preprocessor = helpers.build_model().preprocessor
    examples = [Example(text.split(), ["X"] * len(text.split())) for text in make_sentences(20)]
    task = Tag.fit(examples)
    windowed = WindowedExamples.from_examples(examples, task, preprocessor, 512)
    windows = WindowDataset(windowed, task, preprocessor, noise=NoiseConfig(delete=0.8))
    indices = np.arange(len(windows))
    lengths = windows.count_patches(indices, hash_seeds(indices))
    batch = windows.collate([], SampleIndices(0 * indices, indices, hash_seeds(indices), lengths))
    assert batch.inputs.segments.lengths.tolist() == lengths.tolist() != windowed.lengths.tolist()
    noisy_windows = windows.get_augmented_windows(indices, hash_seeds(indices))
    assert [window.positions.sum() for window in noisy_windows] == lengths.tolist()
    assert batch.term_count == sum(len(example.target) for example in examples)
