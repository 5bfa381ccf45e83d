"""A head and two workers that share no disk, a real S3 server, and a user on another machine."""

import json

import numpy as np
import pytest

from tests.cluster.network import await_line, await_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]
NODE = ["--block", "--object-store-memory=300000000"]
QUICK_DEATHS = {"RAY_health_check_period_ms": "1000", "RAY_health_check_initial_delay_ms": "0"}
REWARD = """
from scale import FACTOR

def short(prompts, responses, **columns):
    return [-FACTOR * len(response) for response in responses]
"""


class Cluster:
    def __init__(self, network):
        self.network = network
        self.store, self.head, self.user = (network.add_host() for _ in range(3))
        self.url = f"http://{self.head.address}:8265"
        network.environment |= {
            "AWS_ENDPOINT_URL": f"http://{self.store.address}:8333",
            "AWS_ACCESS_KEY_ID": "raygpt",
            "AWS_SECRET_ACCESS_KEY": "not-for-the-logs",
            "AWS_REGION": "us-east-1",
            "GLOO_SOCKET_IFNAME": "eth0",
            "RAYGPT_API_KEY": "nor-is-this",
        }
        self.start_store()
        flags = ["--head", "--num-cpus=0", f"--dashboard-host={self.head.address}"]
        await_line(self._start_ray(self.head, *flags, **QUICK_DEATHS), "Ray runtime started")
        self.workers = [self.add_worker(), self.add_worker()]
        await_until(lambda: self.user.run("python", "-c", MAKE_BUCKET).returncode == 0, "S3", 20)

    def start_store(self):
        flags = [f"-ip={self.store.address}", "-master.volumeSizeLimitMB=256", "-volume.max=32"]
        self.store.start("weed", "server", "-s3", "-dir=.", "-master.telemetry=false", *flags)

    def add_worker(self):
        host = self.network.add_host()
        flags = [f"--address={self.head.address}:6379", "--num-cpus=1"]
        await_line(self._start_ray(host, *flags), "Ray runtime started")
        return host

    def replace(self, *hosts):
        self.workers = [self.add_worker() if host in hosts else host for host in self.workers]

    def submit(self, *command, **environment):
        return self.user.run(
            "raygpt", "submit", "--address", self.url, "--", *command, **environment
        )

    def read(self, uri):
        return self.user.python(
            f"from llm.storage import *; print(Location({uri!r}).read().decode())"
        )

    def metrics(self, out):
        return [json.loads(line) for line in self.read(f"{out}/metrics.jsonl").split("\n") if line]

    def _start_ray(self, host, *flags, **environment):
        return host.start(
            "ray", "start", *NODE, f"--node-ip-address={host.address}", *flags, **environment
        )


@pytest.fixture(scope="module")
def cluster(network):
    return Cluster(network)


def test_check_passes_on_s3_and_names_a_folder_that_is_not_shared(cluster):
    passed = cluster.submit("check", "--out", "s3://ours/runs", "--workers", 2)
    assert passed.returncode == 0, passed.stderr
    assert passed.stderr.count("ok   ") == 5
    assert "3 nodes read and wrote" in passed.stderr

    local = cluster.network.scratch / "runs"
    command = ["raygpt", "check", "--out", local, "--workers", 2]
    failed = cluster.user.run("ray", "job", "submit", "--address", cluster.url, "--", *command)
    assert failed.returncode == 1
    assert "FAILED  storage" in failed.stdout


@pytest.mark.parametrize(
    ("line", "environment", "message"),
    [
        ("sample-data --out {scratch}/data", {}, "is not on the cluster's other nodes"),
        ("sample-data --out data", {}, "would be deleted with the job"),
        ("check --out s3://ours --workers 3", {}, "has room for 2"),
        ("check --out s3://ours", {"RAY_AUTH_TOKEN": "wrong"}, "set RAY_AUTH_TOKEN"),
    ],
    ids=["local out", "relative out", "too many", "wrong token"],
)
def test_what_cannot_work_is_refused(cluster, line, environment, message):
    refused = cluster.submit(*line.format(scratch=cluster.network.scratch).split(), **environment)
    assert refused.returncode == 2, refused.stderr
    assert message in refused.stderr
    assert "Traceback" not in refused.stderr


