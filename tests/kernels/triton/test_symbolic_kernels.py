"""One Triton plan is right at every size, keeps its 128-bit accesses, and does not spill."""

from dataclasses import replace

import pytest
import torch

from tests.planner.test_symbolic_plans import GRAPHS, softmax
from tgrad import ir, policy
from tgrad.ir import size
from tgrad.ir.conditions import Facts, checker
from tgrad.ir.size import Symbol, concrete
from tgrad.ir.strides import dense_strides
from tgrad.kernels.triton import autotune
from tgrad.kernels.triton.backend import TARGETS, TritonRenderer
from tgrad.kernels.triton.without_gpu import offline
from tgrad.planner.plan import make_plan
from tgrad.planner.schedule import make_schedule, render
from tgrad.rewrites.ownership import Request, Sharing
from tgrad.runtime.executor import make_program
from tgrad.runtime.interpreter import Interpreted

CPU, H100 = torch.device("cpu"), TARGETS["sm_90"]
# So that small tensors take several blocks and several steps of each loop.
TINY = replace(H100, processors=1, threads=32, resident_threads=128, resident_row_threads=128, looped_threads=32)


def symbols(*traced):
    return [Symbol(f"s{at}", value, f"x.shape[{at}]", least=2) for at, value in enumerate(traced)]


def planned(build, shape, dtype=torch.float64, model=H100):
    """The graph, what is wanted of it, its schedule, and the test of the plan's conditions."""
    with Facts(tracing=True).open() as traced:
        x = ir.placeholder("x", shape, dtype, CPU, tracked=False)
        graph = ir.Graph([x], build(x, *shape))
    with Facts(traced).open() as facts:
        requests = [Request(dense_strides(y.shape), Sharing.NONE) for y in graph.outputs]
        renderer = TritonRenderer(model)
        plan = make_plan(graph, [dense_strides(shape)], requests, CPU, renderer.limits, policy.DEFAULT)
        work, stops = render(plan, renderer, "test")
        schedule = make_schedule(plan.inputs, work, plan.outputs, stops, reuse=True)
    return graph, requests, schedule, checker(facts.all_conditions())


def assert_right_at(cases, build, shape, model):
    graph, requests, schedule, holds = planned(build, shape, model=model)
    with Facts().open():
        built, _ = TritonRenderer(model, emulated=True).build(schedule.launches)
        kernels = {launch.kernel: kernel for launch, kernel in zip(schedule.launches, built, strict=True)}
        program, reference = make_program(schedule, kernels, {}, CPU, "test"), Interpreted(graph, requests)
    for given in cases:
        assert holds(given)
        with size.bound(given):
            data = torch.randn(concrete(shape), dtype=torch.float64)
            torch.testing.assert_close(program([data]), reference([data]))
    return schedule.launches


def norm_with_column_sums(x, n, m):
    wide = ir.cast(x, torch.promote_types(x.dtype, torch.float32))
    centred = wide - ir.reduce_sum(wide, [1]) / m
    normal = centred * ir.rsqrt(ir.reduce_sum(centred * centred, [1]) / m + 1e-5)
    return [ir.cast(y, x.dtype) for y in (normal, ir.reduce_sum(normal * wide, [0]))]


CASES = {name: GRAPHS[name] for name in ("rows", "sums", "scans", "stencil", "uneven reshape", "lookups")}
CASES["column sums"] = norm_with_column_sums


@pytest.mark.parametrize("name", CASES)
def test_one_plan_serves_many_sizes(name):
    n, m = symbols(19, 41)
    cases = [{n: rows, m: columns} for rows, columns in [(3, 3), (2, 220), (70, 9)]]
    assert_right_at(cases, CASES[name], (n.number, m.number), TINY)


def test_column_sums_of_a_row_that_is_held_are_right_with_few_rows_and_many():
    (n,) = symbols(500)
    main, _ = assert_right_at([{n: 2}, {n: 301}], norm_with_column_sums, (n.number, 24), TINY)
    assert main.tiling.row_loop is None and concrete(main.tiling.grid) > 1


def test_a_row_of_a_late_length_is_right_far_from_its_hint():
    late = Symbol("u0", 3, "the count", least=2, is_late=True)
    assert_right_at([{late: 2}, {late: 1001}], lambda x, n: [softmax(x, 0)], (late.number,), H100)


