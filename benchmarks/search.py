"""What each search at answer time gains and costs, on the arithmetic in GSM8K's solutions."""

import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import measure, raygpt, read_lines, server, write_records
from llm.evals.statistics import share
from llm.rl.reward_code import final_number
from llm.web import post_json

MODEL, JUDGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TRAINING, HELD_OUT, TIMED = 200, 100, 10
SAMPLING = {"temperature": 0.8, "max_tokens": 64}
METHODS: dict[str, dict[str, Any]] = {"one": {}, "greedy": {"temperature": 0}}
METHODS |= {name: {"search": {"method": name, "n": 8}} for name in ("vote", "best_of", "tree")}


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    held_out = dict(_sums(data / "gsm8k/test.jsonl")[:HELD_OUT])
    training = [s for s in _sums(data / "gsm8k/train_first1000.jsonl") if s[0] not in held_out]
    if not (judge := scratch / "judge").exists():
        _train_judge(dict(training[:TRAINING]), judge)
    results = {}
    with server(lambda port: raygpt("serve", model=MODEL, reward=judge, port=port)) as url:
        for name in only or METHODS:
            ask = partial(_ask, url, METHODS[name])
            with ThreadPoolExecutor(8) as clients:
                replies = list(clients.map(ask, held_out))
            right = [
                final_number(texts[0]) == n
                for (texts, _), n in zip(replies, held_out.values(), strict=True)
            ]
            began = time.perf_counter()
            for question in list(held_out)[:TIMED]:
                ask(question)
            results[name] = share("accuracy", list(map(float, right))) | {
                "tokens": statistics.mean(tokens for _, tokens in replies),
                "seconds": (time.perf_counter() - began) / TIMED,
            }
    return results


def _sums(file: Path) -> list[tuple[str, Decimal]]:
    steps = (re.findall(r"<<(\d+)([-+*/])(\d+)=(\d+)>>", r["answer"]) for r in read_lines(file))
    sums = {f"What is {a} {op} {b}?": Decimal(c) for found in steps for a, op, b, c in found}
    return random.Random(0).sample(sorted(sums.items()), len(sums))


def _train_judge(sums: dict[str, Decimal], out: Path) -> None:
    """On the model's own answers, with the right ones above the wrong."""
    with (
        server(lambda port: raygpt("serve", model=MODEL, port=port)) as url,
        ThreadPoolExecutor(16) as clients,
    ):
        replies = list(clients.map(partial(_ask, url, {"n": 6}), sums))
    records = (
        {
            "prompt": question,
            "responses": texts,
            "scores": [int(final_number(t) == n) for t in texts],
        }
        for (question, n), (texts, _) in zip(sums.items(), replies, strict=True)
    )
    file = write_records(out.with_name("answers.jsonl"), records)
    measure(raygpt("reward", data=file, model=JUDGE, batch_size=4, epochs=2, lr=5e-5, out=out))


def _ask(url: str, options: dict[str, Any], question: str) -> tuple[list[str], int]:
    body = {"messages": [{"role": "user", "content": question}], "seed": sum(question.encode())}
    reply = post_json(f"{url}/v1/chat/completions", body | SAMPLING | options, None)
    return [c["message"]["content"] for c in reply["choices"]], reply["usage"]["completion_tokens"]
