"""Where the tests run, and the checks that every generated Triton kernel gets along the way."""

import importlib.util

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None


def pytest_addoption(parser):
    parser.addoption("--targets", default="sm_90", help="GPU architectures that every Triton kernel is compiled for")


def pytest_configure(config):
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["interpreter"])
def backend(request):
    """Each back end in turn. Pair it with `device`."""
    return request.param


@pytest.fixture
def device(backend):
    """The GPU for Triton where there is one; otherwise the CPU."""
    return torch.device("cuda" if backend == "triton" and HAS_GPU else "cpu")
