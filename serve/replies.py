"""The bodies of OpenAI's responses, whole and streamed."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from llm.engine.request import Choice, Request
from llm.tokenizer import Tokenizer
from serve.protocol import ApiError, Body, ChatBody, CompletionBody
from serve.reading import Call, Delta

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Reply(ABC):
    PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(
        self, body: Body, name: str, version: str, tokenizer: Tokenizer, requests: list[Request]
    ) -> None:
        self._body, self._tokenizer, self.requests = body, tokenizer, requests
        self._offsets = [0] * len(requests)  # Of each choice's next token, in its text.
        self._head = {
            "id": f"{self.PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
            "system_fingerprint": version,
        }
        self._started: set[int] = set()
        self.complete = False
        self.failure: ApiError | None = None

    async def whole(self, updates: AsyncIterator[list[Delta]]) -> Json:
        deltas = [Delta(index) for index in range(len(self.requests))]
        async for update in updates:
            for delta in update:
                deltas[delta.index].extend(delta)
        self.complete = True
        choices = [self._choice(delta, streamed=False) for delta in deltas]
        return self._head | {"object": self.OBJECT, "choices": choices, "usage": self.usage()}

    async def events(self, updates: AsyncIterator[list[Delta]]) -> AsyncIterator[str]:
        head, options = self._head | {"object": self.CHUNK_OBJECT}, self._body.stream_options
        try:
            async for update in updates:
                choices = (self._choice(delta, streamed=True) for delta in update)
                yield "".join(_event(head | {"choices": [choice]}) for choice in choices)
        except ApiError as error:
            self.failure = error
            yield _event(error.body)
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
        firsts = self.requests[:: self._body.n or 1]
        prompt = sum(len(request.prompt) for request in firsts)
        written = sum(len(request.chosen) for request in self.requests)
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
        request, echoes = self.requests[delta.index], first and self._body.echo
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
