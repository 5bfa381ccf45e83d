"""The one controller for PPO and GRPO."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from llm.console import progress, say
from llm.data.examples import Prompt
from llm.data.order import Order
from llm.data.records import Dataset
from llm.data.sequences import Example, annotate
from llm.errors import require
from llm.rl.advantages import adapt_kl_weight
from llm.rl.algorithms import Lesson, grpo_lesson, ppo_lesson
from llm.rl.episode import Episode
from llm.rl.roles import Roles, start_roles
from llm.rl.settings import RLJob, RLSettings
from llm.train.checkpoint import note_best
from llm.train.journal import Journal, Row, read_metrics
from llm.train.settings import Interval
from llm.train.supervisor import Watch

HELD_OUT_EPISODES = 256
MOST_CORRECTION = 2.0  # For a stale token, whose probability has since grown.
TEACHERS: dict[str, Callable[..., Lesson]] = {"ppo": ppo_lesson, "grpo": grpo_lesson}


def improve(roles: Roles, job: RLJob, episodes: list[Episode], row: Row, kl_weight: float) -> None:
    """Learn from one iteration's episodes, and add the figures to its `row`."""
    settings, step = job.settings, row["step"]
    with _timed(row, "reward"):
        scores = roles.score(episodes)
    unfinished = np.array([episode.finish == "length" for episode in episodes])
    earned = job.rewards.total(scores) - unfinished * (settings.unfinished_penalty or 0)

    with _timed(row, "review"):
        lesson = TEACHERS[job.name](episodes, earned, roles.review, settings, kl_weight)
    review, notes = lesson.review, lesson.notes
    drift = review.log_probs - [p for episode in lesson.episodes for p in episode.log_probs]
    if settings.overlap:  # The episodes come from the policy of one iteration ago.
        notes["advantage"] = notes["advantage"] * np.exp(drift).clip(max=MOST_CORRECTION)

    with _timed(row, "learn"):
        examples = annotate(
            [(e.sequence,) for e in lesson.episodes], log_prob=review.log_probs, **notes
        )
        updates = roles.learn(_minibatches(examples, settings, step), step, lesson.kl_in_loss)
    learned = [update for update in updates if np.isfinite(update["grad_norm"])]
    require(learned or not updates, f"no update of step {step} was finite: lower --lr")

    figures = (
        job.rewards.figures(scores)
        | lesson.figures
        | {
            "entropy": -np.mean([p for episode in episodes for p in episode.log_probs]),
            "length": np.mean([len(episode.response) for episode in episodes]),
            "unfinished": unfinished.mean(),
            "skipped": len(updates) - len(learned),
            "kl_weight": kl_weight,
        }
    )
    if learned:
        figures |= {name: np.mean([update[name] for update in learned]) for name in learned[0]}
        figures["rollout_gap"] = np.abs(drift).mean()
    if job.has_reference:
        figures["kl"] = (review.log_probs - review.reference).sum() / len(episodes)
    row |= {"loss": None, "kl": None} | {name: float(value) for name, value in figures.items()}
    row["samples"] = _samples(episodes[:1])


def drive(job: RLJob, data: Dataset[Prompt], watch: Watch) -> None:
    """Iterate to the last step, or until the watch says to stop. Either way, save."""
    settings, total = job.settings, job.settings.total_steps
    order = Order(len(data.train), settings.step_examples // settings.samples, settings.seed)
    say(f"{job.name}: {total:,} steps on {job.plan}")
    with start_roles(job, watch) as roles, progress(job.name, total) as update:

        def roll_out(step: int) -> Callable[[], list[Episode]]:
            numbers = order.batches(step - 1, step)[0].repeat(settings.samples)
            return roles.generate([data.train[n] for n in numbers], seed=f"{settings.seed} {step}")

        state = _opening_state(roles, job, data.held_out)
        journal = Journal(job.out, read_metrics(job.out)[: state["step"]], settings.wandb)
        cadence, saved_at = Interval.parse(settings.checkpoint_every), time.monotonic()
        ahead = None
        for step in range(state["step"] + 1, total + 1):
            row: Row = {"step": step}
            with _timed(row, "rollout"):
                episodes = ahead or roll_out(step)()
            writing = roll_out(step + 1) if settings.overlap and step < total else None
            improve(roles, job, episodes, row, state["kl_weight"])
            with _timed(row, "rollout"):
                ahead = writing and writing()
            with _timed(row, "sync"):
                roles.sync_weights()

            state["step"], best = step, False
            if settings.kl_target:
                state["kl_weight"] = adapt_kl_weight(
                    row["kl_weight"], row["kl"], settings.kl_target
                )
            if settings.evaluates_at(step):
                state["after"], merit, row["samples"] = _evaluate(roles, job, data.held_out)
                row |= {f"val_{name}": value for name, value in state["after"].items()}
                best = note_best(state, step, merit)
            journal.add(row)
            update(step, _describe(row))
            ending = step == total or watch.wants_stop()
            if ending or best or cadence.is_due(step, time.monotonic() - saved_at):
                journal.flush()
                roles.save(state, wait=ending)
                saved_at = time.monotonic()
            if ending:
                break
        journal.close()


def _opening_state(roles: Roles, job: RLJob, held_out: list[Prompt]) -> dict[str, Any]:
    judged_by = [job.rewards.fingerprints(), job.rewards.weights]
    if not (state := roles.resumed):
        before = _evaluate(roles, job, held_out)[0]
        state = {"step": 0, "kl_weight": job.settings.kl_weight, "before": before}
    else:
        say(f"resuming after step {state['step']}")
        roles.sync_weights()
        if state["judged_by"] != judged_by:  # The old merits say nothing of the new ones.
            state.pop("best", None)
    return state | {"judged_by": judged_by}


def _evaluate(
    roles: Roles, job: RLJob, prompts: list[Prompt]
) -> tuple[Row, float | None, list[Row]]:
    """Figures, merit and samples. The seeds are always the same, so only the policy differs."""
    if not prompts:
        return {}, None, []
    count = min(len(prompts), HELD_OUT_EPISODES)
    episodes = roles.generate(
        [prompts[i * len(prompts) // count] for i in range(count)], "held out"
    )()
    scores = roles.score(episodes, held_out=True)
    figures = job.rewards.figures(scores)
    merit = float(scores[:, -1].mean()) if job.settings.eval_reward else figures["reward"]
    return figures, merit, _samples(episodes[:3])


def _samples(episodes: list[Episode]) -> list[Row]:
    return [{"prompt": episode.prompt.text, "response": episode.text} for episode in episodes]


def _describe(row: Row) -> str:
    kl = "" if row["kl"] is None else f"  KL {row['kl']:.2f}"
    return f"reward {row['reward']:.3f}{kl}  length {row['length']:.0f}"


def _minibatches(examples: list[Example], settings: RLSettings, step: int) -> list[list[Example]]:
    random = np.random.default_rng([settings.seed, step])
    return [
        [examples[index] for index in part]
        for _ in range(settings.passes)
        for part in np.array_split(random.permutation(len(examples)), settings.minibatches)
        if len(part)
    ]


@contextmanager
def _timed(row: Row, phase: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    row[f"{phase}_seconds"] = row.get(f"{phase}_seconds", 0) + time.perf_counter() - began
