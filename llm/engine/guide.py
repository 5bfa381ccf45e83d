"""Holds responses to a grammar, through llguidance."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from llm.errors import require
from llm.tokenizer import Tokenizer

# With free whitespace, a weak model can write it for ever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Past these, compiling a schema can overflow the stack, or take minutes.
MOST_OBJECTS, LONGEST_PATTERN = 1000, 1000


def json_rule(schema: dict[str, Any]) -> str:
    """A term of a Lark grammar, for the JSON that fits a schema."""
    parts: list[Any] = [schema]
    for part in parts:
        parts += part.values() if isinstance(part, dict) else part if isinstance(part, list) else []
    objects = [part for part in parts if isinstance(part, dict)]
    require(len(objects) <= MOST_OBJECTS, f"a schema has at most {MOST_OBJECTS} objects")
    patterns = [part.get("pattern") for part in objects] + [key for part in objects for key in part]
    longest = max((len(text) for text in patterns if isinstance(text, str)), default=0)
    require(
        longest <= LONGEST_PATTERN, f"a schema's pattern has at most {LONGEST_PATTERN} characters"
    )
    return f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE})}"


class GrammarGuide:
    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size
        self._allowed = matcher.compute_logit_bias()

    def forbidden(self) -> NDArray[np.bool_]:
        return np.frombuffer(self._allowed, np.uint8, self._size) == 0

    def accept(self, id: int) -> str | None:
        self._matcher.consume_token(id)
        self._allowed = self._matcher.compute_logit_bias()
        return _complaint(self._matcher)


class Grammars:
    """Makes guides for one model. A response that is complete can only stop."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, list(stop_ids)

    def guides(self, lark: str, count: int) -> list[GrammarGuide]:
        matcher, size = LLMatcher(self._vocabulary, lark, log_level=0), self._tokenizer.size
        guides = [GrammarGuide(matcher.deep_copy(), size) for _ in range(count - 1)]
        guides.append(GrammarGuide(matcher, size))
        require(not matcher.is_error(), str(_complaint(matcher)))
        return guides

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """No added token is text to a grammar: it comes only where the grammar names its id."""
        definition = json.loads(self._tokenizer.definition)
        for token in definition["added_tokens"]:
            token["special"] = True
        return LLTokenizer(json.dumps(definition), self._tokenizer.size, self._stop_ids)


def _complaint(matcher: LLMatcher) -> str | None:
    if not matcher.is_error():
        return None
    return f"the schema cannot be followed: {matcher.get_error().splitlines()[0]}"
