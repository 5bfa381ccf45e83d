"""The layouts in which people keep conversations, preferences and prompts."""

import contextlib
import json
import math
import os
import re
from dataclasses import dataclass
from typing import Any

from llm.data.readers import text_field
from llm.errors import UserError, require
from llm.messages import Conversation, Message

Fields = dict[str, Any]
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
PROMPT_FIELDS = ("messages", "conversations", "prompt", "instruction", "question")
ANSWER_FIELDS = ("completion", "output", "response", "answer")
# A CSV cell holds these as JSON.
STRUCTURED = (
    "messages",
    "conversations",
    "tools",
    "responses",
    "ranks",
    "scores",
    "chat_template_kwargs",
)
KNOWN_FIELDS = {*PROMPT_FIELDS, *ANSWER_FIELDS, *STRUCTURED}
KNOWN_FIELDS |= {"chosen", "rejected", "input", "context", "system", "system_prompt"}
SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # As in Anthropic's transcripts.


@dataclass(frozen=True)
class Ranking:
    """Conversations that share their first `shared` messages. A lower rank is better."""

    conversations: list[Conversation]
    ranks: list[float]
    shared: int


def standardise(fields: Fields, columns: dict[str, str]) -> Fields:
    """Give the fields that `columns` names the names that we know, in place of any rivals."""
    for theirs in columns.values():
        require(
            theirs in fields, f"no field {theirs!r} for --columns; the fields are {list(fields)}"
        )
    rivals = [n for kind in (PROMPT_FIELDS, ANSWER_FIELDS) if columns.keys() & kind for n in kind]
    kept = {
        k: v
        for k, v in fields.items()
        if k not in rivals and k not in KNOWN_FIELDS & {*columns.values()}
    }
    fields = kept | {ours: fields[theirs] for ours, theirs in columns.items()}
    for name in KNOWN_FIELDS:
        if not isinstance(value := fields.get(name), str):
            continue
        if name in STRUCTURED and value.lstrip()[:1] in "[{":
            try:
                fields[name] = json.loads(value.strip() or "null")
            except ValueError as error:
                raise UserError(f"field {name!r} is not valid JSON: {error}") from None
        elif value.startswith("[{"):  # Messages, or else text that only starts like them.
            with contextlib.suppress(ValueError, AttributeError):
                turns = json.loads(value)
                kinds = [{"role", "content"}, {"from", "value"}]
                if all(any(turn.keys() >= kind for kind in kinds) for turn in turns):
                    fields[name] = turns
    return fields


def is_preference(fields: Fields) -> bool:
    return fields.get("chosen") is not None or fields.get("responses") is not None


def conversation_of(fields: Fields) -> tuple[Conversation, int]:
    """The whole conversation, and the index from which its assistant turns are learned."""
    answer = next((name for name in ANSWER_FIELDS if fields.get(name) not in (None, "")), None)
    if answer is None and is_preference(fields):
        ranking = ranking_of(fields)
        return ranking.conversations[ranking.ranks.index(min(ranking.ranks))], ranking.shared
    context = _context(fields)
    if fields.get("messages") or fields.get("conversations"):
        if answer is None or context[-1].get("role") == "assistant":
            return _parse(context, fields), 0
    elif answer is None and fields.keys() & ANSWER_FIELDS:  # A row that nobody has answered.
        return _parse(context, fields), len(context)
    elif answer is None:
        raise UserError(f"no answer: expected one of {list(ANSWER_FIELDS)}, found {list(fields)}")
    return _parse(context + _turns(fields, answer, "assistant"), fields), len(context)


def ranking_of(fields: Fields) -> Ranking:
    responses, ranks = _responses(fields)
    if not any(fields.get(name) for name in PROMPT_FIELDS):
        responses = _split_transcripts(responses)
    sides = [_turns(responses, name, "assistant") for name in responses]
    # A side that holds a question is a whole transcript, whatever else the record has.
    whole = all(any(turn.get("role") == "user" for turn in side) for side in sides)
    has_system = sides[0][0].get("role") in ("system", "developer") if whole else False
    context = [] if has_system else _system(fields) if whole else _context(fields)
    talks = [_parse(context + side, fields) for side in sides]
    shared = 0
    for messages in zip(*(talk.messages[:-1] for talk in talks), strict=False):
        if any(message != messages[0] for message in messages):
            break
        shared += 1
    for talk in talks:
        require(talk.messages[-1]["role"] == "assistant", "a response must end with the assistant")
    require(shared, "the responses do not start with the same prompt")
    return Ranking(talks, ranks, shared)


