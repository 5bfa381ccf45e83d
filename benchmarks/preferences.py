"""A reward model on people's votes for the more convincing argument, tested on other topics."""

import random
from pathlib import Path
from typing import Any

from benchmarks.harness import measure, raygpt, write_records

MODEL, TRAIN_PAIRS, TEST_PAIRS, TEST_TOPICS = "distilbert/distilgpt2", 1000, 500, 4


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    topics: dict[str, list[dict[str, str]]] = {}
    for file in sorted((data / "pref_ukp_convarg").glob("*.csv")):
        prompt = file.stem.replace("-", " ").replace("_", ": ") + "\n"
        for line in file.read_text().splitlines()[1:]:
            _, winner, *sides = line.split("\t")
            chosen, rejected = sides if winner == "a1" else sides[::-1]
            pair = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
            topics.setdefault(file.stem.partition("_")[0], []).append(pair)

    dice = random.Random(0)
    tested = dice.sample(sorted(topics), TEST_TOPICS)
    train, test = (
        write_records(
            scratch / f"{count}.jsonl",
            dice.sample([p for t in topics if (t in tested) == held for p in topics[t]], count),
        )
        for held, count in ((False, TRAIN_PAIRS), (True, TEST_PAIRS))
    )
    result = measure(
        raygpt("reward", data=train, eval_data=test, model=MODEL, out=scratch / "out")
    ).result
    return {"accuracy": result["val_accuracy"], "longer_wins": result["val_longer_wins"]}
