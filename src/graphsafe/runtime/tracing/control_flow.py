"""What a function would do on paths that this call did not take: its handlers, and its checks."""

from __future__ import annotations

import builtins
import contextlib
import dis
import sys
import types
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from graphsafe.runtime import cpython
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location, is_library
from graphsafe.runtime.tracing.bytecode import Program, program_of, tests_truth

_TRANSPARENT = ("TO_BOOL", "COPY", "NOP", "EXTENDED_ARG", "UNARY_NOT")
# What runs after a step even if that raises: its lines by the frame's id and code, and where the step is.
_Cleanups = dict[tuple[int, int], tuple[frozenset[int], Location]]


class Handler(NamedTuple):
    """An `except`, a `finally`, or the end of a `with`."""

    frame: FrameType
    lines: frozenset[int]
    caught: tuple[type, ...]  # The errors that it may deal with. Empty if it only cleans up.

    @property
    def line(self) -> int:
        return min(self.lines, default=self.frame.f_lineno)


class Handlers:
    """Finds the `try` and `with` statements that an error in a replay, which runs no Python, would bypass."""

    def __init__(self, root: types.CodeType) -> None:
        self._root = root  # Of the frame that calls the function.
        self._after_sections: _Cleanups = {}
        self._after_operators: _Cleanups = {}

    def before_section(self, where: Location) -> Fallback | None:
        for handler in self._active():
            if handler.caught:
                reason = f"an error in this eager section would bypass the handler at line {handler.line}"
                return Fallback("H10", reason, *where, "move the try into the section")
            _note_cleanup(self._after_sections, handler, where)
        return None

    def before_failable(self, operator: object, where: Location, *, any_error: bool) -> Fallback | None:
        """For an operator that raises for some values, as an index out of range does on a CPU."""
        for handler in self._active():
            expected = any(issubclass(error, handler.caught) for error in (IndexError, RuntimeError))
            if expected or (any_error and handler.caught):
                reason = f"an error in {operator} would bypass the handler at line {handler.line}"
                return Fallback("H10", reason, *where, "check or clamp the values, and drop the try")
            _note_cleanup(self._after_operators, handler, where)
        return None

    def before_work(self) -> Fallback | None:
        if found := self._cleaning_up(self._after_sections):
            reason = f"an error in this eager section would skip the clean-up at line {found[0]}"
            return Fallback("H10", reason, *found[1], "move the clean-up into the section")
        return None

    def before_write(self) -> Fallback | None:
        if found := self._cleaning_up(self._after_operators):
            reason = f"an error in this operator would skip the clean-up at line {found[0]}"
            return Fallback("H10", reason, *found[1], "move the try and its clean-up out of the function")
        return None

    def _cleaning_up(self, cleanups: _Cleanups) -> tuple[int, Location] | None:
        for frame in self._frames() if cleanups else ():
            lines, where = cleanups.get((id(frame), id(frame.f_code)), ((), None))
            if where and frame.f_lineno in lines:
                return frame.f_lineno, where
        return None

    def _active(self) -> Iterator[Handler]:
        return (handler for frame in self._frames() for handler in handlers_of(frame))

    def _frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame.f_code is not self._root:
            yield frame
            frame = frame.f_back


def _note_cleanup(cleanups: _Cleanups, handler: Handler, where: Location) -> None:
    key = id(handler.frame), id(handler.frame.f_code)
    cleanups[key] = handler.lines.union(*cleanups.get(key, ())[:1]), where


def handlers_of(frame: FrameType) -> Iterator[Handler]:
    """Those that an error raised now would meet. The libraries' own only restore modes."""
    if not frame.f_code.co_exceptiontable or is_library(frame.f_globals.get("__name__")):
        return
    program, offset, met = program_of(frame.f_code), frame.f_lasti, set()
    while entry := next((it for it in program.exception_table if it.start <= offset < it.end), None):
        offset = entry.target
        if offset in met:
            return
        met.add(offset)
        if program.at(offset).opname != "PUSH_EXC_INFO":
            continue
        body = program.reachable(offset, ("POP_EXCEPT",))
        lines = frozenset(it.positions.lineno for it in body if it.positions and it.positions.lineno)
        if body[1].opname == "WITH_EXCEPT_START":
            exit_method = cpython.slots(frame, program.variables + entry.depth - 1, 1)[0]
            yield Handler(frame, lines, _caught_by_manager(exit_method))
        elif _tells_failure(frame, program, body):
            yield Handler(frame, lines, (BaseException,))
        else:
            yield Handler(frame, lines, _caught_by_clauses(frame, body))


