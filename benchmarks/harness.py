"""Runs our commands and the peers' scripts as processes, and measures them from outside."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]
PEER_PACKAGES = ["torch==2.13.0", "transformers==5.27.1", "accelerate"]


@dataclass(frozen=True)
class Measured:
    result: dict[str, Any]  # The JSON on the last line of the output.
    seconds: float
    largest_process_gb: float
    all_processes_gb: float


def raygpt(command: str, **settings: Any) -> list[str]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    return [sys.executable, "-m", "jobs.cli", command, *flags, "--json"]


def peer(script: str, job: dict[str, Any], trl: str | None = None) -> list[str]:
    """A script in benchmarks/peers, in a venv of its own."""
    venv = ROOT / ".peers" / (f"trl-{trl}" if trl else "transformers")
    packages = PEER_PACKAGES + ([f"trl=={trl}"] if trl else [])
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run(
            [venv / "bin/pip", "install", "--quiet", "--no-compile", *packages],
            check=True,
            stdout=sys.stderr,
        )
        (venv / "installed").touch()
    return [str(venv / "bin/python"), str(ROOT / "benchmarks/peers" / script), json.dumps(job)]


def measure(command: list[str], cache: Path | None = None, memory: bool = False) -> Measured:
    """Without `cache`, the compile cache starts cold. Watching the memory costs a little time."""
    with tempfile.TemporaryDirectory() as cold, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache or cold)}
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
