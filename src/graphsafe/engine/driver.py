"""Runs the step loop on a thread of its own for asyncio callers, and tells them what is new."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncGenerator, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress

from graphsafe.engine.completion import Completion
from graphsafe.engine.loop import Loop
from graphsafe.engine.outputs import Delta
from graphsafe.errors import EngineError, InputError, first_line

# Sending a delta holds the GIL, which the steps need. Past this rate, each carries several tokens.
_DELTAS_A_SECOND, _MOST_AT_ONCE = 4000, 256

Streamed = tuple[Completion, Delta]


class _Listener:
    """What one caller waits for. Only its event loop touches it."""

    def __init__(self, unfinished: int, *, streamed: bool) -> None:
        self.event_loop, self.woken = asyncio.get_running_loop(), asyncio.Event()
        self.unfinished, self.streamed = unfinished, streamed
        self.deltas: list[Streamed] = []
        self.error: Exception | None = None

    def hear(self, news: Streamed | Exception | None) -> None:
        """None says that a completion has ended."""
        if isinstance(news, Exception):
            self.error = self.error or news
        elif news is None:
            self.unfinished -= 1
        else:
            self.deltas.append(news)
            self.unfinished -= news[1].finish_reason is not None
        if self.deltas or self.error or not self.unfinished:
            self.woken.set()


_News = tuple[_Listener, Streamed | Exception | None]


class Driver:
    def __init__(self, loop: Loop) -> None:
        self._loop: Loop | None = loop
        self.failure: EngineError | None = None  # The last step that raised.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="graphsafe-steps")
        self._listeners: dict[Completion, _Listener] = {}
        self._untold: OrderedDict[Completion, None] = OrderedDict()  # Streams, the longest silent first.
        self._allowance, self._told_at, self._summoned = 0.0, 0.0, False

    @property
    def loop(self) -> Loop:
        if self._loop is None:
            raise InputError("this LLM has been closed")
        return self._loop

    @property
    def closed(self) -> bool:
        return self._loop is None

    @property
    def unfinished(self) -> int:
        return len(self._listeners)

    async def finish(self, completions: list[Completion]) -> None:
        async with aclosing(self._follow(completions, streamed=False)) as news:
            async for _ in news:
                pass

    def stream(self, completions: list[Completion]) -> AsyncGenerator[list[Streamed], None]:
        """Yields all that has come since it was last asked, so a slow reader holds up nobody."""
        return self._follow(completions, streamed=True)

    def close(self) -> None:
        loop, self._loop = self.loop, None
        self.fail_all(InputError("this LLM has been closed"))
        self._thread.shutdown()
        loop.close()
        self.failure = None  # Its traceback holds the model.

    def fail_all(self, error: Exception) -> None:
        listeners = dict(self._listeners)
        self._drop(listeners)
        _post((listener, error) for listener in set(listeners.values()))

    async def _follow(
        self, completions: list[Completion], *, streamed: bool
    ) -> AsyncGenerator[list[Streamed], None]:
        listener = _Listener(len(completions), streamed=streamed)
        try:
            for completion in completions:
                completion.watched, self._listeners[completion] = True, listener
            self.loop.submit(completions)
            await asyncio.sleep(0)  # Tasks that start together then share their first step.
            if not self._summoned and not self.closed:
                self._summoned = True
                self._thread.submit(self._drive)
            while listener.unfinished or listener.deltas:
                await listener.woken.wait()
                listener.woken.clear()
                if listener.error:
                    raise listener.error
                deltas, listener.deltas = listener.deltas, []
                yield deltas
        finally:
            self._drop(completions)

    def _drop(self, completions: Collection[Completion]) -> None:
        for completion in completions:
            self._listeners.pop(completion, None)
        if loop := self._loop:
            loop.cancel(completions)

    def _drive(self) -> None:
        self._summoned = False  # Before the look at the listeners, so that no newcomer is missed.
        while self._listeners and (loop := self._loop):
            try:
                loop.advance(tell=self._tell)
            except BaseException as error:  # Nobody is above this thread to catch it.
                self.failure = EngineError(f"the engine failed: {first_line(error)}")
                self.failure.__cause__ = error
                self.fail_all(self.failure)
        self._untold.clear()

    def _tell(self, changed: Iterable[Completion]) -> None:
        """A first token and an end go out at once, and the rest in turn."""
        due = []
        for completion in changed:
            listener = self._listeners.get(completion)
            if completion.finish_reason or (listener and listener.streamed and not completion.has_streamed):
                self._untold.pop(completion, None)
                due.append(completion)
            elif listener and listener.streamed:
                self._untold[completion] = None
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._told_at) * _DELTAS_A_SECOND, _MOST_AT_ONCE)
        self._told_at = now
        while self._untold and self._allowance >= 1:
            due.append(self._untold.popitem(last=False)[0])
            self._allowance -= 1
        _post(news for completion in due if (news := self._news_of(completion)))

    def _news_of(self, completion: Completion) -> _News | None:
        ended = completion.finish_reason is not None
        listener = self._listeners.pop(completion, None) if ended else self._listeners.get(completion)
        if listener is None:
            return None
        if completion.error or not listener.streamed:
            return listener, completion.error
        delta = completion.take_delta()
        return None if delta is None else (listener, (completion, delta))


def _post(all_news: Iterable[_News]) -> None:
    """Wakes each event loop once."""
    by_loop = defaultdict(list)
    for news in all_news:
        by_loop[news[0].event_loop].append(news)
    for event_loop, batch in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            event_loop.call_soon_threadsafe(_deliver, batch)


def _deliver(batch: list[_News]) -> None:
    for listener, news in batch:
        listener.hear(news)
