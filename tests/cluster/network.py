"""Hosts in network namespaces, joined to one another and to nothing else."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"
# Each host sees a folder of its own at the scratch path.
PRIVATE = 'mount --bind "$0" "$1" && cd "$1" && shift && exec "$@"'


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def await_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


class Network:
    def __init__(self):
        self.name, self.hosts = f"rg{secrets.token_hex(3)}", []
        self.folder = Path(tempfile.mkdtemp(prefix="rg", dir="/tmp"))  # Short, for Ray's sockets.
        self.scratch = self.folder / "s"
        self.scratch.mkdir()
        self.environment = {
            "PATH": os.pathsep.join(
                [str(Path(sys.executable).parent), str(TOOLS), os.environ["PATH"]]
            ),
            "HOME": str(self.scratch),
            "TMPDIR": str(self.scratch),
            "PYTHONUNBUFFERED": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        ip("netns", "add", self.name)
        ip("-n", self.name, "link", "add", "switch", "up", "type", "bridge")

    def add_host(self):
        self.hosts.append(Host(self, len(self.hosts) + 1))
        return self.hosts[-1]

    def close(self):
        for host in self.hosts:
            host.kill()
            ip("netns", "delete", host.name)
        ip("netns", "delete", self.name)
        shutil.rmtree(self.folder, ignore_errors=True)


class Host:
    def __init__(self, network, number):
        self.network, self.name, self.address = (
            network,
            f"{network.name}-{number}",
            f"10.77.0.{number}",
        )
        self.disk = network.folder / str(number)
        self.disk.mkdir()
        (self.disk / "ray_bootstrap_config.yaml").write_text("{}")  # No questions to a cloud.
        ip("netns", "add", self.name)
        ip(
            "-n",
            network.name,
            "link",
            "add",
            f"p{number}",
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            self.name,
        )
        ip("-n", network.name, "link", "set", f"p{number}", "master", "switch", "up")
        ip("-n", self.name, "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            ip("-n", self.name, "link", "set", device, "up")

    def run(self, *command, timeout=240, **environment):
        return subprocess.run(
            self._inside(command),
            env=self.network.environment | environment,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def python(self, code):
        done = self.run("python", "-c", code)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *command, **environment):
        """In the background. Its output gathers in `log`."""
        log = self.disk / f"{secrets.token_hex(4)}.log"
        with log.open("w") as file:
            env = self.network.environment | environment
            process = subprocess.Popen(self._inside(command), env=env, stdout=file, stderr=file)
        process.log = log
        return process

    def kill(self):
        """Everything in this namespace is ours."""
        while pids := ip("netns", "pids", self.name).split():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)

    def _inside(self, command):
        private = ["sh", "-c", PRIVATE, self.disk, self.network.scratch]
        return ["ip", "netns", "exec", self.name, *map(str, [*private, *command])]


def await_line(process, text, count=1, seconds=240):
    """Wait until a background process has printed `text` so many times."""

    def printed():
        ended = process.poll() is not None
        log = process.log.read_text()
        assert log.count(text) >= count or not ended, log
        return log.count(text) >= count

    try:
        await_until(printed, repr(text), seconds)
    except AssertionError:
        print(process.log.read_text())
        raise
