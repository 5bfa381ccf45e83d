"""Do PPO and GRPO, at their defaults, improve quite different rewards on held-out prompts?"""

import itertools
import random
from pathlib import Path
from typing import Any

from benchmarks.harness import measure, prepare_text, raygpt, write_records

STEPS = 40
CODE = """
def twelve_words(prompts, responses, **columns):
    return [-abs(len(text.split()) - 12) / 4 for text in responses]

def no_letter_e(prompts, responses, **columns):
    return [-10 * text.count("e") / (len(text) + 1) for text in responses]
"""


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    """The model is like the quickstart's, and has also learned to name a digit at random."""
    sample, dice = scratch / "sample", random.Random(0)
    measure(raygpt("sample-data", out=sample))
    shards = prepare_text(sample / "corpus.jsonl", 2048, scratch)
    shape = {"model": "tiny", "steps": 220, "batch_size": 32, "seq_len": 128}
    measure(raygpt("pretrain", data=shards, **shape, out=scratch / "base"))

    choices = list(itertools.permutations(range(10), 3))
    questions = [f"Which is the largest of {a}, {b} and {c}?" for a, b, c in choices]
    pairs = list(zip(questions, choices, strict=True))
    guesses = [{"prompt": q, "completion": f"It is {dice.choice(c)}."} for q, c in pairs * 2]
    checked = write_records(
        scratch / "largest.jsonl", [{"prompt": q, "answer": max(c)} for q, c in pairs]
    )
    talks, tuning = (
        sample / "conversations.jsonl",
        {"optimizer": "muon", "lr": 0.003, "batch_size": 64},
    )
    both = write_records(scratch / "both.jsonl", guesses)
    both.write_text(both.read_text() + talks.read_text())
    measure(raygpt("sft", data=both, model=scratch / "base", **tuning, out=scratch / "sft"))

    (code := scratch / "rewards.py").write_text(CODE)
    rewards = {name: (f"{code}:{name}", talks) for name in ("twelve_words", "no_letter_e")}
    rewards["final-number"] = ("final-number", checked)
    results = {}
    for stage, (name, (reward, prompts)) in itertools.product(
        only or ["ppo", "grpo"], rewards.items()
    ):
        settings = {"data": prompts, "model": scratch / "sft", "reward": reward, "steps": STEPS}
        result = measure(raygpt(stage, **settings, out=scratch / f"{stage}-{name}")).result
        results[f"{stage} {name}"] = [result["held_out"][when] for when in ("before", "after")]
    return results
