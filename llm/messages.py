"""OpenAI's messages and tools, checked and put in the form that chat templates expect."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from llm.errors import UserError, require

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")
PASSED_THROUGH = ("name", "tool_call_id", "reasoning_content", "weight")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # chat_template_kwargs

    @staticmethod
    def parse(messages: Any, tools: Any = None, options: Any = None) -> Conversation:
        require(isinstance(messages, list) and messages, "messages must be a list, and not empty")
        require(isinstance(tools, list | None), "tools must be a list")
        require(isinstance(options, dict | None), "chat_template_kwargs must be an object")
        for index, tool in enumerate(tools or []):
            _function(tool, f"tools[{index}]")
        parsed = [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]
        return Conversation(parsed, tools or [], options or {})

    @property
    def characters(self) -> int:
        return sum(len(message["content"]) for message in self.messages)

    def before(self, index: int) -> Conversation:
        return replace(self, messages=self.messages[:index])

    def then(self, message: Message) -> Conversation:
        return replace(self, messages=[*self.messages, message])


def _message(raw: Any, where: str) -> Message:
    require(isinstance(raw, dict), f"{where} must be an object with a role and content")
    role, calls = raw.get("role"), raw.get("tool_calls") or []
    require(role in ROLES, f"{where} has the role {role!r}; the roles are {', '.join(ROLES)}")
    require(isinstance(calls, list), f"{where}.tool_calls must be a list")
    require(not raw.get("function_call"), f"{where} has a function_call: write it as tool_calls")
    require(calls or raw.get("content") is not None, f"{where} has no content")
    message = {
        "role": "system" if role == "developer" else role,
        "content": _content(raw.get("content"), where),
    }
    if calls:
        message["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    return message | {key: raw[key] for key in PASSED_THROUGH if raw.get(key) is not None}


def _content(content: Any, where: str) -> str:
    if isinstance(content, str | None):
        return content or ""
    require(isinstance(content, list), f"{where}.content must be a string or a list of parts")
    for part in content:
        is_text = isinstance(part, dict) and isinstance(part.get("text"), str)
        require(is_text, f"{where}.content has a part that is not text")
    return "".join(part["text"] for part in content)


def _call(call: Any, where: str) -> dict[str, Any]:
    function = _function(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # Templates would encode a string a second time.
        try:
            arguments = json.loads(arguments)
        except ValueError:
            raise UserError(f"{where} has arguments that are not valid JSON") from None
    return {**call, "function": {**function, "arguments": arguments}}


def _function(holder: Any, where: str) -> dict[str, Any]:
    function = holder.get("function") if isinstance(holder, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{where} must have a function with a name")
    return function
