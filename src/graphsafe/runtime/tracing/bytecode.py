"""Which instructions of a function can read or change state, and where their operands lie in its frame."""

from __future__ import annotations

import dis
import enum
import inspect
import sys
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from types import CodeType
from typing import Any, NamedTuple

from graphsafe.runtime import cpython


class Action(enum.IntEnum):
    GLOBAL = 0
    ATTRIBUTE = 1
    SUPER_ATTRIBUTE = 2
    OPERATE = 3  # Calls special methods of its operands.
    INSPECT = 4  # Likewise, and may look at all that they contain.
    ITEM = 5
    CONTAINS = 6
    CALL = 7
    CALL_UNPACKED = 8
    IMPORT = 9
    MAKE_FUNCTION = 10
    YIELD = 11
    UNKNOWN = 12


class Step(NamedTuple):
    action: Action
    start: int  # The frame's slot of the first operand.
    operands: int
    detail: Any  # A name, the names of special methods, or the names of keyword arguments.


# These only move references, or use variables of the frame and cells that the guards hold.
_HARMLESS = (
    "LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT",
    "LOAD_CLOSURE", "LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF",
    "LOAD_LOCALS", "LOAD_BUILD_CLASS", "LOAD_ASSERTION_ERROR", "MAKE_CELL", "COPY", "SWAP", "PUSH_", "POP_",
    "JUMP_", "NOP", "NOT_TAKEN", "RESUME", "RETURN_", "END_", "BUILD_", "LIST_APPEND", "LIST_TO_TUPLE",
    "SET_ADD", "MAP_ADD", "IS_OP", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "SET_FUNCTION_ATTRIBUTE",
    "RAISE_VARARGS", "RERAISE", "CHECK_E", "WITH_EXCEPT_START", "PREP_RERAISE_STAR", "CLEANUP_THROW",
    "CALL_INTRINSIC_2", "SETUP_ANNOTATIONS", "ASYNC_GEN_WRAP", "MATCH_MAPPING", "MATCH_SEQUENCE",
    "FOR_ITER", "SEND", "GET_ANEXT",  # An earlier instruction made their iterator.
)  # fmt: skip
TRUTH, ITERATE, SHOW = ("__bool__", "__len__"), ("__iter__",), ("__format__", "__str__", "__repr__")
_COMPARE = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_SYMBOLS = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow",
    "@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift",
}  # fmt: skip
_BY_NAME = {
    **dict.fromkeys(("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"), (Action.GLOBAL, 0)),
    **dict.fromkeys(
        ("LOAD_NAME", "STORE_NAME", "DELETE_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), (Action.GLOBAL, 0)
    ),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"), (Action.ATTRIBUTE, 1)),
    "IMPORT_FROM": (Action.ATTRIBUTE, 1),
    "LOAD_SUPER_ATTR": (Action.SUPER_ATTRIBUTE, 1),
    "IMPORT_NAME": (Action.IMPORT, 2),
    "MAKE_FUNCTION": (Action.MAKE_FUNCTION, 1),
    "YIELD_VALUE": (Action.YIELD, 1),
}
_BY_METHOD = {
    "BINARY_SUBSCR": (Action.ITEM, 2, ("__getitem__",)),
    "STORE_SUBSCR": (Action.ITEM, 2, ("__setitem__",)),
    "DELETE_SUBSCR": (Action.ITEM, 2, ("__delitem__",)),
    "BINARY_SLICE": (Action.OPERATE, 3, ("__getitem__",)),
    "STORE_SLICE": (Action.OPERATE, 4, ("__setitem__",)),
    "CONTAINS_OP": (Action.CONTAINS, 2, ("__contains__", "__iter__")),
    "COMPARE_OP": (Action.INSPECT, 2, _COMPARE),
    "UNARY_POSITIVE": (Action.OPERATE, 1, ("__pos__",)),
    "UNARY_NEGATIVE": (Action.OPERATE, 1, ("__neg__",)),
    "UNARY_INVERT": (Action.OPERATE, 1, ("__invert__",)),
    "INTRINSIC_UNARY_POSITIVE": (Action.OPERATE, 1, ("__pos__",)),
    "GET_LEN": (Action.OPERATE, 1, ("__len__",)),
    "MATCH_KEYS": (Action.INSPECT, 2, ("get",)),
    "MATCH_CLASS": (Action.INSPECT, 3, ()),
    "GET_AITER": (Action.OPERATE, 1, ("__aiter__",)),
    "GET_AWAITABLE": (Action.OPERATE, 1, ("__await__",)),
    "BEFORE_WITH": (Action.OPERATE, 1, ("__enter__", "__exit__")),
    "BEFORE_ASYNC_WITH": (Action.OPERATE, 1, ("__aenter__", "__aexit__")),
    "FORMAT_WITH_SPEC": (Action.INSPECT, 2, SHOW),
    **dict.fromkeys(("FORMAT_SIMPLE", "CONVERT_VALUE"), (Action.INSPECT, 1, SHOW)),
    **dict.fromkeys(("DICT_MERGE", "DICT_UPDATE"), (Action.OPERATE, 1, ("keys", "__getitem__"))),
    **dict.fromkeys(("TO_BOOL", "UNARY_NOT"), (Action.OPERATE, 1, TRUTH)),
    **dict.fromkeys(
        ("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND", "SET_UPDATE"),
        (Action.OPERATE, 1, ITERATE),
    ),
}
_SPEAKING_INTRINSICS = ("INTRINSIC_PRINT", "INTRINSIC_IMPORT_STAR")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


class Program:
    """The instructions of one code object. It does not hold the code, which would then never be freed."""

    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        self.instructions: list[dis.Instruction] = [*bytecode]
        self.exception_table: list[Any] = bytecode.exception_entries
        self.index = {it.offset: at for at, it in enumerate(self.instructions)}
        self.variables = cpython.variable_count(code)
        self.is_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
        self._constants, self._stack_size = code.co_consts, code.co_stacksize

    @cached_property
    def steps(self) -> dict[int, Step]:
        """By the offset at which the tracer hears of each."""
        steps: dict[int, Step] = {}
        keywords: tuple[str, ...] = ()
        depths, prefix = self._depths(), None
        for it in self.instructions:
            # Python 3.11 runs an instruction straight after its prefix, and tells only of that.
            offset = it.offset if prefix is None or sys.version_info >= (3, 12) else prefix
            prefix = offset if it.opname == "EXTENDED_ARG" else None
            keywords = self._constants[it.arg or 0] if it.opname == "KW_NAMES" else keywords
            if it.offset in depths and (described := _describe(it, keywords)):
                action, count, detail = described
                if count > depths[it.offset]:
                    raise ValueError(f"{it.opname} has too few operands")
                steps[offset] = Step(action, self.variables + depths[it.offset] - count, count, detail)
            keywords = () if it.opname == "CALL" else keywords
        return steps

    @cached_property
    def forwarding_steps(self) -> dict[int, Step]:
        """Only the calls of the form `function(*args, **kwargs)`."""
        return {at: step for at, step in self.steps.items() if step.action is Action.CALL_UNPACKED}

    def is_forwarding(self, offset: int) -> bool:
        return self.running_at(offset).opname == "CALL_FUNCTION_EX"

    def running_at(self, offset: int) -> dis.Instruction:
        """A frame that waits for a call may point into the instruction's cache."""
        return self.instructions[bisect_right(self.instructions, offset, key=lambda it: it.offset) - 1]

    def after(self, instruction: dis.Instruction) -> Iterator[tuple[int, bool]]:
        """The offsets that may run next if nothing is raised, each with whether it is a jump."""
        if instruction.opcode in dis.hasjrel and instruction.opname != "END_ASYNC_FOR":
            yield instruction.argval, True
        following = self.index[instruction.offset] + 1
        if not instruction.opname.startswith(_ENDS) and following < len(self.instructions):
            yield self.instructions[following].offset, False

    def reachable(self, start: int, stops: Iterable[str] = ()) -> list[dis.Instruction]:
        """In the order of the code. Instructions named in `stops` are included, and not passed."""
        found, waiting = {start}, [start]
        while waiting:
            instruction = self.at(waiting.pop())
            new = {at for at, _ in self.after(instruction) if instruction.opname not in stops} - found
            found |= new
            waiting += new
        return [*map(self.at, sorted(found))]

    def at(self, offset: int) -> dis.Instruction:
        return self.instructions[self.index[offset]]

    def _depths(self) -> dict[int, int]:
        """The depth of the stack before each instruction. Python itself keeps that in a register."""
        depths: dict[int, int] = {}
        waiting = [(0, 0), *((it.target, it.depth + it.lasti + 1) for it in self.exception_table)]
        while waiting:
            offset, depth = waiting.pop()
            if offset not in depths:
                instruction = self.at(offset)
                waiting += [(at, depth + _effect(instruction, jump)) for at, jump in self.after(instruction)]
            if depths.setdefault(offset, depth) != depth or not 0 <= depth <= self._stack_size:
                raise ValueError(f"the stack has no one depth at offset {offset}")
        return depths


_programs: dict[int, tuple[Program, object]] = {}  # By id, since code is slow to hash.


def program_of(code: CodeType) -> Program:
    known = _programs.get(id(code))
    if known is None:
        known = _programs[id(code)] = Program(code), weakref.ref(code, partial(_programs.pop, id(code)))
    return known[0]


def tests_truth(instruction: dis.Instruction) -> bool:
    return "JUMP" in instruction.opname and ("_TRUE" in instruction.opname or "_FALSE" in instruction.opname)


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    match instruction.opname:
        case "RETURN_GENERATOR":
            return 1  # What the first `send` pushes.
        case "PRECALL":
            return 0  # Python 3.11 counts the arguments here, but leaves them for the call.
        case "CALL":
            return -(instruction.arg or 0) - 1
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _describe(instruction: dis.Instruction, keywords: tuple[str, ...]) -> tuple[Action, int, Any] | None:
    name, arg, shown = instruction.opname, instruction.arg or 0, instruction.argrepr
    if name in _BY_NAME:
        return *_BY_NAME[name], instruction.argval
    if found := _BY_METHOD.get(shown if name == "CALL_INTRINSIC_1" else name):
        return found
    if tests_truth(instruction):
        return (Action.OPERATE, 1, TRUTH) if sys.version_info < (3, 13) else None
    match name:
        case "CALL":
            return Action.CALL, arg + 2, keywords
        case "CALL_KW":
            return Action.CALL, arg + 3, None  # The names are the last operand.
        case "CALL_FUNCTION_EX":
            return Action.CALL_UNPACKED, 1 - _effect(instruction, False), None
        case "BINARY_OP" if shown == "[]":
            return _BY_METHOD["BINARY_SUBSCR"]
        case "BINARY_OP":
            word = _SYMBOLS[shown.removesuffix("=")]
            methods = (f"__{word}__", f"__r{word}__", *[f"__i{word}__"] * shown.endswith("="))
            return Action.INSPECT if word == "mod" else Action.OPERATE, 2, methods
        case "FORMAT_VALUE":
            return Action.INSPECT, 1 - _effect(instruction, False), SHOW
        case "LOAD_SPECIAL":
            return Action.ATTRIBUTE, 1, shown
        case "CALL_INTRINSIC_1" if shown not in _SPEAKING_INTRINSICS:
            return None
    return None if name.startswith(_HARMLESS) else (Action.UNKNOWN, 0, name)
