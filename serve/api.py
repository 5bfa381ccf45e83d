"""The HTTP routes."""

import asyncio
import hmac
import time
from typing import Any, TypeVar

from fastapi import Depends, FastAPI
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from llm.chat import Renderer
from llm.engine.request import Request
from llm.engine.text import default_sampling
from llm.errors import UserError, require
from llm.messages import Conversation
from serve.protocol import MOST_BODY_BYTES, MOST_CHOICES, ApiError, Body, ChatBody, CompletionBody
from serve.replies import ChatReply, CompletionReply, Reply
from serve.worker import EngineWorker

B = TypeVar("B", bound=Body)


class Served:
    """One model, under its name."""

    def __init__(self, name: str, worker: EngineWorker) -> None:
        self.name, self.worker = name, worker
        self._tokenizer = tokenizer = worker.engine.model.tokenizer
        self._renderer = None if tokenizer.chat_template is None else Renderer(tokenizer)
        self._defaults = default_sampling(worker.engine.model)

    def chat(self, body: ChatBody) -> Reply:
        if self._renderer is None:
            raise UserError(f"{self.name} has no chat template: use /v1/completions")
        prompt = self._renderer.prompt(Conversation.parse(body.messages))
        return ChatReply(body, self.name, self._tokenizer, self._requests(body, [prompt]))

    def complete(self, body: CompletionBody) -> Reply:
        require(
            len(body.prompts) * (body.n or 1) <= MOST_CHOICES,
            f"a request has at most {MOST_CHOICES} choices, over all its prompts",
        )
        prompts = [
            self._tokenizer.encode_prompt(p) if isinstance(p, str) else p for p in body.prompts
        ]
        return CompletionReply(body, self.name, self._tokenizer, self._requests(body, prompts))

    def describe(self) -> dict[str, Any]:
        pool = self.worker.engine.pool
        sampling = {name: value for name, value in self._defaults.items() if name != "stop_ids"}
        return {"blocks": pool.total, "used_blocks": pool.total - pool.free, "sampling": sampling}

    def _requests(self, body: Body, prompts: list[list[int]]) -> list[Request]:
        settings = [body.sampling(self._defaults, choice) for choice in range(body.n or 1)]
        return [Request(prompt, sampling) for prompt in prompts for sampling in settings]


def build_api(models: dict[str, Served], api_key: str | None) -> FastAPI:
    api, started = FastAPI(openapi_url=None), int(time.time())

    async def authorise(http: HttpRequest) -> None:
        given = http.headers.get("authorization", "")
        if api_key and not hmac.compare_digest(given.encode(), f"Bearer {api_key}".encode()):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    def find(name: str | None) -> Served:
        if len(models) == 1:  # Clients insist on a name, and there is no doubt which is meant.
            return next(iter(models.values()))
        if name not in models:
            raise ApiError(
                404, f"no model {name!r}; the models are {list(models)}", "model_not_found"
            )
        return models[name]

    @api.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @api.get("/v1/models", dependencies=[Depends(authorise)])
    async def list_models() -> dict[str, Any]:
        common = {"object": "model", "created": started, "owned_by": "raygpt"}
        return {"object": "list", "data": [{"id": name} | common for name in models]}

    @api.post("/v1/chat/completions", dependencies=[Depends(authorise)])
    async def chat(http: HttpRequest) -> Response:
        body = await _read(http, ChatBody)
        served = find(body.model)
        return await _respond(served, body, await asyncio.to_thread(served.chat, body))

    @api.post("/v1/completions", dependencies=[Depends(authorise)])
    async def complete(http: HttpRequest) -> Response:
        body = await _read(http, CompletionBody)
        served = find(body.model)
        return await _respond(served, body, await asyncio.to_thread(served.complete, body))

    for kind in (ApiError, UserError, HTTPException):
        api.add_exception_handler(kind, _refuse)
    return api


async def _read(http: HttpRequest, kind: type[B]) -> B:
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        if len(data) > MOST_BODY_BYTES:
            raise ApiError(413, f"the body is over the limit of {MOST_BODY_BYTES >> 20} MB")
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        raise UserError(": ".join([*map(str, first["loc"][:1]), message])) from None


async def _respond(served: Served, body: Body, reply: Reply) -> Response:
    served.worker.admit(reply.requests)
    updates = served.worker.run(reply.requests, body.stops)
    if body.stream:
        return StreamingResponse(reply.events(updates), media_type="text/event-stream")
    return JSONResponse(await reply.whole(updates))


async def _refuse(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{http.method} {http.url.path}: {error.detail}")
    elif not isinstance(error, ApiError):
        error = ApiError(400, str(error))
    return JSONResponse(error.body, error.status)
