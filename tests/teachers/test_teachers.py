import pickle
import shutil
import string

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import inkmae
from inkmae import UserError
from inkmae.data.text.layouts import LAYOUTS
from inkmae.teachers.alignment import DistillationCollator
from inkmae.teachers.text_encoder import QuantizedPCA, TeacherCheckpoint, TextEncoder, Tokenizer
from inkmae.training.pretraining.setup import open_teachers, open_word_sources

import helpers
from helpers import MICRO_CONFIG, assert_same, load_last_weights, make_sentences, read_log, write_corpus

TEXTS = [
    "The  quick (brown) fox, 1984!",
    "مرحبا بالعالم يا صديقي",
    "שלום abc עולם",
    "我们在北京。今天 ok",
    "한국어 문장입니다",
]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A random BERT whose tokens are a few words, and otherwise single characters."""
    directory = tmp_path_factory.mktemp("teacher")
    letters = sorted({*string.ascii_letters, *"".join(TEXTS).replace(" ", ""), "'"})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "quick", "fox", *letters, *(f"##{c}" for c in letters)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, model_max_length=24).save_pretrained(directory)
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(tokens), hidden_size=16, num_hidden_layers=3, num_attention_heads=2, intermediate_size=16
    )
    transformers.BertModel(config).save_pretrained(directory)
    return str(directory)


def collate_first_batch(tmp_path, data, **settings):
    config = inkmae.pretrain_config(MICRO_CONFIG, data=data, output=tmp_path, batch_patches=400, **settings)
    sources = inkmae.open_sources(config)
    teachers = open_teachers(config, sources)
    collator = pickle.loads(pickle.dumps(DistillationCollator(inkmae.MaskingCollator(config.mask), teachers)))
    sampler = inkmae.PackedLoader(sources, collator, config).sampler
    draw, _ = next(sampler.iter_steps([0] * len(sources), 400))
    draw = draw.take(draw.source_indices.argsort(kind="stable"))
    return collator.collate(sampler.sources, draw), draw, sampler.sources, teachers


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_patch_gets_the_features_of_the_token_with_its_first_character(teacher, tmp_path, layout):
    settings = {"teacher": {"model": teacher, "layer": 2}, "render.layout": layout, "corpus.held_out": 0}
    batch, draw, (corpus,), (features,) = collate_first_batch(tmp_path, [TEXTS], **settings)
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(teacher),
        transformers.AutoModel.from_pretrained(teacher),
    )
    expected = []
    for text in corpus.read_texts(draw.indices):
        tokens = tokenizer(text, return_tensors="pt")
        hidden = model(**tokens, output_hidden_states=True).hidden_states[2][0].detach()
        for first, stop in inkmae.render(text, layout=layout).patch_chars.tolist():
            character = first if stop > first else first - 1  # a blank patch goes with what it follows
            expected.append(features.pca(hidden[tokens.char_to_token(character)]))
    patches, vectors = batch.aligned["teacher"]
    assert patches.tolist() == list(range(len(batch.visible_index)))
    assert (vectors.int() - torch.stack(expected)[batch.visible_index].int()).abs().max() <= 1


@pytest.mark.parametrize("layout", ["monospace", "continuous"])
@pytest.mark.parametrize("noise", [{}, {"upper": 0.5, "delete": 0.5}])
def test_a_patch_gets_its_words_vector_under_noise_and_beside_images(teacher, tmp_path, layout, noise):
    images = [Image.fromarray(image) for image in helpers.make_images([(20, 40)] * 4, 3)]
    data = [images, ["Fox fox", "wizards Wizards", "жук"]]
    settings = {"words": {"model": teacher}, "noise": noise, "render.layout": layout, "corpus.held_out": 0}
    batch, draw, _, (words,) = collate_first_batch(tmp_path, data, **settings)
    assert set(words.vocabulary) == {"fox", "wizards"}  # the teacher cannot read the third
    patches, vectors = batch.aligned["words"]
    samples = batch.visible.sample_indices.repeat(batch.visible.segments.lengths)
    names = [
        source and data[1][index].split()[0].lower()
        for source, index in zip(draw.source_indices, draw.indices, strict=True)
    ]
    assert patches.tolist() == [patch for patch, sample in enumerate(samples) if names[sample] in words.vocabulary]
    assert (vectors.numpy() == words.vectors[[words.vocabulary[names[sample]] for sample in samples[patches]]]).all()


def test_a_text_longer_than_the_teachers_limit_is_covered_completely(teacher):
    checkpoint = TeacherCheckpoint.from_name(teacher)
    tokens = Tokenizer(checkpoint)(["a", "x " * 100])
    assert tokens.spans[tokens.text_indices == 1, 0].tolist() == list(range(0, 200, 2))
    assert len(TextEncoder(checkpoint, 1)(tokens.sequences)) == sum(map(len, tokens.sequences))


def test_an_encoder_decoder_teacher_uses_its_encoder(tmp_path):
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    expected = [model.encoder(torch.tensor([ids])).last_hidden_state[0].detach() for ids in ([3, 4, 1], [5, 1])]
    checkpoint = TeacherCheckpoint.from_name(str(tmp_path))
    assert_same(TextEncoder(checkpoint)([[3, 4, 1], [5, 1]]), torch.cat(expected))
    assert len(TextEncoder(checkpoint, 1).model.block) == 1


def test_a_vision_model_is_rejected_as_a_teacher(tmp_path):
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="is not a text model"):
        TextEncoder(TeacherCheckpoint.from_name(str(tmp_path)))


def test_identity_and_targets_follow_the_content_of_a_local_teacher(teacher, tmp_path):
    def collate_with(directory):
        settings = {"teacher": {"model": str(directory)}, "words": {"model": str(directory)}, "corpus.held_out": 0}
        batch, _, _, teachers = collate_first_batch(tmp_path / "run", [make_sentences(9)], **settings)
        return DistillationCollator(None, teachers).identity, {name: t.vectors for name, t in batch.aligned.items()}

    copy = shutil.copytree(teacher, tmp_path / "copy")
    identity, targets = collate_with(copy)
    assert TeacherCheckpoint.from_name(teacher).revision == identity["teacher"] == identity["words"]
    helpers.perturb_weights(transformers.AutoModel.from_pretrained(teacher)).save_pretrained(copy)
    new_identity, new_targets = collate_with(copy)
    for name in ("teacher", "words"):
        assert new_identity[name] != identity[name] and not torch.equal(new_targets[name], targets[name])


def test_a_hub_teacher_is_pinned_to_its_current_commit(teacher, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--teacher"
    (repository / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        shutil.copytree(teacher, repository / "snapshots" / commit)
        (repository / "refs" / "main").write_text(commit)
        assert TeacherCheckpoint.from_name("owner/teacher").revision == commit


def test_a_pickled_teacher_holds_neither_stored_features_nor_the_model(teacher, tmp_path):
    _, _, _, (features,) = collate_first_batch(tmp_path, [make_sentences(200)], teacher={"model": teacher})
    stored_bytes = sum(store.memory_maps[1].nbytes for store in features.stores.values())
    assert len(pickle.dumps(features)) < 5000 < stored_bytes


def test_a_teacher_is_rejected_together_with_a_transform():
    collator = inkmae.MaskingCollator(transform=lambda sample: sample)
    assert DistillationCollator(collator, []).identity == {}
    with pytest.raises(UserError, match="either a transform or a teacher"):
        DistillationCollator(collator, [object()])


def test_quantized_pca_preserves_distances():
    torch.manual_seed(0)
    features = torch.randn(2000, 4) @ torch.randn(4, 12)
    features /= features.std(0)
    pca = QuantizedPCA.from_features(features, 4)
    targets = pca(features) * pca.scale
    assert targets.var(0).mean() == pytest.approx(1, abs=0.01)
    assert_same(torch.pdist(targets[:50]) * 3**0.5, torch.pdist(features[:50]), 0.1)


def test_single_words_are_the_configured_fraction_of_the_patches(teacher, tmp_path):
    config = inkmae.pretrain_config(MICRO_CONFIG, data=[make_sentences(60)], output=tmp_path, words={"model": teacher})
    sources = inkmae.open_sources(config)
    sources += open_word_sources(config, sources, open_teachers(config, sources))
    draw, _ = next(inkmae.PackedLoader(sources, None, config).sampler.iter_steps([0, 0], 20_000))
    assert draw.lengths[draw.source_indices == 1].sum() / 20_000 == pytest.approx(0.3, abs=0.02)
    assert {"fox", "Fox", "FOX"} <= set(sources[1].train.read_texts(np.arange(len(sources[1].train))))


@pytest.fixture(scope="module")
def distilled_run(teacher, tmp_path_factory):
    directory = tmp_path_factory.mktemp("distilled_run")
    helpers.run_command(
        "prepare",
        "--config",
        MICRO_CONFIG,
        "--data",
        write_corpus(directory / "a.txt"),
        "--output",
        directory / "corpus",
    )
    flags = "--teacher.model", teacher, "--teacher.layer", 2, "--words.model", teacher, "--optim.lr", 0.01
    command = (
        "pretrain",
        "--config",
        MICRO_CONFIG,
        "--data",
        directory / "corpus",
        "--steps",
        20,
        "--save_every",
        10,
        *flags,
    )
    helpers.run_command(*command, "--output", directory / "run")
    return command, directory


def test_a_distilled_run_learns_and_loads_in_stock_timm(distilled_run):
    run = distilled_run[1] / "run"
    lines = read_log(run)
    for name in ("teacher", "words"):
        assert lines[-1][f"loss/{name}"] < 0.9 * lines[0][f"loss/{name}"] and lines[-1][f"held_out/{name}"] > 0
    ours, stock = inkmae.load(run), timm.create_model(f"local-dir:{run / 'model'}", pretrained=True).eval()
    assert_same(stock(ours.preprocess("a word")[None]).detach(), ours.embed(["a word"]))
    assert ours.distilled


def test_a_distilled_run_can_initialize_another(distilled_run, tmp_path):
    run = inkmae.pretrain(
        MICRO_CONFIG, data=[distilled_run[1] / "corpus"], init=distilled_run[1] / "run", steps=1, output=tmp_path
    )
    assert read_log(run.directory)[0]["held_out_loss"] == pytest.approx(
        read_log(distilled_run[1] / "run")[-1]["held_out_loss"]
    )


def test_a_distilled_run_resumes_exactly_with_truncated_feature_files(distilled_run, tmp_path):
    command, directory = distilled_run
    shutil.copytree(directory / "run", tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints" / "step-00000020")
    for file in (directory / "corpus").glob("teacher-*.rows.bin"):
        file.write_bytes(file.read_bytes()[:-100])
    helpers.run_command(*command, "--output", tmp_path)
    assert_same(load_last_weights(tmp_path), load_last_weights(directory / "run"), 0)


def test_an_online_teacher_has_the_same_losses_and_stays_out_of_checkpoints(distilled_run, tmp_path):
    command, directory = distilled_run
    helpers.run_command(*command, "--output", tmp_path, "--teacher.store", "false")
    online, stored = ([line["loss/teacher"] for line in read_log(run)] for run in (tmp_path, directory / "run"))
    assert online == pytest.approx(stored, rel=1e-3)
    assert load_last_weights(tmp_path).keys() == load_last_weights(directory / "run").keys()


def test_two_processes_match_the_weights_of_one(distilled_run, tmp_path):
    from launching import run_ranks

    command, directory = distilled_run
    run_ranks(2, *command, "--output", tmp_path, "--workers", 1)
    assert_same(load_last_weights(tmp_path), load_last_weights(directory / "run"), 1e-3)


def test_without_the_pixel_loss_there_is_no_decoder_to_train(distilled_run, tmp_path):
    helpers.run_command(*distilled_run[0], "--output", tmp_path, "--pixel_weight", 0, "--steps", 2)
    assert "loss/pixels" not in read_log(tmp_path)[-1]
    assert not any(name.startswith("decoder") for name in load_last_weights(tmp_path))
    with pytest.raises(UserError, match="no decoder"):
        helpers.run_command("reconstruct", "words", "--model", tmp_path, "--output", tmp_path / "a.png")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher.layer": 2}, "with teacher.model"),
        ({"pixel_weight": 0}, "pixel_weight"),
        ({"teacher.model": "/no/such/directory"}, "cannot be loaded"),
        ({"teacher.layer": 9, "teacher.model": True}, "has 3 layers"),
    ],
)
def test_invalid_settings_raise_user_errors(teacher, tmp_path, settings, message):
    settings = {name: teacher if value is True else value for name, value in settings.items()}
    with pytest.raises(UserError, match=message):
        inkmae.pretrain(MICRO_CONFIG, data=[make_sentences(9)], output=tmp_path, **settings)
