"""Prometheus metrics. Each replica keeps its own, and a scrape gathers them all."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest

from llm.engine.engine import Engine
from llm.engine.request import Request

SECONDS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)]
GAUGES: dict[str, tuple[str, Callable[[Engine], float]]] = {
    "running_sequences": ("Sequences in the batch", lambda e: len(e.scheduler.running)),
    "waiting_sequences": ("Sequences in the queue", lambda e: len(e.scheduler.waiting)),
    "cache_use": ("Share of the KV cache in use", lambda e: 1 - e.pool.free / e.pool.total),
    "preemptions": ("Times that a sequence gave its cache up", lambda e: e.scheduler.preemptions),
}


class Metrics:
    def __init__(self, replica: str) -> None:
        self._replica, self._registry = replica, CollectorRegistry()

        def new(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            names = ["replica", "version", *labels]
            return kind(f"raygpt_{name}", text, names, registry=self._registry, **options)

        self._families = [
            new(Histogram, "first_token_seconds", "Time to the first token", buckets=SECONDS),
            new(Histogram, "token_gap_seconds", "Time between tokens", buckets=SECONDS),
            new(Counter, "prompt_tokens", "Tokens of prompts"),
            new(Counter, "cached_prompt_tokens", "Tokens of prompts that were in the cache"),
            new(Counter, "output_tokens", "Tokens written"),
        ]
        self._gauges = {new(Gauge, name, text): read for name, (text, read) in GAUGES.items()}
        self._requests = new(Counter, "requests", "Requests that have ended", "status")

    def meter(self, version: str, engine: Engine) -> Meter:
        for gauge, read in self._gauges.items():
            gauge.labels(self._replica, version).set_function(lambda read=read: read(engine))
        return Meter(*(family.labels(self._replica, version) for family in self._families))

    def count_request(self, version: str, status: int) -> None:
        self._requests.labels(self._replica, version, status).inc()

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())


class Meter:
    def __init__(self, first: Any, gap: Any, prompt: Any, cached: Any, output: Any) -> None:
        self._first, self._gap = first, gap
        self._prompt, self._cached, self._output = prompt, cached, output

    def count_token(self, request: Request, first: bool, seconds: float) -> None:
        (self._first if first else self._gap).observe(seconds)
        self._output.inc(bool(request.chosen))
        if first:
            self._prompt.inc(len(request.prompt))
            self._cached.inc(request.reused or 0)


def exposition(replicas: Iterable[list[Metric]]) -> bytes:
    merged: dict[str, Metric] = {}
    for family in (family for families in replicas for family in families):
        if merged.setdefault(family.name, family) is not family:
            merged[family.name].samples += family.samples
    return generate_latest(SimpleNamespace(collect=merged.values))
