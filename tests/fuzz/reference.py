"""A back end that evaluates each kernel's description directly. It tests the planner, and needs no compiler."""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import torch

from tgrad.ir import representable
from tgrad.ir.elementwise import RequirementFailed
from tgrad.ir.node import PRIMITIVES
from tgrad.ir.size import concrete
from tgrad.kernels.blockwise import Sweep
from tgrad.kernels.index import Axis, Lookup, Quotient, Remainder
from tgrad.kernels.kernel import Kernel
from tgrad.kernels.positions import with_narrow_positions
from tgrad.kernels.renderer import BuiltKernel, Limits, Renderer
from tgrad.kernels.rescaling import with_late_factors
from tgrad.kernels.transforms import coalesced, flattened


class Launch(NamedTuple):
    name: str
    kernel: Kernel


class ReferenceRenderer(Renderer):
    limits = Limits(enough_rows=48, longest_lone_row=1 << 17, longest_held_row=1 << 11)

    def render(self, kernel, name):
        if kernel.matrix:
            return [Launch(name, _with_private_axes(kernel))]
        kernel = coalesced(kernel)
        if len(kernel.values) % 2:  # as Triton's tiling does, for about half of all kernels
            kernel = flattened(
                kernel, [axis for axis in kernel.axes if kernel.role(axis) == kernel.role(kernel.axes[0])]
            )
        return [Launch(name, kernel)]

    def build(self, launches):
        built = [BuiltKernel(functools.partial(_Evaluation, x.kernel, _bounds(x.kernel))) for x in launches]
        return built, len(launches)


def _with_private_axes(kernel):
    """After the changes that both back ends make to a blockwise kernel."""
    kernel = with_late_factors(Sweep.of(with_narrow_positions(kernel))).kernel
    return kernel.with_stores(kernel.stores, axes=(*kernel.axes, *kernel.private_axes))


def _bounds(kernel):
    """Taken while the program is built, since with symbolic sizes they rest on its conditions."""
    accesses = [x.attr for x in kernel.values if x.op == "load"] + [x.target for x in kernel.stores]
    indices = [x.offset for x in accesses] + [x.attr for x in kernel.values if x.op in ("index", "shuffle")]
    indices += [x.attr.position for x in kernel.values if x.op == "row"]
    indices += [atom.operand for x in indices for atom in x.atoms() if isinstance(atom, Quotient | Remainder)]
    return {id(index): index.bounds for index in indices}  # comparing two could ask about a symbol


class _Evaluation:
    """Every value is a tensor with one dimension for each axis of the kernel."""

    def __init__(self, kernel, bounds, *tensors):
        self.kernel, self.bounds, self.values = kernel, bounds, {}
        written = {x.target.buffer for x in kernel.stores}
        in_place = set() if kernel.reduced or kernel.inner else {x.target for x in kernel.stores}
        assert in_place.issuperset(x for x in kernel.loads if x.buffer in written), "reads what it writes"
        self.memory = {
            b: x.detach().as_strided((concrete(b.span),), (1,)) for b, x in zip(kernel.buffers, tensors, strict=True)
        }
        for value in kernel.values:
            assert value.axes <= {*kernel.axes}, "a value varies along an axis that is not looped over"
            self.values[value] = self.compute(value, [self.values[x] for x in value.args])
            assert self.values[value].dtype == value.dtype, f"{value.op} does not give its dtype"
        for store in kernel.stores:
            assert store.value.axes | store.target.offset.axes <= store.axes, "a store leaves out an axis of its value"
            at, value = (
                x.expand(self.shape(store.axes)).flatten()
                for x in (self.index(store.target.offset), self.values[store.value])
            )
            if store.combine:
                self.memory[store.target.buffer].scatter_reduce_(0, at, value, store.combine.replace("max", "amax"))
            else:
                assert len(at.unique()) == len(at), "an element is stored twice"
                self.memory[store.target.buffer].data.scatter_(0, at, value)

    def shape(self, axes):
        return [concrete(axis.size) if axis in axes else 1 for axis in self.kernel.axes]

    def index(self, index):
        total = torch.full(self.shape(()), concrete(index.constant))
        for atom, factor in index.terms.items():
            if isinstance(atom, Axis):
                term = torch.arange(concrete(atom.size)).view(self.shape([atom]))
            elif isinstance(atom, Lookup):
                term = self.values[atom.value].long()
            else:
                operand, divisor = self.index(atom.operand), concrete(atom.divisor)
                assert operand.min() >= 0, "a negative number is divided"
                term = operand // divisor if isinstance(atom, Quotient) else operand % divisor
            total = total + concrete(factor) * term
        least, greatest = concrete(self.bounds[id(index)])
        assert least <= total.min() <= total.max() <= greatest, "an index leaves its bounds"
        return total

    def shuffled(self, values, row, at):
        inner = [dim for dim, axis in enumerate(self.kernel.axes) if axis in row.axes]
        last, positions = list(range(-len(inner), 0)), self.index(row.position)
        assert row.axes == self.kernel.inner and positions.flatten().tolist() == list(range(positions.numel()))
        values, at, _ = (x.movedim(inner, last) for x in torch.broadcast_tensors(values, at, positions))
        inside = at.clamp(0, positions.numel() - 1)
        picked = values.flatten(-len(inner)).gather(-1, inside.flatten(-len(inner))).view(values.shape)
        return picked.masked_fill(inside != at, 77).movedim(last, inner)

    def compute(self, value, operands):
        if value.op in ("const", "number"):
            return torch.full(self.shape(()), representable(concrete(value.attr), value.dtype), dtype=value.dtype)
        if value.op == "index":
            return self.index(value.attr).to(value.dtype)
        if value.op == "load":
            at, memory = self.index(value.attr.offset), self.memory[value.attr.buffer]
            if not operands:
                return memory.gather(0, at.flatten()).view(at.shape)
            at = at * operands[0]
            return memory.gather(0, at.flatten()).view(at.shape).masked_fill(~operands[0], 77)
        if value.op == "reduce":
            dims = [at for at, axis in enumerate(self.kernel.axes) if axis in value.attr.axes]
            if not dims:
                return operands[0]
            whole = torch.broadcast_tensors(operands[0], torch.empty(self.shape(value.attr.axes)))[0]
            return PRIMITIVES[value.attr.kind].evaluate(_Node(SimpleNamespace(axes=dims), value.dtype), whole)
        if value.op == "product":
            return (operands[0].to(value.dtype) * operands[1].to(value.dtype)).expand(self.shape(value.axes))
        if value.op == "scan":
            kind, axis, reverse = value.attr
            *whole, _ = torch.broadcast_tensors(*operands, torch.empty(self.shape([axis])))
            node = _Node((self.kernel.axes.index(axis), kind, reverse), value.dtype)
            return PRIMITIVES["scan"].evaluate(node, *whole)
        if value.op == "row":
            return operands[0]
        if value.op == "shuffle":
            return self.shuffled(operands[0], value.args[0].attr, self.index(value.attr))
        if value.op == "require":
            if not operands[1].all():
                raise RequirementFailed(value.attr)
            return operands[0]
        if value.op in ("idiv", "fmod") and not value.dtype.is_floating_point:
            operands[1] = operands[1] + (operands[1] == 0)
        return PRIMITIVES[value.op].evaluate(_Node((), value.dtype), *operands)


class _Node(NamedTuple):
    """What a primitive's reference meaning reads of its node."""

    attrs: object
    dtype: torch.dtype
