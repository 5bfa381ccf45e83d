"""The loop that each worker runs for pretraining, SFT, reward models and DPO."""

import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

from llm.data.feeds import Feed
from llm.data.sequences import Example, deal
from llm.errors import require
from llm.model.device import local_device, peak_flops
from llm.model.stored import Model
from llm.storage import Location
from llm.train.checkpoint import Checkpoints, note_best
from llm.train.group import Group
from llm.train.journal import Journal, Row, read_metrics
from llm.train.learner import Learner
from llm.train.objectives import Objective
from llm.train.optimizer import Rates
from llm.train.plan import Plan
from llm.train.samples import write_samples
from llm.train.settings import Interval, Training

MOST_SKIPS = 5  # In a row.


@dataclass(frozen=True)
class Job:
    settings: Training  # With its steps and its length settled.
    out: Location
    model: Model
    plan: Plan
    rates: Rates
    objective: Objective
    feed: Feed
    held_out: list[Example]
    flops_per_token: float
    sample_prompts: list[list[int]] = field(default_factory=list)
    bytes_per_token: float | None = None  # Of the held-out text.
    keeps_best: bool = False  # Save whenever the held-out loss is the lowest so far.
    # Another run, and its checkpoint to go on from.
    origin: tuple[Location, Location] | None = None


class Listener(Protocol):
    """The driver, as the first worker sees it."""

    def post(self, kind: str, content: Any) -> None: ...
    def wants_stop(self) -> bool: ...


class Loop:
    def __init__(self, job: Job, group: Group, listener: Listener) -> None:
        self._job, self._group, self._listener = job, group, listener
        self._settings, self._leads = job.settings, group.rank == 0
        self._peak = 0.0
        self._learner = Learner(job.model, job.plan, job.rates, job.settings.clip, group)
        self._checkpoints = Checkpoints(
            job.out, {"model": self._learner}, job.settings.keep_checkpoints
        )
        self._held_out = [job.held_out[i] for i in deal(job.held_out, group.size)[group.rank]]

    def run(self) -> None:
        """Train to the last step, or until the driver asks to stop. Either way, save."""
        job, settings, group = self._job, self._settings, self._group
        state = self._checkpoints.restore(self._say, job.origin and job.origin[1])
        start = state["step"] if state else 0
        if start:
            self._say(f"resuming after step {start}")
        if start >= settings.total_steps:
            return
        batches = job.feed.batches(start, settings.total_steps, group.rank, group.size)
        first = ThreadPoolExecutor(1).submit(next, batches)  # A pipeline takes seconds to start.
        # A model that has learned nothing does the same on any text, so a little is enough.
        state = state or {"before": self._evaluate(None if job.model.files else 16)}
        journal = Journal(job.out, self._rows_up_to(start), settings.wandb) if self._leads else None
        cadence, saved_at, skips = Interval.parse(settings.checkpoint_every), time.monotonic(), 0

        for step, examples in enumerate(itertools.chain([first.result()], batches), start + 1):
            row = self._learn(step, examples)
            skips = skips + 1 if row.get("skipped") else 0
            last, best = step == settings.total_steps, False
            if settings.evaluates_at(step):
                state["after"] = self._evaluate()
                row |= {f"val_{name}": value for name, value in state["after"].items()}
                best = job.keeps_best and note_best(state, step, -row.get("val_loss", math.inf))
                row |= write_samples(self._learner, job.sample_prompts)
            if journal:
                journal.add(row)
                self._listener.post("show", row)

            # The first worker's clock and driver decide for all.
            wish = (self._listener.wants_stop(), cadence.is_due(step, time.monotonic() - saved_at))
            stop, due = group.stack(*wish)[0].bool().tolist()
            pinned, diverged = step == settings.last_stable_step, skips >= MOST_SKIPS
            saving = last or stop or due or pinned or best
            if journal and (saving or diverged):
                journal.flush()  # A checkpoint never gets ahead of the metrics.
            require(
                not diverged,
                f"{skips} steps in a row were not finite, up to step {step}: lower --lr",
            )
            if saving:
                self._checkpoints.save(state | {"step": step}, pinned, wait=last or stop)
                saved_at = time.monotonic()
            self._checkpoints.raise_if_failed()
            if stop:
                break
        if journal:
            journal.close()

    def _learn(self, step: int, examples: list[Example]) -> Row:
        job, scale, began = self._job, self._settings.lr_scale(step), time.perf_counter()
        metrics = self._learner.step(examples, job.objective, scale)
        speed = metrics["tokens"] / (time.perf_counter() - began)
        if not self._peak or step.bit_count() == 1:  # Now and then, as start-up disturbs it.
            peak = peak_flops(local_device(), job.plan.hardware.dtype)
            self._peak = max(self._peak, peak * self._group.size)
        row: Row = {"step": step, **metrics, "lr": scale * (job.rates.muon or job.rates.adamw)}
        row |= {"tokens_per_second": speed, "utilisation": speed * job.flops_per_token / self._peak}
        if not math.isfinite(metrics["grad_norm"]):
            self._say(f"step {step} is skipped: its loss or gradient is not finite")
            row["skipped"] = True
        return row

    def _evaluate(self, most: int | None = None) -> dict[str, Any]:
        job, examples = self._job, self._held_out[:most]
        metrics = self._learner.evaluate(examples, job.objective) if job.held_out else {}
        if metrics and job.bytes_per_token:
            metrics["bits_per_byte"] = metrics["loss"] / math.log(2) / job.bytes_per_token
        return metrics

    def _rows_up_to(self, step: int) -> list[Row]:
        job = self._job
        rows = read_metrics(job.out) or (read_metrics(job.origin[0]) if job.origin else [])
        return [row for row in rows if row["step"] <= step]

    def _say(self, message: str) -> None:
        if self._leads:
            self._listener.post("say", message)
