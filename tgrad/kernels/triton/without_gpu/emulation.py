"""Runs Triton kernels on CPU tensors and gives the answers that a GPU would.

Triton's own interpreter supplies the NumPy version of each instruction. It departs from the compiler in ways that
change results (bfloat16, NaN, scalar arguments, loop counters) and it has no libdevice, so this module corrects its
builder and drives it. Approximate instructions are rounded correctly, and products are never contracted into sums.
"""

import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Literal, Protocol

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction, mangle_type

from tgrad.kernels.triton.private import interpret_mode
from tgrad.kernels.triton.private.patching import patched

# Triton imports these parts of itself on first use. Imported under the patches, they would keep them for good.
with interpret_mode.switched_off():
    importlib.import_module("triton.compiler.code_generator")
    mangle_type(torch.empty(0))

Array = NDArray[Any]
AccessKind = Literal["read", "write", "atomic"]
Grid = tuple[int, int, int]


class DeviceAssertion(AssertionError):
    """A `tl.device_assert` failed. As on a GPU, only launches with `debug=True` check them."""


class Observer(Protocol):
    """Sees each memory access of one launch before it happens."""

    def access(self, kind: AccessKind, program: Grid, addresses: Array, itemsize: int) -> None: ...

    def finish(self) -> None: ...


# Each is called at the start of every launch with the kernel's name, its grid and its tensor arguments.
observer_factories: list[Callable[[str, Grid, dict[str, torch.Tensor]], Observer]] = []


# Instructions


def _values(handle: Any) -> Array:
    """The numbers in a handle. NumPy has no bfloat16, so handles hold it as the top half of a float32's bits."""
    data: Array = handle.data
    return (data.astype(np.uint32) << 16).view(np.float32) if handle.dtype.scalar.name == "bf16" else data


def _rounded(values: Array, dtype: Any) -> Any:
    """A handle of `values`, rounded to the nearest of `dtype`."""
    if dtype.name != "bf16":
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype), copy=False), dtype)
    bits = values.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, nearest_even).astype(np.uint16), dtype)


def _from_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Array], Array]:
    return lambda values: function(torch.from_numpy(values)).numpy()


_SAME_IN_NUMPY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh sqrt cbrt hypot fmod fabs "
    "rint trunc floor ceil copysign signbit isnan isinf isfinite"
)
_DOT_STEP = 16
_LIBDEVICE: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{"a" + name: getattr(np, "arc" + name) for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _from_torch(getattr(torch, name)) for name in ("erf", "erfc", "erfinv", "lgamma", "rsqrt")},
    "pow": np.power,
    "powi": np.power,
    "nearbyint": np.rint,
    "finite": np.isfinite,
}


def _flushed(values: Array) -> Array:
    return np.where(np.abs(values) < 2.0**-126, np.copysign(0, values), values)


_PTX: dict[str, Callable[[Array], Array]] = {
    "ex2.approx.ftz.f32": lambda x: _flushed(np.exp2(_flushed(x))),
    "lg2.approx.ftz.f32": lambda x: np.log2(_flushed(x)),
    "rcp.approx.ftz.f32": lambda x: _flushed(1 / _flushed(x)),
    "cvt.rn.bf16x2.f32": lambda x: _values(_rounded(x, tl.bfloat16)),  # above a zero
}


