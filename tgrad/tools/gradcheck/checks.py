"""The two entry points, and the checks that they run at each order."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError as TorchGradcheckError

from tgrad._jit import JitFunction, Options, jit, jit_function_of, stats, unwrap
from tgrad.errors import EagerFallbackWarning, NotCompilable
from tgrad.tools.calling import check_count, options_of
from tgrad.tools.gradcheck import contracts
from tgrad.tools.gradcheck.jacobians import (
    Derivatives,
    atol_for_small_derivatives,
    compare_jacobians,
    compare_projections,
)
from tgrad.tools.gradcheck.numerics import check_tolerances, random_direction, shaped, tolerance_for
from tgrad.tools.gradcheck.report import describe, is_rounding
from tgrad.tools.gradcheck.subject import AFTERWARDS, Subject
from tgrad.tools.trees import leaves, tensors_of


class GradcheckError(TorchGradcheckError):
    """A gradient is wrong, or cannot be checked at this point. The message says where and why."""


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    order: int = 1,
    check_captured: bool = True,
    eps: float = 1e-6,
    atol: float | None = None,
    rtol: float | None = None,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Checks the compiled derivatives of a function or module, of orders 1 to `order`, against finite differences.

    `inputs` is one tensor, or a tuple or list of arguments. `backend` defaults to a jitted function's own. `atol` and
    `rtol` default to torch's 1e-5 and 1e-3, and to more for half precision. With `check_captured`, tensors that the
    function reaches through a closure or a global are checked too. Other keywords mean what they do in
    `torch.autograd.gradcheck`.
    """
    settings = _Settings(
        eps, atol, rtol, nondet_tol, fast_mode, check_backward_ad, check_forward_ad,
        check_undefined_grad, check_grad_dtypes, check_batched_grad, check_batched_forward_grad,
    )  # fmt: skip
    _require(check_forward_ad or check_backward_ad, "check_forward_ad or check_backward_ad must be True")
    _require(check_backward_ad or not check_batched_grad, "check_batched_grad needs check_backward_ad")
    _require(check_forward_ad or not check_batched_forward_grad, "check_batched_forward_grad needs check_forward_ad")
    check_count("order", order, 1)
    with _subject(func, inputs, kwargs, bool(masked), check_captured) as subject:
        check = _Check(subject, options_of(func, backend), settings)
        return _verdict(check.failures(1, order), raise_exception)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    order: int = 2,
    check_captured: bool = True,
    eps: float = 1e-6,
    atol: float | None = None,
    rtol: float | None = None,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """Like `gradcheck`, for orders 2 to `order`: the gradient is checked as a function of inputs and `grad_outputs`."""
    settings = _Settings(
        eps, atol, rtol, nondet_tol, fast_mode, check_rev_over_rev, check_fwd_over_rev,
        check_undefined_grad, check_grad_dtypes, check_batched_grad, False,
    )  # fmt: skip
    _require(check_fwd_over_rev or check_rev_over_rev, "check_fwd_over_rev or check_rev_over_rev must be True")
    _require(check_rev_over_rev or not check_undefined_grad, "check_undefined_grad needs check_rev_over_rev")
    _require(check_rev_over_rev or not check_batched_grad, "check_batched_grad needs check_rev_over_rev")
    check_count("order", order, 2)
    with _subject(func, inputs, kwargs, masked, check_captured) as subject:
        check = _Check(subject, options_of(func, backend), settings)
        return _verdict(check.failures(2, order, grad_outputs, gen_non_contig_grad_outputs), raise_exception)


@contextlib.contextmanager
def _subject(fn: Any, inputs: Any, kwargs: Mapping[str, Any] | None, masked: bool, captured: bool) -> Iterator[Subject]:
    args = inputs if isinstance(inputs, tuple | list) else (inputs,)
    with torch.enable_grad():
        subject = Subject(unwrap(fn), args, kwargs or {}, masked=masked)
        try:
            subject.observe(check_captured=captured)
            yield subject
        finally:
            subject.before.restore()


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)  # the type that torch raises


def _verdict(failures: Iterator[str], raise_exception: bool) -> bool:
    failure = next(failures, None)
    if failure is not None and raise_exception:
        raise GradcheckError(failure)
    return failure is None


@dataclass(frozen=True)
class _Settings:
    eps: float
    atol: float | None
    rtol: float | None
    nondet_tol: float
    fast: bool
    backward: bool
    forward: bool
    undefined: bool
    dtypes: bool
    batched: bool
    batched_forward: bool

    def __post_init__(self) -> None:
        check_tolerances(self.eps, atol=self.atol, rtol=self.rtol, nondet_tol=self.nondet_tol)