def prompt_of(fields: Fields) -> Conversation:
    """What the model is to answer. A last turn by the assistant is left out."""
    if is_preference(fields) and not any(fields.get(name) for name in PROMPT_FIELDS):
        ranking = ranking_of(fields)
        return ranking.conversations[0].before(ranking.shared)
    conversation = _parse(_context(fields), fields)
    while len(conversation.messages) > 1 and conversation.messages[-1]["role"] == "assistant":
        conversation = conversation.before(-1)
    return conversation


def _parse(messages: list[Message], fields: Fields) -> Conversation:
    return Conversation.parse(messages, fields.get("tools"), fields.get("chat_template_kwargs"))


def _responses(fields: Fields) -> tuple[Fields, list[float]]:
    """Each response by a name for messages, and its rank."""
    if (listed := fields.get("responses")) is None:
        require(
            "chosen" in fields and "rejected" in fields,
            f"a preference needs 'chosen' and 'rejected', or 'responses'; found {list(fields)}",
        )
        return {name: fields[name] for name in ("chosen", "rejected")}, [0, 1]
    require(isinstance(listed, list) and listed[1:], "'responses' must be a list of two or more")
    name = next((name for name in ("ranks", "scores") if fields.get(name) is not None), None)
    require(name, "'responses' needs 'ranks', of which lower is better, or 'scores'")
    marks = fields[str(name)]
    require(
        isinstance(marks, list)
        and len(marks) == len(listed)
        and all(type(mark) in (int, float) and math.isfinite(mark) for mark in marks),
        f"{name!r} must have a number for each response",
    )
    order = sorted(set(marks), reverse=name == "scores")
    named = {f"responses[{index}]": response for index, response in enumerate(listed)}
    return named, [order.index(mark) for mark in marks]


def _split_transcripts(responses: Fields) -> Fields:
    """Strings that each hold the prompt too: by their speakers, or else at their shared start."""
    texts = list(responses.values())
    if not all(isinstance(text, str) for text in texts):
        return responses
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    if not SPEAKER.match(shared):
        prompt = "".join(f"{shared}.".rsplit(None, 1)[:-1])  # Cut between words.
        require(prompt, f"no prompt: expected one of {list(PROMPT_FIELDS)}, or a shared start")
        context = [{"role": "user", "content": prompt}]
    else:  # What a response itself holds of such labels is part of it.
        turns = list(SPEAKER.finditer(shared))
        answering = [turn for turn in turns if turn[1] == "Assistant"]
        require(answering, "the responses do not start with the same prompt")
        prompt, parts = (
            shared[: answering[-1].end()],
            SPEAKER.split(shared[: answering[-1].start()]),
        )
        pairs = zip(parts[1::2], parts[2::2], strict=True)
        context = [
            {"role": SHAREGPT_ROLES.get(who.lower(), "assistant"), "content": said}
            for who, said in pairs
        ]
    return {
        name: [*context, {"role": "assistant", "content": text[len(prompt) :]}]
        for name, text in responses.items()
    }


def _context(fields: Fields) -> list[Message]:
    name = next((name for name in PROMPT_FIELDS if fields.get(name) is not None), None)
    if name is None:
        raise UserError(f"no prompt: expected one of {list(PROMPT_FIELDS)}, found {list(fields)}")
    turns = _turns(fields, name, "user")
    if isinstance(fields[name], str):  # Alpaca calls the rest "input", and Dolly "context".
        more = [text_field(fields, key) for key in ("input", "context") if fields.get(key)]
        turns = [{"role": "user", "content": "\n\n".join([fields[name], *more])}]
    return _system(fields) + turns


def _system(fields: Fields) -> list[Message]:
    names = [name for name in ("system", "system_prompt") if fields.get(name)]
    return [{"role": "system", "content": text_field(fields, name)} for name in names[:1]]


def _turns(fields: Fields, name: str, role: str) -> list[Message]:
    """A field's messages. A string is one message from `role`."""
    value = fields[name]
    if not isinstance(value, list | dict):
        require(name not in ("messages", "conversations"), f"{name!r} must be a list of messages")
        return [{"role": role, "content": text_field(fields, name)}]
    turns = value if isinstance(value, list) else [value]
    require(all(isinstance(turn, dict) for turn in turns), f"{name!r} must hold messages")
    return [_from_sharegpt(turn) if "from" in turn else turn for turn in turns]


def _from_sharegpt(turn: Fields) -> Message:
    role = SHAREGPT_ROLES.get(str(turn["from"]), turn["from"])
    return turn | {"role": role, "content": turn.get("value")}
