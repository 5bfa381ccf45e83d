"""What sets PPO and GRPO apart: how the episodes' scores become a lesson for each token."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llm.rl.advantages import Floats, estimate_advantages, group_advantages, token_rewards, whiten
from llm.rl.episode import Episode, Review
from llm.rl.settings import GRPOSettings, PPOSettings


@dataclass(frozen=True)
class Lesson:
    episodes: list[Episode]  # Those that are learned from.
    review: Review
    notes: dict[str, Floats]  # For each of their tokens.
    kl_in_loss: float
    figures: dict[str, float]


Reviewer = Callable[[list[Episode]], Review]


def ppo_lesson(
    episodes: list[Episode],
    scores: Floats,
    reviewer: Reviewer,
    settings: PPOSettings,
    kl_weight: float,
) -> Lesson:
    """The KL is part of the reward, and a critic says which tokens earned it."""
    review, lengths = reviewer(episodes), _lengths(episodes)
    rewards = token_rewards(scores, review.log_probs - review.reference, lengths, kl_weight)
    advantages = estimate_advantages(rewards, review.values, lengths, settings.gamma, settings.lam)
    notes = {
        "value": review.values,
        "advantage": whiten(advantages),
        "return": review.values + advantages,
    }
    return Lesson(episodes, review, notes, 0.0, {"value_error": np.abs(advantages).mean()})


def grpo_lesson(
    episodes: list[Episode],
    scores: Floats,
    reviewer: Reviewer,
    settings: GRPOSettings,
    kl_weight: float,
) -> Lesson:
    """Every token gets its response's standing in its group, and the KL is part of the loss."""
    standings = group_advantages(scores, settings.group_size)
    varied = standings.reshape(-1, settings.group_size).any(1)
    kept = np.flatnonzero(varied.repeat(settings.group_size) | bool(kl_weight))
    episodes = [episodes[index] for index in kept]  # The others would add nothing but work.
    review = reviewer(episodes)
    notes = {"advantage": standings[kept].repeat(_lengths(episodes))}
    notes |= {"reference": review.reference} if kl_weight else {}
    return Lesson(episodes, review, notes, kl_weight, {"flat_groups": 1 - varied.mean()})


def _lengths(episodes: list[Episode]) -> np.ndarray:
    return np.array([len(episode.response) for episode in episodes], np.int64)
