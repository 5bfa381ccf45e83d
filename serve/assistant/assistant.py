"""A request's way through the guard, retrieval, tools and search, over the plain endpoint."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from llm.engine.request import Request, Sampling
from llm.errors import UserError, require
from llm.messages import Message
from llm.model.outside import OutsideModel
from llm.quoting import ground
from llm.retrieval.embedding import Embedder, Vectors
from llm.retrieval.index import Index
from llm.retrieval.passages import Passage
from llm.rl.episode import Episode
from serve.assistant.feedback import Feedback
from serve.assistant.guard import Guard
from serve.assistant.kit import Kit
from serve.assistant.search import search
from serve.assistant.tools import ToolRun, shorten
from serve.protocol import ApiError, Body, ChatBody, CompletionBody
from serve.reading import Call, Delta, Updates, gathered
from serve.work import Work
from serve.worker import EngineWorker

T = TypeVar("T")
NOTHING_FOUND = "I found nothing about that in the documents."
MOST_CALLS = 8  # In one round.
QUERY_CHARACTERS, RESULT_CHARACTERS, SCORED_TOKENS = 2000, 8000, 4096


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
            version: worker.call(partial(panel.load, dtype, SCORED_TOKENS))
            for version, panel in kit.rewards.items()
        }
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
        if isinstance(body, ChatBody) and tools and not body.tools and body.tool_choice != "none":
            body = body.offering(tools)
        if self.guard and await self._refuses(await self.aside(lambda: self._inputs(body, work))):
            raise ApiError(400, "the guard refused the input", "content_filter")
        updates = self._chat(body, work) if isinstance(body, ChatBody) else await work.start(body)
        if self.guard:  # What has been sent cannot be taken back, so nothing is sent early.
            first = [await self._screened(answer) for answer in await gathered(updates)]
        else:
            first = await anext(updates)

        async def resumed() -> Updates:
            yield first
            async for update in updates:
                yield update

        return resumed()

    async def aside(self, function: Callable[[], T]) -> T:
        """On a thread that no plain request needs."""
        return await asyncio.wrap_future(self._threads.submit(function))

    @property
    def _grounds(self) -> bool:
        """With the search tool, the model itself decides when to look."""
        return bool(self._index) and "search" not in (self._kit.settings.tools or [])

    async def _chat(self, body: ChatBody, work: Work) -> Updates:
        count, served, sources = body.n or 1, work.served, list[dict[str, Any]]()
        runs_tools = body.tools is self._toolbox.offered
        require(count == 1 or not (runs_tools or body.search), "n cannot go with search or tools")
        body = body.but(messages=served.conversation(body).messages)
        if self._grounds and body.retrieval is not False:
            passages = await self.aside(lambda: self._retrieve(body.messages, work))
            if not passages and not body.callable and body.answer_schema is None:
                extras = {"sources": sources}
                yield [Delta(i, NOTHING_FOUND, finish="stop", extras=extras) for i in range(count)]
                return
            body = body.but(messages=ground(body.messages, [passage.text for passage in passages]))
            sources = _numbered(passages, 0)

        news: dict[str, Any] = {"sources": list(sources)} if sources else {}
        runs: list[ToolRun] = []
        for rounds_left in reversed(range(self._kit.settings.tool_rounds + 1)):
            body, dropped = await self.aside(partial(served.shorten, body))
            news |= {"dropped_messages": dropped} if dropped else {}
            if body.search:
                judge = self._judges.get(served.version.label)
                best = await search(body, work, judge and partial(self._score, work))
                yield [replace(best, extras=news | best.extras)]
                return
            updates, turn = await work.start(body), Delta(0)
            if news:
                yield [Delta(index, extras=news) for index in range(count)]
            async for update in updates:
                if runs_tools:
                    turn.extend(update[0])
                    finish = None if turn.finish == "tool_calls" else turn.finish
                    update = [replace(update[0], calls={}, finish=finish)]
                yield update
            if turn.finish != "tool_calls":
                return
            messages, news = list(body.messages), {}
            for place, call in list(turn.calls.items())[:MOST_CALLS]:
                known = len(sources)
                runs.append(await self._run(call, sources, served.engine.context))
                messages += runs[-1].turns("" if place else turn.text)
                made = {"tool_runs": [{"index": len(runs) - 1, **runs[-1].model_dump()}]}
                made |= {"sources": sources[known:]} if sources[known:] else {}
                yield [Delta(0, "\n\n" if turn.text and not place else "", extras=made)]
            body = body.but(messages=messages, tool_choice="auto" if rounds_left > 1 else "none")

    def _retrieve(self, messages: list[Message], work: Work) -> list[Passage]:
        """A question that finds nothing alone may follow from the one before it."""
        asked = [message["content"] for message in messages if message["role"] == "user"]
        require(asked, "messages has no question to search the documents for")
        found = self._find(asked[-1]) or (self._find(" ".join(asked[-2:])) if asked[1:] else [])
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

    async def _run(self, call: Call, sources: list[dict[str, Any]], context: int) -> ToolRun:
        """Passages that it finds are added to `sources`."""
        arguments = json.loads(call.arguments)  # A grammar held them to the schema.
        if await self._refuses([call.arguments]):
            outcome: dict[str, Any] = {"error": "the guard refused the call"}
        else:
            outcome = await self._toolbox.run(call.name, arguments)
        if call.name == "search" and self._index and not self._grounds and "data" in outcome:
            sources += (found := _numbered(outcome["data"], len(sources)))
            outcome["data"] = {f"[{s['index'] + 1}]": s["text"] for s in found} or NOTHING_FOUND
        result = shorten(outcome, min(context, RESULT_CHARACTERS))
        if await self._refuses([result]):
            result = shorten({"error": "the guard refused the result"}, context)
        return ToolRun(id=call.id, name=call.name, arguments=arguments, result=result)

    async def _score(self, work: Work, episodes: list[Episode]) -> list[float]:
        version = work.served.version.label
        score = partial(self._judges[version], episodes, False)
        on_device = self._kit.rewards[version].has_models
        try:
            scores = await self.aside(partial(self.worker.call, score) if on_device else score)
        except UserError as error:
            raise ApiError(500, f"the reward failed: {error}") from None
        return scores[:, 0].tolist()

    def _inputs(self, body: Body, work: Work) -> list[str]:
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
        rest: list[Any] = [talk.options, talk.tools * (body.tools is not self._toolbox.offered)]
        rest += [{k: m[k] for k in m if k not in ("role", "content")} for m in talk.messages]
        others = [json.dumps(part, ensure_ascii=False) for part in rest if part]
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


def _numbered(passages: list[Passage], first: int) -> list[dict[str, Any]]:
    """The source with index 0 is cited as [1]."""
    return [{"index": index, **passage._asdict()} for index, passage in enumerate(passages, first)]
