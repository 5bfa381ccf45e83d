"""Reads a response, a token at a time, into its reasoning, its answer and its tool calls."""

import json
import re
import string
from collections.abc import Collection
from typing import Literal

from llm.engine.request import Request
from llm.engine.text import Transcript
from serve.deltas import Call, Delta
from serve.syntax import Syntax

CALL_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([\w.-]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
AROUND_CALLS = "[],;" + string.whitespace


class Reader:
    """Markers are known by their ids, so text that only spells one stays text."""

    def __init__(
        self, index: int, request: Request, stops: list[str], syntax: Syntax, tools: Collection[str]
    ) -> None:
        self._request, self._syntax, self._tools = request, syntax, tools
        self._transcript = Transcript(syntax.tokenizer, request, stops)
        self._delta, self._calls = Delta(index), _CallReader(tools)
        self._part: Literal["start", "reasoning", "text", "calls"] = "start"
        self._gap = ""  # Whitespace that is dropped if a marker comes next.
        self._trimming = syntax.is_thinking(request.prompt)  # Drop the whitespace after a marker.
        if self._trimming:
            self._part = "reasoning"

    @property
    def finished(self) -> bool:
        return self._delta.finish is not None

    def read(self) -> None:
        """Take in the request's newest token."""
        request, transcript = self._request, self._transcript
        for choice in request.chosen[-1:]:
            self._delta.choices.append(choice)
            if not self._mark(choice.id):
                self._add(transcript.push(choice.id))
        if request.finish:
            self._add(transcript.flush())
        if finish := "stop" if transcript.stopped else request.finish:
            self._delta.text += self._calls.unread + self._gap * (self._part != "reasoning")
            called = finish == "stop" and self._calls.count and not self._calls.is_open
            self._delta.finish = "tool_calls" if called else finish

    def take(self) -> Delta:
        delta, self._delta = self._delta, Delta(self._delta.index)
        return delta

    def _mark(self, id: int) -> bool:
        syntax, part = self._syntax, self._part
        if part == "start" and syntax.think_ids and id == syntax.think_ids[0]:
            following = "reasoning"
        elif part == "reasoning" and syntax.think_ids and id == syntax.think_ids[1]:
            following = "start"
        elif self._tools and part != "reasoning" and id in syntax.call_ids:
            following = "calls"
        else:
            return part == "calls" and id in syntax.closing_ids and not self._calls.is_open
        if self._calls.is_open:
            return False
        self._add(self._transcript.flush())
        self._part, self._gap, self._trimming = following, "", True  # type: ignore[assignment]
        return True

    def _add(self, text: str) -> None:
        text = text.lstrip() if self._trimming else text
        self._trimming &= not text
        if self._part == "start" and text.strip():
            bare = self._tools and self._syntax.calls and not self._syntax.calls.opening
            self._part = "calls" if bare and text.lstrip()[0] == "{" else "text"
        if self._part == "calls":
            text = self._calls.read(text, self._delta.calls)
            self._part = "text" if text else "calls"
        if self._tools or (self._syntax.think_ids and self._part != "text"):
            text, self._gap = self._gap + text, ""
            text, self._gap = text.rstrip(), text[len(text.rstrip()) :]
        elif self._gap:
            text, self._gap = self._gap + text, ""
        if self._part == "reasoning":
            self._delta.reasoning += text
        else:
            self._delta.text += text


class _CallReader:
    """Follows JSON objects a character at a time, so how the text is cut cannot matter."""

    def __init__(self, tools: Collection[str]) -> None:
        self._tools, self.count = tools, 0
        self.unread = ""  # The open object, while it is not known to be a call.
        self._depth, self._in_string, self._escaped = 0, False, False
        self._known = self._in_arguments = False

    @property
    def is_open(self) -> bool:
        return self._depth > 0

    def read(self, text: str, calls: dict[int, Call]) -> str:
        """Add to `calls`. If the text turns out to be no call, it is given back."""
        for at, character in enumerate(text):
            if not self._depth and character != "{":
                if character not in AROUND_CALLS:
                    return text[at:]
                continue
            self._follow(character)
            if self._in_arguments:
                calls.setdefault(self.count - 1, Call()).arguments += character
                self._in_arguments = self._depth > 1
            elif not self._known:
                self.unread += character
                head = character == "{" and self._depth == 2 and CALL_HEAD.fullmatch(self.unread)
                if head and self._begin(calls, head[1], "{"):
                    self._known = self._in_arguments = True
                elif not self._depth and not self._begin(calls, *_unusual_call(self.unread)):
                    unread, self.unread = self.unread, ""
                    return unread + text[at + 1 :]
            self._known &= self._depth > 0
        return ""

    def _begin(self, calls: dict[int, Call], name: str, arguments: str) -> bool:
        if name in self._tools:
            calls[self.count], self.unread = Call(name, arguments), ""
            self.count += 1
        return name in self._tools

    def _follow(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        else:
            self._depth += (character in "{[") - (character in "}]")


def _unusual_call(text: str) -> tuple[str, str]:
    """The name and arguments of a whole call with its keys in another order, or with fewer."""
    try:
        call = json.loads(text)
    except ValueError, RecursionError:
        return "", ""
    arguments = call.get("arguments") or call.get("parameters") or {}
    return str(call.get("name")), arguments if isinstance(arguments, str) else json.dumps(arguments)