def test_offsets_are_32_bit_on_a_condition_and_64_bit_past_it():
    def column_sums(x, n, m):
        return [ir.reduce_sum(ir.sin(x), [0])]

    (small,), (large,) = symbols(4096), symbols(2**20)
    *_, narrow, holds = planned(column_sums, (small.number, 4096), torch.float32)
    assert holds({small: 2**19 - 2**10}) and not holds({small: 2**19})
    assert "int64" not in narrow.launches[0].source
    *_, wide, holds = planned(column_sums, (large.number, 4096), torch.float32)
    assert holds({large: 2}) and holds({large: 2**30})
    assert "tl.cast(s0, tl.int64)" in wide.launches[0].source
    assert compiled(wide.launches[0], {}).load_bits == {128}


def compiled(launch, given):
    with size.bound(given), offline.compiling("sm_90") as found:
        launch.bound([torch.empty(concrete(x.span), dtype=x.dtype, device="meta") for x in launch.kernel.buffers])()
    return found[0]


def in_float32(function):
    return lambda x, n, m: [ir.cast(function(ir.cast(x, torch.float32)), x.dtype)]


KERNELS = {
    "pointwise": in_float32(ir.exp),
    "softmax": in_float32(lambda x: softmax(x, 1)),
    "norm": norm_with_column_sums,
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 1000), (torch.float32, 4096)])
def test_any_number_of_rows_moves_in_128_bits_with_one_binary(name, dtype, width):
    (n,) = symbols(8192)
    launch = planned(KERNELS[name], (n.number, width), dtype)[2].launches[0]
    odd, even = (compiled(launch, {n: rows}) for rows in (4099, 4096))
    assert (odd.load_bits, odd.spill_bytes) == ({128}, 0) and 128 in odd.store_bits
    assert odd.assembly == even.assembly


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 4096), (torch.float32, 96)])
def test_a_symbolic_width_moves_in_128_bits_where_it_is_aligned(name, dtype, width):
    n, m = symbols(8192, width)
    launch = planned(KERNELS[name], (n.number, m.number), dtype)[2].launches[0]
    aligned, ragged = (compiled(launch, {n: 4099, m: columns}) for columns in (2 * width, width + 1))
    partial_sums = {32} if name == "norm" else set()  # a short row has fewer than four for each thread
    assert aligned.load_bits - partial_sums == aligned.store_bits - partial_sums == {128}
    assert aligned.spill_bytes == ragged.spill_bytes == 0


def test_a_width_that_is_a_multiple_by_its_form_always_moves_in_128_bits():
    n, m = symbols(8192, 100)
    launch = planned(KERNELS["softmax"], (n.number, 8 * m.number), torch.bfloat16)[2].launches[0]
    found = compiled(launch, {n: 4099, m: 77})
    assert (found.load_bits, found.store_bits, found.spill_bytes) == ({128}, {128}, 0)


def test_autotuning_times_a_symbolic_kernel_at_the_present_sizes(tmp_path, monkeypatch):
    def seconds(launches):
        with offline.compiling("sm_90") as found:
            autotune.runner(launches)()
        return 1 / found[0].grid[0]

    monkeypatch.setenv("TGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "seconds", seconds)
    monkeypatch.setattr(autotune, "CHANGES", [{"threads": 64}])
    (n,) = symbols(1 << 20)
    (launch,) = planned(lambda x, n: [x * n], (n.number,), torch.float32)[2].launches
    with Facts().open():
        assert autotune.tuned(launch.kernel, H100, "card").threads == 64


def test_of_two_symbolic_axes_of_a_row_the_shorter_is_held_with_headroom():
    def centred_and_summed(x, k, n, m):
        centred = x - ir.reduce_sum(x, [1, 2]) / (n * m)
        return [centred, ir.reduce_sum(centred * centred, [2])]

    n, m = symbols(6, 50)
    shape = (3, n.number, m.number)
    (launch,) = assert_right_at([{n: 2, m: 300}, {n: 24, m: 7}], centred_and_summed, shape, H100)
    assert launch.tiling.row_loop.size is m.number
    assert not planned(centred_and_summed, shape)[3]({n: 1000, m: 7})


def test_a_late_axis_is_never_held_beside_a_longer_one():
    def centred_and_summed(x, k, n, m):
        centred = x - ir.reduce_sum(x, [1, 2])
        return [centred, ir.reduce_sum(centred * centred, [2])]

    late = Symbol("u0", 2, "the count", least=2, is_late=True)
    *_, holds = planned(centred_and_summed, (64, late.number, 50_000))
    assert holds({late: 500})
