"""`raygpt serve`: bring the endpoint up, and keep it there."""

import hashlib
import ipaddress
import logging
import os
import socket
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from llm import cluster
from llm.console import say
from llm.engine.blocks import BLOCK_TOKENS
from llm.errors import UserError, require
from llm.interrupts import stop_request
from llm.model.stored import Model
from llm.runs import Result
from llm.sharing import require_shared
from llm.web import KEY_VARIABLE
from llm.workers import Workers, request_workers
from serve.assistant.kit import Kit
from serve.settings import ServeSettings, Version

APPLICATION = "raygpt"
DRAIN_SECONDS = 600
QUIET = {"log_level": "ERROR", "enable_access_log": False}


@dataclass(frozen=True)
class Endpoint:
    url: str
    replica: Any  # Ray Serve's handle.


def serve(settings: ServeSettings) -> Result:
    """On one machine, serve until Ctrl-C or SIGTERM. On a cluster, deploy and return."""
    require(not settings.address, "--address is for the command line: use jobs.submit in Python")
    embedded = cluster.is_embedded()
    with tempfile.NamedTemporaryFile("r", prefix="raygpt-") as lines:
        if embedded:  # Ray's own logs go when it does.
            settings = replace(settings, log=os.path.abspath(settings.log or lines.name))
        with endpoint(settings, final=embedded) as live, stop_request("stopping") as stop:
            say(f"serving {', '.join(dict.fromkeys(settings.names))} at {live.url}/v1")
            say(f"the chat page is at {live.url}/")
            while embedded and not stop.wait(0.5):
                sys.stderr.write(lines.read())
    return {"url": live.url, "models": settings.names}


@contextmanager
def endpoint(
    settings: ServeSettings, passing: bool = False, final: bool = False
) -> Iterator[Endpoint]:
    """Ready inside this context, in place of what was served. On a cluster, it stays.

    A `passing` one has a route of its own, leaves alone whatever else is being served, and goes.
    A `final` one is never replaced, so a lone replica can answer on the port itself.
    """
    embedded, versions = cluster.is_embedded(), _open_versions(settings)
    kit = Kit.open(settings, versions)
    if embedded:  # Here, a replica's troubles can be found before Ray starts.
        kit.check_host()
        open(settings.log or os.devnull, "a").close()
    workers, fresh = request_workers(settings.replicas, "--replicas"), not cluster.is_connected()
    running = None if fresh else _running_proxy()
    host, port = running or (settings.host, _claim_port(settings.host, settings.port))
    _require_key(host if passing else settings.host, settings)
    require(
        passing or not running or running == (settings.host, settings.port),
        f"Ray Serve already listens on {host}:{port} here: give that --host and --port",
    )
    direct = final and fresh and workers.most == 1
    os.environ.update(_direct_ingress(port) if direct else {})
    cluster.connect()
    from ray import serve as ray_serve

    name = f"{APPLICATION}-{uuid.uuid4().hex[:8]}" if passing else APPLICATION
    route, present = f"/{name}" if passing else "", _deployments(name) if running else []
    replacing = sum(status.replica_states.get("RUNNING", 0) for status in present)
    if not running:
        proxy = {"host": host, "port": _claim_port(host, 0) if direct else port}
        ray_serve.start(http_options=proxy, logging_config=QUIET)
    try:
        crowded = replacing >= workers.room
        if replacing:
            _rehearse(kit, versions, workers, crowded)
        replica = _deploy(_bind(kit, versions, workers, crowded), name, route or "/")
        for version, facts in replica.describe.remote().result().items():
            tokens, sampling = facts["blocks"] * BLOCK_TOKENS, facts["sampling"] or "is plain"
            say(f"{version}: the cache holds {tokens:,} tokens; sampling {sampling}")
        yield Endpoint(f"http://{host}:{port}{route}", replica)
    finally:
        if (embedded or passing) and not replacing:
            ray_serve.delete(name) if running else ray_serve.shutdown()


def build_application(arguments: dict[str, Any]) -> Any:
    """The entry point for a Ray Serve config, such as KubeRay's RayService has."""
    settings = ServeSettings(**arguments)
    _require_key("0.0.0.0", settings)  # The config chooses the address, and we do not see it.
    versions = _open_versions(settings)
    return _bind(
        Kit.open(settings, versions), versions, request_workers(settings.replicas, "--replicas")
    )


