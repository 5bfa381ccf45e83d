"""Rewards that are code: the user's Python function, a service at a URL, or a built-in checker."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

import torch

from llm.errors import UserError, require
from llm.rl.episode import Episode, Judge
from llm.storage import Location
from llm.user_code import UserFunction
from llm.web import post_json

KEY_VARIABLE = "RAYGPT_REWARD_KEY"
RETRY_SECONDS = (0.5, 2, 8)
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def final_number(text: str) -> Decimal | None:
    """The first number after the last "####", as GSM8K writes answers, or else the last number."""
    _, marked, rest = text.rpartition("####")
    numbers = NUMBER.findall(rest)
    return Decimal(numbers[0 if marked else -1].replace(",", "")) if numbers else None


def wanted_number(answer: Any) -> Decimal:
    if (number := final_number(str(answer))) is None:
        raise UserError("--reward final-number needs a number in each record's 'answer'")
    return number


def same_final_number(prompts: list[str], responses: list[str], **columns: Any) -> list[float]:
    wanted = map(wanted_number, columns.get("answer", [None]))
    return [
        float(final_number(text) == number) for text, number in zip(responses, wanted, strict=True)
    ]


BUILT_IN = {"final-number": same_final_number}


@dataclass(frozen=True)
class CodeReward:
    """A built-in checker, by its name. The other kinds say how they are found."""

    name: str

    @property
    def fingerprint(self) -> str:
        return self.name

    @property
    def files_to_share(self) -> list[Location]:
        return []

    def find(self) -> Callable[..., Any]:
        return BUILT_IN[self.name]

    def blame(self, error: Exception) -> UserError:
        return UserError(f"{self.name}: {type(error).__name__}: {error}")

    def load(self, dtype: torch.dtype, budget: int, stays: bool = False) -> Judge:
        function = self.find()

        def judge(episodes: list[Episode]) -> list[float]:
            for pause in (*RETRY_SECONDS, None):
                try:
                    scores = [
                        float(score) for score in function(*_texts(episodes), **_columns(episodes))
                    ]
                    break
                except UserError:
                    raise
                except Exception as error:
                    if pause is None:
                        raise self.blame(error) from None
                    time.sleep(pause)
            require(
                len(scores) == len(episodes),
                f"{self.name} gave {len(scores)} scores for {len(episodes)} responses",
            )
            return scores

        return judge


@dataclass(frozen=True)
class FunctionReward(CodeReward):
    function: UserFunction

    @property
    def fingerprint(self) -> str:
        return self.function.fingerprint

    @property
    def files_to_share(self) -> list[Location]:
        return [self.function.file]

    def find(self) -> Callable[..., Any]:
        return self.function.find()

    def blame(self, error: Exception) -> UserError:
        return self.function.blame(error)


@dataclass(frozen=True)
class ServiceReward(CodeReward):
    """It is sent a function's arguments as one JSON object, and answers with a list of numbers."""

    key: str | None = field(default_factory=lambda: os.environ.get(KEY_VARIABLE), repr=False)

    def __post_init__(self) -> None:
        parts = urlsplit(self.name)  # It is written to logs and to config.yaml.
        clean = not parts.query and not parts.username
        require(clean, f"a reward's URL takes no credentials or query: set {KEY_VARIABLE}")

    def find(self) -> Callable[..., Any]:
        def ask(prompts: list[str], responses: list[str], **columns: Any) -> Any:
            body = {"prompts": prompts, "responses": responses} | columns
            return post_json(self.name, body, self.key)

        return ask


def _texts(episodes: list[Episode]) -> tuple[list[str], list[str]]:
    return [episode.prompt.text for episode in episodes], [episode.text for episode in episodes]


def _columns(episodes: list[Episode]) -> dict[str, list[Any]]:
    prompts = [episode.prompt for episode in episodes]
    names = {name for prompt in prompts for name in prompt.columns} - {"prompts", "responses"}
    return {name: [prompt.columns.get(name) for prompt in prompts] for name in names} | {
        "messages": [prompt.conversation.messages for prompt in prompts],
        "finish_reasons": [episode.finish for episode in episodes],
    }
