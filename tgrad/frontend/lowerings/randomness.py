"""Random numbers made inside kernels.

Each is a hash of a key drawn for the op and of the element's index. So the backward pass can make a mask
again instead of saving it, and no value depends on layout or fusion. The values are not eager's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tgrad import ir
from tgrad.frontend.lowerings.activations import leaky_relu
from tgrad.frontend.lowerings.creation import factory, valid_shape
from tgrad.frontend.lowerings.derivatives import with_zero_gradient
from tgrad.frontend.lowerings.registry import Lowered, Site, assume, convertible, is_whole, lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Operand, Shape
from tgrad.ir.conditions import known
from tgrad.ir.size import is_symbolic

_LARGEST = 2**31 - 1


def _folded(x: Node, shift: int) -> Node:
    return x ^ ((x >> shift) & ((1 << (32 - shift)) - 1))


def _mixed(x: Node) -> Node:
    """A bijection of int32 in which each bit of `x` flips half of the result: Wellons' "lowbias32" constants."""
    return _folded(_folded(_folded(x, 16) * 0x7FEB352D, 15) * 0x846CA68B, 16)


def hashed(index: Node, key: Node) -> Node:
    """32 random bits for each index. Two mixers, keyed apart, keep one key's values from being another's, shuffled."""
    inner, outer = ir.select(key, 0, 0), ir.select(key, 0, 1)
    if index.dtype == torch.int64:
        outer = outer ^ _mixed(ir.cast(index >> 32, torch.int32))
    return _mixed(_mixed(ir.cast(index, torch.int32) ^ inner) + outer)


def _word(site: Site, shape: Shape) -> Node:
    size = math.prod(shape)
    index = ir.reshape(ir.iota(size, ir.index_dtype(size), site.device), shape)
    return hashed(index, site.random_key(site.device))


def _bits(site: Site, shape: Shape, count: int) -> Node:
    """Uniform integers of up to 62 bits."""
    if count <= 31:
        return _word(site, shape) & ((1 << count) - 1)
    return (ir.cast(_bits(site, shape, count - 31), torch.int64) << 31) | ir.cast(_bits(site, shape, 31), torch.int64)


def _unit(site: Site, shape: Shape, dtype: torch.dtype) -> Node:
    """Uniform in [0, 1), in float64 if `dtype` is that and otherwise in float32."""
    dtype, digits = (dtype, 53) if dtype == torch.float64 else (torch.float32, 24)
    return ir.cast(_bits(site, shape, digits), dtype) * 2.0**-digits


def _inner_unit(site: Site, shape: Shape) -> Node:
    """Uniform in (0, 1)."""
    unit = _unit(site, shape, site.dtype)
    return ir.maximum(unit, torch.finfo(unit.dtype).eps / 4)


@factory(aten.uniform.default)
def uniform(
    site: Site, shape: Shape, like: object = None, low: float = 0.0, high: float = 1.0, generator: None = None
) -> Node:
    assume(low <= high)
    value = _unit(site, shape, site.dtype)
    if known(low, "==", 0) and known(high, "==", 1) and value.dtype == site.dtype:
        return value
    value = ir.cast(value * (high - low) + low, site.dtype)
    return ir.where(value >= high, low, value)  # rounding may have reached the excluded end


@factory(aten.rand, aten.rand_like)
def rand(site: Site, shape: Shape, *_: object, **__: object) -> Node:
    return uniform(site, shape)


@factory(aten.randn, aten.randn_like)
def randn(site: Site, shape: Shape, *_: object, **__: object) -> Node:
    """The Box-Muller transform."""
    return ir.sqrt(-2 * ir.log(_inner_unit(site, shape))) * ir.cos(2 * math.pi * _unit(site, shape, site.dtype))


@lowers(aten.normal_.default, aten.normal_functional.default)
def normal_like(site: Site, like: Node, mean: float = 0.0, std: float = 1.0, generator: None = None) -> Node:
    assume(std >= 0)
    return with_zero_gradient([randn(site, like.shape) * std + mean], [like])[0]


