"""Ray's real autoscaler, through cluster/local.py, with nodes that declare GPUs."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from llm.storage import Location
from tests.cluster.network import await_line, await_until, ip
from tests.helpers import CONFIG, random_model

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
SUBMIT = ["raygpt", "submit", "--address", "http://127.0.0.1:8265"]
WATCH = """
import json, os, time, urllib.request

def get(path):
    headers = {"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]}
    request = urllib.request.Request(f"http://127.0.0.1:8265/api/v0/{path}", headers=headers)
    listed = json.load(urllib.request.urlopen(request))["data"]["result"]["result"]
    return [item for item in listed if item["state"] == "ALIVE"]

while True:
    workers = sum(not node["is_head_node"] for node in get("nodes"))
    replicas = sum("ServeReplica" in actor["class_name"] for actor in get("actors?limit=999"))
    print(json.dumps({"workers": workers, "replicas": replicas}))
    time.sleep(1)
"""
LOAD = """
import openai
client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
ask = dict(model="endless", prompt="a", max_tokens=10**6, logit_bias={0: -100}, stream=True)
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor(8).map(lambda _: list(client.completions.create(**ask)), range(8)))
"""


@pytest.fixture(scope="module")
def host(network):
    host = network.add_host()
    cluster = host.start("python", Path(__file__).parents[2] / "cluster" / "local.py")
    await_line(cluster, "ready")
    host.watcher = host.start("python", "-c", WATCH)
    yield host
    host.watcher.kill()
    cluster.terminate()
    cluster.wait(30)
    await_until(lambda: not ip("netns", "pids", host.name), "the cluster's processes to end", 10)


def await_count(host, name, count):
    def latest():
        assert host.watcher.poll() is None, host.watcher.log.read_text()
        lines = host.watcher.log.read_text().split("\n")[:-1]
        return lines and json.loads(lines[-1])[name] == count

    await_until(latest, f"{count} {name}", 90)


def test_workers_come_up_from_zero_for_a_job_and_go_again(host, shards):
    shutil.copytree(shards, host.disk / "shards")
    line = [
        "pretrain",
        "--data=shards",
        "--model=tiny",
        "--steps=5",
        f"--out={host.network.scratch}/run",
    ]
    refused = host.run(*SUBMIT, "--", *line, "--workers=3")
    assert refused.returncode == 2
    assert "has room for 2" in refused.stderr

    await_count(host, "workers", 0)
    job = host.start(*SUBMIT, "--", *line, "--workers=2")
    await_count(host, "workers", 2)
    assert job.wait(240) == 0, job.log.read_text()
    assert "waiting for 2 workers with 1 CPU and 1 GPU each" in job.log.read_text()
    assert (host.disk / "run/model/config.json").exists()
    await_count(host, "workers", 0)


def test_replicas_follow_the_load(host, tokenizer):
    random_model(replace(CONFIG, context=1 << 20), replace(tokenizer, chat_template=None)).save(
        Location.of(host.disk / "endless")
    )
    flags = ["--replicas=1:2", "--max-batch=4", "--downscale-after=5"]
    deployed = host.run("raygpt", "serve", *SUBMIT[2:], "--model=endless", *flags)
    assert deployed.returncode == 0, deployed.stderr
    await_count(host, "replicas", 1)
    load = host.start("python", "-c", LOAD)
    await_count(host, "replicas", 2)
    assert load.poll() is None, load.log.read_text()
    load.kill()
    await_count(host, "replicas", 1)
