"""Imported checkpoints compute what their own libraries compute, and so does stock timm once they are saved."""

import json
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.models.naflexvit import NaFlexVitCfg

import inkmae
from inkmae.data.collate import pack_patches
from inkmae.data.masking import apply_mask
from inkmae.data.patches import patchify
from inkmae.inference.visualization import to_pixels
from inkmae.models.pretrained import import_checkpoint, resolve_model_path
from inkmae.util.seeds import hash_seeds

import helpers

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
HALVES, ODD = ([0.5] * 3, [0.5] * 3), ([0.2, 0.4, 0.7], [0.3, 0.6, 0.4])
SIZES = [(48, 48), (16, 80), (64, 32), (16, 16)]  # the first is the one that the small models were made for
SMALL = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40, "image_size": 48}
DECODER = {
    "decoder_hidden_size": 16,
    "decoder_num_hidden_layers": 2,
    "decoder_num_attention_heads": 4,
    "decoder_intermediate_size": 24,
}


class Case(NamedTuple):
    path: Path | str
    statistics: tuple
    features: Callable  # the source library's: [1, C, H, W] -> pooled [1, dim], patch tokens [1, patches, dim]


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def randomize_weights(model):
    """Make all weights distinct, so that swapped ones are detected, and embeddings small, so that epsilon matters."""
    for name, weight in model.named_parameters():
        is_embedding = re.search("embed|cls_token", name) and "decoder" not in name
        weight.copy_(torch.randn_like(weight) * 5e-4 if is_embedding else weight + torch.randn_like(weight) * 0.15)
    return model.eval()


def create_noise_images(sizes):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, (*size, 3), np.uint8) for size in sizes]


def normalize_image(image, statistics):
    mean, std = map(torch.tensor, statistics)
    return ((torch.tensor(image) / 255 - mean) / std).permute(2, 0, 1)[None].contiguous()


def create_timm_extractor(model):
    def compute_features(x):
        tokens = model.forward_features(x)
        return model.forward_head(tokens, pre_logits=True), tokens[:, model.num_prefix_tokens :]

    return compute_features


def create_hf_extractor(model):
    def compute_features(x):
        if "siglip" in model.config.model_type:
            output = getattr(model, "vision_model", model)(x, interpolate_pos_encoding=True)
            tokens = output.last_hidden_state
            return tokens.mean(1) if output.pooler_output is None else output.pooler_output, tokens
        unshuffled = {}
        if model.config.model_type == "vit_mae":
            model.config.mask_ratio, unshuffled = 0.0, {"noise": torch.arange(x[0, 0].numel() // 256)[None]}
        tokens = model.base_model(x, interpolate_pos_encoding=True, **unshuffled).last_hidden_state
        return tokens[:, 0], tokens[:, 1:]

    return compute_features


def create_timm_case(directory, **changes):
    arguments = {"img_size": 48, "embed_dim": 24, "depth": 2, "num_heads": 2, "mlp_ratio": 1.5} | changes
    model = randomize_weights(timm.create_model("vit_tiny_patch16_224", dynamic_img_size=True, **arguments))
    data = {"mean": ODD[0], "std": ODD[1]}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments, "pretrained_cfg": data}
    (directory / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), directory / "model.safetensors")
    return Case(directory, ODD, create_timm_extractor(model))


def create_naflex_case(directory, **changes):
    arguments = {"img_size": 48, "embed_dim": 24, "depth": 2, "num_heads": 2} | changes
    model = randomize_weights(timm.create_model("vit_tiny_patch16_224", use_naflex=True, **arguments))
    timm.models._hub.save_for_hf(model, directory, safe_serialization=True)
    return Case(directory, HALVES, create_timm_extractor(model))


