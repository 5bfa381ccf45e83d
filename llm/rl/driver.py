"""PPO's one controller."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from llm.console import progress, say
from llm.data.examples import Dataset, Prompt
from llm.data.order import Order
from llm.data.sequences import Example
from llm.errors import require
from llm.rl.advantages import estimate_advantages, token_rewards, whiten
from llm.rl.episode import Episode
from llm.rl.roles import Roles, start_roles
from llm.rl.settings import PPOJob, PPOSettings
from llm.train.journal import Journal, Row, read_metrics
from llm.train.settings import Interval
from llm.train.supervisor import Watch

HELD_OUT_EPISODES = 256
SHOWN = "reward {reward:.3f}  KL {kl:.2f}  length {length:.0f}"


def iterate(roles: Roles, prompts: list[Prompt], settings: PPOSettings, step: int) -> Row:
    """One iteration. `scores` and `lengths` are per episode, and the other arrays per token."""
    row: Row = {"step": step}
    with _timed(row, "rollout"):
        episodes = roles.generate(prompts, seed=f"{settings.seed} {step}")
    with _timed(row, "reward"):
        scores = roles.score(episodes)
    with _timed(row, "review"):
        review = roles.review([(episode.sequence,) for episode in episodes])

    lengths = np.array([len(episode.response) for episode in episodes])
    unfinished = np.array([episode.finish == "length" for episode in episodes])
    log_ratios = review.log_probs - review.reference
    earned = scores - unfinished * (settings.unfinished_penalty or 0)
    rewards = token_rewards(earned, log_ratios, lengths, settings.kl_weight)
    advantages = estimate_advantages(rewards, review.values, lengths, settings.gamma, settings.lam)
    notes = {
        "log_prob": review.log_probs,
        "value": review.values,
        "advantage": whiten(advantages),
        "return": review.values + advantages,
    }

    with _timed(row, "learn"):
        minibatches = _minibatches(_annotate(episodes, notes), settings, step)
        updates = roles.learn(minibatches, settings.lr_scale(step))
    learned = [update for update in updates if np.isfinite(update["grad_norm"])]
    require(learned, f"no update of step {step} was finite: lower --lr")
    with _timed(row, "sync"):
        roles.sync_weights()

    sampled = np.concatenate([episode.log_probs for episode in episodes])
    figures = {
        "reward": scores.mean(),
        "kl": log_ratios.sum() / len(episodes),
        "entropy": -review.log_probs.mean(),
        "length": lengths.mean(),
        "skipped": len(updates) - len(learned),
        "unfinished": unfinished.mean(),
        "rollout_gap": np.abs(sampled - review.log_probs).mean(),
    } | {name: np.mean([update[name] for update in learned]) for name in learned[0]}
    return row | {name: float(value) for name, value in figures.items()}


def drive(job: PPOJob, data: Dataset[Prompt], watch: Watch) -> None:
    """Iterate to the last step, or until the watch says to stop. Either way, save."""
    settings = job.settings
    say(f"ppo: {settings.total_steps:,} steps on {job.plan}")
    with start_roles(job, watch) as roles, progress("ppo", settings.total_steps) as update:
        start = roles.resumed["step"] if roles.resumed else 0
        if start:
            say(f"resuming after step {start}")
            roles.sync_weights()
        state = roles.resumed or {"before": _evaluate(roles, data.held_out)[0]}
        journal = Journal(job.out, read_metrics(job.out)[:start], settings.wandb)
        order = Order(len(data.train), settings.step_examples, settings.seed)
        cadence, saved_at = Interval.parse(settings.checkpoint_every), time.monotonic()

        for step in range(start + 1, settings.total_steps + 1):
            prompts = [data.train[index] for index in order.batches(step - 1, step)[0]]
            row = iterate(roles, prompts, settings, step)
            last = step == settings.total_steps
            if settings.evaluates_at(step):
                state["after"], samples = _evaluate(roles, data.held_out)
                row |= {f"val_{name}": value for name, value in state["after"].items()} | samples
            journal.add(row)
            update(step, SHOWN.format(**row))
            ending = last or watch.wants_stop()
            if ending or cadence.is_due(step, time.monotonic() - saved_at):
                journal.flush()
                roles.save(state | {"step": step}, wait=ending)
                saved_at = time.monotonic()
            if ending:
                break
        journal.close()


def _evaluate(roles: Roles, prompts: list[Prompt]) -> tuple[Row, Row]:
    """Figures and samples. The seeds are always the same, so that only the policy differs."""
    if not prompts:
        return {}, {}
    episodes = roles.generate(prompts[:HELD_OUT_EPISODES], seed="held out")
    samples = [
        {"prompt": episode.prompt.text, "response": episode.text} for episode in episodes[:3]
    ]
    return {"reward": float(roles.score(episodes).mean())}, {"samples": samples}


def _annotate(episodes: list[Episode], notes: dict[str, np.ndarray]) -> list[Example]:
    examples: list[Example] = []
    end = 0
    for episode in episodes:
        start, end = end, end + len(episode.response)
        examples.append((episode.sequence.noting(**{k: v[start:end] for k, v in notes.items()}),))
    return examples


def _minibatches(examples: list[Example], settings: PPOSettings, step: int) -> list[list[Example]]:
    random, parts = (
        np.random.default_rng([settings.seed, step]),
        min(settings.minibatches, len(examples)),
    )
    return [
        [examples[index] for index in part]
        for _ in range(settings.passes)
        for part in np.array_split(random.permutation(len(examples)), parts)
    ]


@contextmanager
def _timed(row: Row, phase: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    row[f"{phase}_seconds"] = time.perf_counter() - began
