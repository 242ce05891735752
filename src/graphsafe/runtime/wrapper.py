"""`graphed`: decides, for each call, whether to observe, capture, replay or fall back."""

from __future__ import annotations

import functools
import os
import threading
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, overload

from graphsafe.errors import HazardError, InputError, brief, require_choice, require_flag, require_integer
from graphsafe.runtime import private, report
from graphsafe.runtime.cache import GraphCache
from graphsafe.runtime.call import Call, UnkeyableError, static_places
from graphsafe.runtime.capture import Capture
from graphsafe.runtime.guards import Snapshot, Transparent
from graphsafe.runtime.observer import joins_another_graph
from graphsafe.runtime.report import Fallback, GraphStats
from graphsafe.runtime.source import definition
from graphsafe.runtime.trace import observe
from graphsafe.runtime.variant import Variant, all_roots

_PATIENCE = 8  # Observations in a row that led to no graph, before they are spaced out.
_CAPTURE_TRIES = 2  # A failure may be another thread's doing, or memory that is free again.
_MAX_RECORDS = 256


class _Misses:
    """A run of calls with one key that found no graph."""

    def __init__(self) -> None:
        self.count = 0
        self.side_effect: Fallback | None = None


class Graphed(Transparent):
    """A function or module whose calls are replayed. Made by `graphed`."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        key: Callable[..., Hashable] | None = None,
        static: str | Iterable[int | str] = (),
        borrow: bool = False,
        frozen: bool = False,
        max_graphs: int = 64,
        max_bytes: int | None = None,
        strict: bool = False,
    ) -> None:
        if not callable(function):
            raise InputError(f"graphed needs a function or a module, not {brief(function)}")
        if key is not None and not callable(key):
            raise InputError(f"key must be a function of the call's arguments, not {brief(key)}")
        functools.update_wrapper(self, function, updated=())
        self._user_key, self._static = key, static_places(function, static)
        self._borrow, self._frozen = require_flag("borrow", borrow), require_flag("frozen", frozen)
        self._strict = require_flag("strict", strict)
        self._cache = GraphCache(
            require_integer("max_graphs", max_graphs, 1),
            None if max_bytes is None else require_integer("max_bytes", max_bytes, 1),
        )
        self._options: dict[str, Any] = {
            "key": key,
            "static": self._static,
            "borrow": borrow,
            "frozen": frozen,
        }
        self._options |= {"max_graphs": max_graphs, "max_bytes": max_bytes, "strict": strict}
        self._lock = threading.RLock()
        self._counts: Counter[str] = Counter()
        self._misses: dict[Hashable, _Misses] = {}
        self._fallbacks: dict[Fallback, None] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy wraps a copy of the module, and starts with no graphs."""
        return functools.partial(Graphed, **self._options), (self.__wrapped__,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if joins_another_graph(keyed=self._user_key is not None):
            return self.__wrapped__(*args, **kwargs)
        with self._lock:
            if _override() != "off":
                try:
                    call = Call(args, kwargs, self._static)
                except UnkeyableError as error:
                    self._fall_back(self._hazard("H10", str(error)))
                else:
                    if action := self._choose(call):
                        return action()
            self._counts["eager_calls"] += 1
        return self.__wrapped__(*args, **kwargs)

    def stats(self) -> GraphStats:
        with self._lock:
            counts, cache = self._counts, self._cache
            return GraphStats(
                calls=counts["replays"] + counts["eager_calls"],
                captures=counts["captures"],
                replays=counts["replays"],
                eager_calls=counts["eager_calls"],
                evictions=cache.evictions,
                graphs=cache.graphs,
                bytes=cache.nbytes,
                fallbacks=tuple(self._fallbacks),
            )

    def explain(self) -> str:
        return report.explain(getattr(self, "__qualname__", type(self.__wrapped__).__name__), self.stats())

    def clear(self) -> None:
        """Drop every graph and decision. Counts and recorded fallbacks stay."""
        with self._lock:
            self._cache.clear()
            self._misses.clear()

    def _choose(self, call: Call) -> Callable[[], Any] | None:
        """How to run this call, or None to run it eagerly and unobserved."""
        key = (
            call.key,
            private.ambient_modes(),
            getattr(self.__wrapped__, "training", None),
            self._own_key(call),
        )
        variant, changed = self._find(key, call)
        if variant is None:
            return self._choose_for_miss(key, call, changed)
        self._cache.use(variant)
        if self._misses:
            self._misses.pop(key, None)
        if variant.blocker:
            self._fall_back(variant.blocker)
            return None
        if variant.graph:
            return functools.partial(self._replay, variant, call)
        return None if variant.needs_warm_up() else functools.partial(self._capture, variant, call)

    def _own_key(self, call: Call) -> Hashable:
        if self._user_key is None:
            return None
        value = self._user_key(*call.args, **call.kwargs)
        try:
            hash(value)
        except TypeError:
            raise InputError(f"key must return a hashable value, not {brief(value)}") from None
        return value

    def _find(self, key: Hashable, call: Call) -> tuple[Variant | None, str]:
        candidates = []
        for variant in self._cache.variants(key):
            if not variant.storage_changed(call):
                if variant.untouched(call):
                    return variant, ""
                candidates.append(variant)
        changed = None
        for variant in candidates:
            name = variant.difference(self.__wrapped__, call)
            if name is None:
                return variant, ""
            changed = changed or f"`{name}`"
        return None, changed or "the storage of an argument that is used in place"

    def _choose_for_miss(self, key: Hashable, call: Call, changed: str) -> Callable[[], Any] | None:
        if key not in self._misses and len(self._misses) >= _MAX_RECORDS:
            del self._misses[next(iter(self._misses))]
        misses = self._misses.setdefault(key, _Misses())
        misses.count += 1
        if misses.count <= _PATIENCE or misses.count.bit_count() == 1:
            return functools.partial(self._observe, key, call, misses)
        self._fall_back(misses.side_effect or self._hazard("H9", f"{changed} is different in every call"))
        return None

    def _observe(self, key: Hashable, call: Call, misses: _Misses) -> Any:
        self._counts["eager_calls"] += 1
        state = Snapshot(all_roots(self.__wrapped__, call))
        try:
            result, trace = observe(self.__wrapped__, call, state, keyed=self._user_key is not None)
        except BaseException:
            misses.count -= 1
            raise
        found = list(trace.blockers)
        if trace.side_effects:
            if misses.side_effect:  # Once is set-up, twice is a habit.
                found += trace.side_effects
            misses.side_effect = trace.side_effects[0]
        else:
            misses.side_effect = None
            self._cache.add(Variant(key, call, trace, state, frozen=self._frozen))
        if found:
            self._fall_back(*found)
        return result

    def _capture(self, variant: Variant, call: Call) -> Any:
        function, trace = self.__wrapped__, variant.trace
        capture = Capture(function, call, trace, variant.state_for_capture(function, call))
        try:
            outcome = capture.run(self._cache.backend(trace.device), variant.in_place, borrow=self._borrow)
        except BaseException as error:
            self._counts["eager_calls"] += 1
            if isinstance(error, HazardError):
                variant.blocker = Fallback(error.hazard, error.reason, error.file, error.line)
                self._record(variant.blocker)
            raise
        result, variant.graph, failure = outcome
        del outcome
        if failure:
            self._counts["eager_calls"] += 1
            variant.failed_captures += 1
            if failure.hazard not in ("H6", "H28") or variant.failed_captures == _CAPTURE_TRIES:
                variant.blocker = failure
            self._fall_back(failure)
            return result
        self._counts.update(("captures", "replays"))
        if not self._cache.make_room(variant):
            limit = self._cache.limit(trace.device)
            variant.blocker = self._hazard("H28", f"one graph needs more than max_bytes={limit:,}")
            self._fall_back(variant.blocker)
        return result

    def _replay(self, variant: Variant, call: Call) -> Any:
        assert variant.graph is not None
        self._counts["replays"] += 1
        return variant.graph.replay(call, variant.state, borrow=self._borrow)

    def _hazard(self, hazard: str, reason: str) -> Fallback:
        return Fallback(hazard, reason, *definition(self.__wrapped__))

    def _record(self, fallback: Fallback) -> None:
        if len(self._fallbacks) < _MAX_RECORDS:
            self._fallbacks[fallback] = None

    def _fall_back(self, *fallbacks: Fallback) -> None:
        lines: dict[object, Fallback] = {}
        for fallback in fallbacks:  # One line can trip several detectors; the first says it best.
            self._record(lines.setdefault((fallback.hazard, fallback.file, fallback.line), fallback))
        if self._strict or _override() == "strict":
            raise fallbacks[0].error()


def _override() -> str | None:
    value = os.environ.get("GRAPHSAFE")
    return require_choice("the variable GRAPHSAFE", value, ("off", "strict")) if value else None


@overload
def graphed(function: Callable[..., Any], /, **options: Any) -> Graphed: ...
@overload
def graphed(**options: Any) -> Callable[[Callable[..., Any]], Graphed]: ...
def graphed(*function: Any, **options: Any) -> Any:
    """Replay a function or module as a graph, so that each call does what the eager call would have done.

    Use it as `graphed(fn, ...)`, `@graphed` or `@graphed(...)`, with these options:

    key: a function of the call's arguments; calls for which it differs get different graphs.
    static: names or positions of arguments whose tensors are used in place instead of being copied.
    borrow: return the graph's own output tensors, which are valid until the next call.
    frozen: skip the guards on modules, closures and globals until `clear()`.
    max_graphs, max_bytes: bounds on the cache. The default for bytes is a quarter of the GPU, or 4 GiB.
    strict: raise `HazardError` where a call would fall back to running eagerly.
    """
    return Graphed(*function, **options) if function else functools.partial(Graphed, **options)
