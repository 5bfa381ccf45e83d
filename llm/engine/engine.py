"""The one engine, for serving, rollouts and evaluation: continuous batching over a paged cache."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import batched

import torch
from torch import Tensor

from llm.engine.blocks import BLOCK_TOKENS, BlockPool
from llm.engine.layout import Layout
from llm.engine.request import Choice, Request
from llm.engine.runner import EnginePrecision, Runner, cache_dtype, open_runner
from llm.engine.sampling import Drawn, sample, score
from llm.engine.scheduler import Chunk, Scheduler
from llm.errors import UserError, require
from llm.model.device import local_device, to_device
from llm.model.memory import cache_bytes_per_token
from llm.model.stored import Model

MOST_WAITING = 512  # Of the requests that `run` takes from a lazy source.
SCORED_ROWS = 128  # The most rows of logits that scoring holds.


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    precision: EnginePrecision = "auto"
    """auto computes in bf16 where the hardware does. int8 is faster, and a little less exact."""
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
    def __init__(
        self,
        model: Model,
        settings: EngineSettings,
        memory_share: float = 1.0,
        runner: Runner | None = None,
    ) -> None:
        self.model, self._max_batch, device = model.as_writer(), settings.max_batch, local_device()
        self._runner = runner or open_runner(model, settings.precision, device)
        each = cache_bytes_per_token(model.config, cache_dtype(settings.precision, device).itemsize)
        wanted = settings.cache_tokens or settings.max_batch * model.config.context
        tokens = int(min(wanted, self._runner.memory_for_cache() * memory_share / each))
        require(tokens, "the model leaves no memory for a KV cache")
        self.pool = BlockPool(-(-tokens // BLOCK_TOKENS))
        step_tokens = max(self._runner.step_tokens, settings.max_batch)
        self.scheduler = Scheduler(self.pool, step_tokens, settings.max_batch)
        self.context = min(model.config.context, self.pool.total * BLOCK_TOKENS)
        self._writers: list[Request] = []  # Those whose next tokens are in `_drawn`.
        self._drawn: Drawn | None = None
        self._has_cache = False

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def check(self, request: Request) -> None:
        """Refuse what could never run."""
        sampling, length, size = request.sampling, len(request.prompt), self.model.tokenizer.size
        require(length, "the prompt is empty")
        assert sampling.score_from != 0, "nothing comes before the first token"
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
        most = request.sampling.max_tokens
        request.room = self.context - len(request.prompt) if most is None else most
        self.scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        self.scheduler.remove(request)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Schedule, run, record. Returns the requests that gained a token or finished.

        A GPU is given the next pass before the host looks at the last tokens, so it never waits.
        """
        if not self._has_cache:
            self._runner.allocate_cache(self.pool.total, self._max_batch)
            self._has_cache = True
        done = [request for request in self.scheduler.waiting if _has_nothing_to_do(request)]
        for request in done:
            self._finish(request)
        work = self.scheduler.schedule()
        if not work:
            return done + self._collect()
        layout = Layout.of(work)
        hidden = self._runner.run(layout, self._drawn.ids if self._drawn else None)
        done += self._collect()
        self._score(work, layout, hidden)

        rows: list[int] = []
        for (request, _, _), end in zip(work, layout.firsts[1:].tolist(), strict=True):
            if request.pending or request.finish:
                continue
            if request.room:
                request.draw = len(rows)
                self._writers.append(request)
                rows.append(end - 1)
            else:
                self._finish(request)
                done.append(request)
        if rows:
            self._drawn = sample(self._logits(hidden, rows), self._writers)
        return done if self._runner.overlaps else done + self._collect()

    def run(
        self, requests: Iterable[Request], is_enough: Callable[[Request], bool] | None = None
    ) -> Iterator[Request]:
        """Yield each request as it finishes, or `is_enough`. They are taken as there is room."""

        def step() -> Iterator[Request]:
            for request in self.step():
                if is_enough and not request.finish and is_enough(request):
                    request.finish = "stop"
                    self.cancel(request)
                yield from [request] * bool(request.finish)

        for request in requests:
            self.add(request)
            while len(self.scheduler.waiting) > MOST_WAITING:
                yield from step()
        while self.busy:
            yield from step()

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        assert not self.busy, "a running request would mix old and new weights"
        self._runner.load_weights(weights)
        self.pool.forget()

    def give_up_cache(self) -> None:
        """Leave its memory to others until the next step."""
        assert not self.busy
        self._runner.allocate_cache(0, self._max_batch)
        self._has_cache = False
        self.pool.forget()

    def reset(self) -> None:
        """After a step that failed: drop every request, and all that the cache seems to hold."""
        for request in [*self.scheduler.running, *self.scheduler.waiting]:
            self.cancel(request)
        self._writers, self._drawn = [], None
        self.pool.forget()

    def _logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        return self._runner.logits(hidden[to_device(rows, hidden.device)])

    def _score(self, work: list[Chunk], layout: Layout, hidden: Tensor) -> None:
        wanted = [
            (request, first + position - start, request.prompt[position + 1])
            for (request, start, count), first in zip(work, layout.firsts.tolist(), strict=False)
            if request.sampling.score_from is not None
            for position in range(request.first_wanted, min(start + count, len(request.prompt) - 1))
        ]
        for part in batched(wanted, SCORED_ROWS, strict=False):
            owners, rows, targets = map(list, zip(*part, strict=True))
            choices = score(self._logits(hidden, rows), targets, [r.sampling for r in owners])
            for request, choice in zip(owners, choices, strict=True):
                request.scored.append(choice)

    def _collect(self) -> list[Request]:
        """Record the tokens that were last drawn, but for requests that have left since."""
        drawn = zip(self._writers, self._drawn.choices() if self._drawn else [], strict=True)
        wanted = [(request, choice) for request, choice in drawn if request.draw is not None]
        self._writers, self._drawn = [], None
        for request, choice in wanted:
            self._record(request, choice)
        return [request for request, _ in wanted]

    def _record(self, request: Request, choice: Choice) -> None:
        request.chosen.append(choice)
        request.tokens.append(choice.id)
        request.draw = None
        if choice.id in request.sampling.stop_ids:
            request.finish = "stop"
        elif request.guide:
            request.error = request.guide.accept(choice.id)
        if request.finish or request.error or len(request.chosen) == request.room:
            self._finish(request)

    def _finish(self, request: Request) -> None:
        request.finish = request.finish or "length"
        self.scheduler.remove(request)


def _has_nothing_to_do(request: Request) -> bool:
    return not request.room and request.first_wanted == len(request.prompt) - 1
