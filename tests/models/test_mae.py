import copy

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import inkmae
from inkmae.data.batch import move_to_device
from inkmae.data.config import MaskConfig
from inkmae.data.masking import apply_mask, apply_random_mask
from inkmae.data.padding import pack_padded
from inkmae.inference.serialization import build_default_model
from inkmae.training.compilation import CompileOptions

from helpers import (
    assert_same,
    build_autoencoder,
    compute_loss_and_gradients,
    make_batch,
    make_images,
    needs_gpu,
    pad_images,
)

SIZES = [(16, 112), (32, 128), (128, 32), (16, 16), (21, 50)]
MASK = MaskConfig("random", 0.5)
decoder_kinds = pytest.mark.parametrize("kind", ["cross", "self"])


@decoder_kinds
@pytest.mark.parametrize("class_token", [False, True])
@settings(max_examples=6)
@given(sizes=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 90)), min_size=1, max_size=4))
def test_single_padded_and_packed_samples_have_equal_loss_and_gradients(kind, class_token, sizes):
    model, arrays = build_autoencoder(kind, class_token=class_token), make_images(sizes)
    alone = [apply_random_mask(make_batch([array], [number]), MASK) for number, array in enumerate(arrays)]
    expected = compute_loss_and_gradients(model, *alone)
    canvas, content_sizes = pad_images(arrays, fill=77)
    for batch in (make_batch(arrays), pack_padded(canvas, content_sizes.numpy(), 16)):
        assert_same(compute_loss_and_gradients(model, apply_random_mask(batch, MASK)), expected, 2e-5)


@decoder_kinds
def test_backends_and_activation_checkpointing_match(kind):
    model, batch = build_autoencoder(kind, class_token=True), apply_random_mask(make_batch(make_images(SIZES)), MASK)
    expected = compute_loss_and_gradients(model, batch)
    for part in (model.encoder, model.decoder):
        part.backend = "reference"
    CompileOptions(compile=False, graphs=False, recompute=True).apply_to(model)
    assert_same(compute_loss_and_gradients(model, batch), expected, 2e-5)


@pytest.mark.parametrize("class_token", [False, True])
def test_restricting_last_block_to_masked_queries_preserves_results(class_token):
    model, batch = (
        build_autoencoder("self", class_token=class_token),
        apply_random_mask(make_batch(make_images(SIZES)), MASK),
    )
    actual, seen = compute_loss_and_gradients(model, batch), []

    def compute_all_queries(block, arguments, output):
        x, context = arguments[:2]
        return block.forward(x, seen[0])[context.query_index]

    model.decoder.blocks[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1]))
    model.decoder.blocks[-1].register_forward_hook(compute_all_queries)
    assert_same(compute_loss_and_gradients(model, batch), actual, 2e-5)


@pytest.mark.parametrize("class_token", [False, True])
def test_masked_encoder_matches_timm_with_a_validity_mask(tmp_path, class_token):
    encoder, full_batch = (
        build_autoencoder(class_token=class_token, channels=3).encoder,
        make_batch(make_images(SIZES, 3)),
    )
    inkmae.save(build_default_model(encoder), tmp_path)
    stock, batch = (
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval(),
        apply_random_mask(full_batch, MASK),
    )
    seen = torch.zeros(len(full_batch.patches), 1).index_fill(0, batch.visible_index, 1)
    patches, coords, valid = (
        full_batch.segments.pad(x)[0] for x in (encoder.normalize_pixels(full_batch.patches), full_batch.coords, seen)
    )
    tokens = stock.forward_features(patches, coords, valid[..., 0] > 0)["patches"][:, class_token:]
    assert_same(encoder(batch.visible).patches, tokens[valid[..., 0] > 0])


@decoder_kinds
def test_masked_pixels_reach_the_loss_but_not_the_prediction(kind):
    model, full_batch = build_autoencoder(kind, "plain"), make_batch(make_images(SIZES))
    batch = apply_random_mask(full_batch, MASK)
    changed = apply_random_mask(
        full_batch._replace(patches=full_batch.patches.index_fill(0, batch.masked_index, 0)), MASK
    )
    assert torch.equal(model.predict(changed), model.predict(batch))
    black = -model.encoder.config.mean[0] / model.encoder.config.std[0]
    assert_same(model(changed), (model.predict(batch) - black).square().mean(1).sum())


