"""What code does with a value: the operands of an instruction, and the instruction that takes its result."""

from __future__ import annotations

import dis
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from tgrad.frontend.guards.bytecode import LOAD_VARIABLE, Chain, instructions
from tgrad.frontend.guards.values import TRACKED_BY_OWNER

Operand = Chain | str | None  # a chain, a constant as a string, or None for anything else
Instructions = Sequence[dis.Instruction]

# Builtins that call a function from C, where no profile hook sees it.
_HIGHER_ORDER = {
    *("map", "filter", "sorted", "sort", "min", "max", "iter", "reduce", "defaultdict"),
    *("accumulate", "starmap", "groupby", "takewhile", "dropwhile", "filterfalse"),
}
_TO_TEXT = {"str", "repr", "ascii", "format"}
_NO_NUMBERS_IN_A_TENSOR = {"dtype", "device", "layout"}
_FORMATS = {"FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE"}
_KEY_METHODS = {"add", "append", "count", "discard", "get", "index", "pop", "remove", "setdefault"}
_KEY_INSTRUCTIONS = {
    *("CONTAINS_OP", "STORE_SUBSCR", "DELETE_SUBSCR", "BUILD_SET", "BUILD_MAP"),
    *("SET_ADD", "MAP_ADD", "LIST_APPEND", "YIELD_VALUE"),
}


class IdentityTest(NamedTuple):
    """An `is` that may be one of numbers."""

    operands: list[Chain]
    names_tensor_attribute: bool  # as `x.dtype is y.dtype` does


@dataclass
class Uses:
    """What one code object does with particular objects, on any of its branches."""

    read_whole: set[Chain] = field(default_factory=set)  # compared, or turned into text
    identity_tests: dict[int, IdentityTest] = field(default_factory=dict)  # by offset
    called_from_c: list[tuple[str, Chain]] = field(default_factory=list)  # each with the builtin that it is handed to
    asked_for_names: set[tuple[Chain | None, str]] = field(default_factory=set)  # as in `act.__name__`; None for any
    tensor_facts: set[str] = field(default_factory=set)  # keys of TENSOR_FACTS
    module_keys: list[Operand] = field(default_factory=list)  # looked up in sys.modules


@functools.lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> Uses:
    uses, ops = Uses(), instructions(code)
    assigned = {op.argval for op in ops if op.opname in ("STORE_FAST", "STORE_DEREF")}
    for at, op in enumerate(ops):
        if op.opname == "LOAD_ATTR" and op.argval in TRACKED_BY_OWNER and not _gives_a_class(ops, at - 1):
            owners = [chain for chain in _chains(_operands(ops, at, 1)[0]) if chain[0] not in assigned]
            uses.asked_for_names.add((owners[0] if owners else None, op.argval))
        elif op.opname == "LOAD_ATTR" and op.argval in ("grad_fn", "_base") and not _is_tested(ops, at):
            uses.tensor_facts.add(f"{op.argval} (used)")
        elif op.opname in ("CALL", "CALL_KW"):
            callee, arguments = _call(ops, at)
            name = callee[-1] if callee else ""
            if name in _HIGHER_ORDER:
                uses.called_from_c += [(name, chain) for chain in _chains(arguments)]
            elif name in _TO_TEXT:
                uses.read_whole.update(_chains(arguments))
            elif callee == ("sys", "modules", "get"):
                uses.module_keys += arguments[:1]
        elif op.opname in ("COMPARE_OP", "CONTAINS_OP"):
            operands, _ = _operands(ops, at, 2)
            if not any(isinstance(operand, str) for operand in operands):
                uses.read_whole.update(_chains(operands))
        elif op.opname == "IS_OP":
            lasts = [end - 1 for end in (at, _operands(ops, at, 1)[1]) if end]
            if all(_may_give_a_number(ops, last) for last in lasts):
                chains = _chains(_operands(ops, at, 2)[0] or _operands(ops, at, 1)[0])
                uses.identity_tests[op.offset] = IdentityTest(
                    [chain for chain in chains if chain[0] not in assigned],
                    any(ops[i].opname == "LOAD_ATTR" and ops[i].argval in _NO_NUMBERS_IN_A_TENSOR for i in lasts),
                )
        elif op.opname in _FORMATS or (op.opname == "BINARY_OP" and op.argrepr == "%"):
            uses.read_whole.update(_chains(_operands(ops, at, 1)[0]))
        elif _is_subscript(op):
            operands, _ = _operands(ops, at, 2)
            if operands[:1] == [("sys", "modules")]:
                uses.module_keys.append(operands[1])
    return uses


@functools.lru_cache(maxsize=4096)
def call_arguments(code: CodeType, offset: int) -> list[Operand]:
    """The arguments of the call at `offset`, or none if they cannot be told."""
    ops = instructions(code)
    at = _index_of(ops, offset)
    return _call(ops, at)[1] if ops[at].opname == "CALL" else []


