"""Shows a tool's result in a terminal, in a notebook or as plain text. Rich is imported only when one is shown."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_PLAIN_WIDTH = 120


def size_text(nbytes: int) -> str:
    unit = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**unit:.{1 if unit else 0}f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def text(content: str, style: str = "") -> RenderableType:
    """Text that is never read as Rich's markup, as `x[bold]` would be."""
    from rich.text import Text

    return Text(content, style)


def table(headers: Sequence[str], rows: Iterable[Sequence[RenderableType]]) -> RenderableType:
    """A header that starts with ">" is of a column of numbers."""
    from rich import box
    from rich.table import Table

    result = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for header in headers:
        result.add_column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
    for row in rows:
        result.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return result


def code(source: str, language: str = "python") -> RenderableType:
    from rich.syntax import Syntax

    return Syntax(source.rstrip() + "\n", language, theme="ansi_light", background_color="default", word_wrap=True)


def show(*parts: RenderableType) -> None:
    from rich.console import Console

    console = Console()
    if not console.is_terminal and not console.is_jupyter:
        console.width = _PLAIN_WIDTH
    console.print(*parts)


class Displayed:
    """`show()` prints in colour, `str` gives plain text, and a notebook gets HTML."""

    def parts(self) -> Iterator[RenderableType]:
        raise NotImplementedError

    def __rich__(self) -> RenderableType:
        from rich.console import Group

        return Group(*self.parts())

    def show(self) -> None:
        show(self)

    def _recorded(self) -> Console:
        from rich.console import Console

        console = Console(file=io.StringIO(), width=_PLAIN_WIDTH, record=True, force_jupyter=False)
        console.print(self)
        return console

    def __repr__(self) -> str:
        return "\n".join(line.rstrip() for line in self._recorded().export_text().splitlines())

    def _repr_html_(self) -> str:
        return self._recorded().export_html(inline_styles=True, code_format="<pre>{code}</pre>")
