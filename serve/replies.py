"""The bodies of OpenAI's responses, whole and streamed."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from llm.engine.request import Choice
from llm.errors import UserError
from serve.deltas import Call, Delta, Updates, gathered
from serve.protocol import ApiError, Body, ChatBody, CompletionBody
from serve.work import Work

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Reply(ABC):
    PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, body: Body, work: Work) -> None:
        self._body, self._orders = body, work.orders
        self._tokenizer = work.served.engine.model.tokenizer
        self._offsets: Counter[int] = Counter()  # Of each choice's next token, in its text.
        self._head = {
            "id": f"{self.PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": work.served.version.name,
            "system_fingerprint": work.served.version.label,
        }
        self._started: set[int] = set()
        self.complete = False
        self.failure: ApiError | None = None

    async def whole(self, updates: Updates) -> Json:
        deltas = await gathered(updates)
        self.complete = True
        choices = [self._choice(delta, streamed=False) for delta in deltas]
        return self._head | {"object": self.OBJECT, "choices": choices, "usage": self.usage()}

    async def events(self, updates: Updates) -> AsyncIterator[str]:
        head, options = self._head | {"object": self.CHUNK_OBJECT}, self._body.stream_options
        try:
            async for update in updates:
                choices = (self._choice(delta, streamed=True) for delta in update)
                yield "".join(_event(head | {"choices": [choice]}) for choice in choices)
        except (ApiError, UserError) as error:
            self.failure = ApiError.of(error)
            yield _event(self.failure.body)
            return
        self.complete = True
        if options and options.include_usage:
            yield _event(head | {"choices": [], "usage": self.usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        first = delta.index not in self._started
        self._started.add(delta.index)
        return {"index": delta.index, "finish_reason": delta.finish} | self._content(
            delta, first, streamed
        )

    @abstractmethod
    def _content(self, delta: Delta, first: bool, streamed: bool) -> Json: ...

    def usage(self) -> Json:
        firsts = [r for order in self._orders for r in [*order.readers][:: order.copies]]
        prompt = sum(len(request.prompt) for request in firsts)
        written = sum(len(request.chosen) for order in self._orders for request in order.readers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(r.reused or 0 for r in firsts)},
        }

    def _spell(self, id: int) -> str:
        return self._tokenizer.decode([id], keep_special=True)


class ChatReply(Reply):
    PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def _content(self, delta: Delta, first: bool, streamed: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = delta.text or (None if delta.calls else "")
        message |= {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        message |= delta.extras
        if delta.calls:
            message["tool_calls"] = [_call(*pair, streamed) for pair in delta.calls.items()]
        logprobs = None
        if self._body.logprobs:
            logprobs = {
                "content": [self._describe(choice) for choice in delta.choices],
                "refusal": None,
            }
        if streamed:
            return {"delta": message, "logprobs": logprobs}
        return {"message": message | {"refusal": None}, "logprobs": logprobs}

    def _describe(self, choice: Choice) -> Json:
        def entry(id: int, logprob: float) -> Json:
            token = self._spell(id)
            whole = None if "\ufffd" in token else list(token.encode())
            return {"token": token, "logprob": max(logprob, LEAST_LOGPROB), "bytes": whole}

        return entry(choice.id, choice.logprob) | {
            "top_logprobs": [entry(*top) for top in choice.top.items()]
        }


class CompletionReply(Reply):
    PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"
    _body: CompletionBody

    def _content(self, delta: Delta, first: bool, streamed: bool) -> Json:
        echoes = first and self._body.echo
        request = [*self._orders[0].readers][delta.index]
        text = (self._tokenizer.decode(request.prompt) if echoes else "") + delta.text
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}

        choices = [*request.scored, *delta.choices] if echoes else delta.choices
        unscored = request.prompt[:1] if echoes else []  # Nothing comes before the first token.
        tokens = [self._spell(id) for id in unscored + [choice.id for choice in choices]]
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[delta.index])
            self._offsets[delta.index] += len(token)
        gap = [None] * len(unscored)
        logprobs = {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [*gap, *(max(choice.logprob, LEAST_LOGPROB) for choice in choices)],
            "top_logprobs": [*gap, *map(self._alternatives, choices)],
        }
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, choice: Choice) -> dict[str, float]:
        # Parts of characters are all spelled alike, and the likeliest must win.
        return {self._spell(id): max(p, LEAST_LOGPROB) for id, p in reversed(choice.top.items())}


def _call(index: int, call: Call, streamed: bool) -> Json:
    """In a stream, only a call's first piece has its name."""
    function = {"arguments": call.arguments} | ({"name": call.name} if call.name else {})
    opening = {"id": call.id, "type": "function"} if call.name else {}
    return ({"index": index} if streamed else {}) | opening | {"function": function}


def _event(payload: Json) -> str:
    return f"data: {json.dumps(payload)}\n\n"