def is_only_a_key(code: CodeType, offset: int) -> bool:
    """Whether the result of the call at `offset` is only collected, looked up or tested for equality."""
    ops = instructions(code)
    return _is_only_a_key(ops, _index_of(ops, offset), frozenset())


def _is_only_a_key(ops: Instructions, maker: int, variables: frozenset[str]) -> bool:
    at = _consumer(ops, maker)
    op = ops[at]
    if op.opname == "BUILD_TUPLE":
        return _is_only_a_key(ops, at, variables)
    if op.opname == "STORE_FAST" and op.argval not in variables:
        loads = [i for i, load in enumerate(ops) if load.opname.startswith("LOAD_FAST") and load.argval == op.argval]
        return all(_is_only_a_key(ops, load, variables | {op.argval}) for load in loads)
    if op.opname in ("PRECALL", "CALL"):
        callee, _ = _call(ops, at + 1 if op.opname == "PRECALL" else at)
        return bool(callee) and callee[-1] in _KEY_METHODS
    if op.opname == "COMPARE_OP":
        return op.argval in ("==", "!=")
    return op.opname in _KEY_INSTRUCTIONS or _is_subscript(op)


def _consumer(ops: Instructions, maker: int) -> int:
    """Where the value that `maker` leaves is taken off the stack, or where a branch loses track of it."""
    above = 0
    for at in range(maker + 1, len(ops)):
        above += _stack_effect(ops[at])
        if above <= 0 or ops[at].opname == "JOIN":
            return at
    return len(ops) - 1


def _call(ops: Instructions, at: int) -> tuple[Chain, list[Operand]]:
    """The names that end the callee's expression, and the arguments."""
    end = at - 1 if ops[at].opname == "CALL_KW" else at  # the tuple of keywords comes last
    while ops[end - 1].opname in ("PRECALL", "KW_NAMES"):
        end -= 1
    arguments, start = _operands(ops, end, ops[at].argval)
    callee: Chain = ()
    for op in reversed(ops[max(start - 8, 0) : start]):
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD", *LOAD_VARIABLE):
            callee = (op.argval, *callee)
        if op.opname not in ("LOAD_ATTR", "LOAD_METHOD", "PUSH_NULL"):
            break
    return callee, arguments


def _operands(ops: Instructions, end: int, count: int) -> tuple[list[Operand], int]:
    """The top `count` values on the stack before `end`, and where their code starts. None and 0 if it branches."""
    operands: list[Operand] = []
    for _ in range(count):
        # Read backwards, an operand ends as soon as its instructions leave one value on the stack.
        start, depth = end, 0
        while depth < 1:
            start -= 1
            if start < 0 or ops[start].opname == "JOIN":
                return [], 0
            depth += _stack_effect(ops[start])
        operands.insert(0, _operand(ops[start:end]))
        end = start
    return operands, end


def _operand(ops: Instructions) -> Operand:
    first, *rest = ops
    if not rest and first.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return str(first.argval)
    if first.opname in LOAD_VARIABLE and all(op.opname == "LOAD_ATTR" for op in rest):
        return tuple(op.argval for op in ops)
    return None


def _is_tested(ops: Instructions, maker: int) -> bool:
    """Whether a value is only compared with None, or branched on."""
    at = _consumer(ops, maker)
    if ops[at].opname == "IS_OP":
        return ops[at - 1].argval is None
    return ops[at].opname.startswith(("POP_JUMP", "TO_BOOL"))


def _may_give_a_number(ops: Instructions, at: int) -> bool:
    """By the spelling of the expression that the instruction ends."""
    if ops[at].opname == "LOAD_CONST":
        return type(ops[at].argval) in (int, float)
    # Python 3.14 tests with a common constant that `all` is the builtin.
    return ops[at].opname != "LOAD_COMMON_CONSTANT" and not _gives_a_class(ops, at)


def _gives_a_class(ops: Instructions, at: int) -> bool:
    """Whether the instruction ends `x.__class__` or `type(x)`."""
    return _call(ops, at)[0] == ("type",) if ops[at].opname == "CALL" else bool(ops[at].argval == "__class__")


def _chains(operands: Sequence[Operand]) -> list[Chain]:
    return [operand for operand in operands if isinstance(operand, tuple)]


def _stack_effect(op: dis.Instruction) -> int:
    if op.opname in ("LOAD_FAST", "STORE_FAST"):  # may be half of a fused pair, with that pair's opcode
        return 1 if op.opname == "LOAD_FAST" else -1
    return dis.stack_effect(op.opcode, op.arg)


def _is_subscript(op: dis.Instruction) -> bool:
    return op.opname == "BINARY_SUBSCR" or (op.opname == "BINARY_OP" and op.argrepr == "[]")


def _index_of(ops: Instructions, offset: int) -> int:
    return max(at for at, op in enumerate(ops) if op.offset <= offset)
