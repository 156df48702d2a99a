"""Runs a program eagerly and compiled, and compares all that a caller can see.

Values have to agree to a few units in the last place of the program's narrowest float. Where they do not, eager is
run again with its own rounding disturbed, and an element may then differ by a multiple of what that moves it. So
cancellation and steps raise no false alarm, and the bound stays tight wherever the program is well conditioned.
"""

import contextlib
import functools
import itertools
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tgrad
from tests.fuzz.backends import prepared
from tgrad.ir.strides import may_overlap

_NOISY_RUNS = 12
_NOISE_MULTIPLE = 8
_EXACT = {"amax", "amin", "max", "min", "maximum", "minimum", "where", "clone", "cat", "stack", "gather", "index"}
_EXACT |= {"index_select", "flip", "roll", "repeat", "constant_pad_nd", "masked_fill", "sort", "cummax", "abs", "neg"}
_EXACT |= {"relu", "clamp", "floor", "round", "sign", "full_like", "scalar_tensor", "ones_like", "_unsafe_view", "tril"}


class Mismatch(AssertionError):
    """The compiled program and eager disagree. The message starts with what about."""


@dataclass
class _Run:
    values: dict = field(default_factory=dict)  # zeros stand for a gradient of None
    facts: dict = field(default_factory=dict)
    order: int = 0


def _cotangent(y, seed):
    generator = torch.Generator().manual_seed(seed)
    layout = int(torch.randint(6, (), generator=generator))
    shape = y.shape[::-1] if layout == 0 else (*y.shape[:-1], 1)[: y.ndim] if layout == 1 else y.shape
    values = torch.randn(shape, generator=generator).to(y.dtype).to(y.device)
    return values.permute(list(range(y.ndim))[::-1]) if layout == 0 else values.expand(y.shape)


def _aliasing(outputs, inputs):
    tensors = {f"output {at}": y for at, y in enumerate(outputs)} | inputs
    return {
        f"aliasing of {a} and {b}": (x is y, x.storage_offset() - y.storage_offset())
        for (a, x), (b, y) in itertools.combinations(tensors.items(), 2)
        if x.numel() and y.numel() and x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
    }


def _observe(function, program, device, order, *, mode=None, may_fail=False):
    """With `may_fail`, stops at the first order of gradient that autograd refuses."""
    run, arguments = _Run(), dict(zip(program.inputs, program.arguments(device), strict=True))
    inputs = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    leaves = {name: x for name, x in inputs.items() if x.requires_grad}
    with mode or contextlib.nullcontext():
        results = function(*arguments.values())
    run.facts = _aliasing(results, inputs)
    for at, y in enumerate(results):
        run.values[f"output {at}"] = y.detach().clone()
        run.facts[f"type of output {at}"] = (y.shape, y.dtype, y.device)
        run.facts[f"requires_grad of output {at}"] = y.requires_grad
        run.facts[f"strides of output {at}"] = [
            s for n, s in zip(y.shape, y.stride(), strict=True) if n > 1 <= y.numel()
        ]
    run.values |= {f"input {name} afterwards": x.detach().clone() for name, x in inputs.items()}
    if len(results) > 1 and program.seed % 4 == 0:  # an output that gets no cotangent
        results = results[1:]
    for level in range(1, order + 1):
        roots = {at: y for at, y in enumerate(results) if y is not None and y.requires_grad}
        seeds = [_cotangent(y, program.seed + 100 * level + at) for at, y in roots.items()]
        results = [None] * len(leaves)
        try:
            if roots:
                with mode or contextlib.nullcontext():
                    results = torch.autograd.grad(
                        [*roots.values()], [*leaves.values()], seeds, allow_unused=True, create_graph=level < order
                    )
        except RuntimeError:
            if may_fail:
                break
            raise
        run.order = level
        for (name, x), g in zip(leaves.items(), results, strict=True):
            run.values[f"gradient {level} of {name}"] = torch.zeros_like(x) if g is None else g.detach()
            if level == 1:  # an optimizer skips a parameter without a gradient, and not one with zeros
                run.facts[f"absence of the gradient of {name}"] = g is None
    return run


def _floats(tree):
    """Leaves out autograd's zeros, which have no memory."""
    tensors = [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]
    return [x for x in tensors if x.is_floating_point() and not x._is_zerotensor() and not x.is_meta]


class _Rounding(TorchDispatchMode):
    """Notes how coarse eager's values are and whether all are finite. With a seed, moves each by an ulp or two."""

    def __init__(self, seed=None):
        super().__init__()
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.eps, self.is_finite = torch.finfo(torch.float64).eps, True

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # spares the import

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        for x in _floats([args, result] if self.generator is None and "empty" not in name else []):
            self.eps = max(self.eps, torch.finfo(x.dtype).eps)
            self.is_finite = self.is_finite and bool(x.isfinite().all())
        if self.generator is not None and name not in _EXACT and not op.is_view:
            for y in _floats(result):
                if not may_overlap(y.shape, y.stride()):
                    ulps = torch.randint(-2, 3, y.shape, generator=self.generator).to(y.device, torch.float64)
                    size = y.double().nan_to_num(0, 0, 0).abs()
                    if torch.Tag.pointwise not in op.tags:  # what cancels inside may have been as large as the rest
                        size = size + size.mean()
                    size = size.clamp(min=torch.finfo(y.dtype).tiny) * (size > 0)  # subnormals share one ulp
                    y.data.copy_(y + ulps * torch.finfo(y.dtype).eps * size)
        return result


