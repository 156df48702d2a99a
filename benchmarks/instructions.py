"""Counts the machine instructions that a Triton kernel executes on an NVIDIA GPU, from its SASS. It needs no GPU.

Each instruction counts once for each thread, times the trips of the loops around it. Both sides of a branch count, as
the threads of a warp disagree. A slow path does not: that is a branch over a call or over a loop of libdevice's own.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tgrad.kernels.triton.without_gpu import offline
from tgrad.tools.explain.steps import KernelStep

_LINE = re.compile(r'//## File ".*", line (\d+)')
_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([A-Z0-9_]+)(.*);")
_LOOP = re.compile(r"for \w+ in (?:tl\.)?range\([^,]+, (?:tl\.cast\()?(\d+)\b.*?, (\d+)(?:, num_stages=\d+)?\):")


class Instruction(NamedTuple):
    opcode: str
    target: int | None  # the position that a branch goes to
    line: int  # of the Triton source


def _parsed(sass: str) -> list[Instruction]:
    found: list[tuple[re.Match[str], int]] = []
    labels, line = {}, 0
    for text in sass.splitlines():
        if match := _LINE.search(text):
            line = int(match[1])
        elif match := _LABEL.match(text):
            labels[match[1]] = len(found)
        elif match := _INSTRUCTION.search(text):
            found.append((match, line))
    instructions = []
    for match, line in found:
        opcode, operands = match.groups()
        target = labels[re.findall(r"\.L_x_\d+", operands)[0]] if opcode == "BRA" else None
        instructions.append(Instruction(opcode, target, line))
    return instructions


def _loops(instructions: list[Instruction], source: str) -> Iterator[tuple[range, int]]:
    """The positions and the trips of each loop that is the kernel's own."""
    lines = source.splitlines()
    for position, instruction in enumerate(instructions):
        goes_back = instruction.target is not None and instruction.target < position
        if goes_back and (header := _LOOP.search(lines[instruction.line - 1])):
            yield range(instruction.target or 0, position + 1), math.ceil(int(header[1]) / int(header[2]))


def per_thread(sass: str, source: str) -> Counter[str]:
    """How often one thread executes each opcode."""
    instructions = _parsed(sass)
    last_exit = max(at for at, x in enumerate(instructions) if x.opcode == "EXIT")  # subroutines follow it
    loops = list(_loops(instructions[:last_exit], source))

    def is_slow_path(skipped: range) -> bool:
        if last_exit in skipped or any(body[-1] in skipped for body, _ in loops):
            return False
        inside = ((at, instructions[at]) for at in skipped)
        return any(x.opcode == "CALL" or (x.target is not None and x.target < at) for at, x in inside)

    counts: Counter[str] = Counter()
    position = 0
    while position <= last_exit:
        opcode, target, _ = instructions[position]
        counts[opcode] += math.prod(trips for body, trips in loops if position in body)
        position += 1
        if target is not None and is_slow_path(range(position, target)):
            position = target
    return counts


def executed(kernel: KernelStep) -> Counter[str]:
    """How often all threads together execute each opcode. The kernel's sizes must be fixed."""
    resources = kernel.resources
    assert resources is not None
    threads = math.prod(resources.grid) * resources.num_warps * offline.ARCHITECTURES[kernel.target].warp_size
    counts = per_thread(offline.sass(resources.assembly, kernel.target), kernel.source)
    return Counter({opcode: count * threads for opcode, count in counts.items()})
