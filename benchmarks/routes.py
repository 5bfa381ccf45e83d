"""Each route of the endpoint, with a small request and one of ten times the work."""

import statistics
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.commands import MODEL, SCALES
from benchmarks.harness import ROUNDS, measure, raygpt, read_lines, server, write_records
from llm.web import post_json

GUARD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:NEGATIVE"
WRITING = {"max_tokens": 32, "ignore_eos": True}


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    pages = read_lines(data / "c4_sample/c4_demo.jsonl")
    words = [word for page in pages for word in page["text"].split()]
    texts = (" ".join(words[start : start + 24]) for start in range(0, len(words), 24))
    if not (index := scratch / "index").exists():
        measure(raygpt("index", data=write_records(scratch / "a.jsonl", pages[:50]), out=index))
    servers: dict[str, dict[str, Any]] = {
        "alone": {"index": index, "feedback": scratch / "rankings"},
        "proxy": {"replicas": "1:2"},
        "guarded": {"guard": GUARD, "guard_threshold": 0.999999},
    }
    results = {}
    for name in only or servers:
        began = time.perf_counter()
        with server(partial(_command, servers[name])) as url:
            results[name] = {"start": [time.perf_counter() - began]}
            for route, ask in _requests(name, url, partial(next, texts)).items():
                results[name][route] = [_median_seconds(partial(ask, n)) for n in SCALES]
    return results


def _command(settings: dict[str, Any], port: int) -> list[str]:
    return raygpt("serve", model=MODEL, port=port, **settings)


def _requests(name: str, url: str, text: Callable[[], str]) -> dict[str, Callable[[int], Any]]:
    """Every request has new text, so that no cache helps."""

    def post(route: str, **body: Any) -> Any:
        return post_json(f"{url}/v1/{route}", body, None)

    def get(route: str, count: int) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(count):
            direct.open(f"{url}/{route}").read()

    def chat(count: int, **options: Any) -> list[Any]:
        asked = [[{"role": "user", "content": text()}] for _ in range(count)]
        ask = partial(post, "chat/completions", **WRITING, **options)
        with ThreadPoolExecutor(count) as clients:
            return list(clients.map(lambda messages: ask(messages=messages), asked))

    def rank(count: int) -> None:
        for _ in range(count):
            answers = [{"content": text(), "rank": n, "version": f"v{n}"} for n in (1, 2)]
            post("feedback", messages=[{"role": "user", "content": text()}], answers=answers)

    requests: dict[str, Callable[[int], Any]] = {"chat": partial(chat, retrieval=False)}
    if name == "guarded":
        return requests | {
            "moderations": lambda n: post("moderations", input=[text() for _ in range(n)])
        }
    requests["completions"] = lambda n: post(
        "completions", prompt=" ".join(text() for _ in range(4 * n)), **WRITING
    )
    requests |= {route: partial(get, route) for route in ("v1/models", "health", "metrics")}
    if name == "alone":
        requests["embeddings"] = lambda n: post("embeddings", input=[text() for _ in range(10 * n)])
        requests["feedback"] = rank
    return requests


def _median_seconds(work: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return round(statistics.median(seconds), 4)
