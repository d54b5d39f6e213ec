import os
from pathlib import Path

import pytest
from hypothesis import settings

if not os.environ.get("INKMAE_TEST_GPU"):  # many tests compare bit for bit, which only a CPU promises
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel processes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The directory of real data sets beside the checkout. A test that needs it is skipped if it is absent."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("no real data beside the checkout")
    return directory


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INKMAE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def mock_cuda(monkeypatch):
    """Run the CUDA path on a CPU: plain attention replaces FlashAttention, and a second call replaces graph replay."""
    import torch

    from helpers import attend_per_segment

    class Graph:
        def __init__(self, function, after=None):
            self.function = function

        def replay(self):
            with torch.enable_grad():
                self.result = self.function()
            return self.result

    monkeypatch.setattr("inkmae.models.attention.flash_attention", attend_per_segment)
    monkeypatch.setattr("inkmae.models.kernels.graph_runner.Graph", Graph)
