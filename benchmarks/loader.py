"""Tokens a second from one worker's loader: from disk, and from an S3 server that is 30 ms away."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.corpus import write_corpus
from benchmarks.harness import ROOT, free_port, measure, raygpt
from llm import cluster
from llm.data.feeds import WindowFeed
from llm.data.order import GROUP_STEPS
from llm.data.shards import Shards
from llm.storage import Location

MEGABYTES, LATENCY, LENGTH, WORKERS, BATCH = 1000, 0.03, 2048, 8, 256


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    with _distant_store(scratch / "store") as remote:
        if not (local := scratch / "shards").exists():
            text, model = write_corpus(data, scratch / "text", MEGABYTES), "openai-community/gpt2"
            measure(raygpt("prepare", data=text, tokenizer=model, clean="none", out=local))
        for file in Location.of(local).files():
            (remote / file.name).write(file.read())
        cluster.connect()
        for path in (str(local), remote.uri):  # Ray's workers start, and connect.
            _read(path, 10**3, 1)
        return {
            name: {f"step {step:,}": _read(path, step, 3 * GROUP_STEPS) for step in (0, 10**6)}
            for name, path in {"disk": str(local), "s3": remote.uri}.items()
        }


def _read(path: str, start: int, steps: int) -> dict[str, float]:
    shards, began = Shards.open(path), time.perf_counter()
    feed = WindowFeed([shards.stream("train")], LENGTH, shards.tokenizer.start_id, BATCH, seed=0)
    batches = feed.batches(start, start + steps, 0, WORKERS)
    first, waited = next(batches), time.perf_counter() - began
    tokens = sum(
        len(each.tokens) for batch in itertools.chain([first], batches) for (each,) in batch
    )
    return {
        "first_batch_seconds": waited,
        "tokens_per_second": tokens / (time.perf_counter() - began),
    }


@contextlib.contextmanager
def _distant_store(folder: Path) -> Iterator[Location]:
    """SeaweedFS, which `make .tools/bin/weed` installs, behind a relay that delays each request."""
    folder.mkdir()
    port, near = free_port(), free_port()
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-volume.max=32"]
    flags += ["-master.volumeSizeLimitMB=256", f"-s3.port={port}", f"-s3.port.grpc={free_port()}"]
    command, quiet = (
        [str(ROOT / ".tools/bin/weed"), "server", "-s3", "-dir=.", *flags],
        subprocess.DEVNULL,
    )
    os.environ.update(AWS_ENDPOINT_URL=f"http://127.0.0.1:{near}", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_ACCESS_KEY_ID="any", AWS_SECRET_ACCESS_KEY="any", AWS_REGION="us-east-1")
    server = subprocess.Popen(command, cwd=folder, stdout=quiet, stderr=quiet)
    threading.Thread(target=asyncio.run, args=[_relay(near, port)], daemon=True).start()
    try:
        while not _accepts(port):
            assert server.poll() is None, "the store did not start: are its usual ports free?"
            time.sleep(0.2)
        Location("s3://benchmark/ready").write(b"")
        yield Location("s3://benchmark/shards")
    finally:
        server.kill()


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


async def _relay(near: int, far: int) -> None:
    async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
        with contextlib.closing(sink), contextlib.suppress(OSError):
            while chunk := await source.read(1 << 20):
                if delay and chunk.startswith((b"GET /", b"HEAD /")):
                    await asyncio.sleep(delay)
                sink.write(chunk)
                await sink.drain()

    async def connect(asked: asyncio.StreamReader, answer: asyncio.StreamWriter) -> None:
        with contextlib.closing(answer), contextlib.suppress(OSError):
            answered, ask = await asyncio.open_connection("127.0.0.1", far)
            await asyncio.gather(copy(asked, ask, LATENCY), copy(answered, answer, 0))

    await (await asyncio.start_server(connect, "127.0.0.1", near)).serve_forever()
