"""One plan, and one build of it, serves every size. The graphs are built by hand, and the interpreter is the oracle."""

import pytest
import torch

from tgrad import ir, policy
from tgrad.frontend.library import LibraryRoutine
from tgrad.ir import size
from tgrad.ir.calls import TensorType, ValueChanged, measure
from tgrad.ir.conditions import Facts, checker
from tgrad.ir.size import Symbol, concrete
from tgrad.ir.strides import dense_strides
from tgrad.kernels.c import tiling
from tgrad.kernels.c.backend import CRenderer
from tgrad.planner.plan import make_plan
from tgrad.planner.schedule import make_schedule, render
from tgrad.rewrites.ownership import Request, Sharing
from tgrad.runtime.executor import make_program
from tgrad.runtime.interpreter import Interpreted

CPU = torch.device("cpu")
ROWS, COLUMNS = Symbol("s0", 57, "x.shape[0]", least=2), Symbol("s1", 41, "x.shape[1]", least=2)
SCALE = Symbol("f0", 0.3, "scale")


def tensor(*shape):
    return ir.placeholder("x", shape, torch.float64, CPU, tracked=False)


def built(graph):
    """The program, the interpreted one, and the launches."""
    requests = [Request(dense_strides(x.shape), Sharing.NONE) for x in graph.outputs]
    strides, renderer = [dense_strides(x.shape) for x in graph.inputs], CRenderer()
    plan = make_plan(graph, strides, requests, CPU, renderer.limits, policy.DEFAULT)
    work, stops = render(plan, renderer, "test")
    schedule = make_schedule(plan.inputs, work, plan.outputs, stops, reuse=True)
    kernels = dict(zip([x.kernel for x in schedule.launches], renderer.build(schedule.launches)[0], strict=True))
    return make_program(schedule, kernels, {}, CPU, "test"), Interpreted(graph, requests), schedule.launches


def softmax(x, axis):
    weights = ir.exp(x - ir.reduce_max(x, [axis]))
    return weights / ir.reduce_sum(weights, [axis])


def heads(x, n, m):
    wide = ir.concat([x * k for k in (1, 2, 3, 4, 5, 6)], 1)
    return [ir.sin(ir.reshape(ir.permute(ir.reshape(wide, (n, 6, m)), (1, 0, 2)), (6 * n, m)))]


def lookups(x, n, m):
    index = ir.fmod(ir.positions((n, m), 0, CPU, torch.int64) * 7 + ir.positions((n, m), 1, CPU, torch.int64), n)
    return [ir.gather(x, index, 0), ir.scatter(x * 2, index, x, 0, "sum")]


GRAPHS = {
    "rows": lambda x, n, m: [softmax(x * SCALE.number, 1) / m],
    "columns": lambda x, n, m: [softmax(x, 0)],
    "sums": lambda x, n, m: [ir.reduce_sum(x, axes) for axes in ([0], [1], [0, 1])],
    "scans": lambda x, n, m: [ir.scan(x, 0, "sum", False), ir.scan(x, 1, "sum", True)],
    "stencil": lambda x, n, m: [ir.pad(ir.narrow(x, 1, 1, m - 1) - ir.narrow(x, 1, 0, m - 1), 1, 1, 0) * ir.flip(x, 0)],
    "joined": lambda x, n, m: [softmax(ir.concat([x, ir.narrow(x, 1, 0, 1), ir.cos(x)], 1), 1), ir.concat([x, -x], 0)],
    "uneven reshape": lambda x, n, m: [ir.reshape(ir.permute(x, (1, 0)), (n, m)) * x],
    "every third": lambda x, n, m: [ir.every_nth(x, 1, 0, (m + 2) // 3, 3) * 2],
    "product": lambda x, n, m: [ir.tanh(ir.matmul(ir.sin(x), ir.permute(x, (1, 0))))],
    "heads": heads,
    "lookups": lookups,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_one_plan_serves_many_sizes(name, monkeypatch):
    for constant in ("_TILE_WORK", "_STREAMED_BYTES", "_PREFETCHED_BYTES"):  # so that small tensors are cut into tiles
        monkeypatch.setattr(tiling, constant, 1024)
    with Facts(tracing=True).open() as traced:
        x = tensor(ROWS.number, COLUMNS.number)
        graph = ir.Graph([x], GRAPHS[name](x, *x.shape))
    with Facts(traced).open() as planned:
        program, reference, _ = built(graph)
    holds = checker(planned.all_conditions())
    for rows, columns in [(57, 41), (3, 7), (64, 64), (8, 300), (333, 9), (128, 17)]:
        given = {ROWS: rows, COLUMNS: columns, SCALE: rows / 50}
        assert holds(given), planned.all_conditions()
        with size.bound(given):
            data = torch.randn(concrete(x.shape), dtype=torch.float64)
            torch.testing.assert_close(program([data]), reference([data]))


def test_offsets_of_32_bits_are_a_condition():
    with Facts().open() as facts:
        x = tensor(ROWS.number, COLUMNS.number)
        built(ir.Graph([x], GRAPHS["uneven reshape"](x, *x.shape)))
    holds = checker(facts.needed())
    assert holds({ROWS: 4096, COLUMNS: 4096}) and not holds({ROWS: 1 << 16, COLUMNS: 1 << 15})


def test_late_symbols_are_bound_before_they_are_used_and_then_checked():
    kept, total = Symbol("u0", 20, "the count", least=2, is_late=True), Symbol("u1", 1.5, "the sum", is_late=True)
    with Facts(tracing=True).open() as traced:
        x = tensor(ROWS.number)
        types = [TensorType((n,), (1,), torch.float64, CPU) for n in (ROWS.number, kept.number)]
        routine = LibraryRoutine("positive", lambda x: [x[x > 0]], types[:1], types[1:])
        routine.binds = {kept: (0, 0)}
        (positive,) = ir.library(routine, [x * 2])
        effects = [positive.inputs[0], measure(ir.reshape(ir.reduce_sum(positive, [0]), ()), total)]
        graph = ir.Graph([x], [positive / total.number, x * kept.number + total.number], effects)
        assert kept.number < 100
    with Facts(traced).open():
        program, _, _ = built(graph)
    for count in (30, 9, 150):
        data = torch.linspace(-1, 1, count, dtype=torch.float64)
        expected = data[data > 0] * 2
        with size.bound(given := {ROWS: count}):
            got = program([data])
        torch.testing.assert_close(got, [expected / expected.sum(), data * len(expected) + expected.sum()])
        assert given[kept] == len(expected)
    for data in (torch.ones(100), torch.tensor([-1.0, 1.0])):
        with size.bound({ROWS: len(data)}), pytest.raises(ValueChanged, match="the count took the value"):
            program([data.double()])
