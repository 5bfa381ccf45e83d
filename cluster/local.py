"""An autoscaling cluster on this machine, on loopback and behind a token, until Ctrl-C."""

import argparse
import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

from llm.cluster import EMBEDDED_ENVIRONMENT

ADDRESS = "http://127.0.0.1:8265"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one-node", action="store_true", help="this machine, with no autoscaler")
    one_node = parser.parse_args().one_node
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if _answers():
        sys.exit(f"something else answers at {ADDRESS}, such as a tunnel to another cluster")
    token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    with tempfile.TemporaryDirectory(prefix="raygpt-", dir="/tmp") as home:
        head = psutil.Popen(
            _command(one_node),
            env=_environment(Path(home), token),
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        family: set[psutil.Process] = set()
        try:
            while head.poll() is None and not _answers():
                time.sleep(0.5)
            if head.poll() is None:
                print(f"ready. In another terminal:\n  export RAY_AUTH_TOKEN={token}", flush=True)
                print(f"  raygpt submit --address {ADDRESS} -- check --out /tmp/runs --workers 2")
            while head.poll() is None:  # If the head dies, its children can no longer be found.
                family = {p for p in family if p.is_running()} | set(head.children(recursive=True))
                time.sleep(1)
            sys.exit("the head has stopped")
        except KeyboardInterrupt:
            family |= {head, *head.children(recursive=True)}
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(family, timeout=2)


def _command(one_node: bool) -> list[str]:
    start = [str(Path(sys.executable).with_name("ray")), "start", "--head", "--block"]
    start += ["--port=6379", "--object-store-memory=300000000"]
    config = f"--autoscaling-config={Path(__file__).resolve().with_suffix('.yaml')}"
    return start if one_node else [*start, "--num-cpus=0", "--num-gpus=0", config]


def _environment(home: Path, token: str) -> dict[str, str]:
    # Without this file in its home, a head asks cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    return {
        **os.environ,
        **EMBEDDED_ENVIRONMENT,
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "XDG_CACHE_HOME": cache,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_AUTH_TOKEN": token,
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # `ray start` posts once, even when told not to.
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "0",  # The second version lacks this provider's files.
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }


def _answers() -> bool:
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(ADDRESS, timeout=5)
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError)
    return True


if __name__ == "__main__":
    main()
