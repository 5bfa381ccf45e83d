"""`raygpt report`: runs' curves, samples and settings, on one page that loads nothing."""

from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
import numpy as np
import tyro

from llm.console import say
from llm.errors import require
from llm.runs import Result, stored_config
from llm.storage import Location
from llm.train.journal import Row, read_metrics

WIDTH, HEIGHT, MOST_POINTS = 360, 180, 400
FIRST = ("loss", "val_loss", "reward", "val_reward", "kl", "accuracy", "val_accuracy")
SIGNATURE = b"<!doctype html><!-- raygpt report -->"


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    runs: tyro.conf.Positional[list[str]]
    """The --out of training stages, or of a recipe. Their curves are overlaid."""
    out: str = "report.html"
    """The page to write."""


@dataclass(frozen=True)
class Trace:
    name: str
    settings: dict[str, Any]
    rows: list[Row]

    @property
    def sampled(self) -> list[Row]:
        """The first and the last row that have samples."""
        rows = [row for row in self.rows if row.get("samples")]
        return rows[:1] + rows[1:][-1:]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[int, str]  # SVG points, by the index of the run.
    last_step: int
    low: float
    high: float


def report(settings: ReportSettings) -> Result:
    """Draw one or more runs on one HTML page."""
    require(settings.runs, "name at least one run")
    traces, page = (
        [trace for path in settings.runs for trace in _read(path)],
        Location.of(settings.out),
    )
    ours = not page.is_folder() and (not page.is_file() or page.read().startswith(SIGNATURE))
    require(ours, f"--out {page} exists, and is not an earlier report")

    numeric = [
        k for t in traces for row in t.rows for k, v in row.items() if type(v) in (int, float)
    ]
    names = dict.fromkeys([*(name for name in FIRST if name in numeric), *numeric])
    keys = dict.fromkeys(key for trace in traces for key in trace.settings)
    source = (resources.files("jobs") / "report.jinja").read_text(encoding="utf-8")
    html = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        traces=traces,
        charts=[_chart(name, traces) for name in names if name != "step"],
        settings={key: [str(trace.settings.get(key, "")) for trace in traces] for key in keys},
        width=WIDTH,
        height=HEIGHT,
    )
    page.write(SIGNATURE + html.encode())
    say(f"wrote {page}")
    return {"page": str(page), "runs": [trace.name for trace in traces]}


def _read(path: str) -> list[Trace]:
    folder = Location.of(path)
    require(folder.is_folder(), f"{path}: no such folder")
    stages = {
        f"{folder.name}/{child.name}": child for child in folder.children() if child.is_folder()
    }
    traces = [
        Trace(name, (stored_config(out) or {}).get("settings", {}), rows)
        for name, out in ({folder.name: folder} | stages).items()
        if (rows := read_metrics(out))
    ]
    require(traces, f"{path} has no metrics.jsonl")
    return traces


def _chart(name: str, traces: list[Trace]) -> Chart:
    series = {}
    for index, trace in enumerate(traces):
        if pairs := [(row["step"], row[name]) for row in trace.rows if row.get(name) is not None]:
            spans = np.array_split(np.array(pairs, float), min(len(pairs), MOST_POINTS))
            series[index] = np.array([span.mean(0) for span in spans])
    steps, values = np.concatenate(list(series.values())).T
    low, high = values.min(), values.max()

    def points(line: np.ndarray) -> str:
        x, y = line[:, 0] / steps.max() * WIDTH, (high - line[:, 1]) / (high - low or 1) * HEIGHT
        drawn = [f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True)]
        return " ".join(drawn * 2 if len(drawn) == 1 else drawn)  # Twice makes a dot.

    return Chart(
        name, {i: points(line) for i, line in series.items()}, round(steps.max()), low, high
    )