def create_hf_case(directory, model, statistics=ODD, **saving):
    randomize_weights(model).save_pretrained(directory, **saving)
    if statistics is ODD:
        (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": ODD[0], "image_std": ODD[1]}))
    return Case(directory, statistics, create_hf_extractor(model))


def create_mae_case(directory, wrap, **changes):
    """MAE's encoder is timm's ViT. This one is as wide as ViT-Tiny, whose number of heads is known."""
    model = timm.create_model("vit_tiny_patch16_224", img_size=48, depth=1, dynamic_img_size=True, **changes)
    torch.save(wrap(model.eval().state_dict()), directory / "mae.pth")
    return Case(directory / "mae.pth", IMAGENET, create_timm_extractor(model))


def create_vit_mae(**changes):
    return hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**SMALL, **DECODER, **changes))


def create_siglip():
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
    return hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=SMALL))


def create_pickled_case(directory):
    case = create_timm_case(directory)
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    return case._replace(path=directory / "pytorch_model.bin")


CASES = {
    "timm": create_timm_case,
    "timm, pickled, by file": create_pickled_case,
    "timm, norm after the mean": lambda f: create_timm_case(f, global_pool="avg"),
    "timm, no class token": lambda f: create_timm_case(f, global_pool="avg", class_token=False, fc_norm=False),
    "timm, no class position": lambda f: create_timm_case(f, no_embed_class=True, img_size=[32, 64]),
    "timm, attention pooling": lambda f: create_timm_case(
        f, global_pool="map", class_token=False, act_layer="gelu_tanh"
    ),
    "timm, NaFlex": create_naflex_case,
    "timm, NaFlex, convolution": lambda f: create_naflex_case(f, global_pool="avg", embed_proj_type="conv"),
    "ViT": lambda f: create_hf_case(f, hf.ViTForImageClassification(hf.ViTConfig(**SMALL))),
    "ViT, bare, in shards": lambda f: create_hf_case(
        f, hf.ViTModel(hf.ViTConfig(**SMALL)), HALVES, max_shard_size="50KB"
    ),
    "ViT, large epsilon": lambda f: create_hf_case(f, hf.ViTModel(hf.ViTConfig(**SMALL, layer_norm_eps=1e-5))),
    "ViTMAE": lambda f: create_hf_case(f, create_vit_mae()),
    "ViTMAE, module names": lambda f: create_hf_case(f, create_vit_mae(), save_original_format=False),
    "ViTMAE, bare": lambda f: create_hf_case(f, hf.ViTMAEModel(hf.ViTMAEConfig(**SMALL)), IMAGENET),
    "SigLIP": lambda f: create_hf_case(f, create_siglip()),
    "SigLIP, tower": lambda f: create_hf_case(f, hf.SiglipVisionModel(hf.SiglipVisionConfig(**SMALL)), HALVES),
    "SigLIP, headless": lambda f: create_hf_case(
        f, hf.SiglipVisionModel(hf.SiglipVisionConfig(**SMALL, vision_use_head=False))
    ),
    "MAE": lambda f: create_mae_case(f, lambda state: {"model": state}, num_classes=0),
    "MAE, bare, from DDP": lambda f: create_mae_case(f, lambda state: {f"module.{k}": v for k, v in state.items()}),
    "MAE, fine-tuned": lambda f: create_mae_case(
        f, lambda state: {"model": state, "args": Namespace()}, global_pool="avg"
    ),
}


def measure_differences(model, images, inputs, features):
    """Return the largest differences, in pooled vectors and in tokens, between one mixed batch and each image alone."""
    encoded = model.encode([Image.fromarray(image) for image in images])
    pooled, tokens = zip(*map(features, inputs), strict=True)
    return float((encoded.pooled - torch.cat(pooled)).abs().max()), float(
        (encoded.tokens - torch.cat(tokens, 1)).abs().max()
    )


def compare_with_source(case, images):
    return measure_differences(
        inkmae.load(case.path), images, [normalize_image(x, case.statistics) for x in images], case.features
    )


