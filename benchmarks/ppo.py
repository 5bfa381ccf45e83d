"""Episodes a second in PPO on distilgpt2, against TRL, and the reward that each gets for its KL."""

import random
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import measure, peer, raygpt, write_records
from llm.model.stored import Model
from llm.storage import Location
from llm.train.journal import read_metrics

MODEL, TRL, ITERATIONS, EPISODES = "distilbert/distilgpt2", "1.12.0", 7, 64
SHARED = {"minibatches": 4, "passes": 2, "lr": 2e-5, "kl_weight": 0.05, "max_tokens": 32}
PROMPT_TOKENS = {"even": (8, 8), "ragged": (2, 24)}


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    lines = (data / "sentiment_sst2" / "train.tsv").read_text().splitlines()
    sentences = [line.rpartition("\t")[::2] for line in lines]
    accuracy = _train_reward(sentences, scratch / "reward")
    texts = [text for text, _ in sentences]
    results = {case: _compare(case, texts, scratch) for case in only or ["even"]}
    return results | {
        "reward_accuracy": accuracy,
        "ratio": min(r["ratio"] for r in results.values()),
    }


def _train_reward(sentences: list[tuple[str, str]], out: Path) -> float:
    good, bad = ([text for text, label in sentences if label == wanted] for wanted in "10")
    pairs = [
        {"prompt": f"{n}.", "chosen": f" {good[n]}", "rejected": f" {bad[n]}"} for n in range(1200)
    ]
    data = write_records(out.with_suffix(".jsonl"), pairs)
    return measure(raygpt("reward", data=data, model=MODEL, out=out, compile=False)).result[
        "val_accuracy"
    ]


def _compare(case: str, texts: list[str], scratch: Path) -> dict[str, Any]:
    tokenizer, dice = Model.open(MODEL).tokenizer, random.Random(0)
    cut = [
        ids[: dice.randint(*PROMPT_TOKENS[case])] for ids in tokenizer.encode_all(texts) if ids[8:]
    ]
    prompts = [{"prompt": tokenizer.decode(ids)} for ids in cut[: ITERATIONS * EPISODES]]
    file, out = write_records(scratch / f"{case}.jsonl", prompts), scratch / case
    held_out = write_records(scratch / "held-out.jsonl", prompts[:1])
    settings = {"data": file, "eval_data": held_out, "model": MODEL, "reward": scratch / "reward"}
    measure(
        raygpt(
            "ppo",
            **settings,
            **SHARED,
            steps=ITERATIONS,
            eval_every=ITERATIONS,
            compile=True,
            out=out,
        )
    )
    rows = read_metrics(Location.of(out))
    sides = {
        "ours": {
            "seconds": [sum(v for k, v in row.items() if k.endswith("_seconds")) for row in rows],
            **{name: [row[name] for row in rows] for name in ("reward", "kl")},
        }
    }
    job = SHARED | {
        "prompts": str(file),
        "model": MODEL,
        "reward": str(scratch / "reward" / "model"),
    }
    for name, pure, iterations in [("trl", False, ITERATIONS), ("trl_pure_bf16", True, 3)]:
        given = job | {"pure": pure, "iterations": iterations, "episodes": EPISODES}
        sides[name] = measure(peer("trl_ppo.py", given, f"trl-{TRL}")).result

    speeds = {
        name: EPISODES / statistics.median(side["seconds"][1:]) for name, side in sides.items()
    }
    kl = min(max(sides[name]["kl"]) for name in ("ours", "trl"))
    return {
        "runs": sides,
        "phases": {
            k: statistics.median(r[k] for r in rows[1:]) for k in rows[0] if k.endswith("_seconds")
        },
        "episodes_per_second": speeds,
        "reward_at_kl": {"kl": kl}
        | {name: _reward_at(kl, sides[name]) for name in ("ours", "trl")},
        "ratio": speeds["ours"] / speeds["trl"],
    }


def _reward_at(kl: float, side: dict[str, list[float]]) -> float:
    """Iterations are noisy, so this is read off a line through all, against the root of KL."""
    line = np.polyfit(np.sqrt(np.clip(side["kl"], 0, None)), side["reward"], 1)
    return float(np.polyval(line, np.sqrt(kl)))