def raises_if_true(frame: FrameType | None) -> bool:
    """Whether this frame, or one that it returns it to, raises an error only if its present call is true."""
    while frame is not None:
        program = program_of(frame.f_code)
        use, negated = _first_use(program, program.index[program.running_at(frame.f_lasti).offset] + 1)
        if use is not None and tests_truth(use):
            branches = {jump: start for start, jump in program.after(use)}
            jumps = ("_TRUE" in use.opname) != negated
            yes, no = (
                {it.offset for it in program.reachable(branches[jump]) if it.opname == "RAISE_VARARGS"}
                for jump in (jumps, not jumps)
            )
            return bool(yes - no)
        frame = frame.f_back if use is not None and use.opname == "RETURN_VALUE" and not negated else None
    return False


def _first_use(program: Program, start: int) -> tuple[dis.Instruction | None, bool]:
    """Of the value on top of the stack, perhaps by way of a variable, and whether it is negated by then."""
    variable, negated = None, False
    for it in program.instructions[start:]:
        names = it.argval if isinstance(it.argval, tuple) else (it.argval,)  # One may store and load at once.
        if variable is not None or it.opname.startswith("STORE_FAST"):
            variable = variable or names[0]
            variable = None if "LOAD_FAST" in it.opname and names[-1] == variable else variable
        elif it.opname in _TRANSPARENT:
            negated ^= it.opname == "UNARY_NOT"
        else:
            return it, negated
    return None, negated


def _tells_failure(frame: FrameType, program: Program, body: list[dis.Instruction]) -> bool:
    """True for a `finally` that branches, and reads a variable which an error now would leave as it is."""
    loads = [it for it in body if it.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))]
    is_finally = not any(it.opname.startswith("CHECK_E") for it in body)
    if not (is_finally and loads and any("_IF_" in it.opname for it in body)):
        return False
    rest, read = range(frame.f_lineno, min(map(_line, loads))), set().union(*map(_names, loads))
    stores = (it for it in program.instructions if it.opname.startswith(("STORE_FAST", "STORE_DEREF")))
    return any(_line(it) in rest and _names(it) & read for it in stores)


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _caught_by_clauses(frame: FrameType, body: list[dis.Instruction]) -> tuple[type, ...]:
    caught: list[type] = []
    for at, it in enumerate(body):
        if it.opname.startswith("CHECK_E"):
            line = it.positions and it.positions.lineno
            loads = [it for it in body[:at] if it.opname.startswith("LOAD") and _is_on(it, line)]
            caught += _classes(frame, loads)
    clauses = sum(it.opname.startswith("CHECK_E") for it in body)
    reraises_the_rest = any(it.opname == "RERAISE" for it in body)
    is_bare = body[1].opname == "POP_TOP" or (clauses and not reraises_the_rest)
    returns_from_finally = not clauses and any(it.opname == "POP_EXCEPT" for it in body)
    return (BaseException,) if is_bare or returns_from_finally else tuple(caught)


def _is_on(instruction: dis.Instruction, line: int | None) -> bool:
    return instruction.positions is not None and instruction.positions.lineno == line


def _classes(frame: FrameType, loads: list[dis.Instruction]) -> list[type]:
    """What `except a.B, C` names. Whatever cannot be looked up may be any error."""
    found: list[Any] = []
    for it in loads:
        if it.opname == "LOAD_ATTR" and found:
            found[-1] = (
                getattr(found[-1], it.argval, None) if isinstance(found[-1], types.ModuleType) else None
            )
        else:
            name = it.argval if it.opname == "LOAD_GLOBAL" else ""
            found.append(frame.f_globals.get(name, vars(builtins).get(name)))
    return [it if isinstance(it, type) else BaseException for it in found or [None]]


def _caught_by_manager(held: Any) -> tuple[type, ...]:
    """`held` is what the frame keeps for the end of its `with`: the manager, or its bound `__exit__`."""
    manager = held.__self__ if isinstance(held, (types.MethodType, types.BuiltinMethodType)) else held
    if isinstance(manager, contextlib._GeneratorContextManager):
        frame = manager.gen.gi_frame  # type: ignore[attr-defined]
        return tuple(kind for it in handlers_of(frame) for kind in it.caught) if frame else ()
    method = getattr(type(manager), "__exit__", None)
    if not isinstance(method, types.FunctionType) or str(method.__module__).startswith("torch."):
        return ()
    code = method.__code__
    error = set(code.co_varnames[1 : max(code.co_argcount, 2)])
    looks = any(
        it.argval is True or (it.opname.startswith("LOAD_FAST") and error & _names(it))
        for it in program_of(code).instructions
    )
    return (BaseException,) if looks else ()


def _names(load: dis.Instruction) -> set[str]:
    return set(load.argval) if isinstance(load.argval, tuple) else {load.argval}