class _Check:
    def __init__(self, subject: Subject, options: Options, how: _Settings) -> None:
        self._subject, self._how, self._generator = subject, how, torch.Generator().manual_seed(1)
        self._backend: str | None = options.backend
        self._fn = jit(subject.fn, backend=options.backend, strict=True, save_inputs=options.save_inputs)
        compiler = cast(JitFunction, jit_function_of(self._fn)).compiler
        compiler.policy = replace(compiler.policy, checks_gradients=False)
        if not (how.backward or subject.replaceable):
            raise ValueError("gradcheck has nothing to check: forward mode needs an argument that requires grad")
        for at in subject.variables:
            x = subject.wide[at].detach()
            if x.isfinite().all() and torch.equal(x + how.eps, x):
                raise ValueError(f"a step of eps={how.eps:g} is too small to change {subject.names[at]}")
        try:
            self._outputs = subject.run(self._fn, subject.values)
            own = getattr(self._fn, "forward", self._fn)  # without the calls of jitted submodules
            if not stats(own).compiled_calls:  # a side effect is forgiven once
                subject.run(self._fn, subject.values)
            if not stats(own).compiled_calls:
                raise NotCompilable(f"`{subject.name}` was not compiled because tgrad.jit is turned off.")
        except NotCompilable as cause:
            warnings.warn(f"{cause}\nChecking its eager gradient instead.", EagerFallbackWarning, stacklevel=3)
            self._fn, self._backend = subject.fn, None
            self._outputs = subject.run(self._fn, subject.values)
        variables = [subject.values[at] for at in subject.variables]
        flowing = [y for y in self._outputs.values() if y.requires_grad]
        self._tolerance = tolerance_for([*variables, *flowing], how.atol, how.rtol)

    def failures(self, first: int, last: int, grad_outputs: Any = None, strided: bool = False) -> Iterator[str]:
        subject, outputs = self._subject, self._outputs
        for order in range(1, last + 1):
            if order == 2 and grad_outputs is not None:
                returned = {name: y for name, y in outputs.items() if not name.endswith(AFTERWARDS)}
                subject.lift(dict.fromkeys(outputs) | _paired(returned, grad_outputs))
            elif order > 1:
                subject.lift({name: self._cotangent(y, strided) for name, y in outputs.items()})
            if order >= first and subject.variables:
                heading = f"gradcheck of `{subject.name}` failed" + (f" at order {order}" if order > 1 else "")
                try:
                    d = Derivatives(subject, self._fn, self._how.eps, self._tolerance)
                    if self._how.atol is None:
                        d.tolerance = d.tolerance._replace(atol=atol_for_small_derivatives(d))
                    outputs = dict(zip(d.names, d.outputs, strict=True))
                    yield from (f"{heading}: {problem}" for problem in self._problems(d))
                except RuntimeError as error:  # torch's check finds a zero derivative there, and so fails too
                    if "once_differentiable" not in str(error):
                        raise
                    yield f"{heading}: {error}"

    def _cotangent(self, y: Tensor, strided: bool) -> Tensor | None:
        g = shaped(random_direction(y, self._generator) / 1.5, y)
        return (torch.stack([g, g], -1)[..., 0] if strided else g).requires_grad_() if y.requires_grad else None

    def _problems(self, d: Derivatives) -> Iterator[str]:
        how = self._how
        if how.backward:
            yield from contracts.repeatable(d, how.nondet_tol, fast=how.fast)
            yield from self._mismatches(d, forward=False)
            yield from contracts.zero_cotangents(d, check_dtypes=how.dtypes)
            yield from contracts.undefined_cotangents(d) if how.undefined else ()
            yield from contracts.batched_cotangents(d) if how.batched else ()
        if how.forward:
            yield from self._mismatches(d, forward=True)
            yield from contracts.undefined_tangents(d) if how.undefined else ()
            yield from contracts.batched_tangents(d) if how.batched_forward else ()

    def _mismatches(self, d: Derivatives, *, forward: bool) -> Iterator[str]:
        compare = compare_projections if self._how.fast else compare_jacobians
        wrong = (m for m in compare(d, forward=forward) if not is_rounding(d, m, forward=forward))
        if found := list(itertools.islice(wrong, 1) if self._how.fast else wrong):
            yield describe(d, max(found, key=lambda m: m.excess), self._backend, forward=forward)


def _paired(outputs: Mapping[str, Tensor], grad_outputs: Any) -> dict[str, Tensor | None]:
    """One cotangent or None for each output that requires grad. Entries that stand for other outputs are dropped."""
    wanted = [name for name, y in outputs.items() if y.requires_grad]
    entries: Sequence[Any] = [g for part in leaves(grad_outputs).values() for g in tensors_of(part).values() or [part]]
    tensors = [g for g in entries if isinstance(g, Tensor)]
    readings = [(wanted, entries), (wanted, tensors), (list(outputs), entries), (list(outputs), tensors)]
    given = next((dict(zip(a, b, strict=True)) for a, b in readings if len(a) == len(b)), None)
    if given is None:
        raise ValueError(f"grad_outputs has {len(tensors)} tensors, but {len(wanted)} outputs require grad")
    paired = {name: given[name] if name in wanted and isinstance(given[name], Tensor) else None for name in outputs}
    if wanted and all(g is None for g in paired.values()):
        raise ValueError("gradgradcheck has nothing to check: grad_outputs leaves every output out")
    for name, g in paired.items():
        if g is not None and g.shape != outputs[name].shape:
            raise ValueError(f"grad_outputs has shape {list(g.shape)} for {name}, of shape {list(outputs[name].shape)}")
    return paired
