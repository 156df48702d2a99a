"""Follows one frame instruction by instruction, with a model of its value stack.

Python shows a trace function each instruction before it runs, but not its operands. The model supplies them. It holds
only the top of the real stack, and MISSING for each value that it cannot tell. An instruction that it has no rule for
empties it, and all that it held escapes. That makes the guard wider, but not wrong.
"""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tgrad.frontend.guards.bytecode import Author
from tgrad.frontend.guards.hooks import stop_asking_for_instructions
from tgrad.frontend.guards.lookup import ResultOf, has_ordinary_lookup
from tgrad.frontend.guards.reads import TENSORS, TORCH_RESULT, Reads, evaluate
from tgrad.frontend.guards.uses import uses_in
from tgrad.frontend.guards.values import MISSING

MAX_INSTRUCTIONS = 100_000  # of one frame, which following slows down about a hundredfold

_NULL = object()  # what Python puts beside a callee that has no `self`
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
_KEY_TYPES = (int, str)
_TORCH_OPERANDS = TENSORS | {int, float}
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_RERAISES = ("RERAISE", "RAISE_VARARGS", "END_ASYNC_FOR", "CLEANUP_THROW")  # may unwind without an event
# Python may run these without an event.
_SILENT = ("EXTENDED_ARG", "RESUME", "NOP", "NOT_TAKEN", "END_FOR", "END_SEND", "POP_ITER")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LOCALS_USERS = ("locals", "vars", "eval", "exec")


class Instruction(NamedTuple):
    rule: Callable[[ShadowFrame, FrameType, Any], None]
    op: dis.Instruction
    successors: frozenset[int]  # the offsets at which the next event may come


class LostTrack(Exception):
    """Python left out some events. From 3.13 on it does when another thread runs the same code."""


def can_follow(code: CodeType) -> bool:
    """Whether `frame.f_locals` gives the value of each variable, and the code cannot tell that it is being read."""
    has_namesakes = not set(code.co_freevars).isdisjoint(code.co_varnames)
    uses_locals = any(name in code.co_names for name in _LOCALS_USERS)
    return bool(code.co_flags & inspect.CO_OPTIMIZED) and not has_namesakes and not uses_locals


@functools.lru_cache(maxsize=4096)
def decode(code: CodeType) -> dict[int, Instruction]:
    """By offset. The event of an instruction with a prefix comes at the prefix, and may come again at itself."""
    ops = list(dis.get_instructions(code))
    positions = {op.offset: at for at, op in enumerate(ops)}

    def events_from(at: int) -> set[int]:
        if at == len(ops):
            return set()
        ends_loop = ops[at].opname == "POP_TOP" and ops[at - 1].opname == "END_FOR"
        return {ops[at].offset} | (events_from(at + 1) if ops[at].opname in _SILENT or ends_loop else set())

    decoded: dict[int, Instruction] = {}
    for at, op in reversed(list(enumerate(ops))):
        if op.opname == "EXTENDED_ARG":
            prefixed = decoded[ops[at + 1].offset]
            decoded[op.offset] = prefixed
            continue
        successors = events_from(at + 1)
        if op.opname in _RERAISES:
            successors = set(positions)
        elif op.opcode in dis.hasjrel:
            successors |= events_from(positions[op.argval])
        decoded[op.offset] = Instruction(_rule_for(op, code), op, frozenset(successors))
    return decoded


