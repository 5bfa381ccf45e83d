"""An engine on a thread of its own, behind asyncio."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from llm.engine.engine import Engine
from llm.engine.request import Choice, Finish, Request
from llm.engine.text import Transcript
from serve.protocol import ApiError

logger = logging.getLogger(__name__)


@dataclass
class Delta:
    """What one of a call's requests has gained."""

    index: int
    text: str = ""
    choices: list[Choice] = field(default_factory=list)
    finish: Finish | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.choices += later.choices
        self.finish = later.finish


@dataclass(frozen=True)
class _Caller:
    index: int
    transcript: Transcript
    inbox: asyncio.Queue[Delta | ApiError]


class EngineWorker:
    def __init__(self, engine: Engine, most_requests: int) -> None:
        self.engine, self._most_requests = engine, most_requests
        self._open = 0
        self._orders: queue.SimpleQueue[tuple[Request, _Caller | None]] = queue.SimpleQueue()
        self._callers: dict[Request, _Caller] = {}  # Only the engine's thread touches this.
        self._failures = 0  # In a row.
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        """A GPU's error can stick, and then only a new process helps."""
        return self._thread.is_alive() and self._failures < 3

    def admit(self, requests: list[Request]) -> None:
        for request in requests:
            self.engine.check(request)
        if self._open + len(requests) > self._most_requests:
            raise ApiError(
                429, f"the queue is full, at {self._most_requests} sequences", "rate_limit_exceeded"
            )

    async def run(self, requests: list[Request], stops: list[str]) -> AsyncIterator[list[Delta]]:
        """Whatever is new, whenever the caller asks. If it leaves, its requests are dropped."""
        self._loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[Delta | ApiError] = asyncio.Queue()
        self._open += len(requests)
        for index, request in enumerate(requests):
            transcript = Transcript(self.engine.model.tokenizer, request, stops)
            self._orders.put((request, _Caller(index, transcript, inbox)))
        try:
            unfinished = len(requests)
            while unfinished:
                merged: dict[int, Delta] = {}
                for item in [
                    await inbox.get(),
                    *(inbox.get_nowait() for _ in range(inbox.qsize())),
                ]:
                    if isinstance(item, ApiError):
                        raise item
                    merged.setdefault(item.index, Delta(item.index)).extend(item)
                    unfinished -= item.finish is not None
                yield list(merged.values())
        finally:
            self._open -= len(requests)
            for request in requests:
                self._orders.put((request, None))

    def _work(self) -> None:
        while True:
            while not (self.engine.busy and self._orders.empty()):
                request, caller = self._orders.get()
                if caller:
                    self._callers[request] = caller
                    self.engine.add(request)
                elif self._callers.pop(request, None):
                    self.engine.cancel(request)
            mail: list[tuple[_Caller, Delta | ApiError]]
            try:
                mail = [
                    (self._callers[request], self._read(request)) for request in self.engine.step()
                ]
                self._failures = 0
            except Exception as error:  # The requests at hand fail, and later ones get their turn.
                self._failures += 1
                logger.exception("the engine failed")
                mail = [
                    (c, ApiError(500, f"the engine failed: {error}"))
                    for c in self._callers.values()
                ]
                while self._callers:
                    self.engine.cancel(self._callers.popitem()[0])
            if mail:
                self._loop.call_soon_threadsafe(_deliver, mail)

    def _read(self, request: Request) -> Delta:
        caller, choices = self._callers[request], request.chosen[-1:]
        text = "".join(caller.transcript.push(choice.id) for choice in choices)
        text += caller.transcript.flush() if request.finish else ""
        finish = "stop" if caller.transcript.stopped else request.finish
        if finish:
            self.engine.cancel(request)
            del self._callers[request]
        return Delta(caller.index, text, choices, finish)


def _deliver(mail: list[tuple[_Caller, Delta | ApiError]]) -> None:
    for caller, item in mail:
        caller.inbox.put_nowait(item)
