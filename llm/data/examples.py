"""Users' records as the examples that SFT, reward and RL learn from."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

from llm.chat import Renderer
from llm.console import say
from llm.data.layouts import Fields, conversation_of, prompt_of, ranking_of
from llm.data.readers import read_records
from llm.data.sequences import Example, Sequence
from llm.data.split import lot
from llm.errors import require
from llm.messages import Conversation
from llm.storage import Location
from llm.tokenizer import Tokenizer

T = TypeVar("T")
HELD_OUT_SHARE, HELD_OUT_MOST = 0.05, 1000


class Dropped(Exception):
    """The record is valid, but nothing can be learned from it. The message is the reason."""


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

    def __init__(self, tokenizer: Tokenizer, limit: int, today: datetime | None = None) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self._renderer = None if tokenizer.chat_template is None else Renderer(tokenizer, today)

    def conversation(self, fields: Fields) -> Example:
        assert self._renderer, "SFT gives its model a template"
        turns = self._renderer.supervise(*conversation_of(fields))
        if not turns:
            raise Dropped("no assistant turn")
        self._fit(max(len(turn.ids) for turn in turns))
        return tuple(Sequence.predicting(turn.ids, turn.weights) for turn in turns)

    def ranking(self, fields: Fields) -> Example:
        ranking = ranking_of(fields)
        sides = [self.whole(conversation) for conversation in ranking.conversations]
        self._fit(max(map(len, sides)))
        if all(side == sides[0] for side in sides):
            raise Dropped("the responses are the same")
        return tuple(
            Sequence.scored(ids).noting(rank=rank, length=len(ids))
            for ids, rank in zip(sides, ranking.ranks, strict=True)
        )

    def prompt(self, fields: Fields) -> Prompt:
        conversation = prompt_of(fields)
        ids = self._prompt_ids(conversation)
        self._fit(len(ids))
        return Prompt(ids, conversation, fields)

    def whole(self, conversation: Conversation) -> list[int]:
        """The ids of a conversation, as the model would see them once it has answered."""
        if self._renderer:
            answer = {**conversation.messages[-1], "weight": 1}
            answered = Conversation([*conversation.messages[:-1], answer], conversation.tools)
            return self._renderer.supervise(answered, len(answered.messages) - 1)[0].ids
        response = self._tokenizer.encode(conversation.messages[-1]["content"])
        return [*self._prompt_ids(conversation.before(-1)), *response, self._tokenizer.eos_id]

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


@dataclass(frozen=True)
class Dataset(Generic[T]):
    train: list[T]
    held_out: list[T]
    dropped: dict[str, int]


def load_dataset(
    files: dict[Location, int], eval_files: dict[Location, int], encode: Callable[[Fields], T]
) -> Dataset[T]:
    """Without `eval_files`, some prompts are held out, with all the records that share them."""
    dropped: Counter[str] = Counter()
    drawn = encode_records(files, encode, dropped)
    if eval_files:
        held_out = [example for _, example in encode_records(eval_files, encode, dropped)]
        return Dataset([example for _, example in drawn], held_out, dict(dropped))
    lots = sorted({lot for lot, _ in drawn})
    first_kept = lots[min(round(len(lots) * HELD_OUT_SHARE), HELD_OUT_MOST)]
    train = [example for lot, example in drawn if lot >= first_kept]
    return Dataset(train, [example for lot, example in drawn if lot < first_kept], dict(dropped))


def encode_records(
    files: dict[Location, int], encode: Callable[[Fields], T], dropped: Counter[str]
) -> list[tuple[float, T]]:
    """Each kept record, after a lot that its opening question draws."""
    kept, drops = [], Counter[str]()
    for file in files:
        for record in read_records(file):
            with record.blamed() as fields:
                try:
                    kept.append((lot(_opening(fields)), encode(fields)))
                except Dropped as reason:
                    drops[str(reason)] += 1
    reasons = "".join(f"; dropped {count:,}: {reason}" for reason, count in drops.items())
    names = ", ".join(file.name for file in list(files)[:3]) + ", ..." * (len(files) > 3)
    require(kept, f"{names}: no record can be used{reasons}")
    say(f"{names}: {len(kept):,} records{reasons}")
    dropped.update(drops)
    return kept


def _opening(fields: Fields) -> str:
    messages = prompt_of(fields).messages
    return json.dumps(next((m["content"] for m in messages if m["role"] == "user"), ""))
