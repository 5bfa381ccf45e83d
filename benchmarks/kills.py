"""Twenty kills of workers and driver, with the layout changing, against an unbroken run."""

import contextlib
import random
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import ROOT, measure, prepare_text, raygpt
from llm.storage import Location
from llm.train.checkpoint import list_checkpoints
from llm.train.journal import read_metrics

KILLS = 20
RUN = {
    "model": "tiny",
    "steps": 160,
    "batch_size": 4,
    "seq_len": 32,
    "precision": "fp32",
    "lr": 0.002,
}


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    shards, dice = prepare_text(data / "tinyshakespeare", 512, scratch), random.Random(0)
    unbroken, broken = Location.of(scratch / "unbroken"), Location.of(scratch / "broken")
    measure(raygpt("pretrain", data=shards, **RUN, out=unbroken))

    kills: Counter[str] = Counter()
    during_a_save, layouts = 0, set()
    while kills.total() < KILLS:
        layout = {"workers": dice.randint(1, 2), "zero": dice.randint(0, 3)}
        layouts.add(tuple(layout.values()))
        command = raygpt("pretrain", data=shards, **RUN, **layout, checkpoint_every=1, out=broken)
        driver = psutil.Popen(command, stdout=subprocess.DEVNULL, cwd=ROOT)
        for victim in ["worker", "driver"][dice.random() < 0.4 or kills.total() == KILLS - 1 :]:
            workers = _await_progress(driver, broken)
            time.sleep(dice.random() * 0.2)
            (dice.choice(workers) if victim == "worker" else driver).kill()
            psutil.wait_procs(workers, timeout=60)
            kills[victim] += 1
            during_a_save += len((broken / "checkpoints").children()) > len(
                list_checkpoints(broken)
            )
    measure(raygpt("pretrain", data=shards, **RUN, out=broken))

    pairs = zip(read_metrics(unbroken), read_metrics(broken), strict=True)
    gap = max(abs(first["loss"] - second["loss"]) for first, second in pairs)
    return {
        "kills": kills,
        "during_a_save": during_a_save,
        "layouts": len(layouts),
        "largest_gap": gap,
    }


def _await_progress(driver: psutil.Popen, out: Location) -> list[psutil.Process]:
    """Wait for a new checkpoint, and give the workers."""
    start = max(list_checkpoints(out), default=0)
    while driver.poll() is None:
        with contextlib.suppress(OSError, psutil.Error):  # Files and processes come and go.
            if max(list_checkpoints(out), default=0) > start:
                family = driver.children(recursive=True)
                return [p for p in family if "RayTrainWorker" in "".join(p.cmdline())]
        time.sleep(0.05)
    raise SystemExit("the run ended before its last kill")
