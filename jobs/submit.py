"""`raygpt submit`: run any command as a Ray job."""

import asyncio
import logging
import os
import shlex
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import tyro
from packaging.requirements import Requirement

from jobs.shipping import Shipment, read_requirements
from llm.console import output, say
from llm.errors import UserError, require
from llm.runs import Result

PACKAGES = ("llm", "jobs", "serve")
PYTHON, OTHER_PYTHON = sysconfig.get_python_version(), 3
PROBE = f"""\
import sys, sysconfig
if sysconfig.get_python_version() != sys.argv[1]:
    sys.exit({OTHER_PYTHON})
import importlib.metadata, packaging.requirements
for need in map(packaging.requirements.Requirement, sys.argv[2:]):
    assert need.specifier.contains(importlib.metadata.version(need.name), prereleases=True), need
"""
STOP_SECONDS = 120  # Between the SIGTERM of `ray job stop` and its SIGKILL: time to save.


@dataclass(frozen=True, kw_only=True)
class SubmitSettings:
    command: tyro.conf.Positional[list[str]]
    """After --, a raygpt command with its flags."""
    address: str
    """The URL of the cluster's Jobs API. Ray's token is read from RAY_AUTH_TOKEN."""
    detach: bool = False
    """Print the job's id, and return at once."""
    requirements: str | None = None
    """More packages for the job. Default: a requirements.txt beside the --reward file."""


def submit(settings: SubmitSettings) -> Result:
    """Ship this version of raygpt and the command's small local inputs, and follow the job."""
    words = settings.command[settings.command[:1] == ["raygpt"] :]
    require(words, "give a command after --")
    with tempfile.TemporaryDirectory(prefix="raygpt-") as folder:
        shipment = Shipment(Path(folder))
        words = shipment.pack(words)
        if settings.requirements:
            shipment.requirements = read_requirements(settings.requirements)
        client = _connect(settings.address)
        environment: dict[str, Any] = {
            "py_modules": [str(resources.files(package)) for package in PACKAGES],
            "excludes": ["__pycache__"],
            "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)},
            "config": {"setup_timeout_seconds": 3600},
        }
        if any(shipment.folder.iterdir()):
            environment["working_dir"] = folder
        if packages := _missing_libraries(client) + shipment.requirements:
            say(f"each node will install {len(packages)} packages first")
            environment["pip"] = packages
        entrypoint = shlex.join(["python", "-m", "jobs.cli", *words])
        job = client.submit_job(entrypoint=entrypoint, runtime_env=environment)

    if settings.detach:
        output.print(job)
        return {"job": job}
    say(f"job {job} is submitted")
    try:
        return {"job": job, "exit_status": _follow(client, job)}
    except KeyboardInterrupt:
        say(f"the job goes on. To end it: ray job stop --address {settings.address} {job}")
        raise


def _connect(address: str) -> Any:
    require(
        address.startswith(("http://", "https://")),
        "--address must be a URL, as in http://HOST:8265",
    )
    require("@" not in address, "--address takes no credentials: set RAY_AUTH_TOKEN")
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ["RAY_API_SERVER_ADDRESS"] = address  # Ray prefers its variables to the argument.
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    logging.disable(logging.INFO)
    try:
        return JobSubmissionClient(address)
    except AuthenticationError:
        raise UserError(
            f"{address} refuses us: set RAY_AUTH_TOKEN to the cluster's token, or "
            "RAY_AUTH_MODE=disabled if it has none"
        ) from None
    except (OSError, RuntimeError) as error:
        raise UserError(f"no Jobs API answers at {address}: {error}") from None


def _missing_libraries(client: Any) -> list[str]:
    """None with our image. For a stock Ray image, all of ours, at the versions that are here."""
    needs = [Requirement(line) for line in metadata.requires("raygpt") or [] if "extra" not in line]
    (ray,), found = (need for need in needs if need.name == "ray"), client._server_ray_version
    require(found in ray.specifier, f"the cluster has Ray {found}, and needs {ray.specifier}")
    words = ["python", "-c", PROBE, PYTHON, *map(str, needs)]
    probe = client.submit_job(entrypoint=shlex.join(words))
    status = _await_end(client, probe).driver_exit_code
    client.delete_job(probe)
    require(status != OTHER_PYTHON, f"the cluster needs an image with Python {PYTHON}")

    def pinned(need: Requirement) -> str:
        if need is ray:  # Its extras only: the cluster's own version has to stay.
            return f"ray[{','.join(sorted(need.extras))}]"
        return f"{need.name}=={metadata.version(need.name).partition('+')[0]}"

    return [] if status == 0 else list(map(pinned, needs))


def _follow(client: Any, job: str) -> int:
    async def relay() -> None:
        async for text in client.tail_job_logs(job):
            for line in text.splitlines(keepends=True):  # Ray joins a job's two streams.
                is_result = line.startswith('{"') and not output.quiet
                print(line, end="", file=sys.stdout if is_result else sys.stderr, flush=True)

    asyncio.run(relay())
    info = _await_end(client, job)
    if info.status == "SUCCEEDED":
        return 0
    if not info.driver_exit_code:  # It was stopped, or never started, so its log says nothing.
        say(f"job {job} is {info.status.lower()}: {info.message}")
    return max(info.driver_exit_code or 1, 1)


def _await_end(client: Any, job: str) -> Any:
    while not (info := client.get_job_info(job)).status.is_terminal():
        time.sleep(0.5)
    return info
