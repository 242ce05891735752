"""Watches the interpreter for what never reaches torch's dispatcher.

A profile hook hears of each call before it is made. Unlike a `TorchFunctionMode`, it does not
steer libraries away from their fast paths.
"""

from __future__ import annotations

import datetime
import enum
import gc
import io
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

import torch

from graphsafe.runtime import private
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location, is_library, user_line

_HOST_READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__"}
_RAW_ACCESS = {"data_ptr", "_to_dlpack", "_to_dlpack_versioned"}
_WAITS = {"synchronize", "query", "elapsed_time", "_cuda_synchronize", "_cuda_emptyCache"}
_RESEEDS = {"manual_seed", "seed", "set_state", "get_state", "set_offset", "graphsafe_set_state"}
_CALL_THE_USER = {"watch", "_join", "__call__"}  # Whose function may itself be a builtin.
_CLOCKS = {"now", "utcnow", "today"}


class _Role(enum.Enum):
    SET_UP = enum.auto()  # Importing and compiling, which are no part of what the function does.
    LAUNCH = enum.auto()  # Likewise compiles and tunes, on first use.
    HAND_OFF = enum.auto()
    EVENT = enum.auto()


_ROLES = {
    ("importlib._bootstrap", "_find_and_load"): _Role.SET_UP,
    ("_frozen_importlib", "_find_and_load"): _Role.SET_UP,
    ("torch._dynamo.convert_frame", "__call__"): _Role.SET_UP,
    ("torch.cuda", "_lazy_init"): _Role.SET_UP,
    ("triton.runtime.jit", "run"): _Role.LAUNCH,
    ("triton.runtime.autotuner", "run"): _Role.LAUNCH,
    ("triton.runtime.interpreter", "run"): _Role.LAUNCH,
    ("triton.compiler.compiler", "runner"): _Role.LAUNCH,
    ("threading", "start"): _Role.HAND_OFF,
    ("threading", "wait"): _Role.HAND_OFF,
    ("queue", "put"): _Role.HAND_OFF,
    ("queue", "get"): _Role.HAND_OFF,
    ("concurrent.futures._base", "result"): _Role.HAND_OFF,
    ("concurrent.futures.thread", "submit"): _Role.HAND_OFF,
    ("subprocess", "__init__"): _Role.HAND_OFF,
    ("torch.cuda.streams", "record"): _Role.EVENT,
    ("torch.cuda.streams", "wait"): _Role.EVENT,
}


class Listener(Protocol):
    busy: bool  # While true, the code that runs is not the user's.
    in_section: bool

    def entered(self, code: CodeType, namespace: dict[str, Any]) -> None: ...
    def hazard(self, fallback: Fallback) -> None: ...
    def opaque_launch(self, location: Location, *, triton: bool, exposed: torch.Tensor | None) -> None: ...
    def stream_event(self, verb: str, event: object, stream: Any, location: Location) -> None: ...
    def mute(self, muted: bool) -> None: ...


class _Hook:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._thread, self._collecting = threading.get_ident(), False
        # Code objects are slow to hash, and equal ones may have different globals.
        self._roles: dict[tuple[int, int, bool], tuple[_Role | None, CodeType]] = {}
        self._muted: FrameType | None = None

    # The collector runs other people's finalizers and callbacks in the middle of the user's code.
    @private.never_compiled
    def before_collection(self, phase: str, info: object) -> None:
        self._collecting |= phase == "start" and threading.get_ident() == self._thread

    @private.never_compiled
    def after_collection(self, phase: str, info: object) -> None:
        self._collecting &= phase != "stop"

    @private.never_compiled
    def hear(self, frame: FrameType, event: str, callee: Any) -> None:
        if self._muted is not None:
            if event == "return" and frame is self._muted:
                self._muted = None
                self._listener.mute(False)
            elif (
                event == "call"
                and _is_launch(frame.f_back)
                and not is_library(frame.f_globals.get("__name__"))
            ):
                self._listener.entered(frame.f_code, frame.f_globals)  # A grid or a heuristic.
        elif self._listener.busy or self._collecting:
            return
        elif event == "c_call":
            _on_builtin(self._listener, frame, callee)
        elif event == "call":
            self._on_function(frame)

    def _on_function(self, frame: FrameType) -> None:
        listener, code = self._listener, frame.f_code
        key = id(code), id(frame.f_globals), listener.in_section
        if key not in self._roles:
            self._roles[key] = _role(frame), code
            listener.entered(code, frame.f_globals)
        role = self._roles[key][0]
        if role is None:
            return
        if role is _Role.HAND_OFF:
            reason = "work is handed to another thread or process, where it cannot be observed"
            listener.hazard(Fallback("H4", reason, *user_line(frame)))
        elif role is _Role.EVENT:
            listener.stream_event(
                code.co_name, frame.f_locals["self"], frame.f_locals["stream"], user_line(frame)
            )
        else:
            if role is _Role.LAUNCH:
                listener.opaque_launch(user_line(frame), triton=True, exposed=None)
            self._muted = frame
            listener.mute(True)


