"""torch.func's transforms, each as one fused program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from tgrad import torch_private
from tgrad._jit import JitFunction, Options, jit, name_of, unwrap
from tgrad.frontend.linearization import Linearization, NotTransposable
from tgrad.frontend.tracer import active_tracer
from tgrad.runtime.trace_cache import TraceCache
from tgrad.runtime.under_transforms import UnderTransforms

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]
_KEPT_FUNCTIONS = 64

torch_private.outside_dynamo(Linearization.pull_back)  # `vjp` hands it to the caller


@torch_private.outside_dynamo
def grad(
    fn: Function, argnums: Argnums = 0, has_aux: bool = False, *, backend: str = "auto", strict: bool = False
) -> Function:
    """A function that gives the gradient of `fn`, which returns a real scalar, as one fused program.

    Args:
        argnums: the position of the argument to differentiate by, or a tuple of them. Each may be a pytree of tensors.
        has_aux: `fn` returns `(output, aux)`, and the new function `(gradient, aux)`.
        backend, strict: as for `jit`.
    """
    return _compiled(functools.partial(_grad, _plain(fn), _checked(argnums), has_aux), "grad", backend, strict)


@torch_private.outside_dynamo
def grad_and_value(
    fn: Function, argnums: Argnums = 0, has_aux: bool = False, *, backend: str = "auto", strict: bool = False
) -> Function:
    """As `grad`, but the new function gives `(gradient, output)`, or `(gradient, (output, aux))`."""
    transformed = functools.partial(_grad_and_value, _plain(fn), _checked(argnums), has_aux)
    return _compiled(transformed, "grad_and_value", backend, strict)


@torch_private.outside_dynamo
def vjp(fn: Function, *primals: Any, has_aux: bool = False, backend: str = "auto", strict: bool = False) -> Any:
    """`(output, pull_back)`, and `aux` after them if asked. `pull_back(cotangents)` gives each primal's gradient."""
    fn = _plain(fn)
    compiled = fn if active_tracer.get() else _compiled(fn, "", backend, strict)
    if torch_private.in_transform_or_dual_level():
        return torch.func.vjp(compiled, *primals, has_aux=has_aux)
    linear = Linearization(compiled, primals, has_aux)
    return (linear.output, linear.pull_back, linear.aux) if has_aux else (linear.output, linear.pull_back)


@torch_private.outside_dynamo
def jvp(
    fn: Function, primals: Any, tangents: Any, *, has_aux: bool = False, backend: str = "auto", strict: bool = False
) -> Any:
    """`(output, its tangent)`, and `aux` after them if asked, as one fused program. `strict` is `jit`'s."""
    if not isinstance(primals, tuple) or not isinstance(tangents, tuple):
        raise RuntimeError(f"jvp takes tuples of primals and tangents, not {type(primals)} and {type(tangents)}")
    return _compiled(functools.partial(_jvp, _plain(fn), has_aux), "jvp", backend, strict)(primals, tangents)


@torch_private.outside_dynamo
def vmap(
    func: Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
    backend: str = "auto",
    strict: bool = False,
) -> Function:
    """A function that maps `func` over an axis of its arguments. The options are those of `torch.func.vmap`."""
    options = {"in_dims": in_dims, "out_dims": out_dims, "randomness": randomness, "chunk_size": chunk_size}
    return _of_torch_func("vmap", func, options, backend, strict)


@torch_private.outside_dynamo
def jacrev(
    func: Function,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    backend: str = "auto",
    strict: bool = False,
) -> Function:
    """A function that gives the Jacobian of `func` by reverse mode, which suits few outputs."""
    options = {"argnums": _checked(argnums), "has_aux": has_aux, "chunk_size": chunk_size}
    return _of_torch_func("jacrev", func, options, backend, strict)


@torch_private.outside_dynamo
def jacfwd(
    func: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: str = "error",
    backend: str = "auto",
    strict: bool = False,
) -> Function:
    """A function that gives the Jacobian of `func` by forward mode, which suits few inputs."""
    options = {"argnums": _checked(argnums), "has_aux": has_aux, "randomness": randomness}
    return _of_torch_func("jacfwd", func, options, backend, strict)


@torch_private.outside_dynamo
def hessian(func: Function, argnums: Argnums = 0, *, backend: str = "auto", strict: bool = False) -> Function:
    """A function that gives the second derivatives of `func`, by forward mode over reverse mode."""
    return _of_torch_func("hessian", func, {"argnums": _checked(argnums)}, backend, strict)


