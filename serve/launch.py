"""`raygpt serve`: bring the endpoint up, and keep it there."""

import ipaddress
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llm import cluster
from llm.console import say
from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.engine import EngineSettings
from llm.engine.text import default_sampling
from llm.errors import UserError, require
from llm.hardware import find_hardware
from llm.interrupts import stop_request
from llm.model.stored import Model
from llm.runs import Result

KEY_VARIABLE = "RAYGPT_API_KEY"


@dataclass(frozen=True, kw_only=True)
class ServeSettings(EngineSettings):
    model: list[str]
    """A stage's --out, a checkpoint, a Hugging Face folder or a hub name. Several can be served."""
    name: list[str] | None = None
    """What clients call each model. Default: the last part of its path."""
    host: str = "127.0.0.1"
    """Any address but loopback needs a key in RAYGPT_API_KEY, or --allow-anonymous."""
    port: int = 8000
    """0 takes any free port."""
    allow_anonymous: bool = False
    """Answer anyone who can reach --host."""
    chat_template: str | None = None
    """A Jinja file, or "default" for ours, in place of the model's."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    names: list[str]
    replica: Any  # Ray Serve's handle.


def serve(settings: ServeSettings) -> Result:
    """Serve until Ctrl-C or SIGTERM."""
    with endpoint(settings) as live, stop_request("stopping") as stop:
        say(f"serving {', '.join(live.names)} at {live.url}/v1")
        stop.wait()
    return {"url": live.url, "models": live.names}


@contextmanager
def endpoint(settings: ServeSettings) -> Iterator[Endpoint]:
    """The endpoint is ready inside this context."""
    names = settings.name or [path.rstrip("/").rpartition("/")[2] for path in settings.model]
    require(len(set(names)) == len(settings.model), "give each --model a --name of its own")
    api_key, port = os.environ.get(KEY_VARIABLE), _claim_port(settings)
    opened = [Model.open(path, settings.chat_template).as_writer() for path in settings.model]
    models, hardware = dict(zip(names, opened, strict=True)), find_hardware(1, settings.precision)

    cluster.connect()
    from ray import serve as ray_serve

    from serve.deployment import MOST_WAITING, Replica

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    deployment = ray_serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": hardware.resources["CPU"], "num_gpus": int(hardware.gpu)},
        max_ongoing_requests=2 * len(models) * (settings.max_batch + MOST_WAITING),
        graceful_shutdown_wait_loop_s=0.1,
    )
    quiet = {"log_level": "ERROR", "enable_access_log": False}
    ray_serve.start(http_options={"host": settings.host, "port": port}, logging_config=quiet)
    try:
        application = deployment.bind(models, settings, hardware.threads, api_key)
        replica = ray_serve.run(application, name="raygpt", logging_config=quiet)
        for name, (_, blocks) in replica.cache_use.remote().result().items():
            defaults = {k: v for k, v in default_sampling(models[name]).items() if k != "stop_ids"}
            tokens = blocks * BLOCK_TOKENS
            say(f"{name}: the cache holds {tokens:,} tokens; sampling {defaults or 'is plain'}")
        yield Endpoint(f"http://{settings.host}:{port}", names, replica)
    finally:
        ray_serve.shutdown()


def _claim_port(settings: ServeSettings) -> int:
    """Find out now, and not after a minute of Ray's retries, whether we may listen there."""
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((settings.host, settings.port))
            address, port = probe.getsockname()
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {settings.host}:{settings.port}: {error}") from None
    require(
        ipaddress.ip_address(address).is_loopback
        or os.environ.get(KEY_VARIABLE)
        or settings.allow_anonymous,
        f"--host {settings.host} is open to others: set {KEY_VARIABLE}, or pass --allow-anonymous",
    )
    return int(port)
