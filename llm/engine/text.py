"""A response as text, piece by piece."""

from collections.abc import Iterator, Sequence
from typing import Any

from llm.engine.engine import Engine
from llm.engine.request import Request
from llm.model.stored import Model
from llm.tokenizer import Tokenizer

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def default_sampling(model: Model) -> dict[str, Any]:
    """What the model's generation config asks for."""
    given = {name: model.generation.get(name) for name in SAMPLING_DEFAULTS}
    return {name: value for name, value in given.items() if value is not None} | {
        "stop_ids": tuple(model.stop_ids)
    }


class Transcript:
    """Holds back text that may yet turn out to start a stop string."""

    def __init__(self, tokenizer: Tokenizer, request: Request, stops: Sequence[str] = ()) -> None:
        self._stream, self._stop_ids = tokenizer.stream(request.prompt), request.sampling.stop_ids
        self._stops, self._held = stops, ""
        self.stopped = False  # By a stop string.

    def push(self, id: int) -> str:
        return "" if id in self._stop_ids else self._release(self._stream.push(id))

    def flush(self) -> str:
        text = "" if self.stopped else self._release(self._stream.flush())
        held, self._held = self._held, ""
        return text if self.stopped else text + held

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        starts = (
            i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)
        )
        cut = next(starts, len(text)) if self._stops else len(text)
        self._held = text[cut:]
        return text[:cut]


def text_of(tokenizer: Tokenizer, request: Request, stops: Sequence[str] = ()) -> str:
    """A finished response."""
    transcript = Transcript(tokenizer, request, stops)
    pieces = [transcript.push(id) for id in request.response if not transcript.stopped]
    return "".join(pieces) + transcript.flush()


def stream_text(engine: Engine, request: Request) -> Iterator[str]:
    """Run one request alone."""
    transcript = Transcript(engine.model.tokenizer, request)
    engine.add(request)
    try:
        while not request.finish:
            if engine.step() and request.chosen:
                yield transcript.push(request.chosen[-1].id)
        yield transcript.flush()
    finally:
        engine.cancel(request)