@decoder_kinds
@pytest.mark.parametrize("masked", [[False] * 3, [False, True, False]])
def test_blank_patches_and_empty_masks_stay_finite_in_bf16(kind, masked):
    batch = apply_mask(make_batch([np.full((16, 48, 1), 255, np.uint8)]), np.array(masked))
    with torch.autocast("cpu", torch.bfloat16):
        values = compute_loss_and_gradients(build_autoencoder(kind), batch)
    assert all(value.isfinite().all() for value in values)
    assert (values[0] > 0) == any(masked)


class FeatureNorm(inkmae.Objective):
    name = "feature_norm"
    uses_decoder = False


def test_adding_the_first_decoder_objective_unfreezes_the_decoder():
    base = build_autoencoder()
    model = inkmae.MaskedAutoencoder(base.encoder, base.config, [FeatureNorm()])
    assert not any(weight.requires_grad for weight in model.decoder.parameters())
    model.add_objective(inkmae.PixelLoss())
    batch = apply_random_mask(make_batch(make_images(SIZES)), MASK)
    model.objectives["pixels"](model, batch, model.encoder(batch.visible)).backward()
    assert all(weight.grad.any() for weight in model.decoder.parameters())


def test_adding_another_objective_keeps_a_manually_frozen_decoder():
    model = build_autoencoder()
    model.decoder.requires_grad_(False)
    model.add_objective(FeatureNorm())
    assert not any(weight.requires_grad for weight in model.decoder.parameters())


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})


@decoder_kinds
def test_operators_do_not_grow_with_the_samples(kind):
    model, counts = build_autoencoder(kind, class_token=True), []
    for repeats in (1, 64):
        full_batch = make_batch(make_images([(16, width) for width in (32, 48, 64, 80) * 2] * repeats))
        batch = apply_mask(full_batch, (full_batch.coords[:, 1] == 1).numpy())
        with OperatorRecorder() as operators:
            compute_loss_and_gradients(model, batch)
        counts.append(len(operators.names))
    assert counts[0] == counts[1]


@decoder_kinds
def test_step_never_synchronizes_with_the_device(kind):
    """Tensors on the meta device have no values, so any synchronization fails."""
    model, meta = build_autoencoder(kind, class_token=True).to("meta"), torch.device("meta")
    model(move_to_device(apply_random_mask(make_batch(make_images(SIZES)), MASK), meta)).backward()
    assert all(weight.grad is not None for weight in model.parameters())


@decoder_kinds
def test_counted_flops_are_close_to_those_that_torch_counts(kind):
    model, batch = build_autoencoder(kind, dim=192), apply_random_mask(make_batch(make_images([(16, 640)])), MASK)
    model.encoder.backend = model.decoder.backend = "reference"
    with FlopCounterMode(display=False) as counter:
        model(batch).backward()
    assert 0.9 < model.flops(batch) / counter.get_total_flops() <= 1


def test_drop_path_is_per_sample_and_independent_of_the_batch():
    encoder, arrays = build_autoencoder().encoder.train(), make_images([(16, 48)] * 200)
    encoder.drop_path = 0.5
    batch = make_batch(arrays)
    factors = encoder.compute_drop_path_scale(batch, batch.segments)[:, -1].T.view(2, 200, 3)
    assert (factors == factors[..., :1]).all() and set(factors.unique().tolist()) == {0, 2}
    assert factors.mean().item() == pytest.approx(1, abs=0.15)
    assert_same(encoder(make_batch(arrays[7:8], [7])).patches, encoder(batch).patches[21:24])


@needs_gpu
@decoder_kinds
def test_step_on_a_gpu_matches_the_cpu_without_synchronizing(kind):
    model, batch = (
        build_autoencoder(kind, class_token=True),
        apply_random_mask(make_batch(make_images([*SIZES, (16, 4000)])), MASK),
    )
    on_gpu, moved = copy.deepcopy(model).cuda(), move_to_device(batch, torch.device("cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            actual = compute_loss_and_gradients(on_gpu, moved)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    actual, expected = (
        torch.cat([x.flatten().cpu() for x in side]) for side in (actual, compute_loss_and_gradients(model, batch))
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()
