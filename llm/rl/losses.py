"""PPO's two objectives. Both are means over the responses' tokens."""

from functools import partial

import torch

from llm.data.packing import MicroBatch
from llm.train.forward import Outputs
from llm.train.objectives import Objective, Sums, count_picks


def clipped_policy(outputs: Outputs, batch: MicroBatch, clip: float) -> Sums:
    advantage = batch.notes["advantage"]
    ratio = (outputs.log_probs() - batch.notes["log_prob"]).exp()
    plain, clipped = ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage
    return {
        "loss": -torch.minimum(plain, clipped).sum(),
        "clip_fraction": (clipped < plain).float().sum(),
    }


def clipped_value(outputs: Outputs, batch: MicroBatch, clip: float) -> Sums:
    value, before, target = outputs.scores(), batch.notes["value"], batch.notes["return"]
    clipped = value.clamp(before - clip, before + clip)
    return {"loss": torch.maximum((value - target) ** 2, (clipped - target) ** 2).sum() / 2}


def policy_objective(clip: float) -> Objective:
    return Objective(partial(clipped_policy, clip=clip), count_picks)


def value_objective(clip: float) -> Objective:
    return Objective(partial(clipped_value, clip=clip), count_picks)
