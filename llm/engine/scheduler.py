"""Who runs in each step. Prefill and decode are the same thing: some pending tokens."""

from collections import deque

from llm.engine.blocks import BlockPool
from llm.engine.request import Request

Work = list[tuple[Request, int]]  # Each request, and how many of its tokens to run.


class Scheduler:
    def __init__(self, pool: BlockPool, step_tokens: int, max_running: int) -> None:
        self.pool, self._step_tokens, self._max_running = pool, step_tokens, max_running
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # The oldest first.

    def schedule(self) -> Work:
        """Running requests go first. If blocks run out, the newest gives its own up."""
        work: Work = []
        budget, crowded = self._step_tokens, False
        while budget and len(work) < len(self.running):
            request = self.running[len(work)]
            tokens = min(request.pending, budget)
            if self.pool.missing(request, tokens) > self.pool.free:
                self._preempt(self.running.pop())
                crowded = True
                continue
            self.pool.grow(request, tokens)
            work.append((request, tokens))
            budget -= tokens

        while budget and self.waiting and not crowded and len(self.running) < self._max_running:
            request = self.waiting[0]
            if not request.sampling.score_prompt:  # A cached token has no logits.
                self.pool.reuse_prefix(request)
            if self.pool.missing(request, request.pending) > self.pool.free:
                self.pool.release(request)
                break
            tokens = min(request.pending, budget)
            self.pool.grow(request, tokens)
            self.running.append(self.waiting.popleft())
            work.append((request, tokens))
            budget -= tokens
        return work

    def remove(self, request: Request) -> None:
        for queue in (self.running, self.waiting):
            if request in queue:
                queue.remove(request)
        self.pool.release(request)

    def _preempt(self, request: Request) -> None:
        self.pool.release(request)
        self.waiting.appendleft(request)
