"""Embedding speed on word images and texts, compared with timm, NaViT and a token model.

words    512 word images, from their padded tensor
texts    texts of equal length in fp32, including rendering, compared with stock timm on precomputed strips
starter  the included model on 1,000 sentences in fp32, compared with all-MiniLM-L6-v2, which is downloaded

All other models have width 192, depth 12 and 3 heads. timm's models run with SDPA and with eager attention.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
import transformers
from einops import rearrange
from torch import Tensor, nn
from vit_pytorch.na_vit import NaViT

import inkmae
from inkmae.inference.serialization import build_default_model
from inkmae.models.config import EncoderConfig
from inkmae.util import hardware

from support.common import build_argument_parser, print_header, print_row, sample_sentences
from support.peers import use_eager_attention
from support.timing import DEVICE, DTYPE, format_speedup, print_environment, time_interleaved

type Runners = dict[str, Callable[[], object]]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def build_our_model() -> inkmae.Model:
    """Return a randomly initialized model of ViT-Tiny's size."""
    return build_default_model(inkmae.Encoder(EncoderConfig(192, 12, 3))).to(DEVICE)


def convert_to_timm(model: inkmae.Model) -> nn.Module:
    """Save `model` and load it with stock timm."""
    with TemporaryDirectory() as directory:
        inkmae.save(model, directory)
        stock = timm.create_model(f"local-dir:{directory}", pretrained=True, use_key_only_attn_mask=True)
        return stock.to(DEVICE).eval()


def build_attention_variants(name: str, model: nn.Module, *inputs: Tensor) -> Runners:
    """Return runners that call a timm model on `inputs`, with SDPA and with eager attention."""
    eager = use_eager_attention(copy.deepcopy(model))
    return {name: partial(model, *inputs), f"{name}, eager attention": partial(eager, *inputs)}


def compare_speed(case: str, run_ours: Callable[[], object], peers: Runners, rounds: int, dtype: torch.dtype) -> None:
    """Time inference of inkmae and of all `peers`, and print one row for each peer."""

    def run_inference(runner: Callable[[], object], _: None) -> None:
        with torch.no_grad(), hardware.autocast(DEVICE, dtype):
            runner()

    runners = {name: partial(run_inference, runner) for name, runner in ({"ours": run_ours} | peers).items()}
    seconds = time_interleaved(runners, [None] * rounds)
    for name in peers:
        times = (f"{1000 * median(seconds[key]):,.1f}" for key in ("ours", name))
        speedup = format_speedup(seconds["ours"], seconds[name])
        print_row(f"{case}, {str(dtype).removeprefix('torch.')}", name, *times, speedup)


def benchmark_word_images(_data_directory: Path, rounds: int) -> None:
    """Compare on word images of four widths."""
    widths = np.random.default_rng(0).choice([32, 48, 64, 80], 512)
    images = [torch.randn(1, 16, width, device=DEVICE) for width in widths]
    sizes = torch.tensor([image.shape[1:] for image in images])
    by_column = nn.utils.rnn.pad_sequence([image.permute(2, 1, 0) for image in images], batch_first=True)
    canvas = rearrange(by_column, "n w h c -> n h w c").contiguous()
    patches = rearrange(canvas, "n p (w q) c -> n w (p q c)", q=16)
    columns = torch.arange(patches.shape[1], device=DEVICE).expand(len(patches), -1)
    valid = columns * 16 < sizes[:, 1:].to(DEVICE)
    coords = torch.stack([0 * columns, columns * valid], -1)

    model = build_our_model()
    shape = {"dim": 192, "depth": 12, "heads": 3, "mlp_dim": 768, "channels": 1}
    navit = NaViT(image_size=(16, 1024), patch_size=16, num_classes=192, **shape).to(DEVICE).eval()
    peers = {
        **build_attention_variants("timm NaFlex with masks", convert_to_timm(model), patches, coords, valid),
        "NaViT": partial(navit, [[image] for image in images]),
        "NaViT, grouped": partial(navit, images, group_images=True, group_max_seq_len=64),
    }
    run_ours = partial(model, canvas, sizes=sizes)
    for dtype in dict.fromkeys([DTYPE, torch.float32]):
        compare_speed("512 word images", run_ours, peers, rounds, dtype)


def benchmark_texts(data_directory: Path, rounds: int) -> None:
    """Compare where there is no padding: on texts of equal length, and on a single short text."""
    model = build_our_model()
    stock = convert_to_timm(model)
    by_length = defaultdict(list)
    for text in dict.fromkeys(sample_sentences(data_directory, 20_000)):
        by_length[model.preprocessor.count_patches(text)].append(text)
    texts = by_length[40][:100]
    strips = torch.stack([model.preprocess(text) for text in texts]).to(DEVICE)
    peers = build_attention_variants("stock timm", stock, strips)
    compare_speed(f"embed, {len(texts)} texts of 40 patches", partial(model.embed, texts), peers, rounds, torch.float32)

    peers = build_attention_variants("stock timm", stock, model.preprocess("one short text")[None].to(DEVICE))
    compare_speed("embed, one short text", partial(model.embed, ["one short text"]), peers, 20 * rounds, torch.float32)


def benchmark_starter(data_directory: Path, rounds: int) -> None:
    """Compare from strings to vectors. The peer's batches are sorted by length, as in sentence-transformers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    texts = list(dict.fromkeys(sample_sentences(data_directory, 1000)))

    def embed_with_peer(model: nn.Module, batch_size: int) -> Tensor:
        vectors = []
        ordered = sorted(texts, key=len)
        for start in range(0, len(ordered), batch_size):
            batch = tokenizer(ordered[start : start + batch_size], padding=True, return_tensors="pt").to(DEVICE)
            valid = batch["attention_mask"][..., None]
            vectors.append((model(**batch).last_hidden_state * valid).sum(1) / valid.sum(1))
        return torch.cat(vectors)

    peers = {}
    for attention in ("sdpa", "eager"):
        model = transformers.AutoModel.from_pretrained(MINILM, attn_implementation=attention).to(DEVICE)
        peers[f"all-MiniLM-L6-v2, {attention}"] = partial(embed_with_peer, model, 32)
    run_ours = partial(inkmae.load("starter").to(DEVICE).embed, texts)
    compare_speed(f"embed, {len(texts):,} sentences", run_ours, peers, rounds, torch.float32)


def main() -> None:
    benchmarks = {"words": benchmark_word_images, "texts": benchmark_texts, "starter": benchmark_starter}
    parser = build_argument_parser(__doc__)
    parser.add_argument("--work", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_environment("vit-pytorch")
    print_header("Work", "Peer", "Ours, ms", "Peer, ms", "Speedup")
    for name in arguments.work:
        benchmarks[name](arguments.data, arguments.rounds)


if __name__ == "__main__":
    main()
