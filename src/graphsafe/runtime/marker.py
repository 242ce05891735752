"""`eager`: marks a function whose Python runs in every call of a graphed one."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, overload

from graphsafe.errors import InputError, brief, require_flag
from graphsafe.runtime import private, scalars
from graphsafe.runtime.guards import Marker
from graphsafe.runtime.observer import watching
from graphsafe.runtime.section import Request
from graphsafe.runtime.source import user_line


class Eager(Marker):
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], *, borrow: bool = False) -> None:
        if not callable(function):
            raise InputError(f"eager needs a function or a module, not {brief(function)}")
        functools.update_wrapper(self, function, updated=())
        self._borrow = require_flag("borrow", borrow)
        self._made_in_call = watching() is not None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @private.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        observer = watching()
        if observer is None:
            return self.__wrapped__(*args, **kwargs)
        with observer.unobserved():
            args, kwargs = scalars.for_section(args, kwargs)
            request = Request(self.__wrapped__, args, kwargs, self._borrow, self._made_in_call, user_line())
            return observer.section(request)


@overload
def eager(function: Callable[..., Any], /, *, borrow: bool = False) -> Eager: ...
@overload
def eager(*, borrow: bool = False) -> Callable[[Callable[..., Any]], Eager]: ...
def eager(*function: Any, borrow: bool = False) -> Any:
    """Mark a section that runs as Python in every call of a graphed function, between two parts of its graph.

    It may do anything, and returns None or tensors whose shapes never change. It is given copies of the
    graph's tensors, and its writes are copied back. `borrow=True` promises not to keep them, and saves both.
    """
    return Eager(*function, borrow=borrow) if function else functools.partial(Eager, borrow=borrow)
