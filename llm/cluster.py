"""The Ray that a command runs on: the cluster at RAY_ADDRESS, or an embedded one of its own."""

import atexit
import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import uuid
from typing import Any
from unittest import mock

import psutil

from llm.errors import require

# Ray reads these when it is imported, so it is best imported after `prepare_environment`.
ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}
EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, it keeps Ray on loopback.
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # By default, Ray's own housekeeping would outrank the training.
    "RAY_enable_metrics_collection": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
SPARE_CPUS = 2  # Logical ones, so that a program can prepare data beside a running stage.
FOLDER = "RAYGPT_EMBEDDED_RAY"  # Set in every process of an embedded Ray.

_cleanup = contextlib.ExitStack()


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def is_embedded() -> bool:
    """A job's driver is given RAY_ADDRESS, and a program may have connected by itself."""
    elsewhere = is_connected() or os.environ.get("RAY_ADDRESS", "") not in ("", "local")
    return FOLDER in os.environ or not elsewhere


def cores() -> int:
    """The physical cores that this process may use."""
    allowed = os.process_cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def prepare_environment() -> None:
    os.environ.update(ENVIRONMENT | dict(os.environ))
    if is_embedded():
        os.environ.update(EMBEDDED_ENVIRONMENT)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def connect() -> None:
    """Make sure that Ray is there. It stays until `disconnect`, or until the process exits."""
    prepare_environment()
    import ray

    if ray.is_initialized():
        return
    ray._private.worker._worker_logs_enabled = False  # Its notices would go to stdout.
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    options["job_config"] = _job_config()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    if is_embedded():
        _start_embedded(options)
    else:
        require(
            "://" not in os.environ["RAY_ADDRESS"],
            "RAY_ADDRESS is a URL. To run there, use `raygpt submit`; to run here, unset it",
        )
        _cleanup.callback(ray.shutdown)
        ray.init(**options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has replaced it.
    atexit.register(disconnect)  # After Ray's own hook, so that it runs first.


def disconnect() -> None:
    _cleanup.close()


def rendezvous() -> str:
    """An address at which workers can meet this one, for torch.distributed."""
    if FOLDER in os.environ:  # torch's TCP store would listen on every interface.
        return f"file://{os.environ[FOLDER]}/{uuid.uuid4().hex}"
    import ray

    host = ray.util.get_node_ip_address()
    with socket.create_server((host, 0)) as probe:
        return f"tcp://{host}:{probe.getsockname()[1]}"


def _job_config() -> Any:
    """Ray would import from the current folder first, where a user's serve.py would hide ours."""
    from ray.job_config import JobConfig

    class Config(JobConfig):  # type: ignore[misc]
        def _serialize(self) -> str:
            given, ours = self._py_driver_sys_path, set(map(os.path.abspath, sys.path))
            given[:] = [folder for folder in given if folder in ours]
            return super()._serialize()

    return Config()


def _start_embedded(options: dict[str, Any]) -> None:
    import ray

    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # In case Ray was imported before.
    # Ray's socket paths must be short, and TMPDIR can be long.
    folder = tempfile.mkdtemp(prefix="raygpt-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
    os.environ[FOLDER] = folder
    _cleanup.callback(_stop_embedded, folder)
    # The dashboard process asks cloud metadata addresses where it runs, even when it is turned
    # off. Nothing else needs it, or the autoscaler and the log relay, so they are never started.
    unneeded = dict.fromkeys(
        ("start_api_server", "start_monitor", "start_log_monitor"), mock.Mock()
    )
    with mock.patch.multiple("ray._private.node.Node", **unneeded):
        cpus = cores() + SPARE_CPUS
        options["_system_config"] = {"task_events_report_interval_ms": 0}  # For the dashboard.
        ray.init("local", num_cpus=cpus, include_dashboard=False, _temp_dir=folder, **options)


def _stop_embedded(folder: str) -> None:
    """Ray's workers can outlive its shutdown, so they are noted first and ended by id."""
    import ray

    ours = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(folder in argument for argument in child.cmdline()):
                ours += [child, *child.children(recursive=True)]
    # Nothing of theirs outlasts the folder, and Ray would give them a second to tidy up.
    with mock.patch("ray._private.node.Node.kill_all_processes"):
        ray.shutdown()
    for process in ours:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 1
    for process in ours:  # An orphan stays a zombie until the system gets round to it.
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
    psutil.wait_procs(ours, timeout=0)
    shutil.rmtree(folder, ignore_errors=True)
    del os.environ[FOLDER]
