import pytest
import torch
from bidi import get_display
from torch.nn import functional as F

from inkmae.data.text.visual_order import convert_to_logical, convert_to_visual
from inkmae.tasks.heads.ctc import (
    Alphabet,
    CtcHead,
    choose_frames_per_patch,
    compute_ctc_loss,
    decode_greedy,
)

MIXED_TEXTS = [
    "plain text",
    "שלום עולם",
    "שנת 1948 הייתה",
    "he said שלום עולם twice",
    "نظام Windows 10 الجديد",
    "من 10-20 سنة",
]


def test_head_equals_conv1d_on_each_segment_alone():
    head, tokens, lengths = CtcHead(8, 5, 3), torch.randn(10, 8), [4, 0, 1, 5]
    weight = head.conv.weight.unflatten(1, (3, 8)).transpose(1, 2)
    for log_probs, segment in zip(head(tokens, lengths), tokens.split(lengths), strict=True):
        assert len(log_probs) == 3 * len(segment)
        if len(segment):
            hidden = F.gelu(F.conv1d(segment.T, weight, head.conv.bias, padding=1).T)
            torch.testing.assert_close(log_probs, head.proj(hidden).reshape(-1, 5).log_softmax(1))


def test_loss_sums_all_alignments_over_lines():
    uniform = torch.full((2, 2), 0.5).log()
    expected = -torch.tensor([3 / 4, 1 / 4]).log().sum()  # "a" has the paths aa, a- and -a; "" has --
    torch.testing.assert_close(compute_ctc_loss([uniform, uniform], [[1], []]), expected)


def test_line_with_more_characters_than_frames_has_finite_loss_and_gradient():
    logits = torch.randn(2, 4, requires_grad=True)
    loss = compute_ctc_loss([logits.log_softmax(1)], [[1, 1, 2, 3, 3]])
    (gradient,) = torch.autograd.grad(loss, logits)
    assert loss.isfinite()
    assert 0 < gradient.abs().sum() < torch.inf


def test_frame_rate_follows_character_density():
    assert choose_frames_per_patch([[1, 2] * 3], [10]) == 2
    assert choose_frames_per_patch([[1, 2] * 15], [10]) == 4


def test_greedy_decoding_merges_repeats_and_reports_the_least_certain_character():
    probabilities = torch.tensor([[0.1, 0.9, 0], [0.4, 0.6, 0], [1, 0, 0], [0.3, 0.7, 0], [0.2, 0, 0.8]])
    assert decode_greedy(probabilities.log(), Alphabet("ab")) == ("aab", pytest.approx(0.7))
    assert decode_greedy(probabilities[2:3].log(), Alphabet("ab")) == ("", 1)


def test_alphabet_holds_nfc_code_points():
    alphabet = Alphabet.from_texts(["u\u0308 u\u0364"])
    assert alphabet.characters == [" ", "u", "ü", "\u0364"]
    assert alphabet.decode_labels(alphabet.encode_text("u\u0308x")) == "ü"


@pytest.mark.parametrize("text", MIXED_TEXTS)
def test_visual_order_matches_python_bidi(text):
    assert convert_to_visual(text) == get_display(text)


@pytest.mark.parametrize("text", [*MIXED_TEXTS, "", "שלום (עולם).", "بِسْمِ الْكِتَابِ", "زيادة 50% فقط", "BBC אמרה את זה"])
def test_logical_order_is_restored(text):
    assert convert_to_logical(convert_to_visual(text)) == text
