"""Under torch.use_deterministic_algorithms, scattered sums compile, and no kernel adds floats with atomics."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.support import assert_like_eager, leaf
from tgrad import compile, ir, policy
from tgrad.autodiff.differentiable import Differentiable, Result
from tgrad.ir.indexing import SCATTER

SCATTERS = {
    "subscript": lambda x, i: x[i].sin(),
    "embedding": lambda x, i: F.embedding(i, x, scale_grad_by_freq=True).sin(),
    "gather": lambda x, i: x.gather(1, i.view(5, 4)).sin(),
    "index_add": lambda x, i: x.t().index_add(1, i[:5], x.t().exp()).sin(),
    "mean": lambda x, i: x.scatter_reduce(0, i.view(5, 4), x[:, :4].exp(), "mean").sin(),
    "accumulate": lambda x, i: x.index_put((i,), x[0].exp(), accumulate=True).sin(),
    "empty": lambda x, i: x[i[:0]].sin(),
}


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def arguments(dtype=torch.float64):
    return leaf(5, 6, dtype=dtype), torch.randint(5, (20,))


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_equal_eagers(name, backend, device):
    with deterministic():
        assert_like_eager(SCATTERS[name], arguments(), backend, device, order=2 if name == "subscript" else 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_mode_takes_atomics_out_of_the_kernels(dtype):
    def uses_atomics():
        kernels = tgrad.explain(SCATTERS["subscript"], arguments(dtype), target="sm_90").kernels
        return any("atomic" in kernel.source for kernel in kernels)

    assert uses_atomics()
    with deterministic():
        assert not uses_atomics()
    assert uses_atomics()


def test_a_graph_is_the_same_in_either_mode_until_a_program_is_built():
    like = ir.full(0.0, (4,), torch.float32, torch.device("cpu"))
    x = ir.placeholder_like("x", like, tracked=True)
    with deterministic():
        scattered = ir.scatter(x, ir.cast(x, torch.int32), x, 0, "sum")
    source = Differentiable(ir.Graph([x], [scattered]), [(1,)], [Result(scattered, (1,))])
    job = compile.without_saving(source, policy.DEFAULT)
    assert scattered.op is compile.rewrite(job, policy.DEFAULT).outputs[0].op is SCATTER
    with deterministic():
        assert all(node.op is not SCATTER for node in compile.rewrite(job, policy.DEFAULT).nodes)


def test_a_bad_index_still_raises(backend):
    jitted = tgrad.jit(lambda x, i: x.index_add(0, i, x), backend=backend, strict=True)
    with deterministic():
        jitted(torch.ones(2), torch.tensor([0, 0]))
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            jitted(torch.ones(2), torch.tensor([0, 2]))
