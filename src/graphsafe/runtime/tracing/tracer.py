"""Decides which frames of a call are followed, and hands their instructions to those who account for them.

A call may replay only if every instruction was accounted for. Unlike a `TorchFunctionMode`, a tracer does
not steer libraries away from their fast paths.
"""

from __future__ import annotations

import enum
import gc
import os
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

import torch

from graphsafe.errors import HazardError, first_line
from graphsafe.runtime import cpython, private
from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.report import Fallback, changed_hook
from graphsafe.runtime.source import is_library, is_machinery, is_runtime, user_line
from graphsafe.runtime.tracing import hooks, machinery
from graphsafe.runtime.tracing.bytecode import Action, Step, program_of
from graphsafe.runtime.tracing.calls import Calls
from graphsafe.runtime.tracing.inlined import guard_inlined
from graphsafe.runtime.tracing.launches import Launches
from graphsafe.runtime.tracing.listener import Listener, Logger
from graphsafe.runtime.tracing.reads import Reads
from graphsafe.runtime.tracing.refusals import shared_array
from graphsafe.runtime.tracing.warned import Warned


class _Role(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()  # It is followed if its caller is.
    MACHINERY = enum.auto()  # It is not followed, though the user's functions that it calls are.
    FORWARDER = enum.auto()  # Machinery round a callable of the user's. Only its call of that is followed.
    OWN = enum.auto()
    SET_UP = enum.auto()  # Importing and compiling, which are no part of what the function does.
    LAUNCH = enum.auto()  # Likewise compiles and tunes, on first use.
    HAND_OFF = enum.auto()
    EVENT = enum.auto()
    SAVED_STATE = enum.auto()  # Dynamo calls these from C, to keep Python's generator as it was.
    SUMMARY = enum.auto()  # One guard or one effect stands for all that it does.
    PROGRESS_BAR = enum.auto()  # Its constructor. One that is disabled only signs a list and leaves it again.


class _Mode(enum.Enum):
    FOLLOWED = enum.auto()
    PASSED = enum.auto()
    MUTED = enum.auto()  # With all that it calls.


_ROLES = {
    ("importlib._bootstrap", "_find_and_load"): _Role.SET_UP,
    ("_frozen_importlib", "_find_and_load"): _Role.SET_UP,
    ("torch._dynamo.convert_frame", "__call__"): _Role.SET_UP,
    ("torch.cuda", "_lazy_init"): _Role.SET_UP,
    **dict.fromkeys(private.TRITON_LAUNCHES, _Role.LAUNCH),
    ("threading", "start"): _Role.HAND_OFF,
    ("threading", "wait"): _Role.HAND_OFF,
    ("queue", "put"): _Role.HAND_OFF,
    ("queue", "get"): _Role.HAND_OFF,
    ("concurrent.futures._base", "result"): _Role.HAND_OFF,
    ("concurrent.futures.thread", "submit"): _Role.HAND_OFF,
    ("subprocess", "__init__"): _Role.HAND_OFF,
    ("torch.cuda.streams", "record"): _Role.EVENT,
    ("torch.cuda.streams", "wait"): _Role.EVENT,
    ("torch._compile", "inner"): _Role.FORWARDER,
    ("torch._dynamo.eval_frame", "_fn"): _Role.FORWARDER,
    ("torch._dynamo.eval_frame", "compile_wrapper"): _Role.FORWARDER,
    ("torch._dynamo.external_utils", "inner"): _Role.FORWARDER,
    ("functools", "__get__"): _Role.MACHINERY,  # Python 3.11 takes a lock in `cached_property`.
    ("_weakrefset", "_remove"): _Role.MACHINERY,  # A weak container forgets an object that has died.
    ("weakref", "remove"): _Role.MACHINERY,
    ("weakref", "finalize.__call__"): _Role.MACHINERY,
    ("torch.cuda", "get_device_properties"): _Role.MACHINERY,
    ("collections", "namedtuple"): _Role.MACHINERY,
    ("inspect", "signature"): _Role.MACHINERY,
    ("inspect", "getfullargspec"): _Role.MACHINERY,
    ("torch.utils.hooks", "__init__"): _Role.MACHINERY,  # It numbers handles, which only need to differ.
    ("tqdm.std", "__new__"): _Role.PROGRESS_BAR,
    ("tqdm.std", "__init__"): _Role.PROGRESS_BAR,
    ("random", "getstate"): _Role.SAVED_STATE,
    ("random", "setstate"): _Role.SAVED_STATE,
    ("logging", "isEnabledFor"): _Role.SUMMARY,
    ("logging", "getLogger"): _Role.SUMMARY,
    ("logging", "_log"): _Role.SUMMARY,
    **{
        (module, name): _Role.SUMMARY
        for module in ("warnings", "_py_warnings")
        for name in (
            "__enter__",
            "__exit__",
            "simplefilter",
            "filterwarnings",
            "resetwarnings",
            "_showwarnmsg",
        )
    },
}
# A model's own layers, which count wherever they are called from.
_LAYERS = ("torch.nn.", "torch.distributions.", "torch.optim.", "torch._tensor")
_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")


class Account(NamedTuple):
    """What a call was found to do, beside the guards that it added."""

    warnings: Sequence[Warned] = ()
    names: Collection[str] = ()  # Attributes that it reached other than by a name in its code.
    referents: Sequence[tuple[weakref.ref[Any], bool]] = ()  # Each with whether nothing else led to it.
    uses_gradients: bool = False


class Tracer:
    """Without a `state`, it hears only what bypasses the dispatcher, as it also does in eager sections."""

    def __init__(self, listener: Listener, state: Snapshot | None = None, call: Call | None = None) -> None:
        self.awaited: FrameType | None = None
        self.account = Account()
        self._listener, self._launches = listener, Launches(listener)
        self._thread, self._collecting = threading.get_ident(), False
        # Code objects are slow to hash, and equal ones may have different globals.
        self._roles: dict[tuple[int, int], tuple[_Role, CodeType]] = {}
        self._entered: set[tuple[int, int, bool]] = set()
        self._modes: dict[int, _Mode] = {}  # By the id of the frame.
        self._in_launch = False
        self._launch_handlers = _handlers_of(self._launches, None)
        self._handlers = self._launch_handlers
        self._calls = Calls(listener, state, call) if state and call else None
        if self._calls:
            self._handlers = _handlers_of(self._calls, self._calls.reads)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        first, last = self._before_collection, self._after_collection
        try:
            gc.callbacks[:] = first, *gc.callbacks, last
            result = hooks.run(self, function, args, kwargs)
            if calls := self._calls:
                reads = calls.reads
                self._finish(calls)
                referents = [*reads.referents.values()]
                self.account = Account(calls.warnings, reads.names, referents, reads.uses_gradients)
            return result
        finally:
            self.awaited = None
            if first in gc.callbacks:
                gc.callbacks.remove(first)
                gc.callbacks.remove(last)
            if self._calls:  # Its parts hold each other, and would keep the call's memory until a collection.
                vars(self._calls.reads).clear()

    def _finish(self, calls: Calls) -> None:
        try:
            calls.finish()
        except Exception as error:
            self._cannot_follow(None, error)
        tape = cast(Logger, self._listener).tape
        written = [it for it in tape.externals.values() if it.data_ptr() in tape.written]
        for path in calls.reads.state.buffers_over(written):  # Its guard sees it only before the write.
            self._listener.effect(shared_array(path))

    def enter(self, frame: FrameType) -> hooks.Steps | None:
        listener = self._listener
        if self._collecting or (listener.busy and not (listener.in_operator or self._in_launch)):
            self._modes.pop(id(frame), None)
            return None
        role = self._role_of(frame)
        if role is _Role.OWN:
            return None
        try:
            mode = self._modes[id(frame)] = self._mode_of(frame, role)
            return self._begin(frame, role) if mode is _Mode.FOLLOWED else None
        except HazardError:
            raise
        except Exception as error:
            self._cannot_follow(frame, error)
            return None

    def follows(self, frame: FrameType) -> bool:
        return self._modes.get(id(frame)) is _Mode.FOLLOWED

    def hear(self, frame: FrameType, step: Step) -> None:
        action, start, count, detail = step
        calls = self._calls
        if calls and calls.caches.filling is not None:
            calls.caches.end_fill()
        handler = (self._launch_handlers if self._listener.in_section else self._handlers)[action]
        if handler is None:
            return
        if calls and detail == "cuda_stream":
            calls.note_exposure()
        try:
            handler(frame, detail, *(cpython.slots(frame, start, count) if count else ()))
        except HazardError:
            raise
        except Exception as error:
            self._cannot_follow(frame, error)

    def leave(self) -> None:
        self.awaited, self._in_launch = None, False
        if not self._listener.in_operator:
            self._listener.mute(False)

    def lost(self) -> None:
        reason = "its tracer was switched off during the call, by Ctrl-C or a debugger"
        self._listener.effect(Fallback("H10", reason, *user_line(), "call it again"))

    # The collector runs other people's finalizers and callbacks in the middle of the user's code.
    @private.never_compiled
    def _before_collection(self, phase: str, info: object) -> None:
        self._collecting |= phase == "start" and threading.get_ident() == self._thread

    @private.never_compiled
    def _after_collection(self, phase: str, info: object) -> None:
        self._collecting &= phase != "stop"

    def _role_of(self, frame: FrameType) -> _Role:
        key = id(frame.f_code), id(frame.f_globals)
        known = self._roles.get(key)
        if known is None:
            known = self._roles[key] = _classify(frame), frame.f_code
        return known[0]

    def _mode_of(self, frame: FrameType, role: _Role) -> _Mode:
        caller, listener = frame.f_back, self._listener
        calls = None if listener.in_section else self._calls
        above = _Mode.PASSED
        if caller is not None and (caller_role := self._role_of(caller)) is not _Role.OWN:
            above = self._modes.get(id(caller), _Mode.PASSED)
            if (
                caller_role is _Role.FORWARDER
                and above is _Mode.FOLLOWED
                and not program_of(caller.f_code).is_forwarding(caller.f_lasti)
            ):
                above = _Mode.PASSED
            if caller_role is _Role.LAUNCH and role is _Role.USER and "__name__" in frame.f_globals:
                return _Mode.FOLLOWED  # A grid or a heuristic. What Triton writes itself has no module.
        elif self._in_launch:
            above = _Mode.MUTED
        if role is _Role.SET_UP or (role is _Role.LAUNCH and above is not _Mode.MUTED):
            return self._mute(frame, role)
        if above is _Mode.MUTED or (self._calls and id(caller) == self._calls.caches.filling):
            return _Mode.MUTED
        if (key := (id(frame.f_code), id(frame.f_globals), listener.in_section)) not in self._entered:
            self._entered.add(key)
            listener.entered(frame.f_code, frame.f_globals)
            if calls:
                self._on_first_entry(frame, calls.reads)
        if role is _Role.HAND_OFF:
            reason = "work is handed to another thread or process, where it cannot be observed"
            listener.hazard(Fallback("H4", reason, *user_line(frame)))
        elif role is _Role.EVENT and not listener.busy:
            event, stream = cpython.slots(frame, 0, 2)
            listener.stream_event(frame.f_code.co_name, event, stream, user_line(frame))
        elif role is _Role.SUMMARY:
            if calls and above is _Mode.FOLLOWED:
                self._summarise(frame, calls)
            return _Mode.MUTED
        elif role is _Role.MACHINERY:
            if calls and above is _Mode.FOLLOWED:
                machinery.on_entry(frame, calls)
        elif role is _Role.PROGRESS_BAR:
            return _mode_of_bar(frame, calls)
        elif role is _Role.SAVED_STATE and not (calls and calls.latest is cpython.function_of(frame)):
            return _Mode.MUTED
        if role is _Role.USER and above is not _Mode.FOLLOWED and listener.in_operator and calls:
            calls.reads.on_kernel(frame)
        is_followed = role is _Role.USER or (
            above is _Mode.FOLLOWED and role in (_Role.LIBRARY, _Role.SAVED_STATE, _Role.FORWARDER)
        )
        return _Mode.FOLLOWED if is_followed else _Mode.PASSED

    def _mute(self, frame: FrameType, role: _Role) -> _Mode:
        listener = self._listener
        if self.awaited is None:
            if role is _Role.LAUNCH and not listener.in_operator:
                listener.opaque_launch(user_line(frame), triton=True, exposed=None)
            self.awaited, self._in_launch = frame, role is _Role.LAUNCH
            if not listener.in_operator:
                listener.mute(True)
        return _Mode.MUTED

    def _begin(self, frame: FrameType, role: _Role) -> hooks.Steps:
        code = frame.f_code
        if role is _Role.FORWARDER:
            return program_of(code).forwarding_steps
        if self._calls and not self._listener.in_section and not private.original_of(code):
            self._calls.reads.on_function(frame)
        return program_of(code).steps

    def _on_first_entry(self, frame: FrameType, reads: Reads) -> None:
        module = str(frame.f_globals.get("__name__"))
        if original := private.original_of(frame.f_code):
            reads.state.enter_code(original)
            guard_inlined(reads, frame)
        elif module.startswith("torch.distributed"):
            reads.state.guard_value("the default process group", "process group", _place_in_world)
        elif name := private.changed_late_hook(module):
            self._listener.hazard(changed_hook(f"`{name}`", user_line(frame)))

    def _summarise(self, frame: FrameType, calls: Calls) -> None:
        name = frame.f_code.co_name
        if name == "isEnabledFor":
            logger, level = cpython.slots(frame, 0, 2)
            read = partial(
                frame.f_globals[frame.f_code.co_qualname.partition(".")[0]].isEnabledFor, logger, level
            )
            calls.reads.state.guard_value(f"the level of the logger {logger.name}", (id(logger), level), read)
        elif name == "_log":
            reason = "a message is logged, which a replay would not repeat"
            remedy = "log it in an @eager function, or raise the logger's level"
            self._listener.effect(Fallback("H12", reason, *user_line(frame), remedy))
        elif name not in ("getLogger", "_showwarnmsg"):
            calls.guard_warning_filters()

    def _cannot_follow(self, frame: FrameType | None, error: Exception) -> None:
        reason = f"this line could not be followed ({type(error).__name__}: {first_line(error)})"
        self._listener.effect(Fallback("H10", reason, *user_line(frame), "move it into an @eager function"))


def _classify(frame: FrameType) -> _Role:
    module, code = frame.f_globals.get("__name__"), frame.f_code
    if role := _ROLES.get((str(module), code.co_name)) or _ROLES.get((str(module), code.co_qualname)):
        return role
    if module is None and code.co_filename.startswith(_TORCH_FOLDER):  # The compiler has written it.
        return _Role.MACHINERY
    if code is hooks.follow.__code__ or not is_library(module) or str(module).startswith(_LAYERS):
        return _Role.USER
    return _Role.OWN if is_runtime(module) else _Role.MACHINERY if is_machinery(module) else _Role.LIBRARY


def _mode_of_bar(frame: FrameType, calls: Calls | None) -> _Mode:
    given = frame.f_locals
    if frame.f_code.co_name == "__init__" and given.get("disable") is not True:
        return _Mode.FOLLOWED
    if calls:
        calls.reads.on_operate(frame, ("__len__",), given.get("iterable"))
    return _Mode.MUTED


def _handlers_of(calls: Launches, reads: Reads | None) -> list[Any]:
    """By action."""
    names = (f"on_{action.name.lower()}" for action in Action)
    return [getattr(calls, name, None) or getattr(reads, name, None) for name in names]


def _place_in_world() -> object:
    distributed = torch.distributed
    is_up = distributed.is_available() and distributed.is_initialized()
    return is_up and (distributed.get_rank(), distributed.get_world_size())
