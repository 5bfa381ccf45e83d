"""The assistant's own routes, and the chat page."""

import asyncio
import base64
import uuid
from functools import partial
from importlib import resources
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, ConfigDict, Field

from llm.errors import require
from serve.assistant.assistant import Assistant
from serve.assistant.feedback import RankingBody
from serve.protocol import ApiError, read_body

MOST_INPUTS, MOST_CHARACTERS, EMBEDDED_AT_ONCE = 2048, 1 << 20, 16
MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class TextsBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: str | Annotated[list[str], Field(min_length=1, max_length=MOST_INPUTS, fail_fast=True)]
    model: str | None = None
    user: str | None = None

    @property
    def texts(self) -> list[str]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        require(
            sum(map(len, texts)) <= MOST_CHARACTERS, f"input is over {MOST_CHARACTERS:,} characters"
        )
        return texts


class EmbeddingBody(TextsBody):
    encoding_format: Literal["float", "base64"] = "float"


def page_routes() -> APIRouter:
    """They need no key: the page asks for one."""
    routes = APIRouter()
    files = {file.name: file.read_bytes() for file in (resources.files("serve") / "page").iterdir()}

    @routes.get("/page/{name}")
    async def part(name: str) -> Response:
        if name not in files:
            raise ApiError(404, f"the page has no {name!r}")
        kind = MEDIA_TYPES[name.rpartition(".")[2]]
        return Response(files[name], headers=PAGE_HEADERS, media_type=kind)

    @routes.get("/")
    async def page() -> Response:
        return await part("index.html")

    return routes


def assistant_routes(assistant: Assistant) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.get("/assistant")
    async def abilities() -> dict[str, Any]:
        return assistant.abilities

    @routes.post("/feedback")
    async def rank(http: HttpRequest) -> dict[str, Any]:
        feedback, body = (
            _given(assistant.feedback, "--feedback"),
            await read_body(http, RankingBody),
        )
        try:
            return {"stored": await asyncio.to_thread(feedback.store, body)}
        except OSError as error:
            raise ApiError(503, f"the ranking was not stored: {error.strerror}") from None

    @routes.get("/feedback")
    async def win_rates() -> dict[str, Any]:
        return await assistant.aside(_given(assistant.feedback, "--feedback").summary)

    @routes.post("/embeddings")
    async def embed(http: HttpRequest) -> Response:
        embedder, body = (
            _given(assistant.embedder, "--encoder"),
            await read_body(http, EmbeddingBody),
        )
        inputs = await assistant.aside(partial(embedder.loaded.encode, body.texts))
        sizes, limit = [len(each["input_ids"]) for each in inputs], embedder.loaded.limit
        require(max(sizes) <= limit, f"an input has {max(sizes)} tokens, and the limit is {limit}")
        data: list[dict[str, Any]] = []
        for start in range(0, len(inputs), EMBEDDED_AT_ONCE):  # The engine runs in between.
            batch = partial(embedder.embed_encoded, inputs[start : start + EMBEDDED_AT_ONCE])
            for vector in await assistant.aside(partial(assistant.worker.call, batch)):
                packed = body.encoding_format == "base64"
                value = base64.b64encode(vector.tobytes()).decode() if packed else vector.tolist()
                data.append({"object": "embedding", "index": len(data), "embedding": value})
        usage = {"prompt_tokens": sum(sizes), "total_tokens": sum(sizes)}
        name = embedder.name.rpartition("/")[2]
        return JSONResponse({"object": "list", "model": name, "data": data, "usage": usage})

    @routes.post("/moderations")
    async def moderate(http: HttpRequest) -> dict[str, Any]:
        guard, body = _given(assistant.guard, "--guard"), await read_body(http, TextsBody)
        results = []
        for text in body.texts:
            flagged, scores = await assistant.aside(partial(guard.judge, text))
            flags = {label: score >= guard.choice.threshold for label, score in scores.items()}
            results.append({"flagged": flagged, "categories": flags, "category_scores": scores})
        name = guard.choice.source.name.rpartition("/")[2]
        return {"id": f"modr-{uuid.uuid4().hex}", "model": name, "results": results}

    return routes


def _given[T](part: T | None, flag: str) -> T:
    if part is None:
        raise ApiError(404, f"this server was started without {flag}")
    return part
