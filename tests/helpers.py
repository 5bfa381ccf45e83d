import json
import subprocess
import sys
import time
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil
import torch

from llm.model.attention import PackedAttention
from llm.model.config import GPTConfig
from llm.model.gpt import parameter_shapes
from llm.model.stored import Model

CPU = torch.device("cpu")
# The odd sizes keep ZeRO's partitions from falling between parameters.
CONFIG = GPTConfig(
    "qwen3",
    vocab_size=401,
    context=192,
    width=33,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=8,
    mlp_width=47,
    tied=True,
)
RAYGPT = [sys.executable, "-m", "jobs.cli"]


def random_model(config, tokenizer, seed=0):
    """No weight is zero or one, as in a fresh model, so that each of them shows in the output."""
    shapes = parameter_shapes(config)

    def weights(name):
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}{name}".encode()))
        return 0.15 * torch.randn(shapes[name], generator=generator) + name.endswith("norm.weight")

    return Model(config, tokenizer, weights)


def outputs_of(gpt, ids):
    """Logits [T, vocab] or scores [T], for one sequence alone."""
    positions = torch.arange(len(ids))
    return gpt.head(gpt(torch.as_tensor(ids).long(), positions, PackedAttention(positions[None])))


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def metrics(out, name="loss"):
    return [
        json.loads(line).get(name) for line in Path(out, "metrics.jsonl").read_text().splitlines()
    ]


def raygpt(*arguments, **options):
    command = [*RAYGPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=540, **options)


def client_for(url, key="none"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)


def fitting(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


@contextmanager
def background(*arguments):
    """A command with a Ray of its own. Whatever is left of it is ended afterwards."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RAYGPT, *map(str, arguments)], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def living(processes, named=""):
    """Those that still run. Any of them may end while it is looked at."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            alive = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            found += [process] * (alive and named in "".join(process.cmdline()[:1]))
    return found


def await_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