class ShadowFrame:
    def __init__(
        self,
        frame: FrameType,
        program: dict[int, Instruction],
        author: Author,
        reads: Reads,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._arguments: list[Any] = []  # the positional ones of the call that the frame is making
        self._program = program
        self._author = author
        self._reads = reads
        self._on_error = on_error
        self._stack: list[Any] = []
        self._locals: Any = None  # `frame.f_locals`, until a variable changes: before Python 3.13 it is a slow copy
        self._last: Instruction | None = None
        self._keyword_count = 0
        self._instructions_left = MAX_INSTRUCTIONS
        self._unowned: list[str] = []  # the attributes that it has read from unknown objects
        self._awaited: CodeType | None = None  # whose result belongs on top of the stack
        self._result_at = 0
        self._caller = shadow_of(frame.f_back)  # kept only if it awaits this frame's result
        if self._caller is not None:
            is_awaited = self._caller._awaited is frame.f_code and not frame.f_code.co_flags & _RESUMABLE
            self._caller._awaited = None
            self._caller = self._caller if is_awaited else None
        frame.f_trace = self.on_event
        frame.f_trace_lines = False
        frame.f_trace_opcodes = True

    def on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            if event == "opcode":
                instruction, last = self._program[frame.f_lasti], self._last
                if instruction is not last:
                    if last is not None and frame.f_lasti not in last.successors:
                        raise LostTrack
                    self._last, self._awaited = instruction, None
                    self._instructions_left -= 1
                    if self._instructions_left < 0:
                        return self._give_up(frame)
                    instruction.rule(self, frame, instruction.op)
            elif event == "exception":
                self._on_exception(frame, arg[0])
            elif event == "return":
                self._on_return(frame, arg)
        except Exception as error:  # raised here, it would surface in the user's code
            _detach(frame)
            self._on_error(error)

    def awaits(self, code: CodeType) -> bool:
        """Whether the instruction that is running calls this code directly."""
        return self._awaited is code

    def arguments_of_call(self) -> list[Any] | None:
        is_calling = self._last is not None and self._last.op.opname in ("CALL", "CALL_KW")
        return self._arguments if is_calling else None

    def _give_up(self, frame: FrameType) -> None:
        _detach(frame)
        self._forget(frame, None)
        self._reads.assume_all_runs(frame, self._author)

    def _on_exception(self, frame: FrameType, kind: type) -> None:
        self._last = None
        self._forget(frame, None)
        if issubclass(kind, AttributeError | TypeError):
            self._reads.attributes_anywhere(self._unowned, self._author)

    def _on_return(self, frame: FrameType, result: Any) -> None:
        _detach(frame)
        if self._last is None:  # an exception is on its way out, unless no instruction was shown at all
            if frame.f_lasti in self._program and self._program[frame.f_lasti].op.opname in _RETURNS:
                raise LostTrack
        elif self._last.op.opname not in (*_RETURNS, *_RERAISES, "YIELD_VALUE"):
            raise LostTrack
        elif self._caller is not None and self._last.op.opname in _RETURNS:
            self._caller._stack[self._caller._result_at] = result

    def _pop(self) -> Any:
        return self._stack.pop() if self._stack else MISSING

    def _pop_many(self, count: int) -> list[Any]:
        start = max(len(self._stack) - count, 0)
        known = self._stack[start:]
        del self._stack[start:]
        return [MISSING] * (count - len(known)) + known

    def _push_result(self, value: Any) -> None:
        if type(value) is ResultOf:
            self._awaited, self._result_at, value = value.code, len(self._stack), MISSING
        self._stack.append(value)

    def _variable(self, frame: FrameType, name: str) -> Any:
        if self._locals is None:
            self._locals = frame.f_locals
        return self._locals.get(name, MISSING)

    # The rules.

    def _forget(self, frame: FrameType, op: Any) -> None:
        self._reads.escape(self._stack)
        self._stack.clear()
        self._locals = None

    def _skip(self, frame: FrameType, op: Any) -> None:
        pass

    def _drop(self, frame: FrameType, op: Any) -> None:
        self._pop()

    def _copy(self, frame: FrameType, op: Any) -> None:
        self._stack.append(self._stack[-op.arg] if op.arg <= len(self._stack) else MISSING)

    def _push_null(self, frame: FrameType, op: Any) -> None:
        self._stack.append(_NULL)

    def _push_unknown(self, frame: FrameType, op: Any) -> None:
        self._stack.append(MISSING)

    def _combine(self, frame: FrameType, op: Any) -> None:
        """An instruction that makes one value out of several."""
        self._reads.escape(self._pop_many(1 - dis.stack_effect(op.opcode, op.arg)))
        self._stack.append(MISSING)

    def _load_constant(self, frame: FrameType, op: Any) -> None:
        self._stack.append(op.argval)

    def _load_local(self, frame: FrameType, op: Any) -> None:
        self._stack.append(self._variable(frame, op.argval))

    def _load_two_locals(self, frame: FrameType, op: Any) -> None:
        self._stack += [self._variable(frame, name) for name in op.argval]

    def _load_cell(self, frame: FrameType, op: Any) -> None:
        self._locals = None  # another frame may have assigned it
        self._load_local(frame, op)

    def _store_local(self, frame: FrameType, op: Any) -> None:
        self._pop()
        self._locals = None

    def _store_and_load(self, frame: FrameType, op: Any) -> None:
        stored, loaded = op.argval
        value = self._pop()
        self._stack.append(value if stored == loaded else self._variable(frame, loaded))
        self._locals = None

    def _load_global(self, frame: FrameType, op: Any) -> None:
        value = self._reads.global_variable(frame, op.argval, self._author)
        if op.arg & 1:
            self._stack += (_NULL, value) if sys.version_info < (3, 13) else (value, _NULL)
        else:
            self._stack.append(value)

    def _write_global(self, frame: FrameType, op: Any) -> None:
        self._reads.global_variable(frame, op.argval, self._author)
        self._forget(frame, op)

    def _load_attribute(self, frame: FrameType, op: Any) -> None:
        self._read_attribute(frame, self._pop(), op.argval, is_called=False)

    def _load_method(self, frame: FrameType, op: Any) -> None:
        self._read_attribute(frame, self._pop(), op.argval, is_called=True)

    def _load_from_super(self, frame: FrameType, op: Any) -> None:
        callee, *arguments = self._pop_many(3)
        self._reads.escape(arguments)
        owner = evaluate(super, arguments) if callee is super else MISSING
        self._read_attribute(frame, owner, op.argval, is_called=bool(op.arg & 1))

    def _read_attribute(self, frame: FrameType, owner: Any, name: str, is_called: bool) -> None:
        value = self._reads.attribute(frame, owner, name, self._author, is_called)
        if value is MISSING and (owner is TORCH_RESULT or not has_ordinary_lookup(owner)):
            self._unowned.append(name)
        self._push_result(value)
        if is_called:
            self._stack.append(_NULL)

    def _write_attribute(self, frame: FrameType, op: Any) -> None:
        self._reads.write_attribute(self._stack[-1] if self._stack else MISSING, op.argval, self._author)
        self._forget(frame, op)

    def _import_from(self, frame: FrameType, op: Any) -> None:
        self._reads.attributes_anywhere([op.argval], self._author)
        self._forget(frame, op)

    def _subscript(self, frame: FrameType, op: Any) -> None:
        key = self._pop()
        self._push_result(self._reads.item(self._pop(), key, self._author))

    def _subscript_slice(self, frame: FrameType, op: Any) -> None:
        container, *bounds = self._pop_many(3)
        self._reads.escape(bounds)
        self._push_result(self._reads.item(container, evaluate(slice, bounds), self._author))

    def _contains(self, frame: FrameType, op: Any) -> None:
        self._reads.membership(container=self._pop(), key=self._pop(), author=self._author)
        self._stack.append(MISSING)

    def _is(self, frame: FrameType, op: Any) -> None:
        operands = self._pop_many(2)
        if self._author is Author.USER and (test := uses_in(frame.f_code).identity_tests.get(op.offset)):
            self._reads.identity(operands, test.names_tensor_attribute)
        self._stack.append(MISSING)

    def _branch(self, frame: FrameType, op: Any) -> None:
        self._reads.truth(self._pop())

    def _truth(self, frame: FrameType, op: Any) -> None:
        self._reads.truth(self._pop())
        self._stack.append(MISSING)

    def _arithmetic(self, frame: FrameType, op: Any) -> None:
        left, right = operands = self._pop_many(2)
        self._reads.escape(operands)
        if type(left) in _KEY_TYPES and type(right) in _KEY_TYPES and op.argrepr in _ARITHMETIC:
            self._stack.append(evaluate(_ARITHMETIC[op.argrepr], operands))
        else:
            kinds = {type(left), type(right)}
            self._stack.append(TORCH_RESULT if kinds <= _TORCH_OPERANDS and kinds & TENSORS else MISSING)

    def _negate(self, frame: FrameType, op: Any) -> None:
        operand = self._pop()
        self._reads.escape([operand])
        self._stack.append(-operand if type(operand) is int else MISSING)

    def _format(self, frame: FrameType, op: Any) -> None:
        operand = self._pop()
        self._reads.escape([operand])
        self._stack.append(evaluate(format, [operand]) if type(operand) in _KEY_TYPES else MISSING)

    def _build(self, frame: FrameType, op: Any) -> None:
        parts = self._pop_many(op.arg)
        self._reads.escape(parts)
        is_known = not any(type(part) is type(TORCH_RESULT) for part in parts)
        self._stack.append(evaluate(_BUILDERS[op.opname], parts) if is_known else MISSING)

    def _name_keywords(self, frame: FrameType, op: Any) -> None:
        self._keyword_count = len(frame.f_code.co_consts[op.arg])

    def _call_with_keywords(self, frame: FrameType, op: Any) -> None:
        self._keyword_count = len(self._pop())
        self._call(frame, op)

    def _call(self, frame: FrameType, op: Any) -> None:
        callee, *arguments = [each for each in self._pop_many(op.arg + 2) if each is not _NULL]
        count, self._keyword_count = len(arguments) - self._keyword_count, 0
        self._arguments, keywords = arguments[:count], arguments[count:]
        if callee is super:
            self._reads.escape(arguments)
            self._stack.append(evaluate(super, arguments or self._implicit_super_arguments(frame)))
        else:
            self._push_result(self._reads.call(callee, self._arguments, keywords, self._author))

    def _implicit_super_arguments(self, frame: FrameType) -> list[Any]:
        first = frame.f_code.co_varnames[0] if frame.f_code.co_argcount else ""
        return [self._variable(frame, "__class__"), self._variable(frame, first)]

    def _return(self, frame: FrameType, op: Any) -> None:
        if self._caller is None:
            self._forget(frame, op)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "BUILD_TUPLE": lambda *parts: parts,
    "BUILD_STRING": lambda *parts: "".join(parts),
    "BUILD_SLICE": slice,
}
_RULES_BY_NAMES = {
    "NOP RESUME PRECALL NOT_TAKEN JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT": ShadowFrame._skip,
    "POP_TOP POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE": ShadowFrame._drop,
    "POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE": ShadowFrame._branch,
    "TO_BOOL UNARY_NOT": ShadowFrame._truth,
    "COPY": ShadowFrame._copy,
    "PUSH_NULL": ShadowFrame._push_null,
    "LOAD_CLOSURE LOAD_COMMON_CONSTANT": ShadowFrame._push_unknown,
    "COMPARE_OP BUILD_LIST BUILD_SET BUILD_MAP BUILD_CONST_KEY_MAP MAKE_FUNCTION": ShadowFrame._combine,
    "GET_ITER FORMAT_VALUE FORMAT_WITH_SPEC CONVERT_VALUE UNARY_INVERT SET_FUNCTION_ATTRIBUTE": ShadowFrame._combine,
    "LOAD_CONST LOAD_SMALL_INT": ShadowFrame._load_constant,
    "LOAD_FAST LOAD_FAST_CHECK": ShadowFrame._load_local,
    "LOAD_FAST_LOAD_FAST": ShadowFrame._load_two_locals,
    "LOAD_DEREF": ShadowFrame._load_cell,
    "STORE_FAST STORE_DEREF": ShadowFrame._store_local,
    "STORE_FAST_LOAD_FAST": ShadowFrame._store_and_load,
    "LOAD_GLOBAL": ShadowFrame._load_global,
    "STORE_GLOBAL DELETE_GLOBAL": ShadowFrame._write_global,
    "LOAD_ATTR": ShadowFrame._load_attribute,
    "LOAD_METHOD": ShadowFrame._load_method,
    "LOAD_SUPER_ATTR": ShadowFrame._load_from_super,
    "STORE_ATTR DELETE_ATTR": ShadowFrame._write_attribute,
    "IMPORT_FROM": ShadowFrame._import_from,
    "BINARY_SUBSCR": ShadowFrame._subscript,
    "BINARY_SLICE": ShadowFrame._subscript_slice,
    "CONTAINS_OP": ShadowFrame._contains,
    "IS_OP": ShadowFrame._is,
    "BINARY_OP": ShadowFrame._arithmetic,
    "UNARY_NEGATIVE": ShadowFrame._negate,
    "FORMAT_SIMPLE": ShadowFrame._format,
    "BUILD_TUPLE BUILD_STRING BUILD_SLICE": ShadowFrame._build,
    "KW_NAMES": ShadowFrame._name_keywords,
    "CALL": ShadowFrame._call,
    "CALL_KW": ShadowFrame._call_with_keywords,
    "RETURN_VALUE": ShadowFrame._return,
}
_RULES = {name: rule for names, rule in _RULES_BY_NAMES.items() for name in names.split()}


