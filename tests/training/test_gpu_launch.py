"""The launches that one GPU can test: two DDP ranks that share it, and one FSDP2 rank under NCCL."""

import os

import pytest

import helpers
from helpers import MICRO_CONFIG, ROOT, needs_gpu, read_log, write_corpus
from launching import find_free_port, start_python

# NCCL refuses two ranks on one GPU, so these exchange their gradients over gloo.
GLOO_SCRIPT = f"""
import runpy, torch
torch.distributed.init_process_group("gloo")
runpy.run_path({str(ROOT / "main_pretrain.py")!r}, run_name="__main__")
"""


@needs_gpu
@pytest.mark.parametrize(("strategy", "world_size"), [("DDP", 2), ("FSDP2", 1)])
def test_compiled_ranks_on_a_gpu_match_a_plain_run(tmp_path, strategy, world_size):
    """Each rank sees only GPU 0, as under `srun --gpus-per-task=1`. LOCAL_RANK is not set."""
    flags = "--config", MICRO_CONFIG, "--data", write_corpus(tmp_path / "corpus.txt", 300), "--precision", "bf16"
    flags += "--steps", 20, "--batch_patches", 512, "--encoder.dim", 64, "--decoder.dim", 64
    script = ["-c", GLOO_SCRIPT] if strategy == "DDP" else [ROOT / "main_pretrain.py", "--shard", "true"]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    environment |= {"WORLD_SIZE": str(world_size), "CUDA_VISIBLE_DEVICES": "0"}
    arguments = *script, *flags, "--compile", "true", "--workers", 1, "--output", tmp_path / strategy
    ranks = [start_python(*arguments, env=environment | {"RANK": str(rank)}) for rank in range(world_size)]
    helpers.run_command("pretrain", *flags, "--workers", 0, "--output", tmp_path / "plain")
    outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * world_size, outputs
    assert f"on cuda in bfloat16 with {world_size} process" in outputs[0] and f"({strategy}), compiled" in outputs[0]
    losses, expected = ([line["loss"] for line in read_log(tmp_path / name)] for name in (strategy, "plain"))
    assert losses == pytest.approx(expected, rel=0.02)


@needs_gpu
@pytest.mark.parametrize(
    "flags", [["--graphs", "true"], ["--graphs", "true", "--compile", "true", "--fused_rope", "true"]]
)
def test_graphs_and_fused_rope_on_a_gpu_match_a_plain_run(tmp_path, flags):
    common = (
        "pretrain",
        "--config",
        MICRO_CONFIG,
        "--data",
        write_corpus(tmp_path / "corpus.txt", 300),
        "--precision",
        "bf16",
    )
    common += "--steps", 30, "--batch_patches", 512, "--encoder.dim", 64, "--decoder.dim", 64
    helpers.run_command(*common, "--workers", 0, "--output", tmp_path / "plain")
    helpers.run_command(*common, *flags, "--workers", 1, "--output", tmp_path / "fast")
    losses, expected = ([line["loss"] for line in read_log(tmp_path / name)] for name in ("fast", "plain"))
    assert losses == pytest.approx(expected, rel=0.02)
