"""A replica's engines on a thread of their own, behind asyncio."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

from llm.engine.engine import Engine
from llm.engine.request import Request
from serve.deltas import Delta, Updates
from serve.metrics import Meter
from serve.protocol import ApiError
from serve.reading import Reader

CHUNK_SECONDS = 0.05  # The longest that a token waits for others to share its chunk.


@dataclass(eq=False)
class Order:
    """The choices of one body."""

    engine: Engine
    meter: Meter
    readers: dict[Request, Reader]
    copies: int  # Of each prompt.
    inbox: asyncio.Queue[Delta | ApiError] = field(default_factory=asyncio.Queue)
    received: float = field(default_factory=time.monotonic)
    latest: dict[Request, float] = field(default_factory=dict)  # When each got its last token.

    async def updates(self) -> Updates:
        """Whatever is new, whenever the caller asks."""
        unfinished, inbox = len(self.readers), self.inbox
        while unfinished:
            merged: dict[int, Delta] = {}
            for item in [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]:
                if isinstance(item, ApiError):
                    raise item
                merged.setdefault(item.index, Delta(item.index)).extend(item)
                unfinished -= item.finish is not None
            yield list(merged.values())


class EngineWorker:
    """All of a replica's arithmetic stays on one thread: a second one would slow OpenMP down."""

    def __init__(self, most_requests: int) -> None:
        self._most_requests, self._open = most_requests, 0
        self._errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Only the engines' thread touches these.
        self._orders: dict[Request, Order] = {}
        self._unsent: dict[Request, Order] = {}
        self._oldest_unsent = 0.0
        self._failures = 0  # In a row.
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        """A GPU's error can stick, and then only a new process helps."""
        return self._thread.is_alive() and self._failures < 3

    def call[T](self, function: Callable[[], T]) -> T:
        outcome: Future[T] = Future()

        def errand() -> None:
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

        self._errands.put(errand)
        return outcome.result()

    def require_room(self, requests: int = 1) -> None:
        if self._open + requests > self._most_requests:
            message = f"the queue is full, at {self._most_requests} sequences"
            raise ApiError(429, message, "rate_limit_exceeded")

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """For a request that is still being prepared."""
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    def start(self, order: Order) -> None:
        """Every order that was started must be closed."""
        self.require_room(len(order.readers))
        self._loop = asyncio.get_running_loop()
        self._open += len(order.readers)
        self._errands.put(lambda: self._add(order))

    def close(self, order: Order) -> None:
        self._open -= len(order.readers)
        self._errands.put(lambda: self._drop(order))

    def _add(self, order: Order) -> None:
        for request in order.readers:
            order.engine.add(request)
            self._orders[request] = order

    def _drop(self, order: Order) -> None:
        for request in order.readers:
            if self._orders.pop(request, None):
                order.engine.cancel(request)

    def _work(self) -> None:
        while True:
            # Only those that wait already, or a stream of errands would starve the engines.
            for _ in range(self._errands.qsize() or not self._orders):
                self._errands.get()()
            for engine in {order.engine for order in self._orders.values()}:
                try:
                    self._step(engine)
                    self._failures = 0
                except Exception as error:  # The requests at hand fail, and later ones get a turn.
                    self._failures += 1
                    engine.reset()
                    for order in {o for o in self._orders.values() if o.engine is engine}:
                        self._fail(order, ApiError(500, f"the engine failed: {error!r}"))

    def _step(self, engine: Engine) -> None:
        began, updated, due = time.monotonic(), engine.step(), []
        now = time.monotonic()
        self._oldest_unsent = self._oldest_unsent if self._unsent else now
        for request in updated:
            if not (order := self._orders.get(request)):
                continue
            if request.error:
                self._fail(order, ApiError(400, request.error))
                continue
            order.readers[request].read()
            first, self._unsent[request] = request not in order.latest, order
            order.meter.count_token(request, first, now - order.latest.get(request, order.received))
            order.latest[request] = now
            if finished := order.readers[request].finished:
                engine.cancel(request)
                del self._orders[request]
            if first or finished:
                due.append(request)
        # A prompt in the queue will make the next step a long one.
        next_step = CHUNK_SECONDS if engine.scheduler.waiting else now - began
        if now + next_step - self._oldest_unsent >= CHUNK_SECONDS or not self._errands.empty():
            due = list(self._unsent)
        if due:
            orders = [self._unsent.pop(request) for request in due]
            mail = [(o, o.readers[r].take()) for o, r in zip(orders, due, strict=True)]
            self._loop.call_soon_threadsafe(_deliver, mail)

    def _fail(self, order: Order, error: ApiError) -> None:
        self._drop(order)
        self._loop.call_soon_threadsafe(order.inbox.put_nowait, error)


def _deliver(mail: list[tuple[Order, Delta]]) -> None:
    for order, delta in mail:
        order.inbox.put_nowait(delta)