def _open_versions(settings: ServeSettings) -> list[Version]:
    versions = []
    columns = (settings.model, settings.folders, settings.names, settings.weights)
    for path, folder, name, weight in zip(*columns, strict=True):
        model = Model.open(path, settings.chat_template).as_writer()
        digest = hashlib.sha256(f"{name} {model.fingerprint}".encode()).hexdigest()[:8]
        versions.append(Version(name, f"{folder}@{digest}", weight, model))
    require(len({v.label for v in versions}) == len(versions), "a --model is given twice")
    require_shared(file for version in versions for file in version.model.files_to_share)
    return versions


def _bind(kit: Kit, versions: list[Version], workers: Workers, crowded: bool = False) -> Any:
    """Where it is `crowded`, new replicas share the cores that the old ones hold."""
    from ray import serve as ray_serve
    from ray.serve.config import RequestRouterConfig

    from serve.deployment import Replica

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    settings = kit.settings
    deployment = ray_serve.deployment(
        Replica,
        ray_actor_options={
            "num_cpus": workers.threads * (not crowded),
            "num_gpus": int(workers.gpu),
        },
        # Ray Serve would queue what is past this limit, where we want to answer 429 at once.
        max_ongoing_requests=1 << 20,
        autoscaling_config={
            "min_replicas": workers.least,
            "max_replicas": workers.most,
            "target_ongoing_requests": settings.max_batch * 0.75,
            "look_back_period_s": 15,
            "upscale_delay_s": 5,
            "downscale_delay_s": settings.downscale_after,
        },
        request_router_config=RequestRouterConfig(
            request_router_class="serve.routing.PrefixRouter",
            request_router_kwargs={"slack": max(2, settings.max_batch // 4)},
        ),
        max_constructor_retry_count=1,
        max_surge_percent=1,  # One new replica is ready before each old one drains.
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
    )
    return deployment.bind(versions, kit, workers.threads, os.environ.get(KEY_VARIABLE))


def _deploy(application: Any, name: str, route: str | None) -> Any:
    from ray import serve as ray_serve

    say("waiting for a replica to load")
    try:
        return ray_serve.run(application, name=name, route_prefix=route, logging_config=QUIET)
    except RuntimeError as error:
        reason = " ".join([str(error), *(status.message for status in _deployments(name))])
        raise UserError(f"the model did not load: {reason.strip().splitlines()[-1]}") from None


def _rehearse(kit: Kit, versions: list[Version], workers: Workers, crowded: bool) -> None:
    """Load the new models on the side, as a failed update would leave Ray Serve unable to heal."""
    from ray import serve as ray_serve

    require(
        not (crowded and workers.gpu),
        "to replace a model with no gap, there must be a GPU beside those that serve it. "
        "Add one, or end the endpoint first with `serve shutdown`",
    )
    one, name = replace(workers, least=1, most=1), f"{APPLICATION}-{uuid.uuid4().hex[:8]}"
    try:
        _deploy(_bind(kit, versions, one, crowded), name, route=None)
    finally:
        ray_serve.delete(name)


def _direct_ingress(port: int) -> dict[str, str]:
    """Ray Serve's proxy would take a third of a core from the engine, for nothing to route."""
    return {
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(port + 1),
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
        "RAY_SERVE_PORT_QUARANTINE_S": "0",
    }


def _deployments(application: str) -> list[Any]:
    from ray import serve as ray_serve

    status = ray_serve.status().applications.get(application)
    return list(status.deployments.values()) if status else []


def _running_proxy() -> tuple[str, int] | None:
    """Where a cluster's Ray Serve listens. That is fixed once it has started."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return client and (client.http_config.host, client.http_config.port)


def _claim_port(host: str, port: int) -> int:
    """Find out now, and not after a minute of Ray's retries, whether we may listen there."""
    try:
        with socket.create_server((host, port)) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}:{port}: {error}") from None


def _require_key(host: str, settings: ServeSettings) -> None:
    private = ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    require(
        private or os.environ.get(KEY_VARIABLE) or settings.allow_anonymous,
        f"{host} is open to others: set {KEY_VARIABLE}, or pass --allow-anonymous",
    )