def compare_with_stock_timm(case, images, directory):
    model = inkmae.load(case.path)
    if not model.encoder.config.antialias and not hasattr(NaFlexVitCfg, "pos_embed_antialias"):
        pytest.skip("needs timm 1.0.31")
    inkmae.save(model, directory)
    stock = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    assert stock.state_dict().keys() == load_file(directory / "model.safetensors").keys()
    torch.testing.assert_close(inkmae.load(directory).state_dict(), model.state_dict(), rtol=1e-6, atol=0)
    return measure_differences(
        model, images, [model.preprocess(Image.fromarray(x))[None] for x in images], create_timm_extractor(stock)
    )


def compute_losses(autoencoder, source, images, statistics):
    """Return inkmae's loss and transformers', under the mask that transformers drew."""
    reference = source(torch.cat([normalize_image(image, statistics) for image in images]))
    batch = apply_mask(
        pack_patches(patchify(images, 16), hash_seeds(np.arange(len(images)))), reference.mask.bool().flatten().numpy()
    )
    return float(autoencoder(batch)) / len(batch.targets), float(reference.loss)


@pytest.mark.parametrize("name", CASES)
def test_mixed_batch_matches_the_source_library(name, tmp_path):
    assert max(compare_with_source(CASES[name](tmp_path), create_noise_images(SIZES))) < 2e-5


@pytest.mark.parametrize("name", CASES)
def test_saved_import_matches_in_stock_timm(name, tmp_path):
    assert max(compare_with_stock_timm(CASES[name](tmp_path), create_noise_images(SIZES), tmp_path / "saved")) < 1e-5


@pytest.mark.parametrize("norm_pix_loss", [False, True])
def test_vit_mae_has_the_same_loss_under_the_same_mask(norm_pix_loss, tmp_path):
    source = create_vit_mae(norm_pix_loss=norm_pix_loss)
    encoder, autoencoder = import_checkpoint(create_hf_case(tmp_path, source).path)
    actual, reference = compute_losses(autoencoder, source, create_noise_images([(48, 48)] * 3), ODD)
    assert actual == pytest.approx(reference, rel=1e-6)
    assert autoencoder.encoder is encoder
    assert all(weight.requires_grad for weight in autoencoder.parameters())


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_temperature": 100.0},
        {"norm": "rms", "activation": "swiglu", "qk_norm": True, "pool": "map", "channels": 3},
        {"position_grid": [2, 3], "class_token": True, "fc_norm": True, "norm_eps": 1e-12, "antialias": False},
    ],
    ids=str,
)
def test_model_saved_again_by_timm_has_the_same_features(settings, tmp_path):
    model = helpers.build_model(**settings)
    inkmae.save(model, tmp_path / "first")
    stock = timm.create_model(f"local-dir:{tmp_path / 'first'}", pretrained=True)
    timm.models._hub.save_for_hf(stock, tmp_path / "second", safe_serialization=True)
    batch = helpers.make_batch(helpers.make_images(SIZES, model.encoder.config.channels))
    encoders = model.encoder, import_checkpoint(tmp_path / "second").encoder
    helpers.assert_same(*(encoder.pool(encoder(batch), batch) for encoder in encoders))


def convert_to_original_mae(state):
    """Invert transformers' conversion of MAE's checkpoints."""
    renames = {
        r"^vit\.(embeddings\.|encoder\.)?|^decoder\.": "",
        r"^layer\.": "blocks.",
        r"decoder_(layers|encoder\.layer)": "decoder_blocks",
        "position_embeddings": "pos_embed",
        "patch_embeddings.projection": "patch_embed.proj",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "layernorm": "norm",
        "attention.output.dense": "attn.proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
        "attention.attention.query": "attn.qkv",
    }
    original = {}
    for name, value in state.items():
        if ".query." in name:
            value = torch.cat([state[name.replace("query", part)] for part in ("query", "key", "value")])
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if "attention" not in name:
            original[name] = value
    return original


