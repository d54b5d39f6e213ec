"""Each fast path against plain blocks, in loss and gradients."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from inkmae.data.batch import move_to_device
from inkmae.data.config import MaskConfig
from inkmae.data.masking import apply_random_mask
from inkmae.models.kernels import selection
from inkmae.models.kernels.graph_runner import Capacity
from inkmae.models.kernels.selection import KernelConfig, round_row_count
from inkmae.models.layers import Linear
from inkmae.models.positions import apply_rope, compute_rope_table
from inkmae.training.compilation import CompileOptions, list_transformer_blocks
from inkmae.training.optim.muon import Muon
from inkmae.training.optim.step import CudaGraphStepper, OptimizerStepper
from inkmae.util import hardware, torch_internals

from helpers import assert_same, build_autoencoder, compute_loss_and_gradients, make_batch, make_images, needs_gpu

decoder_kinds = pytest.mark.parametrize("kind", ["cross", "self"])
WIDTHS = [[300, 40, 16, 500], [90], [5000, 33], [48] * 30, [700, 100]]  # growing and shrinking in every way


def create_batches(widths=WIDTHS):
    return [
        apply_random_mask(make_batch(make_images([(16, width) for width in row])), MaskConfig("random", 0.4))
        for row in widths
    ]


def configure_model(model, backend="auto", **options):
    model.train().encoder.drop_path = 0.3
    model.encoder.backend = model.decoder.backend = backend
    CompileOptions(**{"compile": False, "graphs": False} | options, device=model.encoder.norm.weight.device).apply_to(
        model
    )
    return model


def compute_gradients_in_bf16(model, *batches):
    """Return the summed loss of several forward passes, and its gradients from one backward pass."""
    device = model.encoder.norm.weight.device
    model.zero_grad()
    with torch.autocast(device.type, torch.bfloat16):
        loss = sum(model(move_to_device(batch, device)) for batch in batches)
    loss.backward()
    return [loss.detach().cpu(), *(weight.grad.cpu() for weight in model.parameters())]


def assert_near(actual, expected):
    for value, reference in zip(actual, expected, strict=True):
        assert (value - reference).norm() < 0.1 * reference.norm() + 0.01


@decoder_kinds
@pytest.mark.parametrize("settings", [{}, {"class_token": True, "position_grid": [2, 3]}])
def test_row_padding_and_matmul_attention_preserve_loss_and_gradients(kind, settings, monkeypatch):
    plain = configure_model(build_autoencoder(kind, **settings), "reference")
    expected = [compute_loss_and_gradients(plain, batch) for batch in create_batches()]
    monkeypatch.setattr(
        selection, "select_device_kernels", lambda *_: KernelConfig(torch.float32, max_matmul_keys=128, round_rows=True)
    )
    fast = configure_model(build_autoencoder(kind, **settings))
    assert_same([compute_loss_and_gradients(fast, batch) for batch in create_batches()], expected, 1e-4)


@decoder_kinds
def test_bf16_on_a_cpu_is_near_the_reference_and_repeats_exactly(kind):
    plain = configure_model(build_autoencoder(kind), "reference")
    fast = configure_model(build_autoencoder(kind))
    first, *others = create_batches()[:3]
    actual = compute_gradients_in_bf16(fast, first)
    for batch in others:
        assert_near(compute_gradients_in_bf16(fast, batch), compute_loss_and_gradients(plain, batch))
    assert_same(compute_gradients_in_bf16(fast, first), actual, 0)


def test_token_counts_round_to_few_sizes_with_little_padding():
    assert len({round_row_count(rows) for rows in range(1, 4097)}) == 48
    assert all(rows <= round_row_count(rows) < max(rows + 64, 1.0625 * rows) for rows in range(1, 40_000))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("bias", [False, True])
def test_onednn_linear_matches_torch_in_fp32(bias, monkeypatch):
    assert torch_internals.has_onednn_linear()
    monkeypatch.setattr(
        selection, "select_device_kernels", lambda *_: KernelConfig(torch.float32, onednn_linear=True, round_rows=True)
    )
    layer = Linear(96, 40, bias).requires_grad_(False)
    for x in torch.randn(0, 96), torch.randn(1, 96), torch.randn(128, 200)[:, 5:101], torch.randn(96, 300).T:
        expected = F.linear(x, layer.weight, layer.bias)
        assert_same(layer(x), expected)
        for gelu in ("none", "tanh"):
            assert_same(layer(x, gelu), F.gelu(expected, approximate=gelu))


@pytest.mark.parametrize("target", ["blocks.1", "blocks.0.attn", "blocks.0.norm2", "blocks.1.mlp.fc1", "global"])
def test_hooks_see_one_row_per_token_in_bf16(target):
    encoder, batch = build_autoencoder().encoder, make_batch(make_images([(16, 112)]))
    row_counts = set()

    def record_rows(module, arguments, output):
        if isinstance(output, torch.Tensor):
            row_counts.update([len(arguments[0]), len(output)])

    with torch.autocast("cpu", torch.bfloat16):
        expected = encoder(batch).patches
        if target == "global":
            handle = nn.modules.module.register_module_forward_hook(record_rows)
        else:
            handle = encoder.get_submodule(target).register_forward_hook(record_rows)
        with handle:
            assert_same(encoder(batch).patches, expected)
    assert row_counts == {7}


def test_hook_on_fc1_sees_the_output_before_activation():
    mlp = build_autoencoder().encoder.blocks[0].mlp
    x = torch.randn(64, 32)
    seen = []
    expected = mlp(x)
    mlp.fc1.register_forward_hook(lambda _, arguments, output: seen.append(output))
    assert_same([mlp(x), *seen], [expected, F.linear(x, mlp.fc1.weight, mlp.fc1.bias)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
def test_cpu_inference_kernels_match_the_reference(dtype, tolerance):
    encoder = build_autoencoder().encoder
    batch = make_batch(make_images([(16, 800), (16, 48), (64, 200)]))
    with torch.no_grad(), hardware.autocast(torch.device("cpu"), dtype):
        actual = encoder(batch).patches
    encoder.backend = "reference"
    assert_same(actual, encoder(batch).patches, tolerance)


def test_torch_has_the_private_names_that_no_other_test_covers():
    from torch._dynamo import config

    assert hasattr(config, "optimize_ddp")
    assert torch_internals.has_cpu_feature("avx512_bf16") == torch.cpu._is_avx512_bf16_supported()
    assert hasattr(torch._C, "_cuda_clearCublasWorkspaces") or not torch.backends.cuda.is_built()


@given(st.lists(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 300)), min_size=1), min_size=1, max_size=5))
def test_padding_fills_graph_capacity_in_separate_segments(batches):
    capacity = Capacity()
    for pairs in batches:
        lengths = np.array(pairs).T
        capacity = capacity.grow_to_fit(*lengths)
        actual = np.diff(capacity.compute_boundaries(*lengths))
        assert (actual[:, : len(pairs)] == lengths).all() and actual.max() <= capacity.max_length
        assert (
            actual.sum(1).tolist() == [capacity.query_count, capacity.key_count]
            and capacity.grow_to_fit(*lengths) == capacity
        )


@decoder_kinds
@pytest.mark.parametrize("settings", [{}, {"class_token": True, "position_grid": [2, 3]}])
def test_graph_runner_preserves_loss_and_gradients(kind, settings, mock_cuda):
    plain = configure_model(build_autoencoder(kind, **settings))
    replayed = configure_model(build_autoencoder(kind, **settings), "varlen", graphs=True)
    first, *others = create_batches()
    nan_batch = first._replace(visible=first.visible._replace(patches=first.visible.patches * torch.nan))
    assert compute_loss_and_gradients(replayed, nan_batch)[0].isnan()
    for batch in others:
        assert_same(compute_loss_and_gradients(replayed, batch), compute_loss_and_gradients(plain, batch), 1e-4)
    assert replayed.encoder.run_blocks.captured_graphs and replayed.decoder.run_blocks.captured_graphs
    assert not copy.deepcopy(replayed).encoder.run_blocks.captured_graphs


def test_several_forward_passes_before_one_backward_pass_under_graphs(mock_cuda):
    """With dropout, so that a repeated forward pass must also repeat its random numbers."""
    model = configure_model(build_autoencoder(), "varlen", graphs=True)
    model.encoder.blocks[0].mlp.act = nn.Dropout(0.5)
    views = create_batches([[300, 40], [90, 200], [64]])
    compute_loss_and_gradients(model, views[0])  # capturing draws random numbers too
    torch.manual_seed(0)
    one_by_one = [compute_loss_and_gradients(model, view) for view in views]
    torch.manual_seed(0)
    assert_same(
        compute_loss_and_gradients(model, *views), [sum(parts) for parts in zip(*one_by_one, strict=True)], 1e-4
    )


@decoder_kinds
def test_cuda_path_compiles_without_graph_breaks_or_recompilation(kind):
    graphs = []
    meta = torch.device("meta")

    def compiler(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model = configure_model(build_autoencoder(kind).to(meta, torch.bfloat16), "varlen")
    for block in list_transformer_blocks(model):
        block.compile(fullgraph=True, dynamic=True, backend=compiler)
    generator = np.random.default_rng(0)
    for batch in create_batches([generator.integers(100, 4000, generator.integers(3, 30)) for _ in range(20)]):
        model.predict(move_to_device(batch, meta))
    assert len(graphs) == (2 if kind == "cross" else 3)  # the encoder's block, the decoder's, and the last of `self`


@needs_gpu
@decoder_kinds
@pytest.mark.parametrize(("graphs", "compile"), [(True, False), (False, True), (True, True)])
def test_fast_paths_on_a_gpu_match_the_reference(kind, graphs, compile):
    torch.compiler.reset()
    plain = configure_model(build_autoencoder(kind), "reference")
    fast = configure_model(build_autoencoder(kind).cuda(), graphs=graphs, compile=compile)
    for batch in create_batches():
        assert_near(compute_gradients_in_bf16(fast, batch), compute_loss_and_gradients(plain, batch))
    assert_near(
        compute_gradients_in_bf16(fast, *create_batches()), compute_loss_and_gradients(plain, *create_batches())
    )


@needs_gpu
def test_graphs_on_a_gpu_repeat_their_random_numbers_and_a_retained_backward_pass():
    model = configure_model(build_autoencoder().cuda(), graphs=True)
    model.encoder.blocks[0].mlp.act = nn.Dropout(0.5)
    views = create_batches([[300, 40], [90, 200]])
    compute_gradients_in_bf16(model, views[0])
    torch.manual_seed(0)
    one_by_one = [compute_gradients_in_bf16(model, view) for view in views]
    torch.manual_seed(0)
    assert_same(compute_gradients_in_bf16(model, *views), [sum(parts) for parts in zip(*one_by_one, strict=True)], 0.02)
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(move_to_device(views[0], torch.device("cuda")))
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2))
    assert_same(first, second, 0.02)


@pytest.mark.parametrize(("heads", "head_dim"), [(1, 4), (3, 24), (12, 64)])
def test_fused_rope_on_a_gpu_or_interpreted_equals_the_plain_one(heads, head_dim, monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
    pytest.importorskip("triton")
    from inkmae.models.kernels.fused_rope import apply_fused_rope

    qkv = torch.randn(5, 3, heads, head_dim, device=device, requires_grad=True)
    table = compute_rope_table(torch.randint(50, (5, 2), device=device), head_dim, 100)
    weights = torch.randn_like(qkv[:, 1])
    outputs = [rotate(qkv[:, 1], table) for rotate in (apply_fused_rope, apply_rope)]
    assert_same(*([output, *torch.autograd.grad(output, qkv, weights)] for output in outputs))


@needs_gpu
@pytest.mark.parametrize("muon", [False, True])
def test_graph_optimizer_on_a_gpu_matches_the_eager_one(muon):
    plain = build_autoencoder().cuda()
    replayed = copy.deepcopy(plain)
    steppers = [
        kind(Muon([{"params": model.parameters(), "muon": muon}], 0.01, weight_decay=0.1), model, 1.0)
        for kind, model in ((OptimizerStepper, plain), (CudaGraphStepper, replayed))
    ]
    for factor, size in [(1, 1), (2, 0.001), (3, torch.nan), (0.5, 1)]:
        for value, reference in zip(replayed.parameters(), plain.parameters(), strict=True):
            value.grad = torch.randn_like(value) * size
            reference.grad = value.grad.clone()
        torch.testing.assert_close(*(stepper.step(factor) for stepper in steppers), equal_nan=True)
    assert_same(replayed.state_dict(), plain.state_dict(), 1e-4)
