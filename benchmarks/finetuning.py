"""Fine-tuning and prediction speed, compared with a timm ViT of the same size on padded batches.

Our time includes rendering and collation, while the peer gets precomputed tensors. Both clip gradients and use AdamW,
without drop path. For tagging, the peer labels each patch, which saves it the pooling into words. The peer runs with
SDPA and with eager attention, and the faster is reported.
"""

import random
from functools import cache, partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import inkmae
from inkmae.data.batch import move_to_device
from inkmae.data.collate import pack_patches
from inkmae.data.labeled.examples import Columns
from inkmae.data.sampler import SampleIndices
from inkmae.inference.model import TaskMetadata
from inkmae.inference.predict import predict_examples
from inkmae.inference.serialization import build_default_model
from inkmae.models.config import EncoderConfig
from inkmae.tasks import find_task
from inkmae.tasks.windows import WindowDataset, WindowedExamples
from inkmae.training.compilation import CompileOptions
from inkmae.training.optim.step import CudaGraphStepper, OptimizerStepper
from inkmae.util.seeds import Ints, hash_seeds

from support.common import build_argument_parser, print_header, print_row
from support.peers import PaddedVit, use_eager_attention
from support.timing import DEVICE, ON_GPU, autocast, format_speedup, print_environment, time_interleaved

ENCODER = EncoderConfig(768, 12, 12) if ON_GPU else EncoderConfig(128, 4, 4)
BATCH_SIZE = 32
BATCHES_PER_ROUND = 6
DATASETS = {
    "BANKING77": ("classify", "classification/banking77/train.csv"),
    "EWT": ("tag", "ud/UD_English-EWT/en_ewt-ud-train-subset.conllu"),
}


class InkmaeRunner:
    """Runs inkmae on batches of window indices, an array [batches, BATCH_SIZE]."""

    def __init__(self, windows: WindowDataset, graphs: bool) -> None:
        self.windows = windows
        preprocessor = windows.preprocessor
        task_metadata = TaskMetadata(windows.task, Columns(), 4096, "single texts")
        self.model = inkmae.Model(
            inkmae.Encoder(ENCODER), preprocessor.renderer, preprocessor.images.sizing, task_metadata
        )
        CompileOptions(compile=False, graphs=graphs, device=DEVICE).apply_to(self.model.to(DEVICE))
        optimizer = inkmae.Muon([{"params": self.model.parameters(), "muon": False}], 1e-4)
        self.stepper = (CudaGraphStepper if graphs else OptimizerStepper)(optimizer, self.model, 1.0)

    def train_batches(self, batches: Ints) -> None:
        self.model.train()
        for indices in batches:
            batch = self.windows.collate(
                [], SampleIndices(indices * 0, indices, hash_seeds(indices), self.windows.examples.lengths[indices])
            )
            with autocast():
                losses = self.model.losses(move_to_device(batch, DEVICE))
            (sum(losses.values()) / batch.term_count).backward()
            self.stepper.step(1.0)
            self.model.zero_grad()

    def predict_batches(self, batches: Ints) -> None:
        examples = [inkmae.Example(self.windows.examples.windows[index].input) for index in batches.ravel()]
        with autocast():
            predict_examples(self.model.eval(), examples)


class PeerRunner:
    """Runs the padded ViT, with the same interface as `InkmaeRunner`."""

    def __init__(self, windows: WindowDataset, eager_attention: bool) -> None:
        self.windows = windows
        model = PaddedVit(ENCODER, len(windows.task.labels), windows.task.uses_pooling)
        self.model = use_eager_attention(model, eager_attention).to(DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.get_padded_batch = cache(self.build_padded_batch)  # filled during warmup

    def build_padded_batch(self, indices: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Return the normalized, padded patches and their valid mask, on the device."""
        batch = pack_patches(self.windows.load(np.array(indices), hash_seeds(indices)), hash_seeds(indices))
        return move_to_device(batch.segments.pad(batch.patches / 127.5 - 1), DEVICE)

    def compute_logits(self, indices: Ints) -> Tensor:
        with autocast():
            return self.model(*self.get_padded_batch(tuple(indices)))

    def train_batches(self, batches: Ints) -> None:
        for indices in batches:
            logits = self.compute_logits(indices)
            F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long)).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
            self.optimizer.step()
            self.optimizer.zero_grad()

    @torch.no_grad()
    def predict_batches(self, batches: Ints, by_length: bool = False) -> None:
        if by_length:
            batches = batches.ravel()[self.windows.examples.lengths[batches.ravel()].argsort()].reshape(batches.shape)
        torch.cat([self.compute_logits(indices).argmax(1) for indices in batches]).tolist()


def compare_on_dataset(name: str, task_name: str, path: Path, round_count: int) -> None:
    """Print the fine-tuning and prediction times on random batches of the file `path`."""
    task_class = find_task(task_name)
    all_examples = list(task_class.read(str(path), Columns()).examples)
    task = task_class.fit(all_examples)
    examples = random.Random(0).choices(all_examples, k=BATCH_SIZE * BATCHES_PER_ROUND * round_count)
    preprocessor = build_default_model(inkmae.Encoder(EncoderConfig(32, 1, 1))).preprocessor
    windows = WindowDataset(WindowedExamples.from_examples(examples, task, preprocessor, 4096), task, preprocessor)
    rounds = list(np.arange(len(examples)).reshape(-1, BATCHES_PER_ROUND, BATCH_SIZE))
    ours = InkmaeRunner(windows, graphs=ON_GPU)
    peers = [PeerRunner(windows, eager_attention) for eager_attention in (False, True)]
    cases = {
        "fine-tuning": (ours.train_batches, [peer.train_batches for peer in peers]),
        "prediction": (ours.predict_batches, [peer.predict_batches for peer in peers]),
        "prediction, peer sorted by length": (
            ours.predict_batches,
            [partial(peer.predict_batches, by_length=True) for peer in peers],
        ),
    }
    if ON_GPU:
        cases["fine-tuning, compared with ours without CUDA graphs"] = (
            ours.train_batches,
            [InkmaeRunner(windows, graphs=False).train_batches],
        )
    for case, (runner, peer_runners) in cases.items():
        our_seconds, *peer_seconds = time_interleaved(dict(enumerate([runner, *peer_runners])), rounds).values()
        best = min(peer_seconds, key=median)
        times = (f"{1000 * median(seconds) / BATCHES_PER_ROUND:.1f}" for seconds in (our_seconds, best))
        print_row(name, case, *times, format_speedup(our_seconds, best))


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_environment()
    print_header("Data", "Work", "Ours, ms per batch", "Peer, ms per batch", "Speedup")
    for name, (task_name, path) in DATASETS.items():
        compare_on_dataset(name, task_name, arguments.data / path, arguments.rounds)


if __name__ == "__main__":
    main()
