"""The setup of fine-tuning: reading options, run identity, augmentation, overwriting and the final warnings."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image

import inkmae
from inkmae.data.images.config import SizingConfig
from inkmae.data.sampler import SampleIndices
from inkmae.data.text.config import RenderConfig
from inkmae.data.text.renderer import Renderer
from inkmae.inference.predict import compute_mean_and_std
from inkmae.tasks import Classify
from inkmae.tasks.splits import read_evaluation_examples
from inkmae.util.seeds import hash_seeds

import helpers

ROWS = [(text, "ab"[index % 2]) for index, text in enumerate(helpers.make_sentences(20))]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_model_and_dataset(model=None, **settings):
    config = inkmae.finetune_config(model=model or helpers.build_model(), **settings)
    splits = inkmae.read_splits(config)
    base_model = inkmae.load_base_model(config, splits)
    config = inkmae.resolve_task_defaults(config, splits, base_model)
    model = inkmae.build_task_model(config, splits, base_model)
    return model, inkmae.build_task_dataset(config, splits, model, base_model)


def test_making_a_config_reads_no_data_and_writes_nothing(tmp_path):
    inkmae.finetune_config()
    inkmae.finetune_config(train="missing.csv")
    assert not list(tmp_path.iterdir())


def test_model_remembers_the_label_format_but_not_the_header(tmp_path):
    rows = [(text, ["a#b", "b", "?"][index % 3]) for index, (text, _) in enumerate(ROWS)]
    train = helpers.write_csv(tmp_path / "a.csv", rows)
    flags = "--header", "false", "--label_separator", "#", "--unlabeled", "?", "--text", "1", "--label", "2"
    options = inkmae.flags("finetune", flags)
    model, dataset = build_model_and_dataset(train=train, dev=train, **options)
    assert model.labels == ["a", "b"] and len(dataset) == 14
    inkmae.save(model, "model")
    task, columns, *_ = inkmae.load("model").required_metadata
    test = helpers.write_csv(tmp_path / "b.csv", [("text", "label"), *rows[:3]])
    examples = read_evaluation_examples(task, str(test), type(columns)(remembered=columns))
    assert [example.target for example in examples] == [["a", "b"], ["b"]]


def test_image_content_identifies_the_run(tmp_path):
    for index in range(12):
        (tmp_path / "images" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), index).save(tmp_path / "images" / "ab"[index % 2] / f"{index}.png")
    before = build_model_and_dataset(train="images")[1]
    Image.new("L", (16, 16), 99).save("images/a/0.png")
    after = build_model_and_dataset(train="images")[1]
    assert before.fingerprint == after.fingerprint and before.identity["images"] != after.identity["images"]


def test_render_augmentation_is_used_or_rejected(tmp_path):
    model = inkmae.Model(helpers.build_encoder(), Renderer(RenderConfig("words", augment_sizes=[7])), SizingConfig())
    dataset = build_model_and_dataset(model, train=ROWS, noise={"delete": 0})[1]
    indices = np.arange(len(dataset))
    lengths = dataset.count_patches(indices, hash_seeds(indices))
    batch = dataset.collate([], SampleIndices(0 * indices, indices, hash_seeds(indices), lengths))
    assert batch.inputs.segments.lengths.tolist() == lengths.tolist() != dataset.examples.lengths.tolist()
    treebank = helpers.write_treebank(tmp_path / "a.conllu", helpers.make_sentences(20))
    with pytest.raises(inkmae.UserError, match="--render_augmentation false"):
        build_model_and_dataset(model, task="tag", train=treebank)
    assert build_model_and_dataset(model, task="tag", train=treebank, render_augmentation=False)[1].style_count == 1


def test_prediction_windows_are_no_longer_than_those_of_training():
    assert build_model_and_dataset("starter", train=ROWS)[0].required_metadata.max_patches == 128


def test_run_under_no_grad_survives_a_first_metric_of_nan_and_reports_the_baseline(caplog):
    scores = [math.nan]

    @dataclass
    class UndefinedAtFirst(Classify):
        name = "undefined_at_first"

        def score(self, targets, predicted):
            return {"accuracy": scores.pop() if scores else 0.5}

    with torch.no_grad():
        run = inkmae.finetune(
            model=helpers.build_model(), task=UndefinedAtFirst, train=ROWS, steps=2, metric="accuracy"
        )
    assert not scores and run.metrics["dev"]["accuracy"] == 0.5
    assert "no better than the trivial baseline" in caplog.messages[-1]


def test_regression_that_ends_worse_than_it_began_says_so(caplog):
    rows = [((text, text if index % 2 else ROWS[index - 1][0]), index % 2) for index, (text, _) in enumerate(ROWS)]
    inkmae.finetune(
        model=helpers.build_model(), task="regress", train=rows, dev=rows, steps=1, head_lr=100, metric="rmse"
    )
    assert "ended worse than it began: dev rmse" in caplog.messages[-1]


def test_overwrite_replaces_the_scratch_models_of_all_seeds(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    for dim, seeds in ((16, [1, 2]), (8, [1])):
        recipe.write_text(f"encoder: {{dim: {dim}, depth: 1, heads: 2}}")
        run = inkmae.finetune(recipe, model="scratch", train=ROWS, seeds=seeds, steps=1, overwrite=True)
    assert run.model.dim == 8 and not (run.directory / "seed-2" / "model").exists()


def test_finished_scratch_run_is_rejected_after_its_recipe_changes(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("encoder: {dim: 16, depth: 1, heads: 2}")
    inkmae.finetune(recipe, model="scratch", train=ROWS, steps=1)
    recipe.write_text("encoder: {dim: 16, depth: 2, heads: 2}")
    with pytest.raises(inkmae.UserError, match="other starting model"):
        inkmae.finetune(recipe, model="scratch", train=ROWS, steps=1)


def test_rejected_command_leaves_a_run_with_seeds_resumable():
    settings = {"model": helpers.build_model(), "train": ROWS, "seeds": [1], "steps": 1}
    expected = inkmae.finetune(**settings, optim={"lr": 0.02}).metrics
    with pytest.raises(inkmae.UserError, match=r"optim\.lr was 0\.02"):
        inkmae.finetune(**settings)
    assert inkmae.finetune(**settings, optim={"lr": 0.02}).metrics == expected


def test_nan_metric_of_one_seed_makes_the_mean_and_std_nan():
    means, stds = compute_mean_and_std([{"f1": math.nan}, {"f1": 0.5}])
    assert math.isnan(means["f1"]) and math.isnan(stds["f1"])


def test_config_path_expands_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "settings.yaml").write_text("patience: 7")
    assert inkmae.finetune_config("~/settings.yaml", train=ROWS).patience == 7


def test_run_resumes_with_column_flags_that_select_the_same_data(tmp_path):
    train = helpers.write_csv(tmp_path / "train.csv", [("text", "label"), *ROWS])
    settings = {"model": helpers.build_model(), "train": train, "steps": 1}
    assert inkmae.finetune(**settings).metrics == inkmae.finetune(**settings, text="text", label="label").metrics
