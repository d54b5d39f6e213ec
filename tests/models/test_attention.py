import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from inkmae.data.batch import Segments, resize_rows
from inkmae.models import attention
from inkmae.models.attention import VarlenAttention, plan_attention

from helpers import assert_same, attend_per_segment, needs_gpu

cpu_backends = pytest.mark.parametrize("backend", ["reference", "bucketed", "matmul"])


def create_inputs(query_lengths, key_lengths, device="cpu", dim=8):
    torch.manual_seed(0)
    queries, keys = (
        Segments.from_lengths(np.array(lengths), torch.device(device)) for lengths in (query_lengths, key_lengths)
    )
    return (
        queries,
        keys,
        [torch.randn(len(side.segment_indices), 2, dim, device=device) for side in (queries, keys, keys)],
    )


def plan_for_tensors(queries, keys, tensors, backend="auto", causal=False):
    return plan_attention(queries, keys, tensors[0].shape[2], tensors[2], backend, causal)


def plan_per_segment(queries, keys, causal=False):
    return lambda *qkv: attend_per_segment(*qkv, queries.cu_seqlens, keys.cu_seqlens, causal=causal)


def compute_output_and_gradients(attend, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = attend(*leaves).float()
    weights = torch.arange(output.numel(), device=output.device).view_as(output).sin()
    return [output, *(gradient.float() for gradient in torch.autograd.grad((output * weights).sum(), leaves))]


def assert_near(actual, expected, tolerance):
    for value, reference in zip(actual, expected, strict=True):
        assert (value - reference).norm() <= tolerance * reference.norm()


@given(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 70)), min_size=1, max_size=10), st.integers(0, 3))
@example([(3, 0), (2, 5), (0, 4)], 2)
def test_backends_match_per_segment_attention_and_zero_padding_rows(pairs, padding_rows):
    queries, keys, tensors = create_inputs(*zip(*pairs, strict=True))
    expected = [
        resize_rows(x, len(x) + padding_rows)
        for x in compute_output_and_gradients(plan_per_segment(queries, keys), tensors)
    ]
    padded = [torch.cat([x, torch.full([padding_rows, 2, 8], torch.nan)]) for x in tensors]
    for backend in ("reference", "bucketed", "matmul"):
        assert_same(compute_output_and_gradients(plan_for_tensors(queries, keys, tensors, backend), padded), expected)


@cpu_backends
def test_causal_attention(backend):
    segments, _, tensors = create_inputs(*[[5, 1, 6, 20, 18]] * 2)
    attend = plan_for_tensors(segments, segments, tensors, backend, causal=True)
    assert_same(
        compute_output_and_gradients(attend, tensors),
        compute_output_and_gradients(plan_per_segment(segments, segments, causal=True), tensors),
    )


