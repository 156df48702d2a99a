"""Makes a failing program smaller by whole lines, which takes far fewer compilations than shrinking random choices."""

import contextlib
import re
import time
from dataclasses import replace

import torch

from tests.fuzz.generator import names_in
from tests.fuzz.program import Input
from tgrad.ir.strides import may_overlap


def _defined(line):
    """The value that it assigns, unless it is in a loop."""
    return match[1] if (match := re.match(r"(v\d+) = ", line)) else None


def _pruned(program):
    """Without the assignments and inputs that nothing reads."""
    used, lines = set(program.outputs), []
    for line in reversed(program.lines):
        if _defined(line) in (None, *used):
            lines.append(line)
            used |= names_in([line])
    return replace(program, lines=lines[::-1], inputs={name: x for name, x in program.inputs.items() if name in used})


def _as_input(x):
    strides = None if x.is_contiguous() or may_overlap(x.shape, x.stride()) else x.stride()
    return Input(tuple(x.shape), x.dtype, strides, grad=x.requires_grad)


def _with_input(program, name, inputs):
    """`inputs` has an item for each call."""
    later = [changed | {name: x} for changed, x in zip(program.later, inputs[1:], strict=True)]
    return replace(program, inputs=program.inputs | {name: inputs[0]}, later=later)


def _values(call, names):
    """Empty if the call raises."""
    with contextlib.suppress(Exception):
        return dict(zip(names, replace(call, outputs=names).function()(*call.arguments()), strict=True))
    return {}


def _plainer(x):
    plain = [x._replace(grad=False), x._replace(strides=None, offset=0)]
    return plain + [x._replace(values="normal"), x._replace(dtype=torch.float32)] * x.dtype.is_floating_point


def _smaller(program):
    if program.later:
        yield replace(program, later=[])
        yield from program.calls()[1:]
    for at in reversed(range(len(program.later))):
        yield replace(program, later=program.later[:at] + program.later[at + 1 :])
    if program.order:
        yield replace(program, order=program.order - 1)
    if program.settings:
        yield replace(program, settings={})
    for at in range(len(program.outputs) if len(program.outputs) > 1 else 0):
        yield replace(program, outputs=program.outputs[:at] + program.outputs[at + 1 :])
    names = [*filter(None, map(_defined, program.lines))]
    values = [_values(call, names) for call in program.calls()]
    for name in names[:-1]:
        yield replace(program, outputs=[name])
    for at, line in reversed(list(enumerate(program.lines))):
        name, rest = _defined(line), program.lines[:at] + program.lines[at + 1 :]
        if name not in names:
            yield replace(program, lines=rest)
        elif all(values):
            yield _with_input(replace(program, lines=rest), name, [_as_input(each[name]) for each in values])
    for name in program.settings:
        yield replace(program, settings={key: value for key, value in program.settings.items() if key != name})
    for name, x in program.inputs.items():
        if isinstance(x, Input):
            choices = zip(*(_plainer(call.inputs[name]) for call in program.calls()), strict=True)
            yield from (_with_input(program, name, inputs) for inputs in choices if inputs[0] != x)


def _runs(program):
    try:
        program.function()(*program.arguments())
    except Exception:
        return False
    return True


def shrink(program, still_fails, seconds):
    deadline, tried = time.monotonic() + seconds, {repr(program)}
    while True:
        for candidate in map(_pruned, _smaller(program)):
            if time.monotonic() > deadline:
                return program
            if repr(candidate) not in tried:
                tried.add(repr(candidate))
                if _runs(candidate) and still_fails(candidate):
                    program = candidate
                    break
        else:
            return program
