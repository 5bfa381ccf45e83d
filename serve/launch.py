"""`raygpt serve`: bring the endpoint up, and keep it there."""

import ipaddress
import logging
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llm import cluster
from llm.console import say
from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.engine import EngineSettings
from llm.errors import UserError, require
from llm.interrupts import stop_request
from llm.model.stored import Model
from llm.runs import Result
from llm.sharing import require_shared
from llm.workers import request_workers

KEY_VARIABLE = "RAYGPT_API_KEY"
APPLICATION = "raygpt"
QUIET = {"log_level": "ERROR", "enable_access_log": False}


@dataclass(frozen=True, kw_only=True)
class ServeSettings(EngineSettings):
    model: list[str]
    """A stage's --out, a checkpoint, a Hugging Face folder or a hub name. Several can be served."""
    name: list[str] | None = None
    """What clients call each model. Default: the last part of its path."""
    address: str | None = None
    """The URL of a cluster's Jobs API. The endpoint is deployed there, and left running."""
    host: str = "127.0.0.1"
    """Any address but loopback needs a key in RAYGPT_API_KEY, or --allow-anonymous."""
    port: int = 8000
    """0 takes any free port."""
    allow_anonymous: bool = False
    """Answer anyone who can reach --host."""
    replicas: int | str = 1
    """A number, or MIN:MAX to follow the load. Each replica has every model, on one device."""
    downscale_after: float = 300
    """Seconds of low load after which a replica goes."""
    chat_template: str | None = None
    """A Jinja file, or "default" for ours, in place of the model's."""

    @property
    def names(self) -> list[str]:
        names = self.name or [path.rstrip("/").rpartition("/")[2] for path in self.model]
        require(len(set(names)) == len(self.model), "give each --model a --name of its own")
        return names


@dataclass(frozen=True)
class Endpoint:
    url: str
    replica: Any  # Ray Serve's handle.


def serve(settings: ServeSettings) -> Result:
    """On one machine, serve until Ctrl-C or SIGTERM. On a cluster, deploy and return."""
    require(not settings.address, "--address is for the command line: use jobs.submit in Python")
    with endpoint(settings) as live, stop_request("stopping") as stop:
        say(f"serving {', '.join(settings.names)} at {live.url}/v1")
        if cluster.is_embedded():
            stop.wait()
    return {"url": live.url, "models": settings.names}


@contextmanager
def endpoint(settings: ServeSettings, passing: bool = False) -> Iterator[Endpoint]:
    """Ready inside this context. It stays on a cluster, unless it is a `passing` one.

    A passing one has a route of its own, and leaves alone whatever else is being served.
    """
    embedded, models = cluster.is_embedded(), _open_models(settings)
    running = None if embedded and not cluster.is_connected() else _running_proxy()
    host, port = running or (settings.host, _claim_port(settings))
    _require_key(host if passing else settings.host, settings)
    require(
        passing or not running or running == (settings.host, settings.port),
        f"Ray Serve already listens on {host}:{port} here: give that --host and --port",
    )
    application = _bind(settings, models)
    from ray import serve as ray_serve

    name = f"{APPLICATION}-{uuid.uuid4().hex[:8]}" if passing else APPLICATION
    route = f"/{name}" if passing else ""
    if not running:
        ray_serve.start(http_options={"host": host, "port": port}, logging_config=QUIET)
    try:
        say(f"waiting for a replica to load {', '.join(models)}")
        replica = ray_serve.run(
            application, name=name, route_prefix=route or "/", logging_config=QUIET
        )
        for model, facts in replica.describe.remote().result().items():
            tokens, sampling = facts["blocks"] * BLOCK_TOKENS, facts["sampling"] or "is plain"
            say(f"{model}: the cache holds {tokens:,} tokens; sampling {sampling}")
        yield Endpoint(f"http://{host}:{port}{route}", replica)
    finally:
        if embedded or passing:
            ray_serve.delete(name) if running else ray_serve.shutdown()


def build_application(arguments: dict[str, Any]) -> Any:
    """The entry point for a Ray Serve config, such as KubeRay's RayService has."""
    settings = ServeSettings(**arguments)
    _require_key("0.0.0.0", settings)  # The config chooses the address, and we do not see it.
    return _bind(settings, _open_models(settings))


def _open_models(settings: ServeSettings) -> dict[str, Model]:
    opened = [Model.open(path, settings.chat_template).as_writer() for path in settings.model]
    return dict(zip(settings.names, opened, strict=True))


def _bind(settings: ServeSettings, models: dict[str, Model]) -> Any:
    workers = request_workers(settings.replicas, "--replicas")
    require_shared(file for model in models.values() for file in model.files_to_share)
    cluster.connect()
    from ray import serve as ray_serve

    from serve.deployment import MOST_WAITING, Replica

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    deployment = ray_serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": workers.threads, "num_gpus": int(workers.gpu)},
        max_ongoing_requests=2 * len(models) * (settings.max_batch + MOST_WAITING),
        autoscaling_config={
            "min_replicas": workers.least,
            "max_replicas": workers.most,
            "target_ongoing_requests": settings.max_batch * 0.75,
            "look_back_period_s": 15,
            "upscale_delay_s": 5,
            "downscale_delay_s": settings.downscale_after,
        },
        graceful_shutdown_wait_loop_s=0.1,
    )
    return deployment.bind(models, settings, workers.threads, os.environ.get(KEY_VARIABLE))


def _running_proxy() -> tuple[str, int] | None:
    """Where a cluster's Ray Serve listens. That is fixed once it has started."""
    cluster.connect()
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return client and (client.http_config.host, client.http_config.port)


def _claim_port(settings: ServeSettings) -> int:
    """Find out now, and not after a minute of Ray's retries, whether we may listen there."""
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((settings.host, settings.port))
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {settings.host}:{settings.port}: {error}") from None


def _require_key(host: str, settings: ServeSettings) -> None:
    private = ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    require(
        private or os.environ.get(KEY_VARIABLE) or settings.allow_anonymous,
        f"{host} is open to others: set {KEY_VARIABLE}, or pass --allow-anonymous",
    )
