"""Tokens a second and peak memory on GPT-2 124M: ours, ours in a bare loop, and `transformers`."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import ROUNDS, Measured, measure, peer, raygpt
from llm.storage import Location
from llm.train.journal import read_metrics

STEPS, WARM_STEPS = 5, 2


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    """`only` is the sequences in a step."""
    job = {"steps": STEPS, "rows": int(only[0]) if only else 1}
    shards, text = scratch / "shards", data / "tinyshakespeare"
    measure(
        raygpt(
            "prepare",
            data=text,
            tokenizer="openai-community/gpt2",
            validation=0,
            clean="none",
            out=shards,
        )
    )
    settings = {
        "data": shards,
        "model": "gpt2-124m",
        "optimizer": "adamw",
        "lr": 1e-4,
        "compile": True,
    }
    runs: dict[str, list[tuple[float, Measured]]] = {}
    for round_ in range(ROUNDS):
        out = Location.of(scratch / f"run-{round_}")
        commands = {
            # With no wsd decay, no checkpoint falls among the timed steps.
            "ours": raygpt(
                "pretrain",
                **settings,
                schedule="constant",
                steps=job["steps"],
                batch_size=job["rows"],
                out=out,
            ),
            "bare_loop": [sys.executable, "-m", "benchmarks.bare_loop", json.dumps(job)],
            "transformers": peer("steps.py", job),
        }
        for name, command in commands.items():
            measured = measure(command, cache=scratch / "compiled", memory=True)
            speeds = measured.result.get("speeds") or [
                row["tokens_per_second"] for row in read_metrics(out)
            ]
            runs.setdefault(name, []).append((statistics.median(speeds[WARM_STEPS:]), measured))
        out.delete()

    results: dict[str, Any] = {
        name: {
            "tokens_per_second": sorted(speed for speed, _ in pairs),
            "largest_process_gb": max(measured.largest_process_gb for _, measured in pairs),
            "all_processes_gb": max(measured.all_processes_gb for _, measured in pairs),
        }
        for name, pairs in runs.items()
    }
    ours, bare, theirs = (statistics.median(r["tokens_per_second"]) for r in results.values())
    return results | {"overhead": 1 - ours / bare, "ratio": ours / theirs}
