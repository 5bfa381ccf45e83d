"""The layouts in which people keep conversations, preferences and prompts."""

from dataclasses import dataclass
from typing import Any

from llm.data.readers import text_field
from llm.errors import UserError, require
from llm.messages import Conversation, Message

Fields = dict[str, Any]
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
PROMPT_FIELDS = ("messages", "conversations", "prompt", "instruction", "question")
ANSWER_FIELDS = ("completion", "output", "response", "answer")


@dataclass(frozen=True)
class Ranking:
    """Conversations that share their first `shared` messages. A lower rank is better."""

    conversations: list[Conversation]
    ranks: list[float]
    shared: int


def conversation_of(fields: Fields) -> tuple[Conversation, int]:
    """The whole conversation, and the index from which its assistant turns are learned."""
    context = _context(fields)
    answer = next((name for name in ANSWER_FIELDS if fields.get(name) is not None), None)
    if fields.get("messages") or fields.get("conversations"):
        return Conversation.parse(context, fields.get("tools")), 0
    if answer is None:
        raise UserError(f"no answer: expected one of {list(ANSWER_FIELDS)}, found {list(fields)}")
    turns = _turns(fields, answer, "assistant")
    return Conversation.parse(context + turns, fields.get("tools")), len(context)


def ranking_of(fields: Fields) -> Ranking:
    require(
        "chosen" in fields and "rejected" in fields,
        f"a preference needs 'chosen' and 'rejected'; the fields are {list(fields)}",
    )
    sides = [_turns(fields, name, "assistant") for name in ("chosen", "rejected")]
    # A side that holds a question is a whole transcript, whatever else the record has.
    whole = all(any(turn.get("role") == "user" for turn in side) for side in sides)
    context = [] if whole else _context(fields)
    chosen, rejected = (Conversation.parse(context + side, fields.get("tools")) for side in sides)
    shared = 0
    for first, second in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
        if first != second:
            break
        shared += 1
    for side in (chosen, rejected):
        require(side.messages[-1]["role"] == "assistant", "a response must end with the assistant")
    require(shared, "'chosen' and 'rejected' do not start with the same prompt")
    return Ranking([chosen, rejected], [0, 1], shared)


def prompt_of(fields: Fields) -> Conversation:
    """What the model is to answer. A last turn by the assistant is left out."""
    if "chosen" in fields and not any(name in fields for name in PROMPT_FIELDS):
        ranking = ranking_of(fields)
        return ranking.conversations[0].before(ranking.shared)
    conversation = Conversation.parse(_context(fields), fields.get("tools"))
    while len(conversation.messages) > 1 and conversation.messages[-1]["role"] == "assistant":
        conversation = conversation.before(-1)
    return conversation


def _context(fields: Fields) -> list[Message]:
    name = next((name for name in PROMPT_FIELDS if fields.get(name) is not None), None)
    if name is None:
        raise UserError(f"no prompt: expected one of {list(PROMPT_FIELDS)}, found {list(fields)}")
    turns = _turns(fields, name, "user")
    if isinstance(fields[name], str):  # Alpaca calls the rest "input", and Dolly "context".
        more = [text_field(fields, key) for key in ("input", "context") if fields.get(key)]
        turns = [{"role": "user", "content": "\n\n".join([fields[name], *more])}]
    if system := next((key for key in ("system", "system_prompt") if fields.get(key)), None):
        turns = [{"role": "system", "content": text_field(fields, system)}, *turns]
    return turns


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
