"""One version of a model: from a request's body to the engine's requests."""

import bisect
import random
from collections.abc import Collection
from typing import Any

from llm.chat import Renderer
from llm.engine.engine import Engine
from llm.engine.guide import Grammars
from llm.engine.request import Choice, Finish, Request, Sampling
from llm.engine.text import default_sampling
from llm.errors import UserError, require
from llm.messages import Conversation
from serve.deltas import Delta
from serve.metrics import Meter
from serve.protocol import MOST_CHOICES, MOST_ECHOED_LOGPROBS, Body, ChatBody, CompletionBody, Tool
from serve.reading import Reader
from serve.settings import Version
from serve.syntax import Syntax
from serve.worker import Order

ANSWER_TOKENS = 1024  # Truncation leaves room for so many, or for a quarter of the context.


class Served:
    def __init__(self, version: Version, engine: Engine, meter: Meter) -> None:
        self.version, self.engine, self._meter = version, engine, meter
        self._tokenizer = tokenizer = engine.model.tokenizer
        self._renderer = None if tokenizer.chat_template is None else Renderer(tokenizer)
        self._plain = Syntax(tokenizer)
        self._syntax = Syntax.of(self._renderer) if self._renderer else self._plain
        self._defaults = default_sampling(engine.model)
        self._grammars = Grammars(tokenizer, engine.model.stop_ids)
        self._most_characters = engine.context * tokenizer.longest_token

    def prepare(self, body: Body) -> Order:
        if isinstance(body, ChatBody):
            return self._chat(body)
        assert isinstance(body, CompletionBody)
        return self._complete(body)

    def describe(self) -> dict[str, Any]:
        pool = self.engine.pool
        sampling = {name: value for name, value in self._defaults.items() if name != "stop_ids"}
        return {"blocks": pool.total, "used_blocks": pool.total - pool.free, "sampling": sampling}

    def conversation(self, body: ChatBody) -> Conversation:
        tools = body.tools if body.callable else None
        return Conversation.parse(body.messages, tools, body.chat_template_kwargs)

    def render(self, body: ChatBody) -> list[int]:
        if self._renderer is None:
            raise UserError(f"{self.version.name} has no chat template: use /v1/completions")
        require(
            self._syntax.calls or not body.callable,
            f"the chat template of {self.version.name} has no tool calls in a syntax that we read",
        )
        conversation = self.conversation(body)
        self.refuse_long(conversation.characters)
        return self._renderer.prompt(conversation)

    def shorten(self, body: ChatBody) -> tuple[ChatBody, int]:
        """Under `truncation`, without as many old turns as must go. Also counts their messages."""
        if body.truncation != "auto":
            return body, 0
        messages, context = self.conversation(body).messages, self.engine.context
        room = context - (body.most_tokens or min(context // 4, ANSWER_TOKENS))
        starts = [0] + [i for i, message in enumerate(messages) if message["role"] == "user"]

        def starting_at(start: int) -> ChatBody:
            kept = [m for i, m in enumerate(messages) if i >= start or m["role"] == "system"]
            return body.but(messages=kept)

        def fits(start: int) -> bool:
            shorter = starting_at(start)
            may_fit = self.conversation(shorter).characters <= self._most_characters
            return may_fit and len(self.render(shorter)) <= room

        first = 0 if fits(0) else bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)
        shorter = starting_at(starts[first])
        return shorter, len(messages) - len(shorter.messages)

    def reread(self, prompt: list[int], choices: list[Choice], finish: Finish | None) -> Delta:
        """As one answer, tokens that were drawn over several requests."""
        request = Request(prompt, Sampling(stop_ids=self._defaults["stop_ids"]))
        reader = Reader(0, request, [], self._syntax, ())
        for choice in choices:
            request.chosen.append(choice)
            request.finish = finish if len(request.chosen) == len(choices) else None
            reader.read()
        return reader.take()

    def _chat(self, body: ChatBody) -> Order:
        functions, schema = body.callable, body.answer_schema
        prompt, grammar = self.render(body), None
        many = body.parallel_tool_calls is not False and not isinstance(body.tool_choice, Tool)
        strict = any(function.strict or not many for function in functions)
        if body.must_call or strict or schema is not None:
            grammar = self._syntax.grammar(prompt, schema, functions, body.must_call, many)
        names = {function.name for function in functions}
        return self._order(body, [prompt], grammar, self._syntax, names)

    def _complete(self, body: CompletionBody) -> Order:
        require(
            len(body.prompts) * (body.n or 1) <= MOST_CHOICES,
            f"a request has at most {MOST_CHOICES} choices, over all its prompts",
        )
        self.refuse_long(max(map(len, body.prompts)))
        encode, schema = self._tokenizer.encode_prompt, body.answer_schema
        prompts = [encode(prompt) if isinstance(prompt, str) else prompt for prompt in body.prompts]
        if body.echo and body.logprobs is not None:
            echoed = sum(map(len, prompts)) * (body.n or 1) * (body.logprobs + 1)
            limit = f"echo gives at most {MOST_ECHOED_LOGPROBS:,} log-probabilities a request"
            require(echoed <= MOST_ECHOED_LOGPROBS, limit)
        grammar = None if schema is None else self._plain.grammar([], schema)
        return self._order(body, prompts, grammar, self._plain, ())

    def _order(
        self,
        body: Body,
        prompts: list[list[int]],
        grammar: str | None,
        syntax: Syntax,
        tools: Collection[str],
    ) -> Order:
        settings = [body.sampling(self._defaults, choice) for choice in range(body.n or 1)]
        requests = [Request(prompt, sampling) for prompt in prompts for sampling in settings]
        for request in requests:
            self.engine.check(request)
        if grammar:
            require(not body.ignore_eos, "ignore_eos cannot go with a schema or a forced call")
            guides = self._grammars.guides(grammar, len(requests))
            for request, guide in zip(requests, guides, strict=True):
                request.guide = guide
        readers = {r: Reader(i, r, body.stops, syntax, tools) for i, r in enumerate(requests)}
        return Order(self.engine, self._meter, readers, len(settings))

    def refuse_long(self, characters: int) -> None:
        """Without the seconds that tokenizing it would take."""
        require(
            characters <= self._most_characters,
            f"{characters:,} characters exceed the context of {self.engine.context} tokens",
        )


def choose(versions: list[Served], key: str) -> Served:
    """A weighted split that gives the same key the same version, on every replica."""
    return random.Random(key).choices(versions, [each.version.weight for each in versions])[0]
