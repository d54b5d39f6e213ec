"""Small models, files and commands for the tests."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from inkmae.cli import main as cli
from inkmae.data.collate import pack_patches
from inkmae.data.patches import patchify
from inkmae.inference.serialization import build_default_model
from inkmae.models.config import DecoderConfig, EncoderConfig
from inkmae.models.encoder import Encoder
from inkmae.models.mae import MaskedAutoencoder
from inkmae.util.seeds import hash_seeds

ROOT = Path(__file__).parents[1]
MICRO_CONFIG = str(Path(__file__).parent / "fixtures" / "micro.yaml")
PROSE = "the quick brown fox jumps over a lazy dog while seven wizards quietly box and mix judges' vows"
WORDS = PROSE.split()
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def attend_per_segment(q, k, v, cu_q, cu_k, *max_lengths, causal=False):
    """Compute the result of FlashAttention on packed tokens, one segment at a time."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert all(cu.diff().max() <= limit for cu, limit in zip((cu_q, cu_k), max_lengths, strict=False))
    parts = zip(*(x.split(cu.diff().tolist()) for x, cu in ((q, cu_q), (k, cu_k), (v, cu_k))), strict=True)
    outputs = [F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in part), is_causal=causal) for part in parts]
    return torch.cat(outputs, 1).transpose(0, 1)


def compute_loss_and_gradients(model, *batches):
    model.zero_grad()
    loss = sum(model(batch) for batch in batches)
    loss.backward()
    return [loss.detach(), *(weight.grad.clone() for weight in model.parameters())]


def perturb_weights(module, seed=0):
    """Add noise to all weights, since biases of zero and norms of one would hide mistakes in their use."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.05 * torch.randn(weight.shape, generator=generator)
    return module


def build_encoder(**settings):
    torch.manual_seed(0)
    return perturb_weights(Encoder(EncoderConfig(**{"dim": 32, "depth": 2, "heads": 2} | settings))).eval()


def build_model(**settings):
    return build_default_model(build_encoder(**settings))


def build_autoencoder(kind="cross", target="normalised", **settings):
    encoder = build_encoder(**settings)
    return perturb_weights(
        MaskedAutoencoder(encoder, DecoderConfig(dim=16, depth=2, heads=2, kind=kind, target=target))
    )


def make_images(sizes, channels=1, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(0, 256, (height, width, channels), np.uint8) for height, width in sizes]


def make_batch(images, indices=None):
    seeds = hash_seeds(np.arange(len(images)) if indices is None else np.array(indices))
    return pack_patches(patchify(images, 16), seeds)


def pad_images(images, fill=0):
    sizes = torch.tensor([image.shape[:2] for image in images])
    canvas = torch.full((len(images), *sizes.amax(0), images[0].shape[2]), fill, dtype=torch.uint8)
    for slot, image in zip(canvas, images, strict=True):
        slot[: image.shape[0], : image.shape[1]] = torch.from_numpy(image)
    return canvas, sizes


def make_sentences(count, seed=0, max_words=12):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(1, max_words))) for _ in range(count)]


def write_corpus(path, count=60):
    path.write_text("\n".join(make_sentences(count)) + "\n")
    return path


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def write_treebank(path, texts):
    """Write CoNLL-U in which each word's head is the previous word, and its length determines its tag."""
    lines = []
    for sentence_id, text in enumerate(texts):
        lines += [f"# sent_id = {sentence_id}", f"# text = {text}"] + ["1-2\tboth" + "\t_" * 8] * (" " in text)
        for index, word in enumerate(text.split()):
            tag, relation = "NOUN" if len(word) > 3 else "DET", "nmod:poss" if index else "root"
            lines.append(f"{index + 1}\t{word}\t_\t{tag}\t_\t_\t{index}\t{relation}\t_\tSpaceAfter=No")
        lines += [f"{len(text.split())}.1\tgone" + "\t_" * 8, ""]
    path.write_text("\n".join(lines) + "\n")
    return path


def write_squad(path, count, seed, length):
    generator, paragraphs = random.Random(seed), []
    for index in range(count):
        before, after = (" ".join(generator.choices(WORDS, k=generator.randint(1, length))) for _ in range(2))
        answers = [{"text": "XXXX", "answer_start": len(before) + 2}]
        paragraphs.append(
            {"context": f"{before} (XXXX), {after}", "qas": [{"id": index, "question": "who?", "answers": answers}]}
        )
    path.write_text(json.dumps({"data": [{"title": "only", "paragraphs": paragraphs}]}))
    return path


def run_command(*arguments):
    """Run an `inkmae` command in this process."""
    cli.run_command([str(argument) for argument in arguments])


def read_log(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def read_metrics(run):
    return json.loads((run / "metrics.json").read_text())


def load_last_weights(run):
    return load_file(max((run / "checkpoints").glob("step-*")) / "weights.safetensors")


def assert_same(a, b, tolerance=1e-5):
    torch.testing.assert_close(a, b, atol=tolerance, rtol=tolerance)
