"""The one engine, for serving, rollouts and evaluation: continuous batching over a paged cache."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from llm.engine.blocks import BLOCK_TOKENS, BlockPool
from llm.engine.request import Choice, Request
from llm.engine.runner import Runner
from llm.engine.sampling import describe, sample
from llm.engine.scheduler import Scheduler
from llm.errors import UserError, require
from llm.model.device import Precision, choose_dtype, local_device
from llm.model.stored import Model

STEP_TOKENS = {"cpu": 512, "cuda": 8192}
MOST_WAITING = 512  # Of the requests that `run` takes from a lazy source.


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    precision: Precision = "auto"
    """auto computes in bf16 where the hardware does."""
    max_batch: int = 128
    """The most sequences that run at once."""
    cache_tokens: int | None = None
    """The size of the KV cache. Default: what a full batch could use, if the memory allows."""

    def __post_init__(self) -> None:
        require(self.max_batch > 0, "--max-batch must be above 0")
        require(
            self.cache_tokens is None or self.cache_tokens > 0, "--cache-tokens must be above 0"
        )


class Engine:
    def __init__(self, model: Model, settings: EngineSettings, memory_share: float = 1.0) -> None:
        self.model, device = model.as_writer(), local_device()
        self._runner = Runner(model, device, choose_dtype(settings.precision, device))
        wanted = settings.cache_tokens or settings.max_batch * model.config.context
        self.pool = BlockPool(self._runner.allocate_cache(wanted, memory_share))
        step_tokens = max(STEP_TOKENS[device.type], settings.max_batch)
        self.scheduler = Scheduler(self.pool, step_tokens, settings.max_batch)
        self.context = min(model.config.context, self.pool.total * BLOCK_TOKENS)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def check(self, request: Request) -> None:
        """Refuse what could never run."""
        sampling, length, size = request.sampling, len(request.prompt), self.model.tokenizer.size
        require(length, "the prompt is empty")
        new = 1 if sampling.max_tokens is None else sampling.max_tokens
        if length + (new or -1) > self.context:
            where = "context" if self.context == self.model.config.context else "KV cache"
            raise UserError(
                f"{length} prompt tokens and {new} new ones exceed the {where} of {self.context}"
            )
        ids = [*request.prompt, *sampling.logit_bias]
        require(min(ids) >= 0 and max(ids) < size, f"token ids must be from 0 to {size - 1}")

    def add(self, request: Request) -> None:
        self.check(request)
        self.scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        self.scheduler.remove(request)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Schedule, run, record. Returns the requests that gained a token or finished."""
        done = [request for request in self.scheduler.waiting if not request.pending]
        for request in done:  # One token to score, and none to write.
            self._finish(request)
        work = self.scheduler.schedule()
        if not work:
            return done
        hidden, end = self._runner.run(work), 0
        writers, rows = [], []
        for request, count in work:
            end += count
            if request.sampling.score_prompt:
                self._score(request, hidden[end - count : end])
            self.pool.advance(request, count)
            if request.pending:
                continue
            if request.sampling.max_tokens == 0:
                self._finish(request)
                done.append(request)
            else:
                writers.append(request)
                rows.append(end - 1)
        if writers:
            choices = sample(self._runner.logits(hidden[rows]), writers)
            for request, choice in zip(writers, choices, strict=True):
                self._record(request, choice)
        return done + writers

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yield each request as it finishes. They are taken only as there is room."""
        for request in requests:
            self.add(request)
            while len(self.scheduler.waiting) > MOST_WAITING:
                yield from (request for request in self.step() if request.finish)
        while self.busy:
            yield from (request for request in self.step() if request.finish)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        assert not self.busy, "a running request would mix old and new weights"
        self._runner.load_weights(weights)
        self.pool.forget()

    def _score(self, request: Request, hidden: Tensor) -> None:
        known = len(request.scored)  # A preempted request runs its prompt again.
        targets = request.prompt[known + 1 : request.cached + len(hidden) + 1]
        if targets:
            logits = self._runner.logits(hidden[known - request.cached :][: len(targets)])
            ids, settings = (
                torch.tensor(targets, device=hidden.device),
                [request.sampling] * len(targets),
            )
            request.scored += describe(logits.log_softmax(1), ids, settings)

    def _record(self, request: Request, choice: Choice) -> None:
        request.chosen.append(choice)
        request.tokens.append(choice.id)
        if choice.id in request.sampling.stop_ids:
            request.finish = "stop"
        full = (
            len(request.chosen) == request.sampling.max_tokens
            or len(request.tokens) >= self.context
        )
        if request.finish or full:
            self._finish(request)

    def _finish(self, request: Request) -> None:
        request.finish = request.finish or "length"
        self.scheduler.remove(request)
