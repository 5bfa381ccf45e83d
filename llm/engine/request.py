"""A request to the engine, and how far it has come."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from llm.errors import require

Finish = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int | None = None  # None runs to the end of the context.
    temperature: float = 1.0  # 0 takes the likeliest token.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | str | None = None
    stop_ids: tuple[int, ...] = ()
    top_logprobs: int = 0
    score_from: int | None = None  # Also describe the prompt's tokens from this one (>= 1) on.

    def __post_init__(self) -> None:
        require((self.max_tokens or 0) >= 0, "max_tokens cannot be negative")
        require(0 <= self.temperature < math.inf, "temperature cannot be negative")
        require(self.top_k >= 0, "top_k cannot be negative")
        require(0 <= self.top_p <= 1, "top_p must be from 0 to 1")
        require(0 <= self.min_p <= 1, "min_p must be from 0 to 1")
        require(0 < self.repetition_penalty < math.inf, "repetition_penalty must be above 0")

    @cached_property
    def adjusts(self) -> bool:
        penalised = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalised or self.logit_bias)


@dataclass(slots=True)  # One is made for every token, and a frozen one takes longer.
class Choice:
    """A token, with its log-probability at the request's temperature, before any truncation."""

    id: int
    logprob: float
    top: dict[int, float] = field(default_factory=dict)


class Guide(Protocol):
    """Holds one response to a grammar."""

    def forbidden(self) -> NDArray[np.bool_]:
        """For each id, whether it cannot come next."""

    def accept(self, id: int) -> str | None:
        """Returns what went wrong, if the grammar cannot be followed any further."""


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling
    guide: Guide | None = None
    chosen: list[Choice] = field(default_factory=list)
    scored: list[Choice] = field(default_factory=list)
    finish: Finish | None = None
    error: str | None = None  # Why it was finished early.
    reused: int | None = None  # Tokens of the prompt that the cache held already.

    # `tokens` past `cached` is the work that is left: a prompt's worth at first, then one.
    tokens: list[int] = field(init=False)
    cached: int = 0
    room: int = 0  # For new tokens.
    draw: int | None = None  # The row of its next token, while that is still on the device.
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # Of each full block, with all before it.
    offered: int = 0  # Its first blocks, which others can find.

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)

    @cached_property
    def random(self) -> np.random.Generator:
        seed = self.sampling.seed
        return np.random.default_rng(None if seed is None else list(str(seed).encode()))

    @property
    def response(self) -> list[int]:
        return self.tokens[len(self.prompt) :]

    @property
    def pending(self) -> int:
        """The last token that a request may have is never run."""
        known = len(self.tokens) + (self.draw is not None)
        return min(known, len(self.prompt) + self.room - 1) - self.cached

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed."""
        start = self.sampling.score_from
        unscored = start is not None and start + len(self.scored) < len(self.prompt)
        return (start or 0) + len(self.scored) - 1 if unscored else len(self.tokens) - 1
