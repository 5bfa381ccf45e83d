"""`raygpt eval`: measure a model, alone or against a baseline."""

import json
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import numpy as np

from llm.console import output
from llm.data.examples import Encoder
from llm.data.paths import find_files
from llm.data.readers import Reading, TextSettings
from llm.data.records import encode_records, field_names
from llm.engine.engine import EngineSettings
from llm.errors import UserError, require
from llm.evals.injection import plant
from llm.evals.measures import (
    Measured,
    answer_questions,
    earn_reward,
    predict_text,
    resist_instructions,
)
from llm.evals.statistics import chance_of_so_bad, share
from llm.evals.subjects import Endpoint, LocalModel, require_one_key_holder
from llm.evals.tasks import read_questions, with_shots
from llm.evals.windows import read_windows
from llm.model.stored import Model
from llm.retrieval.passages import read_passages
from llm.rl.rewards import Panel
from llm.runs import Result
from llm.sharing import require_shared
from llm.storage import Location
from llm.workers import request_workers

Published = Literal["lambada", "hellaswag", "arc", "piqa", "gsm8k"]
Task = Literal["perplexity", Published, "multiple-choice", "exact-match", "reward", "injection"]
PASSAGE_BYTES = 1000
SIGNIFICANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class EvalSettings(EngineSettings, TextSettings):
    model: str
    """A stage's --out, a checkpoint, a Hugging Face folder, a hub name, or an endpoint's URL."""
    data: list[str]
    """The task's files. For perplexity: text, records, or shards. For injection: documents."""
    task: Task = "perplexity"
    baseline: str | None = None
    """Another model, for the same examples. If --model is significantly worse, the status is 1."""
    shots: int = 0
    """Solved examples before each question."""
    shot_data: list[str] | None = None
    """Where they come from. Default: --data."""
    limit: int | None = None
    """Take only so many examples, at random."""
    seed: int = 0
    reward: str | None = None
    """For the task of that name: what judges the answers, as for `raygpt ppo`."""
    columns: list[str] | None = None
    """For that task: other names for fields, such as prompt=query."""
    max_tokens: int = 256
    """The longest answer that is written."""
    seq_len: int | None = None
    """For perplexity, the length of a window. Default: the model's context, and at most 4096."""
    workers: int | None = None
    """Default: one a GPU, or else one."""
    out: str | None = None
    """A new file of JSON Lines, for each example's result."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.shots >= 0, "--shots cannot be negative")
        require(
            self.max_tokens > 0 and (self.limit is None or self.limit > 0),
            "--max-tokens and --limit must be above 0",
        )
        require((self.task == "reward") == bool(self.reward), "--reward goes with --task reward")
        require(
            not self.shots or self.task not in ("perplexity", "reward", "injection"),
            f"{self.task} has no --shots",
        )


def evaluate(settings: EvalSettings) -> Result:
    """Every score has an interval of 95%."""
    out = Location.of(settings.out) if settings.out else None
    require(not out or not (out.is_file() or out.is_folder()), f"--out {out} is there already")
    require_shared([], out and out.parent)
    reading = settings.reading()
    names = [settings.model, *([settings.baseline] if settings.baseline else [])]
    subjects = [_open(name, settings) for name in names]
    require_one_key_holder([subject for subject in subjects if isinstance(subject, Endpoint)])
    measure = _measure(settings, subjects, reading)
    reading.report()
    ours, *theirs = map(measure, subjects)
    result, rows = ours.figures | {"examples": len(ours.rows)}, ours.rows
    output.print(_describe(ours.figures) + f", over {len(rows):,} examples")
    for baseline in theirs:
        pairs = list(zip(rows, baseline.rows, strict=True))
        rows = [row | {"baseline": other} for row, other in pairs]
        differences = [float(row["score"]) - other["score"] for row, other in pairs]
        wins, p = (
            share("win_rate", ((np.sign(differences) + 1) / 2).tolist()),
            chance_of_so_bad(differences),
        )
        result |= {
            "baseline": baseline.figures,
            **wins,
            "p_worse": p,
            "exit_status": int(p < SIGNIFICANCE),
        }
        verdict = "a regression" if p < SIGNIFICANCE else "no clear regression"
        output.print(
            f"baseline: {_describe(baseline.figures)}\n{_describe(wins)}: {verdict} (p = {p:.3g})"
        )
    if out:
        out.write("".join(json.dumps(row) + "\n" for row in rows).encode())
    return result


def _open(name: str, settings: EvalSettings) -> LocalModel | Endpoint:
    if name.startswith(("http://", "https://")):
        if settings.task in ("perplexity", "reward"):
            raise UserError(f"--task {settings.task} needs the model itself, not an endpoint")
        return Endpoint(name)
    model = Model.open(name).as_writer()
    require_shared(model.files_to_share)
    return LocalModel(model, settings, request_workers(settings.workers))


def _measure(
    settings: EvalSettings, subjects: list[Any], reading: Reading
) -> Callable[[Any], Measured]:
    """The examples are read once, so that every subject gets the same."""
    task = settings.task

    def some[T](examples: list[T]) -> list[T]:
        count = min(settings.limit or len(examples), len(examples))
        return [
            examples[i]
            for i in sorted(random.Random(settings.seed).sample(range(len(examples)), count))
        ]

    if task == "perplexity":
        models = [subject.model for subject in subjects]
        prints = {model.tokenizer.fingerprint for model in models}
        require(len(prints) == 1, "perplexities compare only between models with one tokenizer")
        windows, bytes_per_token = read_windows(
            settings, min(models, key=lambda m: m.config.context), settings.seq_len, reading
        )
        windows = some(windows)
        size = bytes_per_token * sum(len(window) - 1 for window in windows)
        return lambda subject: predict_text(subject, windows, size)
    files = find_files(settings.data)
    if task == "injection":
        found = (
            read_passages(f, f.name, settings.text_column, reading, PASSAGE_BYTES) for f in files
        )
        planted = plant(some([each.text for passages in found for each in passages]), settings.seed)
        require(planted, "--data holds no text")
        return lambda subject: resist_instructions(subject, planted, settings.max_tokens)
    if task == "reward":
        columns = field_names(settings.columns)

        def earned(subject: LocalModel) -> Measured:
            panel = Panel.open([str(settings.reward)], [1.0], subject.model, datetime.now())
            encode = panel.checking(Encoder(subject.model.tokenizer, limit=1 << 30).prompt)
            found = encode_records(files, encode, columns, reading, Counter())
            prompts = some([each.example for each in found])
            return earn_reward(subject, prompts, panel, settings.max_tokens, settings.seed)

        return earned
    pool = questions = read_questions(task, [*files], reading)
    if settings.shot_data:
        pool = read_questions(task, [*find_files(settings.shot_data)], reading)
    questions = with_shots(some(questions), pool, settings.shots, settings.seed)
    return lambda subject: answer_questions(task, subject, questions, settings.max_tokens)


def _describe(figures: dict[str, Any]) -> str:
    def one(name: str) -> str:
        interval = figures.get(f"{name}_interval")
        spread = " ({:.4f} to {:.4f})".format(*interval) if interval else ""
        return f"{name.replace('_', ' ')} {figures[name]:.4f}{spread}"

    return ", ".join(one(name) for name, value in figures.items() if isinstance(value, float))