@lowers(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor, aten.normal.float_float)
def normal(site: Site, mean: Operand, std: Operand = 1.0, size: Sequence[int] = (), **_: object) -> Node:
    nodes = [x for x in (mean, std) if isinstance(x, Node)]
    noise = randn(site, ir.common_shape([x.shape for x in nodes]) if nodes else valid_shape(size))
    centre, spread = (ir.cast(x, noise.dtype) if isinstance(x, Node) else x for x in (mean, std))
    if isinstance(spread, Node):
        spread = ir.require(spread, spread >= 0, "a standard deviation must not be negative")
    else:
        assume(spread >= 0)
    return with_zero_gradient([noise * spread + centre], nodes)[0]


@lowers(aten.exponential.default)
def exponential(site: Site, like: Node, rate: float = 1.0, generator: None = None) -> Node:
    assume(rate > 0)
    value = ir.log(_inner_unit(site, like.shape)) * (-1 / rate)
    return ir.maximum(value, torch.finfo(site.dtype).tiny) if site.dtype == torch.float16 else value


def _bits_needed(choices: int) -> int:
    """With enough spare bits that no value is favoured by more than one part in a million."""
    if is_symbolic(choices) and choices < 2**42:
        return 62
    choices = int(choices)
    return choices.bit_length() + (20 if choices & (choices - 1) else 0)


@factory(aten.randint.default, aten.randint.low, aten.randint_like.default, aten.randint_like.low_dtype)
@factory(aten.randint.generator, aten.randint.low_generator, aten.random.to)
def randint(site: Site, shape: Shape, *args: Any, **_: object) -> Lowered:
    low, high = (0, *filter(is_whole, args))[-2:]
    low, last = convertible(low, site.dtype), convertible(high - 1, site.dtype)
    assume(low <= last)
    if (count := _bits_needed(last - low + 1)) > 62:
        return NotImplemented
    offset = ir.fmod(_bits(site, shape, 31 if count <= 31 else 62), last - low + 1)
    is_narrow = known(-low, "<=", _LARGEST) and known(last, "<", _LARGEST)
    return (offset if is_narrow else ir.cast(offset, torch.int64)) + low


def _chance(site: Site, shape: Shape, p: Operand) -> Node:
    if not isinstance(p, Node):
        assume(0 <= p <= 1)
        return _bits(site, shape, 31) <= round(p * 2**31) - 1
    p = ir.widen(ir.stop_gradient(p))
    return ir.require(_unit(site, shape, p.dtype) < p, (p >= 0) & (p <= 1), "probabilities must lie in [0, 1]")


@lowers(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(site: Site, x: Node, p: Operand | None = None, generator: None = None) -> Node:
    return _chance(site, x.shape, x if p is None else p)


@lowers(aten.bernoulli_.float)
def bernoulli_in_place(site: Site, x: Node, p: float = 0.5, generator: None = None) -> Node:
    return _chance(site, x.shape, p)


@lowers(aten.rrelu_with_noise.default)
def rrelu(
    site: Site,
    x: Node,
    noise: Node,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: None = None,
) -> Node:
    assume(low <= high)
    x = ir.widen(x)
    if not training:
        return leaky_relu(x, (low + high) / 2)
    site.writes[1] = slope = ir.where(x <= 0, _unit(site, x.shape, x.dtype) * (high - low) + low, 1)
    return x * slope


@lowers(aten.native_dropout.default)
def dropout(site: Site, x: Node, p: float, training: bool | None) -> tuple[Node, Node]:
    if training is False:
        return x, ir.full(True, x.shape, torch.bool, x.device)
    x, kept = ir.widen(x), _chance(site, x.shape, 1 - p)
    return x * (ir.cast(kept, x.dtype) * (0 if p == 1 else 1 / (1 - p))), kept
