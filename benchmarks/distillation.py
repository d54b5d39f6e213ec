"""Ablations of distillation: short runs of `tiny` that each change one setting, scored on dev data.

    python benchmarks/starter_corpus.py --scale 0.15 --output runs/distillation/corpus
    python benchmarks/distillation.py
    python benchmarks/distillation.py --model starter

Every variant is fine-tuned at the learning rate of a model without distillation, and a --model at its default learning
rate. Run the same command again to resume.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import scale

import inkmae
from inkmae.data.labeled.examples import Columns
from inkmae.tasks import find_task
from inkmae.training.finetuning.defaults import get_default_lr

from support.common import build_argument_parser, print_header, print_row

MULTILINGUAL_MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TOKEN_FEATURES = {"teacher.model": "google-bert/bert-base-multilingual-cased", "teacher.layer": 5}
WORD_VECTORS = {"words.model": MULTILINGUAL_MINILM, "words.count": 15000}
BOTH_TEACHERS = TOKEN_FEATURES | WORD_VECTORS
MODERN_BLOCK = {
    "encoder.norm": "rms",
    "encoder.activation": "swiglu",
    "encoder.mlp_ratio": 2.75,
    "encoder.qk_norm": True,
}
MINILM = BOTH_TEACHERS | {"teacher.model": MULTILINGUAL_MINILM, "teacher.layer": 6}
NOISE = {f"noise.{kind}": 0.05 for kind in ("upper", "title", "shuffle", "delete")}
VARIANTS: dict[str, dict[str, Any]] = {
    "no pretraining": {"steps": 1, "optim.lr": 1e-12},
    "pixels alone": {},
    "all three": BOTH_TEACHERS,
    "all three, another seed": BOTH_TEACHERS | {"seed": 1},
    "no pixel loss": BOTH_TEACHERS | {"pixel_weight": 0},
    "no word vectors": TOKEN_FEATURES,
    "no token features": WORD_VECTORS,
    "RMSNorm, SwiGLU, QK-norm": BOTH_TEACHERS | MODERN_BLOCK,
    "layer 8": BOTH_TEACHERS | {"teacher.layer": 8},
    "bert-base-cased": BOTH_TEACHERS | {"teacher.model": "google-bert/bert-base-cased"},
    "multilingual MiniLM, layer 6": MINILM,
    "MiniLM, layer 9": MINILM | {"teacher.layer": 9},
    "MiniLM, 10% masked": MINILM | {"mask.ratio": 0.1},
    "MiniLM, width 96, depth 7": MINILM | {"encoder.dim": 96, "encoder.heads": 3, "encoder.depth": 7},
    "MiniLM, a fifth with case or typos": MINILM | NOISE,
    "MiniLM, English alone": MINILM | {"data": ["english.txt"]},
    "MiniLM, with the books": MINILM | {"data": ["english.txt", "books.txt", "other-languages.txt"]},
}
EWT = "ud/UD_English-EWT/en_ewt-ud-train-subset.conllu", "ud/UD_English-EWT/en_ewt-ud-dev.conllu"
VTB = "ud/UD_Vietnamese-VTB/vi_vtb-ud-train.conllu", "ud/UD_Vietnamese-VTB/vi_vtb-ud-dev.conllu"
FINETUNING_TASKS = {
    "POS en": ("tag", "accuracy", EWT),
    "LAS en": ("parse", "las", EWT),
    "POS vi": ("tag", "accuracy", VTB),
}


def write_treebank_subset(file: Path, count: int, directory: Path) -> Path:
    """Write `count` evenly spaced sentences of a CoNLL-U file into `directory`, and return the new file's path."""
    sentences = re.split(r"\n\n+", file.read_text(encoding="utf-8").strip())
    subset = sentences[:: len(sentences) // count][:count]
    path = directory / file.name
    path.write_text("".join(f"{sentence}\n\n" for sentence in subset), encoding="utf-8")
    return path


def score_finetuning(model: inkmae.Model, data: Path, directory: Path, lr: float | None = None) -> dict[str, float]:
    """Fine-tune `model` on 600 sentences of each task, and return the dev scores."""
    directory.mkdir(parents=True, exist_ok=True)
    settings = {"epochs": 10, "eval_every": 10**9, "optim.lr": lr}
    scores = {}
    for name, (task, metric, (train, dev)) in FINETUNING_TASKS.items():
        files = {
            "train": write_treebank_subset(data / train, 600, directory),
            "dev": write_treebank_subset(data / dev, 1000, directory),
        }
        run = inkmae.finetune(model=model, task=task, output=directory / name, **settings, **files)
        scores[name] = run.metrics["dev"][metric]
    return scores


def score_linear_probe(model: inkmae.Model, data: Path) -> dict[str, float]:
    """Cross-validate a linear probe on SST-2's training file, since its dev file is the scoreboard's test set."""
    phrases = find_task("classify").read(str(data / "glue/SST-2/train.tsv"), Columns()).examples[:4000]
    vectors = scale(model.embed([example.input for example in phrases]).numpy())
    targets = [example.target for example in phrases]
    accuracies = cross_val_score(LogisticRegression(alpha=10, max_iter=500), vectors, targets)
    return {"SST-2, frozen": float(np.mean(accuracies))}


def score_saved_model(name: str, data: Path, output: Path) -> dict[str, float]:
    """Return all scores of the model that `inkmae.load(name)` loads."""
    model = inkmae.load(name)
    directory = output / "models" / re.sub(r"\W+", "-", name)
    return score_finetuning(model, data, directory) | score_linear_probe(model, data)


def score_variant(name: str, data: Path, output: Path) -> dict[str, float]:
    """Pretrain the variant `name` and return all its scores, which are cached in its directory."""
    directory = output / re.sub(r"\W+", "-", name)
    file = directory / "scores.json"
    if not file.exists():
        settings = {"steps": 1000, "data": ["english.txt", "other-languages.txt"], "log_every": 100} | VARIANTS[name]
        settings["data"] = [output / "corpus" / corpus for corpus in settings["data"]]
        model = inkmae.pretrain("tiny", eval_every=10**9, output=directory / "run", **settings).model
        scores = score_finetuning(model, data, directory, get_default_lr(model.encoder.config))
        scores |= score_linear_probe(model, data)
        file.write_text(json.dumps(scores), encoding="utf-8")
    return json.loads(file.read_text(encoding="utf-8"))


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/distillation"))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="NAME")
    parser.add_argument("--model", nargs="+", help="score these models instead of the variants")
    arguments = parser.parse_args()
    compute_scores = score_saved_model if arguments.model else score_variant
    for index, name in enumerate(arguments.model or arguments.variants):
        scores = compute_scores(name, arguments.data, arguments.output)
        if index == 0:
            print_header("Pretraining", *scores)
        print_row(name, *(f"{100 * score:.1f}" for score in scores.values()))


if __name__ == "__main__":
    main()
