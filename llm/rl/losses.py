"""RL's objectives. Each is a mean over all the tokens of a minibatch's responses."""

from functools import partial

import torch
from torch import Tensor

from llm.data.packing import MicroBatch
from llm.train.forward import Outputs
from llm.train.objectives import Objective, Sums, count_picks


def clipped_policy(
    outputs: Outputs, batch: MicroBatch, low: float, high: float, kl_weight: float
) -> Sums:
    """With a `kl_weight`, each token also pays Schulman's k3 estimate of its KL."""
    notes = batch.notes

    def gains(log_probs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        ratio, advantage = (log_probs - notes["log_prob"][rows]).exp(), notes["advantage"][rows]
        return ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage

    def term(log_probs: Tensor, rows: slice) -> Tensor:
        loss = -torch.minimum(*gains(log_probs, rows))
        if not kl_weight:
            return loss
        gap = (notes["reference"][rows] - log_probs).clamp(max=10)
        return loss + kl_weight * (gap.expm1() - gap)

    loss, log_probs = outputs.summed(term)
    plain, clipped = gains(log_probs, slice(None))
    return {"loss": loss, "clip_fraction": (clipped < plain).float().sum()}


def clipped_value(outputs: Outputs, batch: MicroBatch, clip: float) -> Sums:
    value, before, target = outputs.scores(), batch.notes["value"], batch.notes["return"]
    clipped = value.clamp(before - clip, before + clip)
    return {"loss": torch.maximum((value - target) ** 2, (clipped - target) ** 2).sum() / 2}


def policy_objective(low: float, high: float, kl_weight: float) -> Objective:
    return Objective(partial(clipped_policy, low=low, high=high, kl_weight=kl_weight), count_picks)


def value_objective(clip: float) -> Objective:
    return Objective(partial(clipped_value, clip=clip), count_picks)
