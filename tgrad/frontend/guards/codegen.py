"""Orders the lines of a guard by object, and rolls those of similar objects into loops.

A model's layers get the same tests. As one loop they compile sooner, and stay in the processor's cache as they run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tgrad.frontend.guards.script import Line, is_constant, rename, split_off_names

_FEWEST_ITERATIONS = 3
_FEWEST_LINES = 4  # a shorter body costs less than the loop around it


class Statement(NamedTuple):
    text: str
    names: list[str]  # of the variables and constants in it, in order
    form: str  # the text without those


@dataclass(eq=False)
class Block:
    """The statements that concern one variable alone, and the blocks of the variables that those assign."""

    variable: str
    statements: list[Statement] = field(default_factory=list)
    children: list[Block] = field(default_factory=list)

    def all_statements(self) -> Iterator[Statement]:
        pending = [self]
        while pending:
            block = pending.pop()
            yield from block.statements
            pending += reversed(block.children)


def function_body(lines: Sequence[Line], results: Sequence[str], last_lines: Sequence[Line] = ()) -> list[str]:
    """Statements that return None if a test fails, and otherwise the `results`. `last_lines` keep their order."""
    root, relations = _blocks(lines)
    relations += map(_statement, last_lines)
    needed_later = {*results, *(name for relation in relations for name in relation.names)}
    statements: list[str] = []
    pending = [root]
    while pending:
        block = pending.pop()
        statements += [statement.text for statement in block.statements]
        for rows in _similar(block.children):
            first = next(iter(rows))
            body = [each.text for each in first.all_statements()] if len(rows) >= _FEWEST_ITERATIONS else []
            if len(body) >= _FEWEST_LINES:
                statements += _loop(body, list(rows.values()), needed_later)
            else:
                pending += rows
    statements += [relation.text for relation in relations]
    return [*statements, f"return {_tuple(results)}"]


def _blocks(lines: Sequence[Line]) -> tuple[Block, list[Statement]]:
    """The tree of blocks, and the tests that relate several variables."""
    root = Block("")
    blocks = {"": root}
    relations = []
    for statement in map(_statement, lines):
        variables = [name for name in statement.names if not is_constant(name)]
        used = {name for name in variables if name in blocks}
        if len(used) > 1:
            relations.append(statement)
            continue
        block = blocks[used.pop()] if used else root
        block.statements.append(statement)
        for name in variables:
            if name not in blocks:
                blocks[name] = Block(name)
                block.children.append(blocks[name])
    return root, relations


def _similar(blocks: list[Block]) -> list[dict[Block, list[str]]]:
    """Groups blocks whose statements are the same but for their names. Gives each one's names, in order of use."""
    if len(blocks) < _FEWEST_ITERATIONS:
        return [{block: []} for block in blocks]
    groups: defaultdict[object, dict[Block, list[str]]] = defaultdict(dict)
    for block in blocks:
        statements = list(block.all_statements())
        used = [name for statement in statements for name in statement.names]
        numbered = _numbered(dict.fromkeys([block.variable, *used]))
        pattern = (*(statement.form for statement in statements), *map(numbered.get, used))
        groups[pattern][block] = list(numbered)
    return list(groups.values())


def _numbered(names: Iterable[str]) -> dict[str, str]:
    return {name: f"{'c' if is_constant(name) else 'v'}{at}" for at, name in enumerate(names)}


def _loop(body: Sequence[str], rows: list[list[str]], needed_later: set[str]) -> list[str]:
    """Each row holds the names of one iteration. The first is the variable that its block concerns.

    The body is written in the names of the first row.
    """
    inputs, outputs, names = [0], [], {rows[0][0]: "x0"}
    for at, column in list(enumerate(zip(*rows, strict=True)))[1:]:
        if not is_constant(column[0]):
            names[column[0]] = f"x{at}"
            if not needed_later.isdisjoint(column):
                outputs.append(at)
        elif len(set(column)) > 1:
            names[column[0]] = f"x{at}"
            inputs.append(at)
    targets = ", ".join(f"x{at}" for at in inputs)
    values = [", ".join(row[at] for at in inputs) for row in rows]
    loop = [f"for {targets} in {_tuple([f'({each})' for each in values])}:"]
    loop += [f"    {rename(statement, names)}" for statement in body]
    if not outputs:
        return loop
    collect = f"    kept += {_tuple([f'x{at}' for at in outputs])}"
    return ["kept = []", *loop, collect, f"{_tuple([row[at] for row in rows for at in outputs])} = kept"]


def _statement(line: Line) -> Statement:
    form, names = split_off_names(line.code)
    if not line.is_test:
        return Statement(line.code, names, form)
    return Statement(f"if not ({line.code}): return None", names, f"if {form}")


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"
