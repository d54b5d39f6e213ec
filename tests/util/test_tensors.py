import sys
from pathlib import Path

import pytest
import torch

from inkmae.util.tensors import read_tensors, write_tensors


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_tensors_do_not_map_their_file(tmp_path):
    path = tmp_path / "state.safetensors"
    write_tensors(path, {"momentum": torch.ones(4096)})
    tensors = read_tensors(path)
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert tensors["momentum"].sum() == 4096
