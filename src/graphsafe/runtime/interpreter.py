"""Watches the interpreter for what never reaches torch's dispatcher.

A profile hook hears of each call before it is made. Unlike a `TorchFunctionMode`, it does not
steer libraries away from their fast paths.
"""

from __future__ import annotations

import datetime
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

from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location, is_library, user_line

_HOST_READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__"}
_RAW_ACCESS = {"data_ptr", "_to_dlpack", "_to_dlpack_versioned"}
_WAITS = {"synchronize", "query", "elapsed_time", "_cuda_synchronize", "_cuda_emptyCache"}
_RESEEDS = {"manual_seed", "seed", "set_state", "get_state", "set_offset", "graphsafe_set_state"}
_CLOCKS = {"now", "utcnow", "today"}
_TRITON_LAUNCHERS = {"triton.runtime.jit", "triton.runtime.interpreter", "triton.compiler.compiler"}
_HAND_OFFS = {
    ("threading", "start"),
    ("threading", "wait"),
    ("queue", "put"),
    ("queue", "get"),
    ("concurrent.futures._base", "result"),
    ("concurrent.futures.thread", "submit"),
    ("subprocess", "__init__"),
}
_BUILDS = {"tensor", "new_tensor", "from_numpy", "frombuffer"}


class Listener(Protocol):
    busy: bool  # While true, the code that runs is not the user's.

    def entered(self, code: CodeType, namespace: dict[str, Any]) -> None: ...
    def hazard(self, fallback: Fallback) -> None: ...
    def builds_tensor(self, location: Location) -> None: ...
    def opaque_launch(self, location: Location) -> None: ...


def watch(listener: Listener, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    seen: set[tuple[CodeType, int]] = set()

    thread, collecting = threading.get_ident(), set[int]()

    # The collector runs other people's finalizers and callbacks in the middle of the user's code.
    def first_callback(phase: str, info: object) -> None:
        if phase == "start":
            collecting.add(threading.get_ident())

    def last_callback(phase: str, info: object) -> None:
        if phase == "stop":
            collecting.clear()

    def hook(frame: FrameType, event: str, callee: Any) -> None:
        if listener.busy or thread in collecting:
            return
        if event == "c_call":
            _on_builtin(listener, frame, callee)
        elif event == "call" and (entered := (frame.f_code, id(frame.f_globals))) not in seen:
            seen.add(entered)
            _on_function(listener, frame)

    previous: Any = sys.getprofile()
    try:
        gc.callbacks[:] = first_callback, *gc.callbacks, last_callback
        sys.setprofile(hook)
        return function(*args, **kwargs)
    finally:
        try:
            sys.setprofile(None)  # Runs the hook one last time, where Ctrl-C can still land.
        finally:
            gc.callbacks[:] = [it for it in gc.callbacks if it not in (first_callback, last_callback)]
            if hasattr(previous, "enable"):  # cProfile's hook is not a Python function.
                previous.enable()
            else:
                sys.setprofile(previous)


def _on_function(listener: Listener, frame: FrameType) -> None:
    module = frame.f_globals.get("__name__")
    if not is_library(module):
        listener.entered(frame.f_code, frame.f_globals)
    elif module in _TRITON_LAUNCHERS:
        listener.opaque_launch(user_line(frame))
    elif (module, frame.f_code.co_name) in _HAND_OFFS:
        reason = "work is handed to another thread or process, where it cannot be observed"
        listener.hazard(Fallback("H4", reason, *user_line(frame)))


def _on_builtin(listener: Listener, frame: FrameType, callee: Any) -> None:
    caller = frame.f_globals.get("__name__")
    if str(caller).startswith("graphsafe.runtime"):
        return
    name, owner = getattr(callee, "__name__", ""), getattr(callee, "__self__", None)
    module = getattr(callee, "__module__", None) or type(owner).__module__
    from_torch = module.startswith("torch") or isinstance(owner, torch.Tensor)
    from_user = not is_library(caller)
    found = None
    if from_torch and name in _HOST_READS:
        found = "H1", f"{name}() reads a tensor's value on the host; keep the value on the device"
    elif from_torch and name == "tensor_split":  # Given a tensor of indices, it reads them unseen.
        found = "H1", "tensor_split may read its indices on the host; use split or chunk"
    elif from_torch and name in _WAITS:
        found = "H1", "the host waits for the device; do that outside the function"
    elif from_torch and name in _BUILDS:
        listener.builds_tensor(user_line(frame))
    elif isinstance(owner, torch.Generator) and name in _RESEEDS:
        found = "H25", "a generator's state is read or set; seed it outside the function"
    elif isinstance(owner, random.Random) or callee is os.urandom:
        found = "H25", "a random number is drawn in Python; draw it with torch, or pass it in"
    elif from_user and (owner is time or (name in _CLOCKS and _is_date_class(owner))):
        found = "H9", "the clock is used; pass the time in as a tensor"
    elif callee is print or (isinstance(owner, io.IOBase) and name.startswith("write")):
        found = "H12", "output is written, which a replay would not repeat; write it outside the function"
    elif from_torch and name in _RAW_ACCESS and (from_user or name != "data_ptr"):
        listener.opaque_launch(user_line(frame))
    elif from_user and not is_library(module) and callee.__module__ is not None:
        listener.opaque_launch(user_line(frame))  # A function of a compiled extension.
    if found:
        listener.hazard(Fallback(*found, *user_line(frame)))


def _is_date_class(owner: object) -> bool:
    return isinstance(owner, type) and issubclass(owner, datetime.date)
