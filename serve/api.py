"""The HTTP routes."""

import hmac
import json
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from llm.errors import UserError
from llm.web import LOOPBACK
from serve.assistant.assistant import Assistant
from serve.assistant.routes import assistant_routes, page_routes
from serve.metrics import Metrics
from serve.protocol import ApiError, Body, ChatBody, CompletionBody, read_body
from serve.replies import ChatReply, CompletionReply
from serve.routing import opening_of
from serve.served import Served, choose
from serve.settings import ServeSettings
from serve.work import Work
from serve.worker import EngineWorker

HUNG_UP = 499
logger = logging.getLogger("raygpt.requests")


@dataclass(frozen=True)
class Service:
    """What the routes work with."""

    versions: list[Served]
    worker: EngineWorker
    metrics: Metrics
    scrape: Callable[[], Awaitable[bytes]]  # Every replica's metrics.
    api_key: str | None
    settings: ServeSettings
    assistant: Assistant

    def authorise(self, http: HttpRequest) -> None:
        given = http.headers.get("authorization", "").encode()
        if self.api_key and not hmac.compare_digest(given, f"Bearer {self.api_key}".encode()):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        # With no key, any site that the user visits could send requests through their browser.
        if not self.api_key and (origin := http.headers.get("origin")):
            site, anyone = urlsplit(origin), self.settings.allow_anonymous
            if site.netloc != http.headers.get("host") or not (anyone or site.hostname in LOOPBACK):
                raise ApiError(403, "another site's page needs a server with an API key")

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(served.version.name for served in self.versions))

    def find(self, body: Body) -> Served:
        """By name, version or folder. Clients insist on a name, so any finds a lone model."""
        found = [s for s in self.versions if body.model in (s.version.name, s.version.label)]
        found = found or [
            s for s in self.versions if body.model == s.version.label.rpartition("@")[0]
        ]
        if not found and (len(self.names) > 1 or "@" in (body.model or "")):
            message = f"no model {body.model!r}; the models are {self.names}"
            raise ApiError(404, message, "model_not_found")
        found = found or self.versions
        return choose(found, body.user or opening_of(vars(body))) if found[1:] else found[0]


class Exchange(Response):
    """One completion, from its body to its line in the log. However it ends, its work stops."""

    def __init__(self, service: Service, http: HttpRequest, kind: type[Body]) -> None:
        super().__init__()
        self._service, self._http, self._kind = service, http, kind
        self._line: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": http.headers.get("x-request-id") or str(uuid.uuid4()),
            "status": HUNG_UP,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, line = time.monotonic(), self._line
        try:
            await self._answer(lambda response: response(scope, receive, send))
        except (ApiError, UserError) as error:
            refusal = await _refuse(self._http, error)
            line["status"] = refusal.status_code
            await refusal(scope, receive, send)
        except Exception as error:
            line["status"] = HUNG_UP if isinstance(error, ClientDisconnect) else 500
            raise
        finally:
            self._service.metrics.count_request(line.get("version", ""), line["status"])
            logger.info(json.dumps(line | {"seconds": round(time.monotonic() - began, 3)}))

    async def _answer(self, respond: Callable[[Response], Awaitable[None]]) -> None:
        service, line = self._service, self._line
        service.authorise(self._http)
        body = await read_body(self._http, self._kind)
        service.worker.require_room()
        served = service.find(body)
        line["version"] = served.version.label
        if service.settings.log_prompts:
            line |= body.model_dump(include={"messages", "prompt"})
        work = Work(served, service.worker)
        reply = (ChatReply if isinstance(body, ChatBody) else CompletionReply)(body, work)
        try:
            updates = await service.assistant.answer(body, work)
            if body.stream:
                events = reply.events(updates)
                await respond(StreamingResponse(events, media_type="text/event-stream"))
            else:
                await respond(JSONResponse(await reply.whole(updates)))
        except ApiError as error:
            reply.failure = error
            raise
        finally:
            work.close()
            line |= {"usage": reply.usage()} | ({"status": 200} if reply.complete else {})
            if reply.failure:
                line |= {"status": reply.failure.status, "error": str(reply.failure)}


def build_api(service: Service) -> FastAPI:
    api, started = FastAPI(openapi_url=None), int(time.time())
    guarded = [Depends(service.authorise)]
    listed = {"object": "model", "created": started, "owned_by": "raygpt"}

    @api.post("/v1/chat/completions")
    async def chat(http: HttpRequest) -> Response:
        return Exchange(service, http, ChatBody)

    @api.post("/v1/completions")
    async def complete(http: HttpRequest) -> Response:
        return Exchange(service, http, CompletionBody)

    @api.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @api.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        return Response(await service.scrape(), media_type=CONTENT_TYPE_LATEST)

    @api.get("/v1/models", dependencies=guarded)
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [await describe_model(name) for name in service.names]}

    @api.get("/v1/models/{name:path}", dependencies=guarded)
    async def describe_model(name: str) -> dict[str, Any]:
        versions = {
            s.version.label: s.version.weight for s in service.versions if s.version.name == name
        }
        if not versions:
            raise ApiError(404, f"no model {name!r}", "model_not_found")
        return {"id": name, **listed, "versions": versions}

    api.include_router(page_routes())
    api.include_router(assistant_routes(service.assistant), dependencies=guarded)
    for kind in (ApiError, UserError, HTTPException):
        api.add_exception_handler(kind, _refuse)
    return api


async def _refuse(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{http.method} {http.url.path}: {error.detail}")
    refusal = ApiError.of(error)
    return JSONResponse(refusal.body, refusal.status)