def _of_torch_func(name: str, fn: Function, options: dict[str, Any], backend: str, strict: bool) -> Function:
    """The trace records the ops that torch.func's own transform comes to."""
    transform = getattr(torch.func, name)
    transform(_plain(fn), **options)  # a bad option is an error now, as it is there
    return _compiled(functools.partial(_transformed, _plain(fn), transform, options), name, backend, strict)


def _transformed(fn: Function, transform: Function, options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return transform(fn, **options)(*args, **kwargs)


def _grad_and_value(fn: Function, argnums: Argnums, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    if torch_private.in_transform_or_dual_level():
        return torch.func.grad_and_value(fn, argnums, has_aux)(*args, **kwargs)
    places = _places(argnums, len(args))

    def of_chosen(*chosen: Any) -> Any:
        replaced = dict(zip(places, chosen, strict=True))
        return fn(*(replaced.get(at, x) for at, x in enumerate(args)), **kwargs)

    linear = Linearization(of_chosen, tuple(args[at] for at in places), has_aux)
    output = linear.output
    if not isinstance(output, torch.Tensor) or output.dim():
        found = f"one of shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else type(output).__name__
        raise RuntimeError(f"grad needs `{name_of(fn)}` to return a scalar Tensor, not {found}. Use vjp instead.")
    if output.is_complex():
        raise RuntimeError(f"grad can be implicitly created only for real scalar outputs but got {output.dtype}")
    gradients = linear.pull_back(torch.ones_like(output))
    return gradients[0] if isinstance(argnums, int) else gradients, (output, linear.aux) if has_aux else output


def _grad(fn: Function, argnums: Argnums, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    gradients, value = _grad_and_value(fn, argnums, has_aux, *args, **kwargs)
    return (gradients, value[1]) if has_aux else gradients


def _jvp(fn: Function, has_aux: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    tracer = active_tracer.get()
    if tracer is not None and not torch_private.in_transform_or_dual_level():
        linear = Linearization(fn, primals, has_aux)
        try:
            pushed = linear.push_forward(tangents)
        except NotTransposable as cause:
            tracer.recorder.fail(cause)
        else:
            return (linear.output, pushed, linear.aux) if has_aux else (linear.output, pushed)
    return torch.func.jvp(fn, primals, tangents, has_aux=has_aux)


def _plain(fn: Function) -> Function:
    if not callable(fn):
        raise TypeError(f"tgrad can transform a function or a module, not {fn!r}")
    plain: Function = unwrap(fn)
    return plain


def _checked(argnums: Argnums) -> Argnums:
    places = argnums if isinstance(argnums, tuple) else (argnums,)
    if not places or not all(isinstance(at, int) for at in places):
        raise RuntimeError(f"argnums must be an int or a non-empty tuple of them, not {argnums!r}")
    return argnums


def _places(argnums: Argnums, count: int) -> list[int]:
    given = [argnums] if isinstance(argnums, int) else argnums
    if not all(-count <= at < count for at in given):
        raise RuntimeError(f"argnums is {argnums}, but the call has {count} positional arguments")
    places = [at % count for at in given]
    if len(set(places)) < len(places):
        raise RuntimeError(f"argnums names an argument twice: {argnums}")
    return places


@functools.lru_cache(maxsize=_KEPT_FUNCTIONS)
def _state_of(code: Hashable, backend: str) -> tuple[TraceCache, UnderTransforms, dict[Hashable, Any]]:
    """Shared by all functions with this code. Their guards tell them apart."""
    return TraceCache(), UnderTransforms(), {}


def _code_of(fn: Any) -> Hashable:
    if isinstance(fn, functools.partial):
        return fn.func, *(_code_of(x) for x in fn.args[:1] if callable(x))
    return id(getattr(fn, "__code__", type(fn)))


class _Transformed(JitFunction):
    """`grad(f)(x)` makes a new function on each call, so its traces must outlive it."""

    def __init__(self, fn: Function, options: Options) -> None:
        super().__init__(fn, options)
        self._traces, self._under_transforms, self._draws = _state_of(_code_of(fn), options.backend)


def _compiled(fn: Function, transform: str, backend: str, strict: bool) -> Function:
    if jit(_plain, backend=backend) is _plain:  # tgrad is switched off
        return fn
    compiled = _Transformed(fn, Options(backend, strict))
    if transform:
        assert isinstance(fn, functools.partial)
        compiled.compiler.name = f"{transform}_{name_of(fn.args[0]).removeprefix('_')}"
    return compiled
