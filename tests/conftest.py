"""`pytest -m gpu` runs tests/gpu over CUDA and NCCL. Any other command runs the same tests on CPU ranks."""

import gc
import os
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
GPU_TESTS = ROOT / "tests/gpu"


def _wants_gpu(config):
    return config.getoption("markexpr").split()[:1] == ["gpu"]


def pytest_configure(config):
    # The processes that tests start must import this clone too, whether it is installed or not.
    paths = [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if _wants_gpu(config):
        if not torch.cuda.is_available():
            raise pytest.UsageError(
                f"torch {torch.__version__} sees no GPU, so nothing was checked. "
                "`pytest tests/gpu` runs the same tests on CPU ranks."
            )
        os.environ["TWINSHARD_TEST_DEVICE"] = "cuda"  # before tests.pool is imported, here and in every rank


def pytest_ignore_collect(collection_path, config):
    """The other tests import packages that a cluster need not have."""
    if _wants_gpu(config) and collection_path.is_file() and GPU_TESTS not in collection_path.parents:
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if GPU_TESTS in item.path.parents:
            item.add_marker("gpu")
    gc.freeze()  # all is imported by now, and need not be walked again by every full collection


def pytest_terminal_summary(terminalreporter, config):
    if _wants_gpu(config):
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        cards = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        terminalreporter.write_line(f"The ranks ran on {cards}, with torch {torch.__version__} and NCCL {nccl}.")
    elif os.environ.get("TWINSHARD_TEST_DEVICE", "cpu") == "cpu":
        terminalreporter.write_line("The ranks ran on CPUs. `pytest -m gpu` checks a GPU.")
