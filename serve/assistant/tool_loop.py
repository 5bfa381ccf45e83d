"""The model calls, the server runs, and the model goes on, for a bounded number of rounds."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from llm.retrieval.passages import NOTHING_FOUND, as_sources
from serve.assistant.tools import Found, Toolbox, ToolRun, shorten
from serve.deltas import Call, Delta, Updates
from serve.protocol import ChatBody
from serve.work import Work

MOST_CALLS = 8  # In one round.
LEAST_RESULT_TOKENS, MOST_RESULT_TOKENS = 64, 4096


@dataclass
class ToolLoop:
    toolbox: Toolbox
    work: Work
    refuses: Callable[[list[str]], Awaitable[bool]]  # The guard.
    sources: int  # How many the answer has so far.
    runs: int = 0

    async def follow(self, body: ChatBody, updates: Updates, rounds: int) -> Updates:
        """From the `updates` of the first round, which has been started."""
        served = self.work.served
        for rounds_left in reversed(range(rounds + 1)):
            turn = Delta(0)
            async for (delta,) in updates:
                turn.extend(delta)
                finish = None if delta.finish == "tool_calls" else delta.finish
                yield [replace(delta, calls={}, finish=finish)]
            if turn.finish != "tool_calls":
                return
            tokens_left = body.most_tokens and body.most_tokens - len(turn.choices)
            (request,), messages = self.work.orders[-1].readers, list(body.messages)
            calls = list(turn.calls.values())[:MOST_CALLS]
            # Half of what is free, so that later rounds have some too.
            room = (served.engine.context - len(request.tokens) - (tokens_left or 0)) // 2
            each = min(max(room // len(calls), LEAST_RESULT_TOKENS), MOST_RESULT_TOKENS)
            for call in calls:
                run, extras = await self._run(call, each)
                said = turn.text if call is calls[0] else ""
                messages += run.turns(said)
                yield [Delta(0, "\n\n" if said else "", extras=extras)]

            body = body.but(
                messages=messages,
                tool_choice="auto" if rounds_left > 1 else "none",
                max_tokens=tokens_left,
                max_completion_tokens=None,
            )
            body, dropped = await asyncio.to_thread(served.shorten, body)
            if dropped:
                yield [Delta(0, extras={"dropped_messages": dropped})]
            free = served.engine.context - len(await asyncio.to_thread(served.render, body))
            if tokens_left == 0 or free <= 0:
                yield [Delta(0, finish="length")]
                return
            body = body.but(max_tokens=tokens_left and min(tokens_left, free))
            updates = await self.work.start(body)

    async def _run(self, call: Call, tokens: int) -> tuple[ToolRun, dict[str, Any]]:
        """Also gives what the reply is to say of it."""
        arguments = json.loads(call.arguments)  # A grammar held them to the schema.
        outcome: dict[str, Any] = {"error": "the guard refused the call"}
        if not await self.refuses([call.arguments]):
            outcome = await self.toolbox.run(call.name, arguments)
        sources = []
        if isinstance(outcome.get("data"), Found):
            sources = as_sources(outcome["data"], self.sources)
            outcome["data"] = {f"[{s['index'] + 1}]": s["text"] for s in sources} or NOTHING_FOUND
        tokenizer = self.work.served.engine.model.tokenizer
        result = await asyncio.to_thread(shorten, outcome, tokenizer, tokens)
        if await self.refuses([result]):
            result, sources = json.dumps({"error": "the guard refused the result"}), []
        run = ToolRun(id=call.id, name=call.name, arguments=arguments, result=result)
        extras = {"tool_runs": [{"index": self.runs, **run.model_dump()}]}
        self.runs, self.sources = self.runs + 1, self.sources + len(sources)
        return run, extras | ({"sources": sources} if sources else {})
