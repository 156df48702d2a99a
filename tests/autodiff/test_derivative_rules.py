"""Every derivative rule, of a primitive or of a lowering, passes torch's gradcheck and gradgradcheck."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import special

import tgrad
from tgrad import ir
from tgrad.autodiff.differentiable import Differentiable, Result
from tgrad.frontend.library import LibraryRoutine
from tgrad.ir.markers import copy, named
from tgrad.ir.node import PRIMITIVES
from tgrad.ir.strides import dense_strides
from tgrad.ir.updates import update
from tgrad.runtime.backends import Compiler
from tgrad.runtime.bridge import compiled_graph

CPU = torch.device("cpu")


def operands():
    """Within (0, 1), and away from ties and round numbers."""
    a = torch.tensor([[0.21, 0.83, 0.47], [0.64, 0.12, 0.36]], dtype=torch.float64)
    b = torch.tensor([[0.58, 0.31, 0.92], [0.17, 0.73, 0.26]], dtype=torch.float64)
    return a.requires_grad_(), b.requires_grad_()


def assert_twice_differentiable(fn, **tolerances):
    assert torch.autograd.gradcheck(fn, operands(), **tolerances)
    assert torch.autograd.gradgradcheck(fn, operands(), fast_mode=True, **tolerances)


def index(a):
    return ir.fmod(ir.positions(a.shape, 1, CPU) + ir.positions(a.shape, 0, CPU), 2)


def library_call(a, b):
    kind = ir.TensorType(a.shape, dense_strides(a.shape), a.dtype, CPU)
    return ir.library(LibraryRoutine("pair", lambda a, b: [a * b, a.sin()], [kind] * 2, [kind] * 2), [a, b])[0]


PRIMITIVE_USES = {
    "update": lambda a, b: update(ir.concat([ir.narrow(b, 0, 0, 1), ir.narrow(a, 0, 1, 1)], 0), a, [b], None),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **{name: getattr(ir, name) for name in ("fmod", "maximum", "minimum", "atan2", "hypot")},
    **{
        name: lambda a, b, name=name: getattr(ir, name)(a)
        for name in ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sigmoid", "sin", "cos", "tan", "asin", "acos",
                     "atan", "sinh", "cosh", "tanh", "asinh", "atanh", "erf", "erfc", "floor", "ceil", "trunc")
    },
    "div": operator.truediv,
    "pow": ir.power,
    "copysign": lambda a, b: ir.copysign(a - 0.4, b - 0.5),
    "neg": lambda a, b: -a,
    "abs": lambda a, b: ir.absolute(a - b),
    "acosh": lambda a, b: ir.acosh(a + 1),
    "round": lambda a, b: ir.round_even(a),
    "where": lambda a, b: ir.where(a < b, a, b * b),
    "cast": lambda a, b: ir.cast(ir.cast(a, torch.float32), torch.float64),
    "require": lambda a, b: ir.require(a, b > 0, "positive"),
    "copy": lambda a, b: copy(a, 0),
    "reshape": lambda a, b: ir.reshape(a, (3, 2)),
    "permute": lambda a, b: ir.permute(ir.reshape(ir.concat([a, b], 0), (2, 2, 3)), (2, 0, 1)),
    "broadcast": lambda a, b: ir.broadcast(ir.unsqueeze(a, 1), (2, 2, 2, 3)),
    "narrow": lambda a, b: ir.narrow(a, 1, 1, 2) * ir.narrow(a, 1, 0, 1),
    "pad": lambda a, b: ir.pad(a, 1, 1, 2),
    "concat": lambda a, b: ir.concat([a, ir.narrow(b, 1, 0, 1), a], 1),
    "flip": lambda a, b: ir.flip(a, 1),
    "sum": lambda a, b: ir.reduce_sum(a, [1]),
    "prod": lambda a, b: ir.reduce_prod(a - 0.21, [1]),  # one factor is zero
    "max": lambda a, b: ir.reduce_max(a, [1]),
    "min": lambda a, b: ir.reduce_min(a, [0]),
    "scan": lambda a, b: ir.scan(a, 1) * ir.scan(b, 0, "sum", True) + ir.scan(a, 1, "prod") + ir.recurrence(a, b, 1),
    "gather": lambda a, b: ir.gather(a, index(a), 1),
    "scatter": lambda a, b: ir.scatter(a, index(a), b, 1, "sum"),
    "matmul": lambda a, b: ir.matmul(a, ir.permute(b, (1, 0)), ir.narrow(ir.narrow(a, 0, 0, 1), 1, 0, 2)),
    "library": library_call,
    "custom": lambda a, b: ir.differentiated_by(lambda g, y, x: g * y)(ir.exp)(a),
    "named": lambda a, b: named(a, "tag") * b,
}  # fmt: skip


def test_no_primitive_is_missing():
    assert set(PRIMITIVE_USES) == {name for name, primitive in PRIMITIVES.items() if primitive.derivative is not None}


@pytest.mark.parametrize("name", PRIMITIVE_USES)
def test_primitive(name):
    inputs = [ir.placeholder("x", (2, 3), torch.float64, CPU, tracked=True) for _ in range(2)]
    y = ir.sin(PRIMITIVE_USES[name](*inputs))  # so that a linear rule meets a second derivative too
    graph = ir.Graph(inputs, [y])
    assert name in {node.op.name for node in graph.nodes}
    results = [Result(y, dense_strides(y.shape), requires_grad=True)]
    run = compiled_graph(Differentiable(graph, [(3, 1)] * 2, results), Compiler(name, "interpreter", strict=True))
    through_float32 = {"eps": 1e-2, "atol": 1e-4} if name == "cast" else {}
    assert_twice_differentiable(lambda *tensors: run(list(tensors))[0], **through_float32)


def wide(a):
    return 10 * a - 4.5


def slope(y, x):
    return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]


def on_complex(function):
    return lambda a, b: function(torch.complex(2 * a - 1, b - 0.5))


ROWS = torch.tensor([1, 0])
LOWERING_USES = {
    "steps": lambda a, b: (wide(a).sign(), wide(a).angle(), a // b, a.div(b, rounding_mode="trunc")),
    "remainder": lambda a, b: wide(a) % b,
    "fmax": lambda a, b: (a.fmax(b), a.fmin(b)),
    "clamp": lambda a, b: (a.clamp(0.3, 0.7), a.clamp(b - 0.3, b), a.clamp_min(b), a.clamp_max(b)),
    "lerp": lambda a, b: a.lerp(b, a * b),
    "constant_power": lambda a, b: [a**n for n in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 2.5)],
    "logarithms": lambda a, b: (a.log2(), a.log10()),
    "logsumexp": lambda a, b: a.logsumexp(1),
    "extremes": lambda a, b: (a.max(), a.amin(1), a.max(1).values, b.min(0).values),
    "moments": lambda a, b: (a.var(1), b.std()),
    "assignment": lambda a, b: (a.index_put((ROWS[:1],), b[1]), a.scatter(1, ROWS[:, None], b)),
    "overwriting": lambda a, b: ((a * b).copy_(b), (a * b).fill_(2)),
    "relu": lambda a, b: wide(a).relu(),
    "log_sigmoid": lambda a, b: F.logsigmoid(wide(a)),
    "leaky_relu": lambda a, b: (F.leaky_relu(wide(a), 0.2), F.prelu(wide(a), b[0])),
    "elu": lambda a, b: (F.elu(wide(a), 0.7), F.selu(wide(a)), F.celu(wide(a), 0.5)),
    "softplus": lambda a, b: F.softplus(wide(a), 2),
    "hard": lambda a, b: (F.hardtanh(wide(a)), F.hardsigmoid(wide(a)), F.hardswish(wide(a))),
    "norms": lambda a, b: [torch.linalg.vector_norm(a - b, order, 1) for order in (1, 2, 3, 0.5, torch.inf)],
    "logaddexp": lambda a, b: (a.logaddexp(b), a.logaddexp2(b)),
    "xlogy": lambda a, b: (a.xlogy(b), special.xlog1py(a, b), special.entr(a)),
    "logit": lambda a, b: (a.logit(), a.logit(0.2)),
    "sinc": lambda a, b: wide(a).sinc(),
    "gamma": lambda a, b: (wide(a).lgamma(), wide(a).digamma()),
    "normal": lambda a, b: (special.erfcx(a - b), special.log_ndtr(wide(a)), a.erfinv(), special.ndtri(a)),
    "softmax": lambda a, b: (a.softmax(1), b.log_softmax(0), torch.ops.aten._safe_softmax(a, 0)),
    "huber": lambda a, b: (F.huber_loss(a, b, delta=0.4), F.smooth_l1_loss(a, b, beta=0.4)),
    "binary_cross_entropy": lambda a, b: (F.binary_cross_entropy(a, b), F.binary_cross_entropy_with_logits(a, b)),
    "layer_norm": lambda a, b: F.layer_norm(a, (3,), b[0], b[1]),
    "layer_norm_backward": lambda a, b: slope(F.layer_norm(y := a * b, (3,), b[0]), y),
    "complex_divide": lambda a, b: torch.complex(a, b) / torch.complex(b - 0.5, a),
    "complex_power": lambda a, b: (torch.complex(a, b) ** torch.complex(b, -a), torch.complex(a, b) ** 0),
    "polar": torch.polar,
    **{
        f"complex_{name}": on_complex(getattr(torch, name))
        for name in ("abs", "reciprocal", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sigmoid", "sinh", "cosh",
                     "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh")
    },
}  # fmt: skip


@pytest.mark.parametrize("name", LOWERING_USES)
def test_lowering(name):
    def fn(a, b):
        found = LOWERING_USES[name](a, b)
        parts = [found] if isinstance(found, torch.Tensor) else found
        reals = [torch.view_as_real(y) if y.is_complex() else y for y in parts]
        return torch.cat([y.flatten() for y in reals]).tanh()

    assert_twice_differentiable(tgrad.jit(fn, backend="interpreter", strict=True))
