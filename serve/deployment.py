"""The Ray Serve deployment: the routes in front of an engine for each model."""

import gc
import logging
import sys
from functools import partial
from typing import Any

from fastapi import FastAPI
from ray import serve

from llm.engine.engine import Engine
from llm.engine.request import Request, Sampling
from llm.engine.runner import cache_dtype, open_runner
from llm.model.device import local_device, tune_host
from llm.model.stored import Model
from serve.api import Service, build_api, logger
from serve.assistant.assistant import Assistant
from serve.assistant.kit import Kit
from serve.metrics import Metrics, exposition
from serve.served import Served
from serve.settings import ServeSettings, Version
from serve.worker import EngineWorker


@serve.ingress()
class Replica:
    def __init__(
        self, versions: list[Version], kit: Kit, threads: int, api_key: str | None
    ) -> None:
        self._context, settings = serve.get_replica_context(), kit.settings
        worker = EngineWorker(settings.max_batch + settings.max_waiting)
        metrics, served = Metrics(self._context.replica_id.unique_id), []
        worker.call(partial(tune_host, threads))
        assistant = Assistant(kit, worker, cache_dtype(settings.precision, local_device()))
        engines = worker.call(partial(_warm_engines, [v.model for v in versions], settings))
        for version, engine in zip(versions, engines, strict=True):
            served.append(Served(version, engine, metrics.meter(version.label, engine)))
        self._service = Service(served, worker, metrics, self._scrape, api_key, settings, assistant)
        log = (
            logging.FileHandler(settings.log) if settings.log else logging.StreamHandler(sys.stderr)
        )
        logger.handlers, logger.propagate = [log], False
        logger.setLevel(logging.INFO)
        gc.freeze()  # Or a full collection would stall every stream for a moment.

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(self._service)

    async def describe(self) -> dict[str, dict[str, Any]]:
        return {served.version.label: served.describe() for served in self._service.versions}

    async def collect(self) -> Any:
        return self._service.metrics.collect()

    def check_health(self) -> None:
        """Ray Serve replaces a replica if this raises."""
        if not self._service.worker.healthy:
            raise RuntimeError("an engine keeps failing")

    async def _scrape(self) -> bytes:
        everyone = serve.get_deployment_handle(self._context.deployment, self._context.app_name)
        answers = await everyone.broadcast("collect").results_async(return_exceptions=True)
        return exposition(answer for answer in answers if isinstance(answer, list))


def _warm_engines(models: list[Model], settings: ServeSettings) -> list[Engine]:
    """No client waits for a kernel to compile, and a model that cannot run never takes traffic."""
    # All the weights come first, as the caches share what those leave.
    runners = [open_runner(model, settings.precision, local_device()) for model in models]
    engines = [
        Engine(m, settings, 1 / len(models), r) for m, r in zip(models, runners, strict=True)
    ]
    for engine in engines:
        prompt = [engine.model.tokenizer.start_id] * min(8, engine.context - 2)
        list(engine.run([Request(prompt, Sampling(max_tokens=2))]))
    return engines