def watch(listener: Listener, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    hook = _Hook(listener)
    first, last = hook.before_collection, hook.after_collection
    previous: Any = sys.getprofile()
    try:
        gc.callbacks[:] = first, *gc.callbacks, last
        sys.setprofile(hook.hear)
        return function(*args, **kwargs)
    finally:
        try:
            sys.setprofile(None)  # Runs the hook one last time, where Ctrl-C can still land.
        finally:
            if first in gc.callbacks:
                gc.callbacks.remove(first)
                gc.callbacks.remove(last)
            if hasattr(previous, "enable"):  # cProfile's hook is not a Python function.
                previous.enable()
            else:
                sys.setprofile(previous)


def _role(frame: FrameType) -> _Role | None:
    return _ROLES.get((str(frame.f_globals.get("__name__")), frame.f_code.co_name))


def _is_launch(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_name == "run" and _role(frame) is _Role.LAUNCH


def _on_builtin(listener: Listener, frame: FrameType, callee: Any) -> None:
    caller = frame.f_globals.get("__name__")
    if str(caller).startswith("graphsafe.runtime") and frame.f_code.co_name not in _CALL_THE_USER:
        return
    name, owner = getattr(callee, "__name__", ""), getattr(callee, "__self__", None)
    module = getattr(callee, "__module__", None) or type(owner).__module__
    from_torch = module.startswith("torch") or isinstance(owner, torch.Tensor)
    from_user = not is_library(caller)
    found = None
    if from_torch and name in _HOST_READS:
        found = "H1", f"{name}() reads a tensor's value on the host", ""
    elif from_torch and name == "tensor_split":  # Given a tensor of indices, it reads them unseen.
        found = "H1", "tensor_split may read its indices on the host", "use split or chunk"
    elif from_torch and name in _WAITS:
        found = "H1", "the host waits for the device", "wait outside the function"
    elif isinstance(owner, torch.Generator) and name in _RESEEDS:
        found = "H25", "a generator's state is read or set", ""
    elif (isinstance(owner, random.Random) and not name.endswith("state")) or callee is os.urandom:
        found = "H25", "a random number is drawn in Python", "draw it with torch, or pass it in as a tensor"
    elif from_user and (owner is time or (name in _CLOCKS and _is_date_class(owner))):
        found = "H9", "the clock is used", "use it outside the function, or in an @eager one"
    elif callee is print or (isinstance(owner, io.IOBase) and name.startswith("write")):
        found = "H12", "output is written, which a replay would not repeat", "write it in an @eager function"
    elif from_torch and name in _RAW_ACCESS and (from_user or name != "data_ptr"):
        exposed = owner if isinstance(owner, torch.Tensor) else None
        listener.opaque_launch(user_line(frame), triton=False, exposed=exposed)
    elif from_user and not is_library(module) and callee.__module__ is not None:
        listener.opaque_launch(user_line(frame), triton=False, exposed=None)  # A compiled extension.
    if found:
        listener.hazard(Fallback(found[0], found[1], *user_line(frame), found[2]))


def _is_date_class(owner: object) -> bool:
    return isinstance(owner, type) and issubclass(owner, datetime.date)