def test_an_original_mae_training_checkpoint_keeps_its_decoder_and_its_target(tmp_path):
    source = create_vit_mae(norm_pix_loss=True, layer_norm_eps=1e-6)
    randomize_weights(source).save_pretrained(tmp_path)
    state = convert_to_original_mae(load_file(tmp_path / "model.safetensors"))
    arguments = Namespace(norm_pix_loss=True, output_dir=tmp_path)
    optimizer = torch.optim.AdamW(source.parameters()).state_dict()
    torch.save({"model": state, "args": arguments, "optimizer": optimizer, "epoch": 3}, tmp_path / "checkpoint-3.pth")
    with pytest.raises(inkmae.UserError, match=r"how many attention heads.*checkpoint-3\.json"):
        import_checkpoint(tmp_path / "checkpoint-3.pth")
    (tmp_path / "checkpoint-3.json").write_text('{"heads": 2, "decoder_heads": 4}')
    autoencoder = import_checkpoint(tmp_path / "checkpoint-3.pth").autoencoder
    actual, reference = compute_losses(autoencoder, source, create_noise_images([(48, 48)] * 3), IMAGENET)
    assert actual == pytest.approx(reference, rel=1e-6)


def test_half_precision_weights_become_fp32_and_a_missing_decoder_is_none(tmp_path):
    hf.ViTMAEModel(hf.ViTMAEConfig(**SMALL)).bfloat16().save_pretrained(tmp_path)
    encoder, autoencoder = import_checkpoint(tmp_path)
    assert autoencoder is None
    assert {weight.dtype for weight in encoder.parameters()} == {torch.float32}


def load_real_case(name):
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, dynamic_img_size=True).eval()
        return model, Case(name, HALVES, create_timm_extractor(model))
    model = hf.AutoModel.from_pretrained(name)
    return model, Case(name, IMAGENET if "mae" in name else HALVES, create_hf_extractor(model))


def load_flowers(shared, sizes):
    files = sorted((shared / "images" / "flowers" / "sunflowers").iterdir())
    return [
        np.array(Image.open(file).convert("RGB").resize(size[::-1])) for file, size in zip(files, sizes, strict=False)
    ]


@pytest.fixture
def one_thread():
    """With more, the order of a matrix product's sums depends on its shape, which these weights amplify to 6e-5."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.large
@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(
    "name",
    [
        "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "facebook/vit-mae-base",
        "google/siglip-base-patch16-224",
        "google/vit-base-patch16-224",
    ],
)
def test_real_weights_match_their_library_and_stock_timm(name, shared, tmp_path):
    (reference, case), images = load_real_case(name), load_flowers(shared, [(224, 224), (96, 160), (16, 320), (48, 32)])
    source, stock = compare_with_source(case, images), compare_with_stock_timm(case, images, tmp_path)
    print(f"\n{name}: pooled, tokens: {source} from the source, {stock} from stock timm")
    assert source[0] < 1e-4
    assert max(stock) < 1e-5
    # In fp32, single tokens of the source are up to 8e-4 off its own fp64 result. So only fp64 tests them precisely.
    assert source[1] < 1e-3
    reference.double()
    x = normalize_image(images[0], case.statistics).double()
    tokens = inkmae.load(name).double().encode(x.movedim(1, -1), sizes=torch.tensor([[224, 224]])).tokens
    assert (tokens - case.features(x)[1][0]).abs().max() < 1e-5


@pytest.mark.large
def test_real_vit_mae_has_the_same_loss_and_reconstructs_an_image(shared):
    name, images = "facebook/vit-mae-base", load_flowers(shared, [(224, 224)])
    autoencoder = import_checkpoint(resolve_model_path(name)).autoencoder
    actual, reference = compute_losses(autoencoder, hf.ViTMAEForPreTraining.from_pretrained(name), images, IMAGENET)
    print(f"\nloss: {actual} here, {reference} in transformers")
    assert actual == pytest.approx(reference, rel=1e-5)
    batch = apply_mask(pack_patches(patchify(images, 16), hash_seeds([0])), np.random.default_rng(0).random(196) < 0.75)
    targets, prediction = batch.targets.float(), to_pixels(autoencoder, autoencoder.predict(batch), batch)
    assert (prediction - targets).square().mean() < 0.5 * (targets.mean(0) - targets).square().mean()