def _distance(a, b):
    a, b = a.double(), b.double()
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))


def _slack(expected, eps):
    if not expected.is_floating_point():
        return 0
    size = expected.double().nan_to_num(0, 0, 0).abs()
    return (4 if eps > 1e-4 else 32) * eps * (size + size.mean().clamp(min=1))


def _jitted(program, backend):
    return tgrad.jit(program.function(), backend=backend, strict=True, save_inputs=program.seed % 5 > 0)


class _Judge:
    """Decides whether a value is close enough. It runs the program again only as a difference calls for it."""

    def __init__(self, program, device, order):
        self._run = functools.partial(_observe, program=program, device=device, order=order)
        self._program, self._function = program, program.function()
        self._noisy = functools.cache(lambda seed: self._run(self._function, mode=_Rounding(seed)).values)

    @functools.cached_property
    def _rounding(self):
        self._run(self._function, mode=(rounding := _Rounding()))
        return rounding

    @functools.cached_property
    def _interpreted(self):
        """With the same formulas: the settings choose what is rolled, saved and replayed."""
        with prepared("interpreter", self._program.settings) as name:
            return self._run(_jitted(self._program, name)).values

    def wrong_elements(self, name, got, expected):
        error = _distance(got, expected)
        wrong = error > _slack(expected, torch.finfo(got.dtype).eps if got.is_floating_point() else 0)
        if wrong.any():
            error = error - _slack(expected, self._rounding.eps)
            wrong = error > 0
        if wrong.any() and name.startswith("gradient") and not self._rounding.is_finite:
            # Equal formulas spread NaN differently, so past one the interpreter's gradient is accepted too.
            as_interpreted = _distance(got, self._interpreted[name]) <= _slack(got, self._rounding.eps)
            wrong &= ~as_interpreted | (got.isfinite() & expected.isfinite())
        for seed in range(_NOISY_RUNS):
            if wrong.any():
                moved = _distance(self._noisy(seed)[name], expected)
                # The terms of a sum are rounded too, so one element's luck says little: the typical movement counts.
                wrong &= error > _NOISE_MULTIPLE * torch.maximum(moved, moved.nan_to_num(0, 0, 0).median())
        return wrong


def _error(function, program):
    try:
        function(*program.arguments())
    except Exception as error:
        return error
    return None


def check(program, backend, device="cpu"):
    """Raises Mismatch, or whatever tgrad raises. Returns the jitted function's stats."""
    with prepared(backend, program.settings) as name:
        jitted = _jitted(program, name)
    valid = []
    for at, call in enumerate(program.calls()):
        try:
            if (error := _error(call.function(), call) if at else None) is None:
                _check_call(jitted, call, backend, device)
                valid.append(call)
            elif device == "cpu":  # on a GPU, a bad index would end the process
                with prepared(backend, program.settings):
                    own = _error(jitted, call)
                if type(own) is not type(error):
                    raise Mismatch(f"error: eager raises {error!r} and tgrad {own!r}")
        except Exception as error:
            error.add_note(f"in call {at}")
            raise
    with prepared(backend, program.settings):
        traces = tgrad.stats(jitted).traces
        for call in valid if program.later else ():
            jitted(*call.arguments(device))
    if tgrad.stats(jitted).traces > traces:
        raise Mismatch(f"traced again for sizes that it had seen: {tgrad.stats(jitted).retrace_reasons[-1]}")
    return tgrad.stats(jitted)


def _check_call(jitted, program, backend, device):
    expected = _observe(program.function(), program, device, program.order, may_fail=True)
    eager_calls = tgrad.stats(jitted).eager_calls
    with prepared(backend, program.settings):
        jitted(*program.arguments(device, draw=1))  # what is compared is not what was traced
        got = _observe(jitted, program, device, expected.order)
    if tgrad.stats(jitted).eager_calls > eager_calls:
        raise Mismatch(f"ran eagerly: {dict(tgrad.stats(jitted).eager_reasons)}")
    for fact in {**expected.facts, **got.facts}:
        if got.facts.get(fact) != expected.facts.get(fact):
            raise Mismatch(f"{fact}: eager has {expected.facts.get(fact)} and tgrad {got.facts.get(fact)}")
    judge = _Judge(program, device, expected.order)
    for name, right in expected.values.items():
        if (
            not torch.equal(mine := got.values[name], right)
            and (wrong := judge.wrong_elements(name, mine, right)).any()
        ):
            at = tuple(wrong.nonzero()[0].tolist())
            raise Mismatch(
                f"{name}: {int(wrong.sum())} of {wrong.numel()} elements differ; "
                f"at {at} eager has {right[at].item()} and tgrad {mine[at].item()}"
            )
