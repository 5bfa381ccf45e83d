"""Output tokens a second over HTTP: `raygpt serve` against a native build of llama-server."""

import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import raygpt, server
from benchmarks.llama_cpp import llama_server
from benchmarks.load import SAMPLING, Turn, drive
from llm.cluster import cores
from llm.engine.engine import Engine, EngineSettings
from llm.engine.request import Request, Sampling
from llm.model.device import tune_host
from llm.model.gguf_file import Stored, write_gguf
from llm.model.stored import Model

MODEL, SLOTS, SLOT_TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 1280, 3
PRECISIONS: list[Stored] = ["bf16", "int8"]
PEER_FLASH = {"bf16": "on", "int8": "off"}  # The best for many clients, and the best for one.
# Clients, conversations, and each turn's tokens in and out.
CASES: dict[str, tuple[int, int, Callable[[random.Random], list[tuple[int, int]]]]] = {
    "1": (1, 2, lambda _: [(128, 128)]),
    "8": (8, 8, lambda _: [(128, 128)]),
    "32": (32, 32, lambda _: [(128, 128)]),
    "ragged": (8, 16, lambda dice: [(round(2 ** dice.uniform(4, 10)), dice.randint(16, 256))]),
    "turns": (8, 8, lambda _: [(96, 32)] * 3),
}
WARM_UP = [[Turn([index + 100] * 16, 4)] for index in range(SLOTS)]
Side = Callable[[list[list[Turn]], int], dict[str, float]]


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    model = Model.open(MODEL)
    text = model.tokenizer.encode((data / "wikitext2_raw" / "wiki.test.raw").read_text())
    tune_host(cores())
    sides: dict[str, Callable[[], AbstractContextManager[Side]]] = {}
    for precision in PRECISIONS:
        write_gguf(model, file := scratch / f"{precision}.gguf", precision)
        sides[f"llama.cpp {precision}"] = partial(_server, partial(_peer, file))
        sides[f"raygpt {precision}"] = partial(_server, partial(_ours, precision))
        sides[f"engine {precision}"] = partial(_engine, model, precision)

    runs: dict[str, dict[str, list[dict[str, float]]]] = {case: {} for case in only or CASES}
    for round_, (name, start) in itertools.product(range(ROUNDS), sides.items()):
        with start() as side:  # One at a time, as even an idle server takes some of the cores.
            for case in (case for case in runs if case.isdigit() or "engine" not in name):
                work = _conversations(case, text, round_)
                runs[case].setdefault(name, []).append(side(work, CASES[case][0]))
                print(case, name, runs[case][name][-1], file=sys.stderr)
    results = {case: _summarise(rows) for case, rows in runs.items()}
    return results | {
        "ratio": results.get("32", [*results.values()][-1])["raygpt int8"]["to_best_peer"]
    }


def _conversations(case: str, text: list[int], round_: int) -> list[list[Turn]]:
    (_, count, shape), lengths = CASES[case], random.Random(0)
    dice = random.Random(f"{case} {round_}")
    return [
        [Turn(text[dice.randrange(len(text) - size) :][:size], new) for size, new in shape(lengths)]
        for _ in range(count)
    ]


def _summarise(runs: dict[str, list[dict[str, float]]]) -> dict[str, Any]:
    speeds = {name: sorted(run["tokens_per_second"] for run in rows) for name, rows in runs.items()}
    best = max(statistics.median(speeds[f"llama.cpp {precision}"]) for precision in PRECISIONS)
    return {
        name: {
            "tokens_per_second": [round(speed) for speed in speeds[name]],
            "first_token_seconds": round(
                statistics.median(r["first_token_seconds"] for r in rows), 3
            ),
            "to_best_peer": round(statistics.median(speeds[name]) / best, 2),
        }
        for name, rows in runs.items()
    }


def _ours(precision: str, port: int) -> list[str]:
    cache = SLOTS * SLOT_TOKENS
    return raygpt("serve", model=MODEL, precision=precision, port=port, cache_tokens=cache)


def _peer(file: Path, port: int) -> list[str]:
    flags = {"model": file, "port": port, "threads": cores(), "parallel": SLOTS}
    flags |= {"ctx-size": SLOTS * SLOT_TOKENS, "flash-attn": PEER_FLASH[file.stem], "cache-ram": 0}
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    return [str(llama_server()), *words, "--offline"]


@contextmanager
def _server(command: Callable[[int], list[str]]) -> Iterator[Side]:
    with server(command) as url:
        drive(url, WARM_UP, SLOTS)
        yield partial(drive, url)


@contextmanager
def _engine(model: Model, precision: Stored) -> Iterator[Side]:
    engine = Engine(model, EngineSettings(precision=precision, cache_tokens=SLOTS * SLOT_TOKENS))
    _without_http(engine, WARM_UP, SLOTS)
    yield partial(_without_http, engine)


def _without_http(engine: Engine, work: list[list[Turn]], clients: int) -> dict[str, float]:
    began, waits = time.perf_counter(), []
    for first in range(0, len(work), clients):
        sent, sampling = time.perf_counter(), dict[str, Any](SAMPLING)
        for (turn,) in work[first : first + clients]:
            engine.add(Request(turn.ids, Sampling(max_tokens=turn.new_tokens, **sampling)))
        while engine.busy:
            waits += [time.perf_counter() - sent for r in engine.step() if len(r.chosen) == 1]
    written = sum(turn.new_tokens for (turn,) in work)
    return {
        "tokens_per_second": written / (time.perf_counter() - began),
        "first_token_seconds": statistics.median(waits),
    }
