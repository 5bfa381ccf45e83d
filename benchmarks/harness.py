"""Runs our commands and the peers' scripts as processes, and measures them from outside."""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]
ROUNDS, SLOW_SECONDS = 3, 300
TRANSFORMERS = ["torch==2.16.0", "transformers==5.27.1", "accelerate"]
PEERS = {
    "transformers": TRANSFORMERS,
    "trl-1.12.0": [*TRANSFORMERS, "trl==1.12.0"],
    "trl-1.21.0": [*TRANSFORMERS, "trl==1.21.0"],
    "lm-eval": [*TRANSFORMERS, "lm-eval[api]==0.4.13"],
    "datatrove": ["datatrove[processing]==0.10.1", "orjson", "spacy", "tokenizers==0.23.3"],
}


@dataclass(frozen=True)
class Measured:
    result: dict[str, Any]  # The JSON on the last line of the output.
    seconds: float
    largest_process_gb: float
    all_processes_gb: float


def raygpt(command: str, **settings: Any) -> list[str]:
    flags = []
    for name, value in settings.items():
        flags += [
            f"--{name.replace('_', '-')}",
            *map(str, value if isinstance(value, list) else [value]),
        ]
    return [sys.executable, "-m", "jobs.cli", command, *flags, "--json"]


def peer(script: str, job: dict[str, Any], venv_name: str = "transformers") -> list[str]:
    """A script in benchmarks/peers, in a venv of its own."""
    venv, packages = ROOT / ".peers" / venv_name, PEERS[venv_name]
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run(
            [venv / "bin/pip", "install", "--quiet", *packages],
            check=True,
            stdout=sys.stderr,
        )
        (venv / "installed").touch()
    return [str(venv / "bin/python"), str(ROOT / "benchmarks/peers" / script), json.dumps(job)]


def measure(command: list[str], cache: Path | None = None, memory: bool = False) -> Measured:
    """Without `cache`, the compile cache starts cold. Watching the memory costs a little time."""
    with tempfile.TemporaryDirectory() as cold, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache or cold)}
        environment["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # Or `datasets` would report each use.
        began, largest, total = time.perf_counter(), 0, 0
        process = psutil.Popen(command, stdout=output, env=environment, cwd=ROOT)
        while memory and process.poll() is None:
            sizes = _sizes(process)
            largest, total = max([largest, *sizes]), max(total, sum(sizes))
            time.sleep(0.5)
        if process.wait():
            raise SystemExit(f"failed: {command}")
        seconds = time.perf_counter() - began
        output.seek(0)
        return Measured(json.loads(output.readlines()[-1]), seconds, largest / 1e9, total / 1e9)


def race(
    ours: Callable[[], Measured], theirs: Callable[[], Measured]
) -> tuple[Measured, Measured, dict[str, Any]]:
    """In turn. Gives each side's last run, and the times. A slow peer runs only once."""
    mine, others = [ours()], [theirs()]
    for _ in range(ROUNDS - 1):
        mine.append(ours())
        others += [theirs()] if others[0].seconds < SLOW_SECONDS else []
    seconds, peer_seconds = (sorted(run.seconds for run in runs) for runs in (mine, others))
    ratio = statistics.median(peer_seconds) / statistics.median(seconds)
    return mine[-1], others[-1], {"seconds": seconds, "peer_seconds": peer_seconds, "ratio": ratio}


@contextlib.contextmanager
def server(command: Callable[[int], list[str]]) -> Iterator[str]:
    """Run command(port), and give its URL once it is healthy."""
    port, quiet = free_port(), subprocess.DEVNULL
    process = subprocess.Popen(command(port), stdout=quiet, stderr=quiet, cwd=ROOT)
    try:
        while not _is_healthy(url := f"http://127.0.0.1:{port}"):
            if process.poll() is not None:
                raise SystemExit(f"failed: {command(port)}")
            time.sleep(0.2)
        yield url
    finally:
        process.terminate()
        process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _is_healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=1):
        return True
    return False


def prepare_text(text: Path, vocab_size: int, scratch: Path, **settings: Any) -> Path:
    measure(raygpt("tokenizer", data=text, vocab_size=vocab_size, out=scratch / "tokenizer"))
    shards = scratch / "shards"
    measure(
        raygpt(
            "prepare",
            data=text,
            tokenizer=scratch / "tokenizer",
            clean="none",
            out=shards,
            **settings,
        )
    )
    return shards


def read_lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.open()]


def write_records(file: Path, records: Iterable[dict[str, Any]]) -> Path:
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def _sizes(root: psutil.Process) -> list[int]:
    """Each process's resident memory, less the libraries that it shares."""
    sizes = []
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            info = process.memory_info()
            sizes.append(info.rss - info.shared)
    return sizes
