"""The Ray Serve deployment: the routes in front of an engine for each model."""

from typing import Any

from fastapi import FastAPI
from ray import serve

from llm.engine.engine import Engine, EngineSettings
from llm.model.device import tune_host
from llm.model.stored import Model
from serve.api import Served, build_api
from serve.worker import EngineWorker

MOST_WAITING = 1024  # Sequences, for each model, beside those that run.


@serve.ingress()
class Replica:
    def __init__(
        self, models: dict[str, Model], settings: EngineSettings, threads: int, api_key: str | None
    ) -> None:
        tune_host(threads)
        self._api_key = api_key
        self._models = {
            name: Served(
                name,
                EngineWorker(
                    Engine(model, settings, 1 / len(models)), settings.max_batch + MOST_WAITING
                ),
            )
            for name, model in models.items()
        }

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(self._models, self._api_key)

    def describe(self) -> dict[str, dict[str, Any]]:
        return {name: served.describe() for name, served in self._models.items()}

    def check_health(self) -> None:
        """Ray Serve replaces a replica if this raises."""
        if not all(served.worker.healthy for served in self._models.values()):
            raise RuntimeError("an engine keeps failing")
