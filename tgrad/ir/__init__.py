"""The IR: immutable, interned nodes over a few dozen real-valued primitives. It imports nothing else of tgrad."""

from tgrad.ir.calls import TensorType, expect, library, matmul
from tgrad.ir.elementwise import (
    DTYPES, HALVES, absolute, acos, acosh, asin, asinh, atan, atan2, atanh, cast, ceil, common_shape, copysign, cos,
    cosh, eq, erf, erfc, exp, expm1, floor, fmod, hypot, idiv, isnan, log, log1p, maximum, minimum, ne, power, require,
    round_even, rsqrt, sigmoid, sign, sin, sinh, sqrt, tan, tanh, trunc, where, widen,
)  # fmt: skip
from tgrad.ir.graph import Graph, ancestors, rebuild
from tgrad.ir.indexing import checked_index, gather, scatter
from tgrad.ir.markers import differentiated_by, redirect, stop_gradient, with_rule
from tgrad.ir.movement import (
    broadcast, concat, every_nth, flip, narrow, pad, permute, positions, reshape, resized, select, squeeze, swap_axes,
    unsqueeze, with_sizes,
)  # fmt: skip
from tgrad.ir.node import Kind, Node, Operand, NodeOrigin, Scalar, Shape, coming_from
from tgrad.ir.reductions import reduce_max, reduce_min, reduce_prod, reduce_sum
from tgrad.ir.scans import previous, recurrence, scan
from tgrad.ir.sources import (
    constant_of, full, full_like, index_dtype, iota, placeholder, placeholder_like, representable,
)  # fmt: skip
