"""Where the tests run, and the checks that every generated Triton kernel gets along the way."""

import gc
import sys

import pytest
import torch

from tgrad import policy
from tgrad.kernels.triton import backend as triton_backend

HAS_GPU = torch.cuda.is_available()
# Compiling takes most of a Triton test's time. In these folders only `make test-targets` does it.
NOT_ABOUT_KERNELS = ("autodiff", "end_to_end", "guards", "runtime")


def pytest_addoption(parser):
    parser.addoption("--targets", default="sm_90", help="GPU architectures that every Triton kernel is compiled for")
    parser.addoption("--sizes-backend", default="interpreter", help="on which the workloads run at changing sizes")


def pytest_configure(config):
    policy.DEFAULT = policy.Policy(verify=True)
    torch.set_num_threads(1)
    # If Dynamo runs before a process's first backward pass, its forked children cannot run one.
    torch.ones((), requires_grad=True).backward()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _leaves_no_hooks():
    before = sys.gettrace(), sys.getprofile(), gc.isenabled()
    yield
    assert (sys.gettrace(), sys.getprofile(), gc.isenabled()) == before


@pytest.fixture(autouse=True)
def launches(request, monkeypatch):
    """Compiles each emulated Triton launch to machine code too, and checks its bounds and races. Lists its traffic."""
    emulate, traffic = triton_backend.emulate, []
    targets = request.config.getoption("--targets").split(",")
    if len(targets) == 1 and request.path.parent.name in NOT_ABOUT_KERNELS:
        targets = []

    def checked(run, *args, **options):
        from triton import OutOfResources

        from tgrad.kernels.triton.without_gpu import audit, offline

        for target in targets:
            try:
                with offline.compiling(target):
                    run(*args, **options)
            except OutOfResources as error:
                # An emulated blockwise kernel is planned for sm_90's memory. test_triton_sweeps.py checks the others'.
                if target == "sm_90" or "num_stages" not in options or not error.name.startswith("shared memory"):
                    raise
        with audit.auditing() as records:
            emulate(run, *args, **options)
        traffic.extend(records)

    monkeypatch.setattr(triton_backend, "emulate", checked)
    return traffic


@pytest.fixture(params=["interpreter", "c", "triton"])
def backend(request):
    """Each back end in turn. Pair it with `device`."""
    return request.param


@pytest.fixture
def device(backend):
    """The GPU for Triton where there is one; otherwise the CPU."""
    return torch.device("cuda" if backend == "triton" and HAS_GPU else "cpu")
