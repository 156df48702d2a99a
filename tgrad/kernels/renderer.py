"""What the runtime asks of a back end that generates code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import torch

from tgrad.ir import Node
from tgrad.ir.loop import BlockLimits
from tgrad.ir.printer import as_comment, short_line
from tgrad.kernels.kernel import Kernel
from tgrad.kernels.loop import LoopKernel


class Limits(NamedTuple):
    """A row longer than `longest_lone_row` is split over several launches, unless there are `enough_rows`.

    So is one longer than `longest_column`, if its elements lie apart, with those of other rows between them.
    """

    enough_rows: int
    longest_lone_row: int
    longest_held_row: int  # that fits on chip whole, to be read at other positions or scanned in both directions
    small_kernel_ops: int = 1 << 30  # in a kernel of few points, if one more launch costs less than building more
    longest_column: int | None = None
    # A worker has room for whole rows of an implicit matrix and for results of all its columns, as a CPU's thread has.
    owns_whole_matrices: bool = False
    loop_blocks: BlockLimits | None = None  # None if all loops run on the host


class Launch(Protocol):
    """One tiled and rendered kernel."""

    @property
    def name(self) -> str: ...

    @property
    def kernel(self) -> Kernel: ...

    @property
    def source(self) -> str: ...


class BuiltKernel(NamedTuple):
    """How to run a launch: `function` takes the tensors for its `kernel.buffers`, and then `scalars`."""

    function: Callable[..., Any]
    scalars: Sequence[int | float] = ()
    is_native: bool = False  # it takes a number of threads first, and addresses in place of tensors
    is_parallel: bool = False  # otherwise that number is 1
    on_failure: Callable[[int], NoReturn] | None = None  # for a result other than 0


Product = Callable[..., torch.Tensor]
"""`a @ b + bias` from `(a, b, bias=None, in_place=False)`. With `in_place`, the bias may be overwritten."""

L = TypeVar("L", bound=Launch)


class Renderer(Protocol[L]):
    limits: Limits

    def render(self, kernel: Kernel, name: str) -> list[L]:
        """The kernel, then any that finish its split reductions. Compiles nothing."""

    def batch(self, launches: Sequence[L], new_name: Callable[[], str]) -> list[L]:
        """As few launches as can do the work of these, which do not depend on each other."""
        return list(launches)

    def render_in_loop(self, kernel: Kernel, name: str) -> list[L]:
        """As `render`, for a kernel that one worker runs alone, in a round of a loop."""
        return self.render(kernel, name)

    def loop(self, loop: LoopKernel, name: str) -> L:
        raise NotImplementedError

    def build(self, launches: Sequence[L]) -> tuple[list[BuiltKernel], int]:
        """Readies the launches of one program. Also says how many kernels were new."""

    def product(self, node: Node) -> Product | None:
        """The back end's own code for this matrix product, if that is faster than torch's."""
        return None


def description(kernel: Kernel) -> list[str]:
    """Comment lines: the ops that a kernel fuses, by the user's line that they came from."""
    ops: dict[str, dict[str, None]] = {}
    for op, line, *_ in kernel.origins:
        ops.setdefault(line, {})[op] = None
    return [f"{short_line(line)}: {as_comment(', '.join(names))}" for line, names in ops.items()]
