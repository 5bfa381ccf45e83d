"""GGUF files, in llama.cpp itself."""

import json
import os
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest

from jobs.export import ExportSettings, export
from llm.engine.engine import Engine, EngineSettings
from llm.engine.request import Request, Sampling
from llm.model.config import GPTConfig, RotaryScaling, classic_config
from llm.model.stored import Model
from llm.storage import Location
from tests.helpers import await_until, random_model

SERVER = shutil.which("llama-server", path=f".tools/bin:.peers/llama.cpp:{os.environ['PATH']}")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SERVER, reason="needs llama-server")]
QWEN3 = GPTConfig("qwen3", 410, 192, 64, 2, 4, 2, 32, 96, tied=True)
CONFIGS = {
    "qwen3": QWEN3,
    "qwen2": replace(QWEN3, family="qwen2", head_dim=16, qkv_bias=True, tied=False),
    "llama3": replace(QWEN3, family="llama", rotary_scaling=RotaryScaling(8, 1, 4, 32)),
    "gpt2": classic_config(401, 192, 64, 2, 2, 128),
}
TEXT = "It's 1,234.5 km to\n\n  Zürich, 日本 and हिन्दी. The"


@contextmanager
def llama_cpp(file):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, **body):
        data = json.dumps(body).encode() if body else None
        with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/{route}", data) as reply:
            return json.load(reply)

    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "192", "--offline"]
    with subprocess.Popen([SERVER, "-m", file, "--port", str(port), *exact]) as server:
        try:
            await_until(lambda: server.poll() is not None or ask("health"))
            yield ask
        finally:
            server.kill()


@pytest.mark.parametrize("name", [*CONFIGS, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_llama_cpp_gives_the_same_ids_and_greedy_text(name, tokenizer, tmp_path, from_hub):
    folder, file = str(tmp_path / "model"), str(tmp_path / "model.gguf")
    if name in CONFIGS:
        random_model(CONFIGS[name], tokenizer).save(Location.of(folder))
    else:
        folder = from_hub(name)
    export(ExportSettings(model=folder, out=file, format="gguf"))
    model = Model.open(folder)
    request = Request(model.tokenizer.encode(TEXT), Sampling(max_tokens=24, temperature=0))
    list(Engine(model, EngineSettings(precision="fp32")).run([request]))
    unused = [[id, False] for id in range(model.tokenizer.size, model.config.vocab_size)]
    with llama_cpp(file) as ask:
        assert ask("tokenize", content=TEXT)["tokens"] == request.prompt
        greedy = {"n_predict": 24, "temperature": 0, "return_tokens": True, "logit_bias": unused}
        ids = ask("completion", prompt=TEXT, **greedy)["tokens"]
    assert ids == request.response[: len(ids)]
    assert len(ids) == 24 or ids[-1] in model.stop_ids
