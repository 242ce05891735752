"""Takes each call apart, and hears those that reach the device or the host behind the dispatcher's back."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from graphsafe.runtime import cpython
from graphsafe.runtime.operators import tensors_in
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import called_from, is_users_frame, user_line
from graphsafe.runtime.tracing import natives
from graphsafe.runtime.tracing.listener import Listener
from graphsafe.runtime.tracing.natives import Deed

Args = Sequence[Any]
Keywords = dict[str, Any]
_HAZARDS = {
    Deed.HOST_READ: ("H1", "{}() reads a tensor's value on the host", ""),
    Deed.WAITS: ("H1", "the host waits for the device", "wait outside the function"),
    Deed.RESEEDS: ("H25", "a generator is made, or its state is read or set", ""),
    Deed.DRAWS: (
        "H25",
        "a random number is drawn in Python",
        "draw it with torch, or pass it in as a tensor",
    ),
    Deed.CLOCK: ("H9", "the clock is used", "use it outside the function, or in an @eager one"),
}


class Launches:
    """Hears what bypasses the dispatcher: reads on the host, waits, and native code that is given tensors."""

    def __init__(self, listener: Listener) -> None:
        self.latest: object = None  # The last Python function that an instruction called.
        self._listener = listener
        self._exposed_at = -1  # How many operations had run when an address or a stream was last taken.

    def on_call(self, frame: FrameType, keywords: tuple[str, ...] | None, *operands: Any) -> None:
        callee, *args = [it for it in operands if it is not cpython.EMPTY]
        if type(callee) is types.FunctionType:
            self.latest = callee
        else:
            names: tuple[str, ...] = args.pop() if keywords is None else keywords
            first = len(args) - len(names)
            self.call(frame, callee, args[:first], dict(zip(names, args[first:], strict=True)))

    def on_call_unpacked(self, frame: FrameType, _: object, *operands: Any) -> None:
        callee, args, *rest = [it for it in operands if it is not cpython.EMPTY]
        self.unpacked(frame, [args, *rest])
        kwargs = rest[0] if rest and type(rest[0]) is dict else {}
        self.call(frame, callee, args if type(args) in (tuple, list) else (), kwargs)

    def unpacked(self, frame: FrameType, operands: Args) -> None:
        """These become a call's arguments."""

    def note_exposure(self) -> None:
        self._exposed_at = self._listener.operation_count

    def call(self, frame: FrameType, callee: Any, args: Args, kwargs: Keywords) -> None:
        kind = type(callee)
        if kind is types.MethodType:
            self.call(frame, callee.__func__, (callee.__self__, *args), kwargs)
        elif kind is functools.partial:
            self.call(frame, callee.func, (*callee.args, *args), {**callee.keywords, **kwargs})
        elif kind in natives.FUNCTION_TYPES:
            self.native(frame, callee, *natives.name_of(callee, args), kwargs)
        elif kind is types.FunctionType:
            self.latest = callee
        else:
            self.call_object(frame, callee, args, kwargs)

    def call_object(self, frame: FrameType, callee: Any, args: Args, kwargs: Keywords) -> None:
        """A class, or an instance of one."""

    def native(self, frame: FrameType, callee: Any, name: str, args: Args, kwargs: Keywords) -> None:
        deed = natives.deed_of(name)
        if not self.on_device(frame, deed, name, args) and deed is Deed.EXTENSION and is_users_frame(frame):
            self._listener.opaque_launch(user_line(frame), triton=False, exposed=None)

    def on_device(self, frame: FrameType, deed: Deed, name: str, args: Args) -> bool:
        """True if that is all there is to the call."""
        listener, word = self._listener, name.rpartition(".")[2]
        if deed is Deed.ADDRESS:
            if (
                is_users_frame(frame)
                or "dlpack" in word
                or frame.f_code.co_name == "__cuda_array_interface__"
            ):
                self.note_exposure()
                if not listener.busy:
                    exposed = args[0] if args and isinstance(args[0], torch.Tensor) else None
                    listener.opaque_launch(user_line(frame), triton=False, exposed=exposed)
        elif word == "tensor_split":  # Given a tensor of indices, it reads them unseen.
            if len(tensors_in(args)) > 1 and not listener.busy:
                reason = "tensor_split reads its indices on the host"
                listener.hazard(Fallback("H1", reason, *user_line(frame), "give it Python integers"))
            return False
        elif deed in _HAZARDS:
            hazard, reason, remedy = _HAZARDS[deed]
            if not (listener.busy and hazard == "H1"):  # In an operator, a capture finds that out.
                is_sure = deed is not Deed.CLOCK or is_users_frame(frame)
                report = listener.hazard if is_sure else listener.effect
                report(Fallback(hazard, reason.format(word) + called_from(frame), *user_line(frame), remedy))
        else:
            return False
        return True
