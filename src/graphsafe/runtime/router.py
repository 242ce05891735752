"""Decides, for each call, whether to observe, capture, replay or fall back, and does it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from graphsafe.errors import HazardError, InputError, brief
from graphsafe.runtime import journal, private
from graphsafe.runtime.admission import Admission, Misses
from graphsafe.runtime.cache import GraphCache
from graphsafe.runtime.call import Call
from graphsafe.runtime.capture import Capture
from graphsafe.runtime.first_run import FirstRun
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.guards.referents import Counts, Referents
from graphsafe.runtime.loans import Loans
from graphsafe.runtime.options import Options, override
from graphsafe.runtime.ranks import LateVote, Ranks, Stand
from graphsafe.runtime.report import Fallback, GraphStats
from graphsafe.runtime.section import SectionError
from graphsafe.runtime.shortcut import Shortcut
from graphsafe.runtime.source import definition
from graphsafe.runtime.trace import Trace
from graphsafe.runtime.tracing.warned import silenced
from graphsafe.runtime.variant import Variant, all_roots

Route = Variant | Misses  # Replay or capture the one, observe for the other.
_CAPTURE_TRIES = 2  # A failure may be another thread's doing, or memory that is free again.
_MAX_RECORDS = 256
_NEW_GRADIENTS = 3  # Calls in a row, before that is taken to be how it will go on.
_STREAK = 2  # Replays of one graph in a row, before a shortcut to it is worth making.
NO_SHORTCUT = object()


class Router:
    """`function` is what runs: the user's `original`, perhaps behind an adapter for its arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        original: Callable[..., Any],
        options: Options,
        names: Sequence[str],
    ) -> None:
        self.function, self.original, self.home = function, original, definition(original)
        self.cache = GraphCache(options.max_graphs, options.max_bytes)
        self.preparing = False
        self.replays = self.eager_calls = self.captures = self.verified = self.unverified = 0
        self.last_trace: Trace | None = None  # Of the latest observation.
        self.ranks = Ranks(getattr(original, "__qualname__", type(original).__qualname__))
        self._options, self._voted = options, False
        self._admission = Admission(names, self.home, strict=options.strict)
        self._loans = Loans() if options.borrow else None
        self.shortcut: Shortcut | None = None
        self._streak, self._latest_key = 0, object()
        self._is_plain = function is original and options.key is None and options.buckets is None
        self._referents = Referents()
        self._fallbacks: dict[Fallback, None] = {}

    def stats(self) -> GraphStats:
        cache, provisional = self.cache, self._admission.never_repeats
        return GraphStats(
            calls=self.replays + self.eager_calls,
            captures=self.captures,
            replays=self.replays,
            eager_calls=self.eager_calls,
            evictions=cache.evictions,
            graphs=cache.graphs,
            bytes=cache.nbytes,
            streams=max((variant.graph.streams for variant in cache.captured if variant.graph), default=1),
            fallbacks=(*self._fallbacks, *([provisional] if provisional else [])),
            verified=self.verified,
            unverified=self.unverified,
        )

    def clear(self) -> None:
        self.cache.clear()
        self._admission.clear()
        self._referents.clear()
        self.last_trace = self.shortcut = None

    def take_shortcut(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a replay, or `NO_SHORTCUT`."""
        shortcut = self.shortcut
        call = shortcut.match(args, kwargs, getattr(self.original, "training", None)) if shortcut else None
        if shortcut is None or call is None:
            return NO_SHORTCUT
        variant = shortcut.variant
        assert variant.graph is not None
        self.replays += 1
        variant.last_used = self.replays + self.eager_calls
        try:
            return variant.graph.replay(call, variant.state, self._loans)
        finally:
            call.tensors = []

    def begin_call(self) -> None:
        """Before anything can make the call fall back: the other ranks expect a vote of that one too."""
        if self.ranks.ballots:
            self._voted = False
            if self.ranks.drop_destroyed():
                self.clear()
        if self._referents.only_weak:
            self._let_go_of_referents(self._referents.only_weak)

    def _let_go_of_referents(self, counts: Counts) -> None:
        if self._referents.any_lost_a_holder(counts):
            self.clear()
            gc.collect()

    def choose(self, call: Call, own_key: Hashable) -> Route | None:
        """How to run this call, or None to run it eagerly and unobserved."""
        self.shortcut = None
        key = call.key, private.ambient_modes(), own_key
        variants = self.cache.variants(key)
        for variant in variants:
            if not variant.storage_changed(call) and variant.untouched(call):
                break
        else:
            found = self._find_by_value(variants, call)
            if found is None:
                return self._choose_for_miss(key, call, variants)
            self._referents.recount()
            variant = found
        variant.last_used = self.replays + self.eager_calls
        self.cache.use(variant)
        if variant.graph and not variant.blocker and not variant.trace.groups:
            return variant
        return self._choose_for_variant(variant, call)

    def own_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        training = getattr(self.original, "training", None)
        if self._options.key is None:
            return training
        value = self._options.key(*args, **kwargs)
        try:
            hash(value)
        except TypeError:
            raise InputError(f"key must return a hashable value, not {brief(value)}") from None
        return training, value

    def run(self, route: Route, call: Call, started: float) -> Any:
        if isinstance(route, Misses):
            return self.observe(route, call, FirstRun)
        if route.graph is None:
            try:
                return self._capture(route, call)
            finally:
                self._referents.recount()
        graph = route.graph
        self.replays += 1
        route.replays += 1
        if route.trace.has_sections:
            return self._replay_with_sections(route, call, started)
        if route.trace.catches:
            return self._replay_or_rerun(route, call, started)
        if graph.stopwatch.wanted:
            return self._timed_replay(route, call, started)
        self._streak = self._streak + 1 if route.key is self._latest_key else 0
        self._latest_key = route.key
        is_plain = self._is_plain and not (route.trace.groups or self._referents.only_weak)
        if self._streak >= _STREAK and is_plain and Shortcut.suits(call):
            self.shortcut, self._streak = Shortcut(route, call, getattr(self.original, "training", None)), 0
        return graph.replay(call, route.state, self._loans)

    def observe(self, misses: Misses, call: Call, observer: type[FirstRun]) -> Any:
        try:
            return self._observe(misses, call, observer)
        finally:
            self._referents.recount()

    def voting(self, stand: Stand) -> AbstractContextManager[object]:
        """Around an eager call that has not told the other ranks so."""
        return LateVote(self.ranks, stand) if self.ranks.ballots and not self._voted else nullcontext()

    def hazard(self, hazard: str, reason: str, remedy: str = "") -> Fallback:
        return Fallback(hazard, reason, *self.home, remedy)

    def record(self, fallback: Fallback) -> None:
        if len(self._fallbacks) < _MAX_RECORDS:
            self._fallbacks[fallback] = None

    def fall_back(self, *fallbacks: Fallback) -> None:
        lines: dict[object, Fallback] = {}
        for it in fallbacks:  # One line can trip several detectors; the first says it best.
            self.record(lines.setdefault((it.hazard, it.file, it.line, it.hazard == "H12" and it.reason), it))
        self._refuse_if_strict(fallbacks[0])

    @property
    def is_strict(self) -> bool:
        return self._options.strict or override() == "strict"

    def _refuse_if_strict(self, fallback: Fallback) -> None:
        if self.is_strict:
            raise fallback.error()

    def _find_by_value(self, variants: Sequence[Variant], call: Call) -> Variant | None:
        for variant in variants:
            if (
                not (variant.storage_changed(call) or variant.surely_differs(call))
                and variant.difference(self.function, call) is None
            ):
                return variant
        return None

    def _what_changed(self, variants: Sequence[Variant], call: Call) -> str:
        if not variants:
            return self._admission.changing
        if variants[0].storage_changed(call):
            return "the storage of an argument that is used in place"
        return f"`{variants[0].difference(self.function, call)}`"

    def _choose_for_miss(self, key: Hashable, call: Call, variants: Sequence[Variant]) -> Misses | None:
        admission = self._admission
        misses = admission.note(key, call, self.replays + self.eager_calls, known=bool(variants))
        if self.preparing:
            return misses
        if not self._options.late_captures:
            misses.changing = misses.changing or self._what_changed(variants, call)
            self.fall_back(self._unprepared(misses.changing))
        elif admission.never_repeats:
            self._refuse_if_strict(admission.never_repeats)
        elif crowded := admission.crowded_out(misses, self.cache.thrashing_since()):
            self.fall_back(crowded)
        elif not misses.out_of_patience():
            return misses
        elif misses.new_gradients >= _NEW_GRADIENTS:
            self.fall_back(self._new_gradients())
        else:
            misses.changing = misses.changing or self._what_changed(variants, call)
            self.fall_back(
                *misses.side_effects or [self.hazard("H9", f"{misses.changing} is different in every call")]
            )
        return None

    def _new_gradients(self) -> Fallback:
        remedy = "keep them in place with zero_grad(set_to_none=False)"
        return self.hazard("H9", "the gradients that it uses are new tensors in every call", remedy)

    def _unprepared(self, changed: str) -> Fallback:
        reason = f"no graph was prepared for this call ({changed} differs), and late_captures is off"
        return self.hazard(
            "H27", reason, "give prepare() an example like it, in the same grad and autocast modes"
        )

    def _choose_for_variant(self, variant: Variant, call: Call) -> Variant | None:
        refusal, stand = variant.blocker, Stand.REPLAY
        if not (refusal or variant.graph):
            misses = self._admission.note(variant.key, call, variant.last_used, known=True)
            if not self.preparing:
                allowed = self._options.late_captures
                refusal = (
                    self._admission.crowded_out(misses, self.cache.thrashing_since())
                    if allowed
                    else self._unprepared("nothing")
                )
            stand = Stand.OBSERVE if variant.needs_warm_up() else Stand.CAPTURE
        stand = Stand.BLOCKED if refusal else stand
        if variant.trace.groups:
            stand, self._voted = self.ranks.agree(stand), True
            if stand is Stand.BLOCKED and not refusal:
                refusal = self.hazard(
                    "H29",
                    "another rank runs this call eagerly, so all do",
                    "see its explain()" if self.ranks.all_take_part else "",
                )
            elif stand is Stand.CAPTURE and variant.graph:
                self.cache.drop_graph(variant)
        if refusal:
            self.fall_back(refusal)
        return variant if stand >= Stand.CAPTURE else None

    def _observe(self, misses: Misses, call: Call, observer: type[FirstRun]) -> Any:
        self.eager_calls += 1
        self._let_go_of_referents(self._referents.others)
        undo = journal.current.journal.python if journal.current.journal else None
        state = Snapshot(all_roots(self.function, call), ignored=misses.ignored, undo=undo)
        try:
            with self.voting(Stand.OBSERVE):
                result, trace = observer(call, state, self.home).observe(
                    self.function, keyed=self._options.key is not None
                )
        except BaseException:
            misses.observations -= 1
            raise
        self.last_trace = trace
        self.ranks.meet(trace.groups, trace.device)
        found = list(trace.blockers)
        if state.ignored & trace.other_names or (trace.side_effects and trace.section_names - state.ignored):
            misses.ignored = self._admission.ignored = (
                trace.section_names
            )  # The guards were not the right ones.
        elif trace.side_effects:
            if misses.side_effects or found:  # Once is set-up, twice is a habit.
                found += trace.side_effects
            misses.side_effects = trace.side_effects
        else:
            misses.side_effects = []
            if trace.section_names - state.ignored:
                state = state.retake(state.roots, trace.section_names)
            if trace.account.uses_gradients:  # They are often new in each step, and as large as the model.
                misses.new_gradients = (misses.new_gradients + 1) * self.cache.evict_uncaptured(misses.key)
                if misses.new_gradients >= _NEW_GRADIENTS:
                    self.record(self._new_gradients())
            self._referents.add(trace.account.referents)
            self.cache.add(Variant(misses.key, call, trace, state, frozen=self._options.frozen))
        if found:
            self.fall_back(*found)
        return result

    def _capture(self, variant: Variant, call: Call) -> Any:
        trace = variant.trace
        capture = Capture(
            self.function, self.home, call, variant, variant.state_for_capture(self.function, call)
        )
        try:
            backend = self.cache.backend(trace.device)
            result, variant.graph, failure = capture.run(backend, self._loans, self._options.streams)
        except BaseException as error:
            self.eager_calls += 1
            if isinstance(error, HazardError) and error.hazard != "H18":
                self.block(variant, Fallback.of(error))
            raise
        if failure:
            self.eager_calls += 1
            if failure.hazard == "H28" and capture.held_memory:
                variant.stays_serial = True  # The next call captures again, and `explain` says why.
            else:
                self._after_failure(variant, call, failure)
            return result
        self.captures += 1
        self.replays += 1
        self._admission.forget(variant.key)
        if not self.cache.make_room(variant):
            limit = self.cache.limit(trace.device)
            variant.blocker = self.hazard("H28", f"one graph needs more than max_bytes={limit:,}")
            self.fall_back(variant.blocker)
        return result

    def block(self, variant: Variant, blocker: Fallback) -> None:
        variant.blocker, self.shortcut = blocker, None
        self.record(blocker)

    def _after_failure(self, variant: Variant, call: Call, failure: Fallback) -> None:
        misses = self._admission.note(variant.key, call, variant.last_used, known=True)
        if failure.hazard == "H13" and variant.trace.left_tensors and not misses.retried:
            misses.retried = True  # The first call filled some cache. The next shows what a usual one does.
            self.cache.evict(variant)
            return
        variant.failed_captures += 1
        if failure.hazard not in ("H6", "H28") or variant.failed_captures == _CAPTURE_TRIES:
            variant.blocker = failure
        self.fall_back(failure)

    def _timed_replay(self, variant: Variant, call: Call, started: float) -> Any:
        assert variant.graph is not None
        replay, stopwatch = (
            partial(variant.graph.replay, call, variant.state, self._loans),
            variant.graph.stopwatch,
        )
        if not stopwatch.wanted or journal.current.journal:
            return replay()
        return stopwatch.time_replay(replay, started, variant.trace.device)

    def _replay_or_rerun(self, variant: Variant, call: Call, started: float) -> Any:
        """Only its own Python can deal with an operator's error. The replay has only drawn by then."""
        saved = journal.Journal()
        variant.save_state(saved, call)
        with suppress(IndexError, RuntimeError):
            return self._timed_replay(variant, call, started)
        saved.restore()
        self.replays, self.eager_calls = self.replays - 1, self.eager_calls + 1
        reason = "an operator raised an error that the function handles, so that call ran eagerly"
        self.record(self.hazard("H10", reason, "check or clamp the values, if that happens often"))
        with silenced():
            return self.function(*call.args, **call.kwargs)

    def _replay_with_sections(self, variant: Variant, call: Call, started: float) -> Any:
        try:
            result = self._timed_replay(variant, call, started)
        except SectionError as error:
            self.block(variant, Fallback.of(error))
            raise
        if not variant.untouched(call) and (name := variant.difference(self.function, call)):
            reason = (
                f"an eager section changed `{name}` during a replay, and the code around it may read that"
            )
            self.block(variant, self.hazard("H12", reason, "use it only in sections, or keep it in a tensor"))
            assert variant.blocker is not None
            raise variant.blocker.error()
        return result