@pytest.mark.parametrize("lengths", [[5, 1, 30], [5, 70, 65, 200], [3, 1100]])
@pytest.mark.parametrize("kind", ["self", "causal", "cross"])
def test_bf16_cpu_kernels_match_fp32(lengths, kind):
    queries, keys, tensors = create_inputs([length // 4 for length in lengths] if kind == "cross" else lengths, lengths)
    halves = [tensor.bfloat16() for tensor in tensors]
    actual = compute_output_and_gradients(plan_for_tensors(queries, keys, halves, causal=kind == "causal"), halves)
    assert_near(actual, compute_output_and_gradients(plan_per_segment(queries, keys, kind == "causal"), tensors), 0.02)


@pytest.mark.parametrize("backend", ["bucketed", "matmul"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_stays_in_its_segment_in_forward_and_backward(backend, dtype):
    segments, _, tensors = create_inputs(*[[70, 75, 70]] * 2)
    tensors = [tensor.to(dtype).index_fill(0, torch.arange(70, 145), torch.nan) for tensor in tensors]
    for values in compute_output_and_gradients(plan_for_tensors(segments, segments, tensors, backend), tensors):
        assert torch.equal(values.isnan().flatten(1).any(1), segments.segment_indices == 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_segments_keep_linear_memory(dtype):
    segments, _, tensors = create_inputs(*[[1500, 4]] * 2)
    leaves = [tensor.to(dtype).requires_grad_() for tensor in tensors]
    saved_sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved_sizes.append(tensor.numel()), lambda _: None):
        plan_for_tensors(segments, segments, leaves)(*leaves)
    assert 0 < sum(saved_sizes) < 8 * leaves[0].numel()


def test_flash_attention_receives_boundaries_within_the_segment_limit(mock_cuda, monkeypatch):
    counts = []

    def record_call(*arguments):
        counts.append(len(arguments[3]) - 1)
        return attend_per_segment(*arguments)

    monkeypatch.setattr(attention, "flash_attention", record_call)
    monkeypatch.setattr(attention, "MAX_FLASH_SEGMENTS", 3)
    for lengths in ([3, 0, 7], [4, 2, 9]), ([3, 0, 7, 0, 0, 0, 1], [4, 2, 9, 1, 1, 1, 2]):
        queries, keys, tensors = create_inputs(*lengths)
        actual = compute_output_and_gradients(plan_for_tensors(queries, keys, tensors, "varlen"), tensors)
        assert_same(actual, compute_output_and_gradients(plan_per_segment(queries, keys), tensors))
    assert counts == [3, 3, 1]


def test_flash_operator_accepts_the_varlen_arguments():
    queries, keys, tensors = create_inputs([3, 7], [4, 9], "meta", dim=64)
    assert (
        VarlenAttention.from_segments(queries, keys)(*(tensor.bfloat16() for tensor in tensors)).shape
        == tensors[0].shape
    )


@needs_gpu
@pytest.mark.parametrize("lengths", [[64, 64], [128, 3], [129, 1], [192, 50, 128], [600, 3, 520]])
@pytest.mark.parametrize("far_logits", [False, True])
@pytest.mark.parametrize("cross", [False, True])
def test_varlen_on_a_gpu(lengths, far_logits, cross):
    queries, keys, tensors = create_inputs(
        [length // 4 for length in lengths] if cross else lengths, lengths, "cuda", dim=64
    )
    if far_logits:  # 28 * -28 / sqrt(64) is near -100
        tensors[0][..., 0] = 28
        tensors[1][..., 0] = -28
    tensors = [tensor.bfloat16() for tensor in tensors]
    tensors[2] = torch.stack(tensors[1:], 1)[:, 1]  # a strided view, as in the model
    attend = plan_for_tensors(queries, keys, tensors)
    assert isinstance(attend, VarlenAttention) == (torch.cuda.get_device_capability() >= (8, 0))
    expected = compute_output_and_gradients(
        plan_for_tensors(queries, keys, tensors, "reference"), [tensor.float() for tensor in tensors]
    )
    assert_near(compute_output_and_gradients(attend, tensors), expected, 0.05)


@needs_gpu
def test_many_tiny_segments_on_a_gpu_take_little_memory():
    segments, _, tensors = create_inputs(*[[2] * 70_000] * 2, "cuda", dim=64)

    def attend_in_pairs(*qkv):
        q, k, v = (x.unflatten(0, (-1, 2)) for x in qkv)
        weights = (torch.einsum("sqhd,skhd->shqk", q, k) / 8).softmax(-1)
        return torch.einsum("shqk,skhd->sqhd", weights, v).flatten(0, 1)

    halves = [tensor.bfloat16() for tensor in tensors]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = compute_output_and_gradients(plan_for_tensors(segments, segments, halves), halves)
    assert torch.cuda.max_memory_allocated() - before < 1e9  # in one call, the scratch alone would be 4.6 GB
    assert_near(actual, compute_output_and_gradients(attend_in_pairs, tensors), 0.02)


@needs_gpu
def test_queries_without_keys_on_a_gpu_get_zeros():
    queries, keys, tensors = create_inputs([3, 2, 4], [5, 0, 1], "cuda", dim=64)
    halves = [tensor.bfloat16() for tensor in tensors]
    expected = compute_output_and_gradients(plan_for_tensors(queries, keys, tensors, "reference"), tensors)
    assert_near(compute_output_and_gradients(plan_for_tensors(queries, keys, halves), halves), expected, 0.02)
