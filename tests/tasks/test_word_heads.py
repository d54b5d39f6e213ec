"""The heads of taggers and parsers, and sentence augmentation."""

import pickle

import numpy as np
import pytest

from inkmae.data.collate import pack_nonempty_samples
from inkmae.data.labeled.examples import Example
from inkmae.data.labeled.sentences import Tree
from inkmae.data.labeled.tag_schemes import extract_entities
from inkmae.tasks import Parse, Tag
from inkmae.util.seeds import hash_seeds

import helpers
from helpers import assert_same

SENTENCES = [["Anna", "Maria", "visited", "Paris"], ["Go"], ["Robert", "left", "Upper", "East", "Side"]]
TAGS = [["B-PER", "I-PER", "O", "B-LOC"], ["O"], ["B-PER", "O", "B-LOC", "I-LOC", "I-LOC"]]
TREES = [Tree([(n, "dep" if n else "root") for n in range(len(tags))], tags) for tags in TAGS]


def build_task(task_type, targets):
    model = helpers.build_model()
    examples = list(map(Example, SENTENCES, targets))
    task = task_type.fit(examples)
    return (
        model,
        task,
        [window for example in examples for window in task.build_windows(example, model.preprocessor, 64)],
    )


@pytest.mark.parametrize(("task_type", "targets"), [(Tag, TAGS), (Parse, TREES)])
def test_sentence_loss_depends_on_its_seed_and_not_on_the_batch(task_type, targets):
    model, task, windows = build_task(task_type, targets)
    head = task.head(model.encoder.config.dim).train()

    def compute_loss(indices, seed=0):
        selected = [windows[index] for index in indices]
        batch, _ = pack_nonempty_samples(
            model.preprocessor.load_patches([window.input for window in selected]), hash_seeds(seed, indices)
        )
        return task.compute_loss(model.encoder, head, batch, task.collate_targets(selected)[0])

    batch_loss = compute_loss([0, 1, 2])
    assert_same(batch_loss, compute_loss([2]) + compute_loss([1]) + compute_loss([0]), 1e-4)
    assert batch_loss != compute_loss([0, 1, 2], seed=1)
    batch_loss.backward()
    assert all(weight.grad is not None for weight in head.parameters())
    head.eval()
    assert compute_loss([0, 1, 2]) == compute_loss([0, 1, 2], seed=1)


def test_augmentation_preserves_entity_types_suffixes_and_patch_counts():
    model, task, windows = build_task(Tag, TAGS)
    augment = pickle.loads(pickle.dumps(task.build_augmenter(windows, model.preprocessor)))
    augmented = [augment(windows[0], seed) for seed in range(100)]
    assert [window.input for window in augmented] == [augment(windows[0], seed).input for seed in range(100)]
    assert windows[0].input == SENTENCES[0] and len({tuple(window.input) for window in augmented}) > 10
    assert {len(window.input) for window in augmented} == {3, 4, 5, 6}
    for words, target, lengths, _ in augmented:
        tags = [task.labels[index] for index in target[:, 0]]
        assert [entity_type for entity_type, *_ in extract_entities(tags)] == ["PER", "LOC"] and words[
            tags.index("O")
        ].endswith("ed")
        assert np.array_equal(lengths, [model.preprocessor.renderer.length(word) for word in words])


def test_heads_are_relative_to_the_window_and_outside_heads_are_ignored():
    task = Parse(["dep", "root"])
    arcs = [(2, "dep"), (4, "dep"), (2, "dep"), (0, "root"), (4, "dep")]
    assert task.encode_labels(arcs, slice(2, 5)).tolist() == [[-100, -100], [0, 1], [2, 0]]


@pytest.mark.parametrize(("task_type", "targets"), [(Tag, TAGS), (Parse, TREES)])
def test_default_fields_equal_those_of_a_fitted_task(task_type, targets):
    fitted = task_type.fit(list(map(Example, SENTENCES, targets)))
    assert (
        (task_type([]).context_layers, task_type([]).compounds) == (fitted.context_layers, fitted.compounds) == (2, [])
    )


def test_task_without_context_layers_or_compounds_uses_a_linear_head_and_whitespace():
    assert list(Tag(["O", "X"], context_layers=0).head(8).state_dict()) == ["weight", "bias"]
    assert Tag(["O", "X"], compounds=None).convert_input("Go, now") == ["Go,", "now"]
