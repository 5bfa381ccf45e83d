"""`raygpt scaling`: fit a scaling law to runs, and say how to spend a budget."""

import itertools
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from llm.console import output
from llm.data.readers import read_records
from llm.data.shards import Shards
from llm.errors import UserError, require
from llm.evals.law import NAMES, Floats, Laws, with_interval
from llm.model.config import PRESETS, preset
from llm.model.memory import count_parameters
from llm.runs import Result
from llm.storage import Location
from llm.train.pretrain import PretrainSettings, pretrain

COLUMNS = {"parameters": ("parameters", "model size", "n"), "tokens": ("tokens", "d")}
COLUMNS |= {"flops": ("flops", "training flop"), "loss": ("loss",)}
FEWEST_RUNS, WIDTH, HEIGHT = 6, 640, 400
SIGNATURE = b"<!-- raygpt scaling -->"


@dataclass(frozen=True, kw_only=True)
class ScalingSettings:
    data: str
    """A CSV of runs, with parameters, loss, and tokens or flops. Or shards, to run a sweep on."""
    out: str | None = None
    """A folder for the plot, and for a sweep's runs. Running the command again resumes them."""
    flops: float | None = None
    """The budget to plan for. Default: ten times that of the largest run."""
    drop_worst: int = 0
    """Leave out so many of the highest losses."""
    sizes: list[str] = field(default_factory=lambda: ["tiny", "3m", "12m"])
    """For a sweep: presets."""
    tokens: list[str] = field(default_factory=lambda: ["1M", "2M", "4M"])
    """For a sweep: each size is trained for each of these."""
    seq_len: int = 256
    workers: int | str | None = None


def scaling(settings: ScalingSettings) -> Result:
    """Fit L = E + A / N^alpha + B / D^beta, with intervals of 95%."""
    require(settings.flops is None or 0 < settings.flops < np.inf, "--flops must be above 0")
    plot = Location.of(settings.out) / "scaling.svg" if settings.out else None
    require(
        not plot or not plot.is_file() or plot.read().startswith(SIGNATURE),
        f"{plot} is there already",
    )
    found = _sweep(settings) if Shards.are_at(settings.data) else _read(Location.of(settings.data))
    kept = sorted(found, key=lambda run: run[2])[: max(len(found) - max(settings.drop_worst, 0), 0)]
    runs = np.array(kept).reshape(-1, 3).T
    _require_enough(*runs[:2])
    laws, flops = Laws.fit(*runs), settings.flops or 60 * float((runs[0] * runs[1]).max())
    size = laws.best_size(flops)
    best = {
        "parameters": size,
        "tokens": flops / 6 / size,
        "loss": laws.loss(size, flops / 6 / size),
    }
    figures = {
        name: with_interval(v)
        for name, v in (dict(zip(NAMES, laws.values.T, strict=True)) | best).items()
    }
    output.print(
        f"L = E + A / N^alpha + B / D^beta on {len(kept)} runs; the best use of {flops:.3g} FLOPs:"
    )
    for name, figure in figures.items():
        output.print(
            "  {:<11}{value:.4g}  ({interval[0]:.4g} to {interval[1]:.4g})".format(name, **figure)
        )
    if plot:
        plot.write(SIGNATURE + _draw(Laws(laws.values[:1]), runs, flops).encode())
        output.print(f"wrote {plot}")
    return figures | {"flops": flops, "runs": kept}


def _require_enough(sizes: Floats, tokens: Floats) -> None:
    enough = len(sizes) >= FEWEST_RUNS and min(len(set(sizes)), len(set(tokens))) >= 3
    require(enough, f"a fit needs {FEWEST_RUNS} runs, over three sizes and three token counts")


def _read(file: Location) -> list[list[float]]:
    require(file.is_file(), f"{file}: no such file, and no shards")
    runs = []
    for record in read_records(file):
        with record.blamed() as fields:
            given = {
                ours: fields[name]
                for ours, names in COLUMNS.items()
                for name in names
                if fields.get(name)
            }
            try:
                size, loss = float(given["parameters"]), float(given["loss"])
                runs.append(
                    [size, float(given.get("tokens") or float(given["flops"]) / 6 / size), loss]
                )
            except KeyError, ValueError, TypeError, ZeroDivisionError:
                raise UserError(
                    f"a run needs numbers for parameters, loss, and tokens or flops: {fields}"
                ) from None
            require(all(0 < number < np.inf for number in runs[-1]), "the numbers must be above 0")
    return runs


def _sweep(settings: ScalingSettings) -> list[list[float]]:
    require(settings.out, "a sweep needs --out")
    require(set(settings.sizes) <= set(PRESETS), f"--sizes must be among {', '.join(PRESETS)}")
    grid, vocab_size = (
        [*itertools.product(settings.sizes, settings.tokens)],
        Shards.open(settings.data).tokenizer.size,
    )
    _require_enough(*np.array(grid).T)
    common: dict[str, Any] = {
        "data": [settings.data],
        "seq_len": settings.seq_len,
        "workers": settings.workers,
    }
    stages = [
        PretrainSettings(model=m, tokens=t, out=f"{settings.out}/{m}-{t}", **common)
        for m, t in grid
    ]
    runs = []
    for stage in stages:
        result = pretrain(stage)
        require("val_loss" in result, f"{settings.data} has no validation split")
        runs.append(
            [
                count_parameters(preset(stage.model, vocab_size)),
                result["tokens"],
                result["val_loss"],
            ]
        )
    return runs


def _draw(law: Laws, runs: Floats, flops: float) -> str:
    """Loss against compute: the runs, and the best that the law allows."""
    spent = 6 * runs[0] * runs[1]
    budgets = np.geomspace(spent.min(), max(flops, spent.max()), 50)
    frontier = np.array([law.loss(n := law.best_size(c), c / 6 / n)[0] for c in budgets])
    low, high = min(frontier.min(), runs[2].min()), max(frontier.max(), runs[2].max())

    def place(compute: Floats, loss: Floats) -> list[list[float]]:
        x = np.log(compute / budgets[0]) / np.log(budgets[-1] / budgets[0]) * WIDTH
        return np.stack([x, np.log(high / loss) / np.log(high / low) * HEIGHT], 1).round(1).tolist()

    marks = np.geomspace(budgets[0], budgets[-1], 5), np.geomspace(low, high, 5)
    return jinja2.Template((resources.files("jobs") / "scaling.jinja").read_text("utf-8")).render(
        width=WIDTH,
        height=HEIGHT,
        runs=zip(place(spent, runs[2]), runs.T, strict=True),
        frontier=place(budgets, frontier),
        marks=zip(place(*marks), *marks, strict=True),
    )
