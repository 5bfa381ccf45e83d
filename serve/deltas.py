"""An answer, and the pieces in which it arrives."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from llm.engine.request import Choice


@dataclass
class Call:
    name: str = ""
    arguments: str = ""
    # Mistral's template takes no other form of id.
    id: str = field(default_factory=lambda: secrets.token_hex(5)[:9])


@dataclass
class Delta:
    """What one of a call's choices has gained."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: dict[int, Call] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)
    finish: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)  # The assistant's fields. They add up.

    def extend(self, later: Delta) -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        for index, call in later.calls.items():
            if self.calls.setdefault(index, call) is not call:
                self.calls[index].arguments += call.arguments
        self.choices += later.choices
        self.finish = later.finish
        for name, value in later.extras.items():
            self.extras[name] = self.extras[name] + value if name in self.extras else value


Updates = AsyncIterator[list[Delta]]


async def gathered(updates: Updates) -> list[Delta]:
    """Each choice, whole."""
    whole: dict[int, Delta] = {}
    async for update in updates:
        for delta in update:
            whole.setdefault(delta.index, Delta(delta.index)).extend(delta)
    return [whole[index] for index in sorted(whole)]
