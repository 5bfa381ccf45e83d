"""Real tokens a second in SFT, reward training and DPO on SmolLM2-135M, against TRL."""

import gzip
import json
import random
from pathlib import Path
from typing import Any

from benchmarks.harness import measure, peer, raygpt, write_records
from llm.storage import Location
from llm.train.journal import read_metrics

MODEL, TRL = "HuggingFaceTB/SmolLM2-135M", "1.21.0"
JOB = {"batch_size": 8, "seq_len": 1024, "lr": 1e-5}
STEPS, WARM_STEPS, MOST_CHARACTERS = 10, 3, 2500


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    """A case is a stage, or STAGE+compile to compile both sides."""
    results = {}
    for case in only or ["sft", "reward", "dpo"]:
        stage, _, compiled = case.partition("+")
        records = _talks(data) if stage == "sft" else _pairs(data)
        records = [record for record in records if len(json.dumps(record)) < MOST_CHARACTERS]
        records = random.Random(0).sample(records, STEPS * int(JOB["batch_size"]))
        file, out = write_records(scratch / f"{case}.jsonl", records), scratch / case
        held_out = write_records(
            scratch / "held-out.jsonl", [min(records, key=lambda r: len(str(r)))]
        )
        settings = JOB | {"data": str(file), "model": MODEL, "compile": bool(compiled)}
        measure(raygpt(stage, **settings, eval_data=held_out, eval_every=STEPS, out=out))
        ours = [
            (row["tokens"], row["tokens"] / row["tokens_per_second"])
            for row in read_metrics(Location.of(out))
        ]
        Location.of(out).delete()
        theirs = measure(peer("trl_steps.py", settings | {"stage": stage}, f"trl-{TRL}")).result[
            "steps"
        ]
        results[case] = {
            "ours": _speed(ours),
            "trl": _speed(theirs),
            "ratio": _speed(ours) / _speed(theirs),
        }
    return results | {"ratio": min(result["ratio"] for result in results.values())}


def _speed(steps: list[tuple[int, float]]) -> float:
    tokens, seconds = map(sum, zip(*steps[WARM_STEPS:], strict=True))
    return tokens / seconds


def _talks(data: Path) -> list[dict[str, str]]:
    lines = gzip.decompress(
        (data / "sft_dolly" / "dolly_subset.jsonl.gz").read_bytes()
    ).splitlines()
    return [
        {"prompt": f"{r['instruction']}\n\n{r['context']}\n", "completion": r["response"]}
        for r in map(json.loads, lines)
    ]


def _pairs(data: Path) -> list[dict[str, str]]:
    records = json.loads((data / "pref_qa_feedback" / "dev_feedback.json").read_bytes())
    return [
        {
            "prompt": f"{r['question']}\n",
            "chosen": r[f"prediction {won}"],
            "rejected": r[f"prediction {3 - won}"],
        }
        for r in records
        if (won := r["preference"][0])
    ]
