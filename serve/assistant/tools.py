"""Python functions as tools: a signature gives the schema, and a docstring the description."""

import asyncio
import inspect
import json
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from llm.errors import UserError, require
from llm.messages import Message
from llm.quoting import quote
from llm.retrieval.passages import Passage
from llm.tokenizer import Tokenizer

SECONDS, THREADS = 30, 8
logger = logging.getLogger("raygpt.requests")


class Found(list[Passage]):
    """A result whose passages become the answer's sources."""


class ToolRun(BaseModel):
    """A call that the server made for the model."""

    id: str
    name: str
    arguments: dict[str, Any]
    result: str  # As the model reads it.

    def turns(self, said: str = "") -> list[Message]:
        function = {"name": self.name, "arguments": self.arguments}
        call = {"id": self.id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": said, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": self.id, "content": self.result},
        ]


class Toolbox:
    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._adapters: dict[str, TypeAdapter[Any]] = {}
        self.offered: list[dict[str, Any]] = []
        # A function that hangs keeps its thread, so nothing else may need these.
        self._threads = ThreadPoolExecutor(THREADS)
        for function in functions:
            name = function.__name__
            require(name not in self._adapters, f"--tools: two are called {name}")
            try:
                self._adapters[name] = TypeAdapter(cast(Any, function))
                schema = self._adapters[name].json_schema()
            except PydanticUserError as error:
                raise UserError(f"--tools {name}: {error.message.splitlines()[0]}") from None
            require(schema["type"] == "object", f"--tools {name}: its parameters need names")
            about = {"name": name, "description": inspect.getdoc(function) or "", "strict": True}
            self.offered.append({"type": "function", "function": about | {"parameters": schema}})

    async def run(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Gives its `data`, or an `error` that the model may learn from."""
        running = self._threads.submit(self._call, name, arguments)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(running), SECONDS)
        except TimeoutError:
            return {"error": f"it took over {SECONDS} seconds"}

    def _call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            result = self._adapters[name].validate_python(arguments)
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
            return {
                "data": result
                if isinstance(result, Found)
                else to_jsonable_python(result, fallback=str)
            }
        except UserError as error:
            return {"error": str(error)}
        except (Exception, SystemExit) as error:
            if isinstance(error, ValidationError) and error.title == f"call[{name}]":
                first = error.errors()[0]
                return {"error": ": ".join([*map(str, first["loc"]), first["msg"]])}
            # Any other message may hold a secret.
            logger.info(json.dumps({"tool": name, "error": repr(error)}))
            return {"error": type(error).__name__}


def shorten(outcome: dict[str, Any], tokenizer: Tokenizer, tokens: int) -> str:
    """The outcome as the model reads it, in about so many tokens at most."""
    ((kind, value),) = outcome.items()
    text, shown = value if isinstance(value, str) else quote(value), quote(outcome)
    kept = min(len(text), tokens * tokenizer.longest_token)
    while kept and (
        len(shown) > tokens * tokenizer.longest_token or len(tokenizer.encode(shown)) > tokens
    ):
        kept = kept * 3 // 4
        shown = quote({kind: text[:kept], "cut_from": len(text)})
    return shown
