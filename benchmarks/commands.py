"""Each command from the shell, from Python and as a Ray job, at one size and at ten times that."""

import contextlib
import csv
import json
import os
import random
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, read_lines, write_records
from cluster.local import ADDRESS
from jobs.commands import find_command
from llm import cluster, console

MODEL, SCALES = "HuggingFaceTB/SmolLM2-360M-Instruct", (1, 10)
SHELL = [sys.executable, "-m", "jobs.cli"]
Runner = Callable[[list[str]], object]


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    """`only` names interfaces. The shell always runs, as later commands read its small outputs."""
    interfaces = {"shell": _shell, "job": _job, "python": _python}
    seconds: dict[str, dict[str, list[float]]] = {}
    for scale in SCALES:
        _write_inputs(data, scratch / f"inputs-{scale}", scale)
    for interface in dict.fromkeys(["shell", *(only or interfaces)]):
        with interfaces[interface]() as execute:
            for scale in SCALES:
                for name, flags in _commands(data, scratch, interface, scale).items():
                    if (interface, name) != ("job", "report"):  # Its page is for this machine.
                        began = time.perf_counter()
                        execute([name, *map(str, flags)])
                        took = round(time.perf_counter() - began, 1)
                        seconds.setdefault(name, {}).setdefault(interface, []).append(took)
                        print(f"{name}, {interface}, x{scale}: {took} s", file=sys.stderr)
    return seconds


def _commands(data: Path, scratch: Path, interface: str, n: int) -> dict[str, list[Any]]:
    given, made, out = scratch / f"inputs-{n}", scratch / "shell-1", scratch / f"{interface}-{n}"
    text, pairs = ["--data", given / "web.jsonl"], ["--data", given / "pairs.jsonl"]
    tuned = ["--model", made / "sft"]
    rl = [*pairs, *tuned, "--reward", made / "reward", "--steps", n, "--batch-size", 32]
    commands: dict[str, list[Any]] = {
        "tokenizer": [*text, "--vocab-size", 8192],
        "prepare": [*text, "--tokenizer", made / "tokenizer"],
        "trace": ["--data", out / "prepare", "--phrase", "no such words"],
        "pretrain": ["--data", made / "prepare", "--model", "3m", "--tokens", 16_384 * n],
        "inspect": [*pairs, "--model", made / "pretrain", "--show", 3],
        "sft": [*pairs, "--model", made / "pretrain"],
        "reward": [*pairs, *tuned],
        "dpo": [*pairs, *tuned],
        "ppo": [*rl, "--max-tokens", 32],
        "grpo": [*rl, "--max-tokens", 32],
        "eval": ["--model", MODEL, "--task", "piqa", "--data", data / "eval_piqa/valid.jsonl"],
        "generate": ["--model", MODEL, "--prompt", "1, 2, 3,", "--max-tokens", 32 * n],
        "index": ["--data", given / "notes.jsonl"],
        "export": ["--model", MODEL if n > 1 else made / "sft", "--out", out / "export"],
        "plan": ["--model", f"{7 * n}B", "--gpus", 64 * n],
        "scaling": ["--data", given / "runs.csv"],
        "report": [*[made / "pretrain"] * n, "--out", out / "report.html"],
    }
    commands["eval"] += ["--limit", 20 * n]
    commands["generate"] += ["--temperature", 0]
    return {
        name: flags + ["--out", out / name] * find_command(name).is_stage
        for name, flags in commands.items()
    }


def _write_inputs(data: Path, folder: Path, n: int) -> None:
    folder.mkdir(exist_ok=True)
    dice, pages = random.Random(0), read_lines(data / "c4_sample/c4_demo.jsonl")
    lines = [line for page in pages for line in page["text"].splitlines() if len(line) < 2000]
    for name, count, each in (("web", 3000, 10), ("notes", 60, 2)):
        texts = ("\n".join(dice.choices(lines, k=each)) for _ in range(count * n))
        write_records(folder / f"{name}.jsonl", ({"text": text} for text in texts))
    records = json.loads((data / "sft_rasbt/instruction-data-with-preference.json").read_text())
    write_records(folder / "pairs.jsonl", records[: 100 * n])
    header, *runs = csv.reader((data / "chinchilla/svg_extracted_data.csv").open())
    with (folder / "runs.csv").open("w") as file:
        csv.writer(file).writerows([header, *dice.sample(runs, 24 * n)])


def _call(command: list[str]) -> None:
    subprocess.run(command, stdout=subprocess.DEVNULL, cwd=ROOT, check=True)


@contextlib.contextmanager
def _shell() -> Iterator[Runner]:
    yield lambda words: _call([*SHELL, *words])


@contextlib.contextmanager
def _job() -> Iterator[Runner]:
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    start = [sys.executable, "cluster/local.py", "--one-node"]
    with subprocess.Popen(start, stdout=subprocess.PIPE, cwd=ROOT) as head:
        try:
            assert head.stdout and head.stdout.readline().startswith(b"ready")
            yield lambda words: _call([*SHELL, "submit", "--address", ADDRESS, "--", *words])
        finally:
            head.terminate()


@contextlib.contextmanager
def _python() -> Iterator[Runner]:
    """In a program that has already started Ray."""

    def execute(words: list[str]) -> None:
        command = find_command(words[0])
        command.function(command.parse(words[1:]))

    console.output.quiet = True
    cluster.connect()
    try:
        yield execute
    finally:
        cluster.disconnect()
