"""A record as the example that SFT, a reward model, DPO or RL learns from."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from llm.chat import Renderer, Supervised
from llm.data.layouts import (
    Fields,
    conversation_of,
    prompt_of,
    ranking_of,
)
from llm.data.sequences import Example, Sequence
from llm.errors import require
from llm.messages import Conversation
from llm.tokenizer import Tokenizer


class Dropped(Exception):
    """The record is valid, but nothing can be learned from it, or only from the `rest`."""

    def __init__(self, reason: str, rest: Any = None) -> None:
        super().__init__(reason)
        self.rest = rest


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    conversation: Conversation
    columns: dict[str, Any]

    @property
    def text(self) -> str:
        return str(self.conversation.messages[-1]["content"])


class Encoder:
    """Turns records into ids. Without a chat template, a prompt and its answer are plain text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        limit: int,
        today: datetime | None = None,
        system: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self._tokenizer, self._limit, self._system, self._options = (
            tokenizer,
            limit,
            system,
            options,
        )
        self._renderer = None if tokenizer.chat_template is None else Renderer(tokenizer, today)

    def conversation(self, fields: Fields) -> Example:
        """If it is too long, its first turns are kept, as far as they fit whole."""
        assert self._renderer, "SFT gives its model a template"
        talk, first = conversation_of(fields)
        settled = self._settle(talk)
        turns = self._renderer.supervise(
            settled, first + len(settled.messages) - len(talk.messages)
        )
        if not turns:
            raise Dropped("no assistant turn")
        kept = []
        for turn in turns:
            ends = np.flatnonzero(np.diff(turn.weights, append=0) < 0) + 1
            if end := ends[ends <= self._limit].max(initial=0):
                kept.append(Sequence.predicting(turn.ids[:end], turn.weights[:end]))
        if kept and max(len(turn.ids) for turn in turns) > self._limit:
            raise Dropped(f"the turns past {self._limit} tokens", rest=tuple(kept))
        self._fit(max(len(turn.ids) for turn in turns))
        return tuple(kept)

    def ranking(self, fields: Fields) -> Example:
        """For a reward model, which judges each response at its end."""
        return self._rank(fields, lambda side: Sequence.scored(side.ids))

    def preference(self, fields: Fields) -> Example:
        """For DPO, which weighs each response's tokens."""
        return self._rank(fields, lambda side: Sequence.predicting(side.ids, side.weights))

    def prompt(self, fields: Fields) -> Prompt:
        conversation = self._settle(prompt_of(fields))
        ids = self._prompt_ids(conversation)
        self._fit(len(ids))
        return Prompt(ids, conversation, fields)

    def whole(self, conversation: Conversation, turns: int = 1) -> Supervised:
        """A conversation as the model sees it once it has answered, in its last `turns`."""
        if self._renderer:
            answered = conversation.before(-1).then({**conversation.messages[-1], "weight": 1})
            return self._renderer.supervise(answered, len(answered.messages) - turns)[-1]
        prompt = self._prompt_ids(conversation.before(-1))
        response = [
            *self._tokenizer.encode(conversation.messages[-1]["content"]),
            self._tokenizer.eos_id,
        ]
        return Supervised(prompt + response, [0.0] * len(prompt) + [1.0] * len(response))

    def _rank(self, fields: Fields, sequence: Callable[[Supervised], Sequence]) -> Example:
        """A response that comes twice is computed once, at the mean of its ranks."""
        ranking, distinct = (
            ranking_of(fields),
            dict[tuple[int, ...], tuple[Supervised, list[float]]](),
        )
        for talk, rank in zip(ranking.conversations, ranking.ranks, strict=True):
            side = self.whole(self._settle(talk), len(talk.messages) - ranking.shared)
            distinct.setdefault(tuple(side.ids), (side, []))[1].append(rank)
        self._fit(max(map(len, distinct)))
        if len(distinct) == 1:
            raise Dropped("the responses are the same")
        if len({np.mean(ranks) for _, ranks in distinct.values()}) == 1:
            raise Dropped("the responses are tied")
        return tuple(
            sequence(side).noting(rank=np.mean(ranks), length=len(side.ids))
            for side, ranks in distinct.values()
        )

    def _settle(self, talk: Conversation) -> Conversation:
        """Add the developer message and the template's variables, where a record has none."""
        lacks = self._system and talk.messages[0]["role"] != "system"
        messages = [{"role": "system", "content": self._system}] * bool(lacks) + talk.messages
        return Conversation(messages, talk.tools, (self._options or {}) | talk.options)

    def _prompt_ids(self, conversation: Conversation) -> list[int]:
        if self._renderer:
            return self._renderer.prompt(conversation)
        require(
            len(conversation.messages) == 1 and not conversation.tools,
            "a prompt with several messages or with tools needs a model that has a chat "
            "template: give it one with --chat-template",
        )
        return self._tokenizer.encode_prompt(conversation.messages[0]["content"])

    def _fit(self, length: int) -> None:
        if length > self._limit:
            raise Dropped(f"longer than {self._limit} tokens")
