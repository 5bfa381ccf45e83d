"""How a model spells its reasoning and its tool calls, as learned from its own chat template."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llm.chat import Renderer
from llm.engine.guide import json_rule
from llm.errors import UserError
from llm.tokenizer import Tokenizer
from serve.protocol import Function

THINK, END_THINK = "<think>", "</think>"
LLAMA_CALL = "<|python_tag|>"  # Llama 3 may write it before a call, though its template does not.
PROBED_CALL = re.compile(r'\{"name": "probe", "(arguments|parameters)": \{"x": 1\}[^{}]*\}')


@dataclass(frozen=True)
class CallSyntax:
    """A call is a JSON object with a name and arguments. Templates differ in what surrounds it."""

    key: str  # Of the arguments.
    opening: str
    between: str | None  # None, if a turn can make only one call.
    closing: str


@dataclass(frozen=True)
class Syntax:
    tokenizer: Tokenizer
    calls: CallSyntax | None = None
    call_ids: frozenset[int] = frozenset()  # Added tokens that come before a call.
    closing_ids: frozenset[int] = frozenset()
    think_ids: tuple[int, int] | None = None

    @staticmethod
    def of(renderer: Renderer) -> Syntax:
        tokenizer, calls = renderer.tokenizer, _probe(renderer, 2) or _probe(renderer, 1)

        def ids(text: str) -> list[int]:
            return [tokenizer.added[token]["id"] for token in tokenizer.spellings.findall(text)]

        think = ids(THINK + END_THINK)
        return Syntax(
            tokenizer,
            calls,
            frozenset(ids(calls.opening or LLAMA_CALL) if calls else []),
            frozenset(ids(calls.closing) if calls else []),
            (think[0], think[1]) if len(think) == 2 else None,
        )

    def is_thinking(self, prompt: Sequence[int]) -> bool:
        """Some templates open the reasoning themselves."""
        start, end = self.think_ids or (None, None)
        return start in prompt[-3:] and end not in prompt[-3:]

    def grammar(
        self,
        prompt: Sequence[int],
        schema: dict[str, Any] | None,
        functions: Sequence[Function] = (),
        must_call: bool = False,
        many: bool = True,
    ) -> str:
        """In Lark: any reasoning, and then calls or an answer that fits the `schema`, if any."""
        rules, choices = [r"TEXT: /(.|\n)+/", r"WORDS: /\s*[^\s{](.|\n)*/", r"GAP: /\n{1,2}/"], []
        if functions and self.calls:
            rules.append(f"call: {' | '.join(map(self._call, functions))}")
            between = self.calls.between if many else None
            more = "" if between is None else f"({self._literal(between)} call)*"
            opening, closing = map(self._literal, (self.calls.opening, self.calls.closing))
            chatter = "TEXT?" if self.calls.opening and not must_call and schema is None else ""
            choices.append(f"{chatter} {opening} call {more} {closing}")
        if schema is not None and not must_call:
            choices.append(json_rule(schema))
        elif not must_call:
            choices.append("TEXT" if self.calls and self.calls.opening else "WORDS")
        thought = ""
        if self.think_ids:
            start, end = self.think_ids
            thought = f"TEXT? <[{end}]> GAP?"
            thought = thought if self.is_thinking(prompt) else f"(<[{start}]> {thought})?"
        return "\n".join([f"start: {thought} ({' | '.join(choices)})", *rules])

    def _call(self, function: Function) -> str:
        assert self.calls
        head = f'{{"name": {json.dumps(function.name)}, "{self.calls.key}": '
        schema = function.parameters or {"additionalProperties": False}
        return f'{json.dumps(head)} {json_rule({"type": "object"} | schema)} "}}"'

    def _literal(self, text: str) -> str:
        added, parts = self.tokenizer.added, re.split(f"({self.tokenizer.spellings.pattern})", text)
        return " ".join(
            f"<[{added[p]['id']}]>" if p in added else json.dumps(p) for p in parts if p
        )


def _probe(renderer: Renderer, count: int) -> CallSyntax | None:
    call = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    try:
        message = {"role": "assistant", "content": "", "tool_calls": [call] * count}
        text = renderer.answer_text(message, {}).removesuffix(renderer.end_of_turn)
    except UserError:
        return None
    parts = PROBED_CALL.split(text.rpartition(END_THINK)[2].lstrip())
    if len(parts) != 2 * count + 1:
        return None
    marked = not parts[0] or renderer.tokenizer.spellings.match(parts[0])
    return (
        CallSyntax(parts[1], parts[0], parts[2] if count > 1 else None, parts[-1])
        if marked
        else None
    )
