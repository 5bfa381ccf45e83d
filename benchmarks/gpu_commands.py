"""`raygpt pretrain` and `raygpt serve` on a GPU, with Ray, DeepSpeed and HTTP in the way."""

import json
import random
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import ROUNDS, measure, prepare_text, raygpt, server
from benchmarks.load import Turn, drive
from llm.storage import Location
from llm.train.journal import read_metrics

VOCAB_SIZE, STEP_TOKENS = 50_257, 1 << 19
STEPS, WARM_STEPS = 5, 2
LENGTHS = {"gpt2-124m": 1024, "1b": 2048}
CLIENTS, TOKENS = (1, 32, 256), 128


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    """Each preset is trained for a few steps with its default settings, and then served."""
    shards, results = prepare_text(data / "gutenberg", VOCAB_SIZE, scratch), {}
    for preset in only or LENGTHS:
        results[f"pretrain {preset}"] = _pretrain(preset, shards, scratch / preset)
        print(json.dumps(results), file=sys.stderr, flush=True)  # A GPU's time may run out.
        results[f"serve {preset}"] = _serve(scratch / preset)
    return results


def _pretrain(preset: str, shards: Path, out: Path) -> dict[str, Any]:
    size = {"steps": STEPS, "batch_size": STEP_TOKENS // LENGTHS[preset]}
    long_run = {"compile": True, "schedule": "constant"}  # No checkpoint among the timed steps.
    measure(raygpt("pretrain", data=shards, model=preset, out=out, **size, **long_run))
    warm = read_metrics(Location.of(out))[WARM_STEPS:]
    names = ("tokens_per_second", "utilisation")
    return {name: sorted(row[name] for row in warm) for name in names}


def _serve(model: Path) -> dict[str, Any]:
    dice, results = random.Random(0), {}

    def rate(url: str, clients: int) -> dict[str, float]:
        prompts = (dice.choices(range(VOCAB_SIZE), k=TOKENS) for _ in range(2 * clients))
        return drive(url, [[Turn(ids, TOKENS)] for ids in prompts], clients)

    with server(lambda port: raygpt("serve", model=model, port=port, max_batch=256)) as url:
        for clients in CLIENTS:
            rounds = [rate(url, clients) for _ in range(ROUNDS)]
            medians = {key: statistics.median(r[key] for r in rounds) for key in rounds[0]}
            results[f"{clients} clients"] = medians
    return results
