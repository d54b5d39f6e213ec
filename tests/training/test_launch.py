"""The settings that launchers pass in environment variables."""

import pytest
import torch

from inkmae import UserError
from inkmae.training.config import TrainConfig
from inkmae.training.distributed import context
from inkmae.training.distributed.context import DistributedContext
from inkmae.training.distributed.launch import apply_launcher_settings


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("ACCELERATE_MIXED_PRECISION", "fp16", {"precision": "fp16"}),
        ("ACCELERATE_MIXED_PRECISION", "no", {}),
        ("ACCELERATE_USE_FSDP", "true", {"shard": True}),
        ("ACCELERATE_USE_CPU", "True", {"device": "cpu"}),
        ("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR", {"compile": True}),
    ],
)
def test_launcher_setting_is_applied(monkeypatch, variable, value, expected):
    monkeypatch.setenv(variable, value)
    assert apply_launcher_settings(TrainConfig()) == TrainConfig(**expected)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron-LM"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true"}, "offloading"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, "fp8"),
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, "--precision is fp32"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, "--micro_patches"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not"),
    ],
)
def test_unsupported_launch_is_rejected_in_one_line(monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message) as caught:
        DistributedContext(TrainConfig(precision="fp32"))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("environment", "gpu_count", "expected"),
    [
        ({"RANK": "13", "LOCAL_RANK": "5"}, 8, 5),
        ({"RANK": "13", "LOCAL_RANK": "5"}, 1, 0),  # srun --gpus-per-task=1
        ({"RANK": "13", "SLURM_LOCALID": "2"}, 8, 2),
        ({"RANK": "13"}, 8, 5),
    ],
)
def test_local_rank_is_a_visible_gpu(monkeypatch, environment, gpu_count, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    assert context.get_local_rank("cuda") == expected
