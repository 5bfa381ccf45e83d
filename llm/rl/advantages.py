"""From scores to advantages. An array holds all the responses' tokens end to end: no padding."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]


def token_rewards(scores: Floats, log_ratios: Floats, lengths: Ints, kl_weight: float) -> Floats:
    """Each token pays for its KL, and a response's last token earns its score.

    scores, lengths: [B]. log_ratios, result: [lengths.sum()].
    """
    rewards = -kl_weight * log_ratios
    rewards[lengths.cumsum() - 1] += scores
    return rewards


def estimate_advantages(
    rewards: Floats, values: Floats, lengths: Ints, gamma: float, lam: float
) -> Floats:
    """Generalised advantage estimation. After a response's last token, nothing more is due."""
    ends, advantages = lengths.cumsum(), np.empty_like(values)
    running, next_value = np.zeros((2, len(lengths)))
    for back in range(1, lengths.max() + 1):
        live = lengths >= back
        at = ends[live] - back
        surprise = rewards[at] + gamma * next_value[live] - values[at]
        advantages[at] = running[live] = surprise + gamma * lam * running[live]
        next_value[live] = values[at]
    return advantages


def whiten(values: Floats) -> Floats:
    return (values - values.mean()) / (values.std() + 1e-8)


def group_advantages(scores: Floats, size: int) -> Floats:
    """Each score against the others of its group, in standard deviations. Equal ones get 0."""
    groups = scores.reshape(-1, size).astype(np.float64)
    spread = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-8)
    return np.where(np.ptp(groups, axis=1, keepdims=True) > 0, spread, 0).ravel()


def adapt_kl_weight(weight: float, kl: float, target: float) -> float:
    """Ziegler's controller, which moves the weight by at most 5% an iteration."""
    return weight * (1 + 0.25 * min(max(kl / target - 1, -0.2), 0.2))
