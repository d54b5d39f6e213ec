import json
import os

import pytest
import torch

from inkmae import UserError
from inkmae.inference import checkpoints


def write_step(directory, step, size=4):
    checkpoint = checkpoints.Checkpoint({"w": torch.full([size], float(step))}, {}, {"step": step})
    checkpoints.write_checkpoint(directory, step, checkpoint, keep=2)


def list_steps(directory):
    return [checkpoints.read_checkpoint(path).state["step"] for path in checkpoints.list_checkpoints(directory)]


def test_latest_checkpoints_are_kept_and_a_partial_one_is_ignored(tmp_path):
    for step in (9, 10, 11):
        write_step(tmp_path, step)
    (tmp_path / "partial").mkdir()
    (tmp_path / "partial" / "weights.safetensors").write_bytes(b"half of step 12")
    assert list_steps(tmp_path) == [10, 11]
    assert checkpoints.read_checkpoint(checkpoints.find_latest_checkpoint(tmp_path)).weights["w"][0] == 11
    write_step(tmp_path, 12)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-00000011", "step-00000012"]


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "state.json"])
def test_truncated_checkpoint_falls_back_to_the_previous_one(tmp_path, caplog, name):
    write_step(tmp_path, 1)
    write_step(tmp_path, 2)
    file = tmp_path / "step-00000002" / name
    os.truncate(file, file.stat().st_size - 3)
    assert checkpoints.find_latest_checkpoint(tmp_path, rename_damaged=True).name == "step-00000001"
    assert name in caplog.text and "Using step-00000001" in caplog.text
    write_step(tmp_path, 2)
    assert list_steps(tmp_path) == [1, 2]


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(tmp_path):
    write_step(tmp_path, 1)
    (tmp_path / "step-00000001" / "weights.safetensors").unlink()
    with pytest.raises(UserError, match="No checkpoint is intact"):
        checkpoints.find_latest_checkpoint(tmp_path)


def test_a_failed_write_leaves_the_earlier_checkpoints(tmp_path):
    resource = pytest.importorskip("resource")
    write_step(tmp_path, 1)
    write_step(tmp_path, 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(UserError, match=r"step 3 could not be saved.*step-00000002 is intact"):
            write_step(tmp_path, 3, size=1 << 21)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list_steps(tmp_path) == [1, 2] and not (tmp_path / "partial").exists()


def test_a_newer_format_is_rejected(tmp_path):
    write_step(tmp_path, 1)
    write_step(tmp_path, 2)
    (tmp_path / "step-00000002" / "state.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        checkpoints.find_latest_checkpoint(tmp_path, rename_damaged=True)
