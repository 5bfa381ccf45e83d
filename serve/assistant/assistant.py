"""A request's way through the guard, retrieval, tools and search, over the plain endpoint."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from llm.engine.request import Request, Sampling
from llm.errors import UserError, require
from llm.messages import Message
from llm.model.outside import OutsideModel
from llm.quoting import ground
from llm.retrieval.embedding import Embedder, Vectors
from llm.retrieval.index import Index
from llm.retrieval.keywords import follows_on
from llm.retrieval.passages import NOTHING_FOUND, Passage, as_sources
from llm.rl.episode import Episode
from serve.assistant.feedback import Feedback
from serve.assistant.guard import Guard
from serve.assistant.kit import Kit, ids_of
from serve.assistant.search import search
from serve.assistant.tool_loop import ToolLoop
from serve.deltas import Delta, Updates, gathered
from serve.protocol import ApiError, Body, ChatBody, CompletionBody
from serve.work import Work
from serve.worker import EngineWorker

QUERY_CHARACTERS, RECENT_QUESTIONS = 2000, 3
SCORED_TOKENS, SCORING_SECONDS = 4096, 120


class Assistant:
    def __init__(self, kit: Kit, worker: EngineWorker, dtype: torch.dtype) -> None:
        def load(source: OutsideModel | None) -> Embedder | None:
            return worker.call(partial(Embedder, source, dtype)) if source else None

        kit.check_host()
        self.worker, self._kit, self._threads = worker, kit, ThreadPoolExecutor(8)
        self.embedder, self._index = load(kit.encoder), None
        if kit.index:
            own = self.embedder if kit.index.encoder == kit.encoder else load(kit.index.encoder)

            def embed(texts: list[str]) -> Vectors:
                assert own
                return worker.call(partial(own.embed, texts))

            self._index = Index(kit.index.folder, embed if own else None)
        self.guard = Guard(kit.guard, dtype, worker) if kit.guard else None
        self._toolbox = kit.toolbox(self._find)
        self._judges = {
            ids: worker.call(partial(panel.load, dtype, SCORED_TOKENS, stays=True))
            for ids, panel in kit.rewards.items()
        }
        self._scoring = ThreadPoolExecutor(8)  # A reward that hangs must hold nothing else up.
        self.feedback = Feedback(kit.feedback, self._toolbox.offered) if kit.feedback else None

    @property
    def abilities(self) -> dict[str, Any]:
        return {
            "feedback": bool(self.feedback),
            "retrieval": self._grounds,
            "tools": [tool["function"]["name"] for tool in self._toolbox.offered],
            "search": ["vote", *(["best_of", "tree"] if self._judges else [])],
        }

    async def answer(self, body: Body, work: Work) -> Updates:
        """It returns once the answer has begun, so that a refusal can still have its status."""
        tools = self._toolbox.offered
        helped = isinstance(body, ChatBody) and bool(
            self._index or tools or body.search or body.truncation == "auto"
        )
        if not helped and not self.guard:
            return await work.start(body)
        runs_tools = False
        if isinstance(body, ChatBody) and tools and not body.tools and body.tool_choice != "none":
            body, runs_tools = body.offering(tools), True
        if self.guard:
            inputs = await self.aside(partial(self._inputs, body, work, runs_tools))
            if await self._refuses(inputs):
                raise ApiError(400, "the guard refused the input", "content_filter")
        if isinstance(body, ChatBody):
            updates = self._chat(body, work, runs_tools)
        else:
            updates = await work.start(body)
        if self.guard:  # What has been sent cannot be taken back, so nothing is sent early.
            first = [await self._screened(answer) for answer in await gathered(updates)]
        else:
            first = await anext(updates)

        async def resumed() -> Updates:
            yield first
            async for update in updates:
                yield update

        return resumed()

    async def aside[T](self, function: Callable[[], T]) -> T:
        """On a thread that no plain request needs."""
        with self.worker.place_in_queue():
            return await asyncio.wrap_future(self._threads.submit(function))

    @property
    def _grounds(self) -> bool:
        """With the search tool, the model itself decides when to look."""
        return bool(self._index) and "search" not in (self._kit.settings.tools or [])

    async def _chat(self, body: ChatBody, work: Work, runs_tools: bool) -> Updates:
        count, served, sources = body.n or 1, work.served, list[dict[str, Any]]()
        require(count == 1 or not (runs_tools or body.search), "n cannot go with search or tools")
        body = body.but(messages=served.conversation(body).messages)
        if self._grounds and body.retrieval is not False:
            passages = await self.aside(lambda: self._retrieve(body.messages, work))
            if not passages and not body.callable and body.answer_schema is None:
                extras = {"sources": sources}
                yield [Delta(i, NOTHING_FOUND, finish="stop", extras=extras) for i in range(count)]
                return
            body = body.but(messages=ground(body.messages, [passage.text for passage in passages]))
            sources = as_sources(passages, 0)

        body, dropped = await self.aside(partial(served.shorten, body))
        news: dict[str, Any] = {"sources": sources, "dropped_messages": dropped}
        news = {name: value for name, value in news.items() if value}
        if body.search:
            best = await search(body, work, partial(self._score, work) if self._judges else None)
            yield [replace(best, extras=news | best.extras)]
            return
        updates = await work.start(body)
        yield [Delta(index, extras=news) for index in range(count)]
        if runs_tools:
            updates = ToolLoop(self._toolbox, work, self._refuses, len(sources)).follow(
                body, updates, self._kit.settings.tool_rounds
            )
        async for update in updates:
            yield update

    def _retrieve(self, messages: list[Message], work: Work) -> list[Passage]:
        asked = [message["content"] for message in messages if message["role"] == "user"]
        require(asked, "messages has no question to search the documents for")
        asked = [question[-QUERY_CHARACTERS:] for question in asked[-RECENT_QUESTIONS:]]
        first = max((n for n, question in enumerate(asked) if not follows_on(question)), default=0)
        found = self._find(" ".join(asked[first:])) or (
            self._find(asked[-1]) if asked[first + 1 :] else []
        )
        engine = work.served.engine
        sizes = [len(ids) for ids in engine.model.tokenizer.encode_all([p.text for p in found])]
        return [
            p for n, p in enumerate(found) if not n or sum(sizes[: n + 1]) <= engine.context / 2
        ]

    def _find(self, query: str) -> list[Passage]:
        assert self._index
        settings, guard = self._kit.settings, self.guard
        options = settings.passages, settings.retrieval, settings.least_similarity
        found = self._index.search(query[-QUERY_CHARACTERS:], *options)
        return [passage for passage in found if not (guard and guard.refuses(passage.text))]

    async def _score(self, work: Work, episodes: list[Episode]) -> list[float]:
        ids = ids_of(work.served.version)
        panel, score = self._kit.rewards[ids], partial(self._judges[ids], episodes, False)
        scoring = self._scoring.submit(
            partial(self.worker.call, score) if panel.has_models else score
        )
        try:
            scores = await asyncio.wait_for(asyncio.wrap_future(scoring), SCORING_SECONDS)
        except (UserError, TimeoutError) as error:
            raise ApiError(500, f"the reward failed: {str(error) or 'it took too long'}") from None
        return scores[:, 0].tolist()

    def _inputs(self, body: Body, work: Work, runs_tools: bool) -> list[str]:
        """All that the client would have the model read: earlier answers can be made up too.

        What is too long to be answered is refused here, before the guard spends its time on it.
        """
        served = work.served
        if isinstance(body, CompletionBody):
            requests = list(served.prepare(body).readers)[:: body.n or 1]
            pairs = zip(body.prompts, requests, strict=True)
            decode = served.engine.model.tokenizer.decode
            return [text if isinstance(text, str) else decode(r.prompt) for text, r in pairs]
        assert isinstance(body, ChatBody)
        body = served.shorten(body)[0]
        served.engine.check(Request(served.render(body), Sampling()))
        talk = served.conversation(body)
        rest: list[Any] = [talk.options, None if runs_tools else talk.tools]
        rest += [{k: m[k] for k in m if k not in ("role", "content")} for m in talk.messages]
        others = [json.dumps(part, ensure_ascii=False) for part in rest if part]
        served.refuse_long(sum(map(len, others)))
        return [message["content"] for message in talk.messages] + others

    async def _screened(self, answer: Delta) -> Delta:
        calls = [call.arguments for call in answer.calls.values()]
        runs = answer.extras.get("tool_runs", [])
        calls += [json.dumps(run["arguments"], ensure_ascii=False) for run in runs]
        refused = await self._refuses([answer.text, answer.reasoning, *calls])
        return Delta(answer.index, finish="content_filter") if refused else answer

    async def _refuses(self, texts: list[str]) -> bool:
        guard = self.guard
        return await self.aside(lambda: any(map(guard.refuses, texts))) if guard else False