class _Builder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    """Triton's NumPy instructions, corrected where they differ from the compiled ones."""

    observers: Sequence[Observer] = ()

    def get_bf16(self, value: float) -> Any:
        return _rounded(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return _rounded(_values(source), dtype.scalar)

    def unary_op(self, x: Any, op: Callable[[Array], Array]) -> Any:
        return _rounded(op(_values(x)), x.dtype.scalar)

    def binary_op(self, x: Any, y: Any, op: Callable[[Array, Array], Array]) -> Any:
        result = op(_values(x), _values(y))
        dtype = tl.int1 if result.dtype == np.bool_ else x.dtype.scalar
        return TensorHandle(result, dtype) if result.dtype == x.data.dtype else _rounded(result, dtype)

    def create_add(self, x: Any, y: Any) -> Any:
        return self.binary_op(x, y, np.bitwise_xor if x.data.dtype == np.bool_ else np.add)

    def create_maxnumf(self, x: Any, y: Any) -> Any:
        return self.binary_op(x, y, np.fmax)

    def create_minnumf(self, x: Any, y: Any) -> Any:
        return self.binary_op(x, y, np.fmin)

    def create_clampf(self, x: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
        larger, smaller = (np.maximum, np.minimum) if propagate_nan == tl.PropagateNan.ALL else (np.fmax, np.fmin)
        return self.binary_op(self.binary_op(x, low, larger), high, smaller)

    def create_fcmpONE(self, x: Any, y: Any) -> Any:
        return self.binary_op(x, y, lambda a, b: (a < b) | (a > b))

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return _rounded(_values(x).astype(np.float64) * _values(y) + _values(z), z.dtype.scalar)

    def create_erf(self, x: Any) -> Any:
        return self.create_extern_elementwise("", "", "erf", [x], x.dtype, True)

    def create_dot(self, a: Any, b: Any, total: Any, *precision: Any) -> Any:
        """Goes along the depth in steps, as tensor cores do. In float64, NumPy's order of sums does not show."""
        left, right = _values(a), _values(b)
        for at in range(0, left.shape[-1], _DOT_STEP):
            step = np.matmul(left[..., at : at + _DOT_STEP], right[..., at : at + _DOT_STEP, :], dtype=np.float64)
            total = _rounded(step + total.data, total.dtype.scalar)
        return total

    def create_extern_elementwise(self, lib: str, path: str, symbol: str, args: list[Any], dtype: Any, _: bool) -> Any:
        name = symbol.removeprefix("__nv_")
        function = _LIBDEVICE.get(name) or _LIBDEVICE.get(name[:-1])  # the last letter may name the precision
        if function is None:
            raise NotImplementedError(f"libdevice's {name} is not emulated")
        return _rounded(function(*(arg.data.astype(np.float64) for arg in args)), dtype.scalar)

    def create_inline_asm(self, code: str, constraints: str, operands: list[Any], *_: Any) -> Any:
        instruction = code.split()[0]
        if instruction not in _PTX:
            raise NotImplementedError(f"the instruction {instruction} is not emulated")
        result = _rounded(_PTX[instruction](operands[0].data.astype(np.float64)), tl.float32)
        return SimpleNamespace(get_result=lambda position: result)

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise DeviceAssertion(message)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *hints: Any) -> Any:
        self._notify("read", pointers, mask.data)
        if other is None:  # masked lanes are undefined: fill them with NaN or -1, so that using one shows
            dtype = pointers.get_element_ty()
            numpy_dtype = interpreter._get_np_dtype(dtype)
            ones = np.full(pointers.data.shape, -1, f"i{numpy_dtype.itemsize}")
            other = TensorHandle(ones.view(numpy_dtype), dtype)
        return super().create_masked_load(pointers, mask, other, *hints)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *hints: Any) -> Any:
        self._notify("write", pointers, mask.data)
        return super().create_masked_store(pointers, value, mask, *hints)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *ordering: Any) -> Any:
        self._notify("atomic", pointers, mask.data)
        # Atomics ignore the strides of a broadcast array; a clone has none to ignore.
        return super().create_atomic_rmw(op, pointers.clone(), value.clone(), mask.clone(), *ordering)

    def create_atomic_cas(self, pointers: Any, expected: Any, value: Any, *ordering: Any) -> Any:
        self._notify("atomic", pointers, np.ones(pointers.data.shape, bool))
        return super().create_atomic_cas(pointers.clone(), expected.clone(), value.clone(), *ordering)

    def _notify(self, kind: AccessKind, pointers: Any, mask: Array) -> None:
        for observer in self.observers:
            addresses = pointers.data[np.broadcast_to(mask, pointers.data.shape)].view(np.int64)
            observer.access(kind, self.grid_idx, addresses, max(1, pointers.get_element_ty().primitive_bitwidth // 8))


_builder = _Builder()
_semantic = TritonSemantic(_builder)


# Reductions and scans. The combining function runs on whole arrays, log2(n) times.


def _tensor(values: Array, dtype: Any) -> Any:
    shape = list(np.shape(values))
    return tl.tensor(_rounded(np.atleast_1d(values), dtype), tl.block_type(dtype, shape) if shape else dtype)


def _combine(function: Any, left: Sequence[Array], right: Sequence[Array], dtypes: list[Any]) -> list[Array]:
    results = function(*map(_tensor, left, dtypes), *map(_tensor, right, dtypes))
    results = results if isinstance(results, tuple) else (results,)
    return [np.broadcast_to(_values(result.handle), left[0].shape) for result in results]


def _reduce(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False, **_: Any) -> Any:
    if not isinstance(input, tuple):
        return _reduce((input,), axis, combine_fn, keep_dims)[0]
    arrays, dtypes = [_values(x.handle) for x in input], [x.dtype for x in input]
    axes = tuple(range(arrays[0].ndim)) if axis is None else (int(axis),)
    if ufunc := _UFUNCS.get(combine_fn.fn):
        arrays = [ufunc.reduce(arrays[0], axes, keepdims=True)]
    for along in axes:
        while arrays[0].shape[along] > 1:
            left, right = zip(*(np.split(array, 2, along) for array in arrays), strict=True)
            arrays = _combine(combine_fn, left, right, dtypes)
    return tuple(map(_tensor, arrays if keep_dims else [array.squeeze(axes) for array in arrays], dtypes))


def _scan(input: Any, axis: int, combine_fn: Any, reverse: bool = False, **_: Any) -> Any:
    if not isinstance(input, tuple):
        return _scan((input,), axis, combine_fn, reverse)[0]
    order = slice(None, None, -1 if reverse else 1)
    arrays, dtypes = [np.moveaxis(_values(x.handle), axis, -1)[..., order] for x in input], [x.dtype for x in input]
    length = arrays[0].shape[-1]
    for distance in (1 << level for level in range(length.bit_length() - 1)):
        combined = _combine(combine_fn, [np.roll(array, distance, -1) for array in arrays], arrays, dtypes)
        arrays = [np.where(np.arange(length) < distance, old, new) for old, new in zip(arrays, combined, strict=True)]
    return tuple(map(_tensor, [np.moveaxis(array[..., order], -1, axis) for array in arrays], dtypes))


_UFUNCS: dict[Any, np.ufunc] = {
    tl.standard._sum_combine.fn: np.add,
    tl.standard._elementwise_max.fn: np.fmax,
    tl.standard._elementwise_min.fn: np.fmin,
}


# Python syntax that the compiler gives a meaning of its own


def _assigned(value: Any) -> Any:
    return tuple(map(_assigned, value)) if type(value) is tuple else _semantic.to_tensor(value, False)


def _and(left: Any, right: Callable[[], Any]) -> Any:
    return left.logical_and(right()) if isinstance(left, tl.tensor) else left and right()


def _or(left: Any, right: Callable[[], Any]) -> Any:
    return left.logical_or(right()) if isinstance(left, tl.tensor) else left or right()


def _not(value: Any) -> Any:
    return value == 0 if isinstance(value, tl.tensor) else not value


def _truth(value: Any) -> bool:
    if not isinstance(value, tl.tensor):
        return bool(value)
    if value.handle.data.size != 1:
        raise TypeError("a block cannot be a condition, nor can an operand of a combining function: use tl.where")
    return bool(_values(value.handle).item())


def _min(*values: Any) -> Any:
    return functools.reduce(tl.minimum, values) if any(isinstance(x, tl.tensor) for x in values) else min(values)


def _max(*values: Any) -> Any:
    return functools.reduce(tl.maximum, values) if any(isinstance(x, tl.tensor) for x in values) else max(values)


def _range(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
    """A loop counter is a scalar tensor, as wide as the widest bound."""
    bounds = bounds if step is None else (*bounds, step)
    dtype = functools.reduce(_semantic.integer_promote_impl, (_semantic.to_tensor(bound).dtype for bound in bounds))
    return (_semantic.scalar_constant(counter, dtype) for counter in range(*bounds))


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = self._call("_assigned", self.visit(node.value))
        return node

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = self._call("_truth", node.test)
        return node

    visit_IfExp = visit_While = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        result: ast.expr = self.visit(node.values[0])
        for operand in node.values[1:]:
            delayed = ast.Lambda(ast.arguments([], [], None, [], [], None, []), self.visit(operand))
            result = self._call("_and" if isinstance(node.op, ast.And) else "_or", result, delayed)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return self._call("_not", node.operand) if isinstance(node.op, ast.Not) else node

    @staticmethod
    def _call(name: str, *args: ast.expr) -> ast.expr:
        return ast.Call(ast.Name("_tgrad" + name, ast.Load()), list(args), [])


def _python_function(kernel: Any) -> Any:
    """The kernel as a function that Python can run, built from the text that `triton.jit` kept."""
    if "_tgrad_emulated" not in vars(kernel):
        tree = ast.fix_missing_locations(_Rewriter().visit(kernel.parse()))
        decorator_lines = len(kernel.raw_src) - len(kernel.src.splitlines())
        ast.increment_lineno(tree, kernel.starting_line_number + decorator_lines - 1)
        helpers = {"_tgrad" + helper.__name__: helper for helper in (_assigned, _and, _or, _not, _truth)}
        scope = {"range": _range, "min": _min, "max": _max, **kernel.get_capture_scope(), **helpers}
        scope["cuda_capability_geq"] = lambda major: major <= 9  # as on an H100, whatever this machine has
        exec(compile(tree, kernel.fn.__code__.co_filename, "exec", dont_inherit=True), scope)
        kernel._tgrad_emulated = scope[tree.body[0].name]
    return kernel._tgrad_emulated


# Launching


def _argument(parameter: Any, value: Any) -> Any:
    """What the kernel sees of an argument: a float, for one, is a float32 unless it is annotated otherwise."""
    if parameter.is_constexpr or value is None:
        return value
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            raise ValueError(f"only CPU tensors can be emulated, but `{parameter.name}` is on {value.device}")
        pointer = tl.str_to_ty(mangle_type(value), None)
        return tl.tensor(TensorHandle(np.array([value.data_ptr()], np.uint64), pointer), pointer)
    return _tensor(np.array(value), tl.str_to_ty(parameter.annotation_type or mangle_type(value), None))


def _launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
    if warmup:
        return
    bound = kernel.signature.bind(*args, **{name: keywords[name] for name in kernel.arg_names if name in keywords})
    bound.apply_defaults()
    arguments = [_argument(parameter, bound.arguments[parameter.name]) for parameter in kernel.params]
    x, y, z = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    tensors = {name: value for name, value in bound.arguments.items() if isinstance(value, torch.Tensor)}
    function = _python_function(kernel)

    debug = bool(keywords.get("debug", kernel.debug))
    check_overflow = debug and keywords.get("sanitize_overflow", True)
    _builder.options = dataclasses.replace(_builder.options, debug=debug, sanitize_overflow=check_overflow)
    _builder.observers = [factory(kernel.__name__, (x, y, z), tensors) for factory in observer_factories]
    _builder.set_grid_dim(x, y, z)
    try:
        with np.errstate(all="ignore"):
            for program in itertools.product(range(x), range(y), range(z)):
                _builder.set_grid_idx(*program)
                function(*arguments)
        for observer in _builder.observers:
            observer.finish()
    finally:
        _builder.observers = ()


def _bound_to_builder(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **keywords: Any) -> Any:
        keywords["_semantic"] = _semantic
        return builtin(*args, **keywords)

    return call


@functools.cache
def _patches() -> dict[tuple[Any, str], Any]:
    """Every attribute of Triton that emulation replaces. Finding them is slow; swapping them is not."""
    patches: dict[tuple[Any, str], Any] = {}
    for owner in (tl, tl.core, tl.math, tl.tensor):
        for name, builtin in inspect.getmembers(owner, tl.core.is_builtin):
            patches[owner, name] = _bound_to_builder(builtin)
    # CUDA's wrappers check the argument types just as they do in a real compilation.
    for name, builtin in inspect.getmembers(cuda_libdevice, tl.core.is_builtin):
        patches[libdevice, name] = _bound_to_builder(builtin)
    for name, method in vars(tl.tensor).items():
        if isinstance(method, JITFunction):
            patches[tl.tensor, name] = lambda *args, _method=method, **keywords: _method(*args, **keywords)

    collector = SimpleNamespace(set_attr=lambda owner, name, value: patches.update({(owner, name): value}))
    interpreter._patch_lang_tensor(tl.tensor, collector)
    for language in (tl, tl.core):
        interpreter._patch_lang_core(language, collector)
        patches[language, "range"] = _range
    for owner in (tl, tl.core, tl.tensor):
        patches[owner, "reduce"], patches[owner, "associative_scan"] = _reduce, _scan
    patches[tl.tensor, "__index__"] = lambda tensor: int(tensor.handle.data.item())
    del patches[tl.tensor, "__bool__"]  # Triton's own `if other:` asks whether there is one, not whether it is zero
    patches[JITFunction, "run"] = _launch
    patches[JITFunction, "__call__"] = lambda helper, *args, **keywords: _python_function(helper)(*args, **keywords)
    return patches


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Inside, `kernel[grid](...)` runs on the CPU, one program after another. Other threads wait their turn."""
    with interpret_mode.switched_off(), patched(_patches()):
        yield
