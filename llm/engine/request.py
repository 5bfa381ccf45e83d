"""A request to the engine, and how far it has come."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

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
    score_prompt: bool = False  # Also give the log-probabilities of the prompt's tokens.

    def __post_init__(self) -> None:
        require((self.max_tokens or 0) >= 0, "max_tokens cannot be negative")
        require(0 <= self.temperature < math.inf, "temperature cannot be negative")
        require(self.top_k >= 0, "top_k cannot be negative")
        require(0 <= self.top_p <= 1, "top_p must be from 0 to 1")
        require(0 <= self.min_p <= 1, "min_p must be from 0 to 1")
        require(0 < self.repetition_penalty < math.inf, "repetition_penalty must be above 0")


@dataclass(frozen=True)
class Choice:
    """A token, with its log-probability at the request's temperature, before any truncation."""

    id: int
    logprob: float
    top: dict[int, float] = field(default_factory=dict)


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling
    chosen: list[Choice] = field(default_factory=list)
    scored: list[Choice] = field(default_factory=list)  # The prompt's tokens after the first.
    finish: Finish | None = None

    # `tokens` past `cached` is the work that is left: a prompt's worth at first, then one.
    tokens: list[int] = field(init=False)
    cached: int = 0
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # Of each full block, with all before it.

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
        """A request that writes nothing need not run its last token."""
        return len(self.tokens) - self.cached - (self.sampling.max_tokens == 0)
