"""Who runs in each step. Prefill and decode are the same thing: some pending tokens."""

from collections import deque
from typing import NamedTuple

from llm.engine.blocks import BlockPool
from llm.engine.request import Request


class Chunk(NamedTuple):
    request: Request
    start: int  # The position of its first token.
    tokens: int


class Scheduler:
    def __init__(self, pool: BlockPool, step_tokens: int, max_running: int) -> None:
        self.pool, self._step_tokens, self._max_running = pool, step_tokens, max_running
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # The oldest first.
        self.preemptions = 0

    def schedule(self) -> list[Chunk]:
        """Running requests go first. If blocks run out, the newest gives its own up.

        The tokens count as cached from here on, so the work must be run.
        """
        work: list[Chunk] = []
        budget, index, preemptions = self._step_tokens, 0, self.preemptions
        while budget and index < len(self.running):
            request = self.running[index]
            tokens = min(request.pending, budget)
            if self.pool.missing(request, tokens) > self.pool.free:
                self._preempt(self.running.pop())
                continue
            work += [self._take(request, tokens)] if tokens else []
            budget, index = budget - tokens, index + 1

        crowded = self.preemptions > preemptions
        while budget and self.waiting and not crowded and len(self.running) < self._max_running:
            request = self.waiting[0]
            self.pool.reuse_prefix(request)
            if self.pool.missing(request, request.pending) > self.pool.free:
                self.pool.release(request)
                break
            request.reused = request.cached if request.reused is None else request.reused
            self.running.append(self.waiting.popleft())
            work.append(self._take(request, min(request.pending, budget)))
            budget -= work[-1].tokens
        return work

    def remove(self, request: Request) -> None:
        for queue in (self.running, self.waiting):
            if request in queue:
                queue.remove(request)
        self.pool.release(request)
        request.draw = None

    def _take(self, request: Request, tokens: int) -> Chunk:
        chunk = Chunk(request, request.cached, tokens)
        self.pool.advance(request, tokens)
        return chunk

    def _preempt(self, request: Request) -> None:
        self.pool.release(request)
        self.waiting.appendleft(request)
        self.preemptions += 1
