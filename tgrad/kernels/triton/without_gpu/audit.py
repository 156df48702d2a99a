"""Checks the memory accesses of emulated launches for bounds and races, and counts their bytes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from tgrad.kernels.triton.without_gpu import emulation
from tgrad.kernels.triton.without_gpu.emulation import AccessKind, Array, Grid


class OutOfBounds(IndexError):
    """A kernel touched memory that is not an element of one of its arguments."""


class Race(RuntimeError):
    """Two programs of one launch touched an element in a way that makes their order matter."""


@dataclass
class Traffic:
    """The bytes that one launch moved. Issued bytes count every access, distinct bytes each element once.

    An atomic update counts as a write.
    """

    name: str
    grid: Grid
    issued_read: int = 0
    issued_written: int = 0
    distinct_read: int = 0
    distinct_written: int = 0


_CONFLICTS: dict[AccessKind, tuple[AccessKind, ...]] = {
    "read": ("write", "atomic"),
    "write": ("read", "write", "atomic"),
    "atomic": ("read", "write"),
}
_NOBODY, _SEVERAL = 0, -1  # programs are numbered from 1


class _Region:
    """The stretch of one storage that a launch's arguments view, in cells the size of their smallest element."""

    def __init__(self, views: dict[str, torch.Tensor]) -> None:
        self.name = " or ".join(f"`{name}`" for name in views)
        self.cell = min(view.element_size() for view in views.values())
        self.start = min(view.data_ptr() for view in views.values())
        self.end = max(map(_end_address, views.values()))
        cells = (self.end - self.start) // self.cell
        self.visitors = {kind: np.zeros(cells, np.int32) for kind in _CONFLICTS}
        self.viewed = np.zeros(cells, bool)
        for view in views.values():
            width = view.element_size() // self.cell
            first = self.viewed[(view.data_ptr() - self.start) // self.cell :]
            strides = [stride * width for stride in view.stride()]
            shape = [size if stride else 1 for size, stride in zip(view.shape, strides, strict=True)]
            np.lib.stride_tricks.as_strided(first, (*shape, width), (*strides, 1))[...] = True

    def visit(self, kind: AccessKind, program: int, addresses: Array, itemsize: int) -> None:
        cells = (addresses - self.start) // self.cell
        if itemsize > self.cell:
            cells = (cells[:, None] + np.arange(itemsize // self.cell)).ravel()
        if not self.viewed[cells].all():
            raise OutOfBounds(f"{kind} between the elements of {self.name}")
        for earlier in _CONFLICTS[kind]:
            visitors = self.visitors[earlier][cells]
            clashes = (visitors != _NOBODY) & (visitors != program)
            if clashes.any():
                offset = cells[clashes][0]
                raise Race(f"{kind} of {self.name} at offset {offset} races with another program's {earlier}")
        visitors = self.visitors[kind][cells]
        self.visitors[kind][cells] = np.where((visitors == _NOBODY) | (visitors == program), program, _SEVERAL)


def _end_address(view: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return view.data_ptr() + (last + 1) * view.element_size()


class _Auditor:
    """Watches one launch."""

    def __init__(self, traffic: Traffic, tensors: dict[str, torch.Tensor]) -> None:
        self.traffic = traffic
        storages: dict[int, dict[str, torch.Tensor]] = {}
        for name, tensor in tensors.items():
            if tensor.numel():
                storages.setdefault(tensor.untyped_storage().data_ptr(), {})[name] = tensor
        self.regions = [_Region(views) for views in storages.values()]

    def access(self, kind: AccessKind, program: Grid, addresses: Array, itemsize: int) -> None:
        if kind == "read":
            self.traffic.issued_read += addresses.size * itemsize
        else:
            self.traffic.issued_written += addresses.size * itemsize
        (x, y, z), (_, height, depth) = program, self.traffic.grid
        try:
            while addresses.size:  # more than once only where `tl.where` chose between pointers
                region = self._region_at(kind, int(addresses[0]), itemsize)
                inside = (region.start <= addresses) & (addresses <= region.end - itemsize)
                region.visit(kind, (x * height + y) * depth + z + 1, addresses[inside], itemsize)
                addresses = addresses[~inside]
        except (OutOfBounds, Race) as error:
            raise type(error)(f"{self.traffic.name}, program {program}: {error}") from None

    def finish(self) -> None:
        for region in self.regions:
            written = region.visitors["write"] | region.visitors["atomic"]
            self.traffic.distinct_read += int(np.count_nonzero(region.visitors["read"])) * region.cell
            self.traffic.distinct_written += int(np.count_nonzero(written)) * region.cell

    def _region_at(self, kind: AccessKind, address: int, itemsize: int) -> _Region:
        for region in self.regions:
            if region.start <= address <= region.end - itemsize:
                return region
        if not self.regions:
            raise OutOfBounds(f"{kind} although every argument is empty")
        near = min(self.regions, key=lambda region: min(abs(address - region.start), abs(address - region.end)))
        offset, length = (address - near.start) // near.cell, len(near.viewed)
        raise OutOfBounds(f"{kind} out of bounds, nearest to {near.name}: offset {offset} of {length}")


@contextlib.contextmanager
def auditing() -> Iterator[list[Traffic]]:
    """Audit every launch that is emulated inside. The list gains one record per launch.

    Two things go unseen: races among the threads of one program, and a stray access that lands on another argument.
    """
    launches: list[Traffic] = []

    def watch(name: str, grid: Grid, tensors: dict[str, torch.Tensor]) -> _Auditor:
        launches.append(Traffic(name, grid))
        return _Auditor(launches[-1], tensors)

    emulation.observer_factories.append(watch)
    try:
        yield launches
    finally:
        emulation.observer_factories.remove(watch)