def test_the_quickstart_survives_lost_nodes_and_is_served(cluster):
    out, user = "s3://ours/quickstart", cluster.user
    (user.disk / "judge.py").write_text(REWARD)
    (user.disk / "scale.py").write_text("FACTOR = 0.1")
    pretrain = {"steps": 300, "batch-size": 4, "seq-len": 32, "precision": "fp32", "lr": 0.002}
    settings = {
        "pretrain": pretrain | {"checkpoint-every": 20},
        "sft": {"steps": 200, "batch-size": 4},
        "reward": {"steps": 2},
        "ppo": {"steps": 30, "batch-size": 8, "checkpoint-every": 2, "reward": "judge.py:short"}
        | {"workers": 2},
        "tour": {"questions": 4},
    }
    flags = [f"--{stage}.{k}={v}" for stage, given in settings.items() for k, v in given.items()]
    job = user.start(
        "raygpt",
        "submit",
        "--address",
        cluster.url,
        "--",
        "run",
        "quickstart",
        "--out",
        out,
        *flags,
    )

    await_line(job, "pretrain 1/300")
    user.python(AWAIT_CHECKPOINT.format(out=f"{out}/pretrain"))
    cluster.workers[0].kill()
    await_line(job, "pretrain: 300 steps on 1 CPU worker,")
    cluster.replace(cluster.workers[0])
    await_line(job, "there is room for more workers")
    await_line(job, "pretrain: 300 steps on 2 CPU workers", count=2)

    await_line(job, "sft 1/200")
    leaving = cluster.workers[1]
    cluster.head.python(DRAIN.format(address=leaving.address))
    await_line(job, "a node has notice to drain")
    await_line(job, "sft: 200 steps on 1 CPU worker,")
    leaving.kill()
    cluster.replace(leaving)

    await_line(job, "ppo 1/30")
    user.python(AWAIT_CHECKPOINT.format(out=f"{out}/ppo"))
    for host in cluster.workers:
        host.kill()
    await_line(job, "waiting for 2 workers with 1 CPU each")
    cluster.replace(*cluster.workers)
    await_line(job, "Serve the model with", seconds=400)
    log = job.log.read_text()
    print(log)
    assert job.wait() == 0
    after_notice = log.partition("notice to drain")[2].partition("reward: ")[0]
    assert "resuming after step" in after_notice, "nothing but the notice saves so early"
    assert "a worker failed" not in after_notice
    assert "resuming after step" in log.partition("ppo: ")[2]
    assert [row["step"] for row in cluster.metrics(f"{out}/ppo")] == list(range(1, 31))

    same = [f"--{name}={value}" for name, value in pretrain.items()]
    unbroken = user.run(
        "raygpt",
        "pretrain",
        "--data",
        f"{out}/prepare",
        "--model=tiny",
        "--out=s3://ours/unbroken",
        *same,
    )
    assert unbroken.returncode == 0, unbroken.stderr
    losses = (
        [row["loss"] for row in cluster.metrics(run)]
        for run in (f"{out}/pretrain", "s3://ours/unbroken")
    )
    np.testing.assert_allclose(*losses, atol=1e-4)

    deployed = user.run(
        "raygpt", "serve", "--address", cluster.url, "--model", f"{out}/ppo", "--host=0.0.0.0"
    )
    assert deployed.returncode == 0, deployed.stderr
    assert user.python(QUERY.format(host=cluster.head.address)).strip() == "ppo"
    secrets = [
        value
        for name, value in cluster.network.environment.items()
        if name.endswith(("_KEY", "_TOKEN"))
    ]
    written = log + deployed.stderr + cluster.read(f"{out}/ppo/config.yaml")
    assert not [secret for secret in secrets if secret in written]


def test_a_read_outlasts_a_restart_of_the_store(cluster):
    cluster.user.python(
        "from llm.storage import *; Location('s3://ours/kept').write(b'still here')"
    )
    cluster.store.kill()
    reader = cluster.user.start(
        "python", "-c", "from llm.storage import *; print(Location('s3://ours/kept').read())"
    )
    with pytest.raises(Exception, match="timed out"):
        reader.wait(3)
    cluster.start_store()
    await_line(reader, "still here")


MAKE_BUCKET = """
import os, pyarrow.fs as fs
s3 = fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], allow_bucket_creation=True)
s3.create_dir("ours")
"""
AWAIT_CHECKPOINT = """
import time
from llm.storage import Location
while not any(file.name == "manifest.json" for file in Location("{out}/checkpoints").files()):
    time.sleep(0.2)
"""
DRAIN = """
import ray, subprocess
ray.init("auto")
(node,) = [n["NodeID"] for n in ray.nodes() if n["NodeManagerAddress"] == "{address}"]
gcs = ray.get_runtime_context().gcs_address
reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot"]
subprocess.run(["ray", "drain-node", "--address", gcs, "--node-id", node, *reason], check=True)
"""
QUERY = """
import openai, os
client = openai.OpenAI(base_url="http://{host}:8000/v1", api_key=os.environ["RAYGPT_API_KEY"])
messages = [dict(role="user", content="What does it do?")]
print(client.chat.completions.create(model="ppo", messages=messages).model)
"""
