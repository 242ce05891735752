"""`graphed`, and the object that it returns."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, overload

import torch

from graphsafe.errors import InputError, brief
from graphsafe.runtime import journal, observer, preparation, private, report
from graphsafe.runtime.guards import Transparent
from graphsafe.runtime.options import AUTO_STREAMS, Options, override
from graphsafe.runtime.pipeline import Pipeline
from graphsafe.runtime.ranks import Stand
from graphsafe.runtime.report import Fallback, GraphStats
from graphsafe.runtime.router import NO_SHORTCUT
from graphsafe.runtime.source import user_line
from graphsafe.runtime.timing import measured_gain
from graphsafe.runtime.tracing.hooks import follow

_checked: list[Graphed] | None = None


class Graphed(Transparent):
    """A function or module whose calls are replayed. Made by `graphed`."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        if not callable(function):
            raise InputError(f"graphed needs a function or a module, not {brief(function)}")
        functools.update_wrapper(self, function, updated=())
        self._given, self._options = options, Options.of(options)
        if _checked is not None and self._options.streams == "auto":  # It is the plan that needs checking.
            self._options = dataclasses.replace(self._options, streams=AUTO_STREAMS)
        self._pipeline = Pipeline(function, self._options)
        self._router = self._pipeline.router
        self._lock = threading.RLock()
        self._running = False  # An eager section may call the function that it is part of.
        if _checked is not None:
            _checked.append(self)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        hint = (
            "; the module is its __wrapped__"
            if isinstance(vars(self).get("__wrapped__"), torch.nn.Module)
            else ""
        )
        raise AttributeError(f"a graphed function has no attribute {name!r}{hint}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy wraps a copy of the module, and starts with no graphs."""
        return functools.partial(Graphed, **self._given), (self.__wrapped__,)

    @private.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if observer.current.observer or journal.current.journal or private.really_capturing():
            return self._join(args, kwargs)
        mode, pipeline = override(), self._pipeline
        with self._lock:
            routed = mode != "off" and not self._running
            verifies = self._options.verify or mode == "verify" or _checked is not None
            if (
                routed
                and not verifies
                and (result := self._router.take_shortcut(args, kwargs)) is not NO_SHORTCUT
            ):
                return result
            if routed and (plan := pipeline.plan(args, kwargs)):
                try:
                    self._running = True
                    if verifies:
                        return pipeline.execute_and_verify(plan, raising=_checked is None)
                    return pipeline.execute(plan)
                finally:
                    self._running = False
            self._router.eager_calls += 1
            voting = self._router.voting(Stand.BLOCKED) if routed else nullcontext()
        with voting:
            return self.__wrapped__(*args, **kwargs)

    def prepare(self, examples: Any) -> None:
        """Capture ahead of time, for each example and every bucket, and put back all that this writes.

        An example is a tuple of arguments, a dict of keyword arguments, a pair of the two, or one argument.
        """
        if override() != "off":
            with self._lock:
                preparation.prepare(self._pipeline, examples)

    @property
    def replays(self) -> int:
        """The same count as in `stats()`, cheap enough to read at every call."""
        return self._router.replays

    def stats(self) -> GraphStats:
        with self._lock:
            return self._router.stats()

    def explain(self, *, rerun: bool | None = None) -> str:
        """Counts, the measured gain, and every fallback with its line and remedy.

        To measure the gain, the latest call is run eagerly a few times, once for each graph. By default
        that is done only if it writes nothing. `rerun=True` restores what it writes, and False never runs it.
        """
        with self._lock:
            gain = measured_gain(
                self._router, self._options.verify_bytes, rerun=False if self._running else rerun
            )
            latest = self._router.cache.latest
            streams = None
            if latest and latest.graph and self._options.streams != 1:
                streams = f"{latest.graph.streams} ({latest.streams_verdict()})"
            return report.explain(self._name, self._router.stats(), gain, streams)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that shows the graphs' segments, streams and operations, and each fallback."""
        draw([self], path)

    def clear(self) -> None:
        """Drop every graph and decision. Counts and recorded fallbacks stay."""
        with self._lock:
            self._pipeline.clear()

    def decline(self, fallback: Fallback) -> None:
        """For adapters: count a call that they run eagerly themselves, and record why."""
        with self._lock:
            self._router.fall_back(fallback)
            self._router.eager_calls += 1

    @property
    def _name(self) -> str:
        return getattr(self, "__qualname__", type(self.__wrapped__).__name__)

    def _join(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Become part of another graph, ours or a hand-made one."""
        if self._options.key is not None and (outer := observer.watching()):
            outer.inner_key = user_line()
        return follow(self.__wrapped__, args, kwargs)


def draw(functions: Iterable[Graphed], path: str | os.PathLike[str]) -> None:
    """One page for several graphed functions."""
    from graphsafe.runtime.drawing import outline, page

    outlines = []
    for function in functions:
        with function._lock:
            outlines.append(outline.outline_of(function._name, function._router, function._options.streams))
    page.write(outlines, path)


@contextmanager
def checking() -> Iterator[list[Graphed]]:
    """Verify every replay, and only record mismatches. Yields the functions that are wrapped meanwhile."""
    global _checked
    before, _checked = _checked, []
    try:
        yield _checked
    finally:
        _checked = before


@overload
def graphed(function: Callable[..., Any], /, **options: Any) -> Graphed: ...
@overload
def graphed(**options: Any) -> Callable[[Callable[..., Any]], Graphed]: ...
def graphed(*function: Any, **options: Any) -> Any:
    """Replay a function or module as a graph, so that each call does what the eager call would have done.

    Use it as `graphed(fn, ...)`, `@graphed` or `@graphed(...)`, with these options:

    key: a function of the call's arguments; calls for which it differs get different graphs.
    static: names or positions of arguments whose tensors are used in place instead of being copied.
    data: names or positions of numbers that go to the device, so that all their values share a graph.
    buckets: a `Bucket` for each dimension that varies; calls are padded to its sizes.
    streams: how many independent operations may run at once. "auto" times 8 against 1, and keeps the faster.
    borrow: return the graph's own output tensors, which expire at the next replay.
    frozen: skip the guards on modules, closures and globals until `clear()`.
    max_graphs, max_bytes: bounds on the cache. The default for bytes is a quarter of the GPU, or 4 GiB.
    late_captures: if False, only `prepare` captures, and other calls without a graph run eagerly.
    strict: raise `HazardError` where a call would fall back to running eagerly.
    verify, verify_bytes: compare each replay with an eager run, using up to this much memory for copies.
    """
    if function:
        return Graphed(*function, **options)
    Options.of(options)
    return functools.partial(Graphed, **options)