def _rule_for(op: dis.Instruction, code: CodeType) -> Callable[[ShadowFrame, FrameType, Any], None]:
    """Versions of Python spell one operation in several ways."""
    name = op.opname.replace("_BORROW", "").replace("FORWARD_IF", "IF").replace("BACKWARD_IF", "IF")
    if name == "LOAD_ATTR" and dis.stack_effect(op.opcode, op.arg) == 1:
        name = "LOAD_METHOD"
    elif name == "LOAD_FAST" and op.argval in code.co_cellvars + code.co_freevars and op.argval not in _inlined(code):
        name = "LOAD_CLOSURE"
    elif name == "BINARY_OP" and op.argrepr == "[]":
        name = "BINARY_SUBSCR"
    elif name == "FORMAT_VALUE" and op.arg == 0:
        name = "FORMAT_SIMPLE"
    return _RULES.get(name, ShadowFrame._forget)


def _inlined(code: CodeType) -> tuple[str, ...]:
    """The variables that may belong to an inlined comprehension, whatever else their names stand for."""
    return code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]


def shadow_of(frame: FrameType | None) -> ShadowFrame | None:
    shadow = getattr(frame and frame.f_trace, "__self__", None)
    return shadow if type(shadow) is ShadowFrame else None


def keep_following(frame: FrameType | None) -> None:
    """From Python 3.13 on, a frame that is not followed turns off the events of all frames with the same code."""
    if frame is not None and shadow_of(frame) is not None:
        frame.f_trace_opcodes = True


def _detach(frame: FrameType) -> None:
    """A generator's frame can outlive the watched call."""
    frame.f_trace = None
    frame.f_trace_lines = True
    stop_asking_for_instructions(frame)
