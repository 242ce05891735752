"""Has the interpreter tell a tracer of frames and instructions, by `sys.monitoring` or `settrace`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any, Protocol

from graphsafe.runtime import private
from graphsafe.runtime.source import is_runtime
from graphsafe.runtime.tracing.bytecode import Step

Steps = Mapping[int, Step]


class Client(Protocol):
    awaited: FrameType | None  # The frame whose end it wants to hear of.

    def enter(self, frame: FrameType) -> Steps | None:
        """A frame starts or resumes. Returns the instructions that it wants to hear of."""

    def follows(self, frame: FrameType) -> bool: ...
    def hear(self, frame: FrameType, step: Step) -> None: ...
    def leave(self) -> None: ...
    def lost(self) -> None: ...


def follow(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """How the runtime calls the user's code. This frame is traced, so even a function in C is heard."""
    return function(*args, **kwargs)


def _run_with_settrace(client: Client, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    @private.never_compiled
    def on_call(frame: FrameType, event: str, arg: object) -> Any:
        steps = client.enter(frame)
        if steps is None and frame is not client.awaited:
            return None
        find = (steps or {}).get

        def on_event(frame: FrameType, event: str, arg: object) -> None:
            if event == "opcode":
                if step := find(frame.f_lasti):
                    client.hear(frame, step)
            elif event == "return":  # A generator may go on under a debugger.
                frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = None, True, False
                if frame is client.awaited:
                    client.leave()

        frame.f_trace_lines, frame.f_trace_opcodes = False, bool(steps)
        return private.never_compiled(on_event)

    previous = sys.gettrace()
    try:
        sys.settrace(on_call)
        result = follow(function, args, kwargs)
        if sys.gettrace() is not on_call:  # Python drops a hook that raises, as it does at Ctrl-C.
            client.lost()
        return result
    finally:
        sys.settrace(previous)


class _Current(threading.local):
    client: Client | None = None


class _Monitor:
    """Its events are switched on for the whole process, for as long as any thread is traced."""

    def __init__(self) -> None:
        self._api: Any = vars(sys)["monitoring"]
        self._lock, self._current = threading.RLock(), _Current()
        self._tool: int | None = None
        self._runs: set[object] = set()
        self._codes: dict[int, tuple[CodeType, Steps]] = {}  # Those whose own events are on.

    def run(self, client: Client, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        previous, run, events = self._current.client, object(), self._api.events
        try:
            with self._lock:
                self._runs.add(run)
                self._tool = self._register() if self._tool is None else self._tool
                self._api.set_events(
                    self._tool, events.PY_START | events.PY_RESUME | events.PY_THROW | events.PY_UNWIND
                )
            self._current.client = client
            return follow(function, args, kwargs)
        finally:
            self._current.client = previous
            with self._lock:
                self._runs.discard(run)
                if not self._runs and self._tool is not None:
                    self._api.set_events(self._tool, 0)
                    while self._codes:
                        self._api.set_local_events(self._tool, self._codes.popitem()[1][0], 0)

    def _register(self) -> int:
        api, events = self._api, self._api.events
        tool = next((it for it in (4, 3, 5) if api.get_tool(it) is None), None)
        if tool is None:
            raise RuntimeError("other tools have taken every free place in sys.monitoring")
        api.use_tool_id(tool, "graphsafe")
        for event, callback in (
            (events.PY_START, self._on_start),
            (events.PY_RESUME, self._on_start),
            (events.PY_THROW, self._on_start),
            (events.PY_RETURN, self._on_end),
            (events.PY_UNWIND, self._on_end),
            (events.INSTRUCTION, self._on_instruction),
        ):
            api.register_callback(tool, event, callback)
        return tool

    @private.never_compiled
    def _on_start(self, code: CodeType, offset: int, thrown: object = None) -> object:
        client = self._current.client
        if client is None:
            return None
        frame = sys._getframe(1)
        if is_runtime(frame.f_globals.get("__name__")) and code is not follow.__code__:
            return None if thrown else self._api.DISABLE
        steps, events = client.enter(frame), self._api.events
        if (steps or frame is client.awaited) and id(code) not in self._codes:
            self._api.set_local_events(self._tool, code, events.INSTRUCTION if steps else events.PY_RETURN)
            self._codes[id(code)] = code, steps or {}  # Only now may another thread rely on its events.
        return None

    @private.never_compiled
    def _on_instruction(self, code: CodeType, offset: int) -> object:
        known, client = self._codes.get(id(code)), self._current.client
        step = known[1].get(offset) if known else None
        if known and step is None:
            return self._api.DISABLE
        if step and client is not None and client.follows(frame := sys._getframe(1)):
            client.hear(frame, step)
        return None

    @private.never_compiled
    def _on_end(self, code: CodeType, offset: int, value: object) -> None:
        client = self._current.client
        if client is not None and client.awaited is sys._getframe(1):
            client.leave()


run = _Monitor().run if sys.version_info >= (3, 12) else _run_with_settrace
