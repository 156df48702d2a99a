"""Large matrix products, on CPUs where torch's own are slow.

Torch's x86 builds multiply with MKL, which does not use the best instruction set of every CPU.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from tgrad.ir import Node
from tgrad.ir.calls import matmul_function
from tgrad.ir.printer import DTYPE_NAMES
from tgrad.ir.size import hint, symbols_in
from tgrad.kernels.c import toolchain
from tgrad.kernels.c.prelude import instantiated, prelude
from tgrad.kernels.renderer import Product

_FEWEST_MULTIPLICATIONS = 1 << 24
_SHORTEST_SIDE = 16
_GROWTH = 2  # a product that would be large at this multiple of its symbolic sizes' hints chooses on each call
_DEPTH, _ROWS = 256, 6  # as in products.h
_TILES_PER_THREAD = 4
_SMALL_RESULT = 1 << 16  # too few elements to share out among threads, so the depth is cut instead
_MOST_PARTS = 32
# The first is MKL's name for a CPU that it has no tuned kernels for.
_MKL_VECTOR_BYTES = {"Intel(R) Architecture processors": 16, "SSE": 16, "AVX)": 32, "AVX2)": 32, "AVX-512)": 64}


class _MKLVersion(ctypes.Structure):
    _fields_ = [("numbers", ctypes.c_int * 4), *((x, ctypes.c_char_p) for x in ("status", "build", "processor", "os"))]


def mkl_processor() -> str | None:
    """MKL's words for the processors whose kernels it runs here. None if torch has no MKL, or does not export it."""
    for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*") if torch.backends.mkl.is_available() else ():
        for name in ("MKL_Get_Version", "mkl_serv_get_version"):  # as a shared library, and as linked into torch
            with contextlib.suppress(AttributeError, OSError):
                ctypes.CDLL(str(path))[name](ctypes.byref(version := _MKLVersion()))
                return bytes(version.processor or b"").decode(errors="replace")
    return None


@functools.cache
def library_is_slow() -> bool:
    """Whether MKL says that its kernels are for narrower vectors than this CPU has.

    Nothing is timed, so every run chooses alike and gets the same bits. An answer that is not understood leaves
    products to the library.
    """
    processor = mkl_processor() or ""
    widths = [nbytes for words, nbytes in _MKL_VECTOR_BYTES.items() if words in processor]
    return bool(widths) and max(widths) < toolchain.vector_bytes()


def product_for(node: Node) -> Product | None:
    """None leaves the product to torch."""
    sides = (*node.shape, node.inputs[0].shape[-1])
    may_grow = bool(symbols_in(sides))
    is_large = _is_large([side if type(side) is int else _GROWTH * hint(side) for side in sides])
    if not (is_large and node.dtype in (torch.float32, torch.float64) and library_is_slow()):
        return None
    own = compiled_product(node.dtype, toolchain.vector_bytes())
    return functools.partial(_by_size, own, matmul_function(node)) if may_grow else own


def _is_large(sides: Sequence[int]) -> bool:
    """For the shape of the result, and then the depth."""
    return math.prod(sides) >= _FEWEST_MULTIPLICATIONS and min(sides[-3:]) >= _SHORTEST_SIDE


def _by_size(
    own: Product, library: Product, a: torch.Tensor, b: torch.Tensor, *bias: torch.Tensor, in_place: bool = False
) -> torch.Tensor:
    *sides, depth = a.shape
    if _is_large((*sides, b.shape[-1], depth)):
        return own(a, b, *bias, in_place=in_place)
    return library(*bias, a, b, out=bias[0]) if in_place else library(*bias, a, b)


def compiled_product(dtype: torch.dtype, register_bytes: int) -> Product:
    lanes = register_bytes // dtype.itemsize
    source = instantiated("products.h", DTYPE_NAMES[dtype], lanes)
    function = toolchain.build(prelude([lanes], used_by=source) + source).function("multiply")
    panel_bytes = register_bytes << 13  # half of the second cache that comes with such registers
    return functools.partial(_multiply, function, panel_bytes // (_DEPTH * dtype.itemsize))


def _even_piece(size: int, pieces: int, grain: int) -> int:
    return math.ceil(size / (pieces * grain)) * grain


@functools.lru_cache(maxsize=1024)
def _tile(batch: int, rows: int, columns: int, depth: int, widest: int, threads: int) -> tuple[int, int, int]:
    """A tile's rows, columns and depth. The depth affects rounding, so it must not depend on the thread count."""
    parts = min(depth // (4 * _DEPTH), _MOST_PARTS) if batch * rows * columns <= _SMALL_RESULT else 1
    length = _even_piece(depth, max(parts, 1), _DEPTH)
    down, across = 1, math.ceil(columns / widest)
    while threads > 1 and batch * math.ceil(depth / length) * down * across < _TILES_PER_THREAD * threads:
        if rows // down < 8 * _ROWS and columns // across < 128:
            break
        if rows // down >= columns // across or columns // across < 128:
            down *= 2
        else:
            across *= 2
    return _even_piece(rows, down, _ROWS), _even_piece(columns, across, 64), length


def _operand(x: torch.Tensor) -> tuple[int, ...]:
    """The address, then the batch, row and column strides. A plain matrix has a batch stride of 0."""
    strides = (0, *x.stride())[-3:]
    return x.data_ptr(), *strides


def _multiply(
    function: Callable[..., int],
    widest: int,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    in_place: bool = False,
) -> torch.Tensor:
    shape, depth, threads = (*a.shape[:-1], b.shape[-1]), a.shape[-1], torch.get_num_threads()
    batch, rows, columns = (1, *shape)[-3:]
    tile = _tile(batch, rows, columns, depth, widest, threads)
    parts = math.ceil(depth / tile[2])
    if parts > 1:
        c, added = a.new_empty((*shape[:-2], parts, rows, columns)), None
    else:
        c = bias if bias is not None and in_place else a.new_empty(shape)
        added = bias
    bias_operand = (0, 0, 0, 0) if added is None else _operand(added.expand(shape))
    operands = (*_operand(a), *_operand(b), *bias_operand)
    if function(threads, *operands, c.data_ptr(), rows * columns, columns, 1, batch, rows, columns, depth, *tile):
        raise MemoryError("a matrix product could not allocate its scratch memory")
    if parts == 1:
        return c
    return c.sum(-3) if bias is None else c.sum(-3).add_(bias)
