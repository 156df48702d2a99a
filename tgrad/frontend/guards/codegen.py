"""Orders the lines of a guard by object, and rolls those of similar objects into loops.

A model's layers get the same tests. As one loop they compile sooner, and stay in the processor's cache as they run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tgrad.frontend.guards.script import Line, is_constant, names_in_code, rename

_FEWEST_ITERATIONS = 3
_FEWEST_LINES = 4  # a shorter body costs less than the loop around it


@dataclass(eq=False)
class Block:
    """The lines that concern one variable alone, and the blocks of the variables that those lines assign."""

    variable: str
    lines: list[Line] = field(default_factory=list)
    children: list[Block] = field(default_factory=list)

    def all_lines(self) -> Iterator[Line]:
        pending = [self]
        while pending:
            block = pending.pop()
            yield from block.lines
            pending += reversed(block.children)


def function_body(lines: Sequence[Line], results: Sequence[str]) -> list[str]:
    """Statements that return None if a test fails, and otherwise the `results`."""
    root, relations = _blocks(lines)
    needed_later = {*results, *(name for line in relations for name in names_in_code(line.code))}
    statements: list[str] = []
    pending = [root]
    while pending:
        block = pending.pop()
        statements += map(_statement, block.lines)
        for body, rows in _similar(block.children):
            if len(rows) >= _FEWEST_ITERATIONS and len(body) >= _FEWEST_LINES:
                statements += _loop(body, list(rows.values()), needed_later)
            else:
                pending += rows
    statements += map(_statement, relations)
    return [*statements, f"return {_tuple(results)}"]


def _blocks(lines: Sequence[Line]) -> tuple[Block, list[Line]]:
    """The tree of blocks, and the tests that relate several variables."""
    root = Block("")
    blocks = {"": root}
    relations = []
    for line in lines:
        variables = [name for name in names_in_code(line.code) if not is_constant(name)]
        used = {name for name in variables if name in blocks}
        if len(used) > 1:
            relations.append(line)
            continue
        block = blocks[used.pop()] if used else root
        block.lines.append(line)
        for name in variables:
            if name not in blocks:
                blocks[name] = Block(name)
                block.children.append(blocks[name])
    return root, relations


def _similar(blocks: list[Block]) -> list[tuple[tuple[str, ...], dict[Block, list[str]]]]:
    """Groups blocks whose statements are the same but for their names.

    Gives those statements, with the names numbered from 0, and for each block the names that the numbers stand for.
    """
    if len(blocks) < _FEWEST_ITERATIONS:
        return [((), {block: []}) for block in blocks]
    groups: defaultdict[tuple[str, ...], dict[Block, list[str]]] = defaultdict(dict)
    for block in blocks:
        statements = "\n".join(map(_statement, block.all_lines()))
        names = list(dict.fromkeys([block.variable, *names_in_code(statements)]))
        body = rename(statements, {name: f"{'c' if is_constant(name) else 'v'}{at}" for at, name in enumerate(names)})
        groups[tuple(body.splitlines())][block] = names
    return list(groups.items())


def _loop(body: Sequence[str], rows: list[list[str]], needed_later: set[str]) -> list[str]:
    """Each row holds the names of one iteration. The first is the variable that its block concerns."""
    inputs, outputs, names = [0], [], {"v0": "x0"}
    for at, column in list(enumerate(zip(*rows, strict=True)))[1:]:
        if not is_constant(column[0]):
            names[f"v{at}"] = f"x{at}"
            if not needed_later.isdisjoint(column):
                outputs.append(at)
        elif len(set(column)) > 1:
            names[f"c{at}"] = f"x{at}"
            inputs.append(at)
        else:
            names[f"c{at}"] = column[0]
    targets = ", ".join(f"x{at}" for at in inputs)
    values = [", ".join(row[at] for at in inputs) for row in rows]
    loop = [f"for {targets} in {_tuple([f'({each})' for each in values])}:"]
    loop += [f"    {rename(statement, names)}" for statement in body]
    if not outputs:
        return loop
    collect = f"    kept += {_tuple([f'x{at}' for at in outputs])}"
    return ["kept = []", *loop, collect, f"{_tuple([row[at] for row in rows for at in outputs])} = kept"]


def _statement(line: Line) -> str:
    return f"if not ({line.code}): return None" if line.is_test else line.code


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"
