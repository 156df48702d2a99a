"""The IR, its printer and verifier, index arithmetic and the minimum cut."""

import itertools
import math
import random

import pytest
import torch

from benchmarks.workloads import WORKLOADS
from tests.support import index_at
from tgrad import ir
from tgrad.autodiff.min_cut import SINK, SOURCE, sink_side
from tgrad.autodiff.reverse import vjp
from tgrad.ir.node import PRIMITIVES, make
from tgrad.ir.printer import format_graph
from tgrad.ir.verifier import InvalidGraph, verify
from tgrad.kernels.index import Axis, Index, digits, weighted
from tgrad.policy import Policy
from tgrad.rewrites.simplify import simplify
from tgrad.tools.calling import traced


def value(name, *shape, dtype=torch.float32):
    return ir.placeholder(name, shape, dtype, torch.device("cpu"), tracked=True)


def test_equal_computations_are_one_node():
    x = value("x", 3)
    assert ir.exp(x) * 2 is ir.exp(x) * 2
    assert x * 0.0 is not x * -0.0
    assert x + 0 is not x


def test_operands_of_two_dtypes_are_refused():
    with pytest.raises(TypeError, match="one dtype"):
        value("x", 3) + value("y", 3, dtype=torch.float64)


def test_graph_prints_as_python():
    x, w = value("x", 2, 3), value("layer.weight", 3)
    text = format_graph(ir.Graph([x, w], [ir.reduce_sum(ir.exp(x) * w + 1, [1])]), "f")
    compile(text, "graph", "exec")
    assert text.splitlines()[0] == "def f(x: f32[2, 3], layer_weight: f32[3]):"
    assert "f32[2, 1] = sum(" in text


def test_gradients_of_disjoint_slices_are_laid_side_by_side():
    x = value("x", 4, 6)
    y = ir.narrow(x, 1, 0, 3) * ir.narrow(x, 1, 3, 3)
    (gradient,) = vjp([y], [value("g", 4, 3)], [x])
    assert gradient.op.name == "concat"


@pytest.mark.parametrize("name", WORKLOADS)
def test_traced_and_derived_graphs_are_valid(name):
    graph = traced(*WORKLOADS[name](64), None).graph
    cotangents = [ir.placeholder_like("g", y, tracked=True) for y in graph.outputs]
    gradients = [g for g in vjp(graph.outputs, cotangents, graph.inputs) if g is not None]
    joint = ir.Graph([*graph.inputs, *cotangents], [*graph.outputs, *gradients])
    assert gradients
    verify(joint)
    verify(simplify(joint, Policy()))


def test_verifier_names_the_fault():
    x, y = value("x", 3), value("y", 4)
    with pytest.raises(InvalidGraph, match="not among the graph's inputs"):
        verify(ir.Graph([], [-x]))
    with pytest.raises(InvalidGraph, match="several shapes"):
        verify(ir.Graph([x, y], [make(PRIMITIVES["add"], [x, y], (), (3,))]))
    with pytest.raises(InvalidGraph, match="should have the type"):
        verify(ir.Graph([x], [ir.Node(PRIMITIVES["sum"], (x,), ((0,),), (3,), x.dtype, x.device, True)]))


def test_index_division_and_bounds_agree_with_integers():
    draw, axes = random.Random(0), (Axis(5), Axis(6))
    for _ in range(200):
        index = Index({axis: draw.randint(-7, 12) for axis in axes}, draw.randint(-9, 9))
        first, second = draw.randint(2, 8), draw.randint(2, 5)
        found = digits(index, [99, second, first])
        assert weighted(found, [first * second, first, 1]) == index
        for coordinates in itertools.product(range(5), range(6)):
            point = dict(zip(axes, coordinates, strict=True))
            whole = index_at(index, point)
            expected = [whole // first // second, whole // first % second, whole % first]
            assert [index_at(digit, point) for digit in found] == expected
            assert all(digit.bounds[0] <= x <= digit.bounds[1] for digit, x in zip(found, expected, strict=True))


def test_minimum_cut_agrees_with_brute_force():
    draw, inner = random.Random(0), range(6)
    for _ in range(60):
        pairs = itertools.product([SOURCE, *inner], [*inner, SINK])
        edges = [(a, b, draw.randint(1, 9)) for a, b in pairs if a != b and draw.random() < 0.4]

        def cost(side, edges=edges):
            return sum(capacity for a, b, capacity in edges if a not in side and b in side)

        subsets = ({SINK, *chosen} for size in range(7) for chosen in itertools.combinations(inner, size))
        assert cost(sink_side(edges)) == min(map(cost, subsets))
    with pytest.raises(ValueError, match="finite"):
        sink_side([(SOURCE, SINK, math.inf)])
