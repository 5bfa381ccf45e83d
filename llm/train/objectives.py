"""What is learned. An objective is a pure function to sums, which the learner divides once."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from llm.data.packing import MicroBatch
from llm.data.sequences import Example
from llm.train.forward import Outputs

Sums = dict[str, Tensor]
"""Scalars summed over a micro-batch. "loss" is minimised, and the others are only reported."""


@dataclass(frozen=True)
class Objective:
    sums: Callable[[Outputs, MicroBatch], Sums]
    count: Callable[[Example], float]  # What the sums are averaged over.


def count_picks(example: Example) -> float:
    return sum(len(sequence.picks) for sequence in example)


def count_pairs(example: Example) -> float:
    ranks = [sequence.notes["rank"][0] for sequence in example]
    return sum(bool(first != second) for first, second in itertools.combinations(ranks, 2))


def cross_entropy(outputs: Outputs, batch: MicroBatch) -> Sums:
    return {"loss": -outputs.weighted_log_prob(batch.notes["weight"])}


def bradley_terry(outputs: Outputs, batch: MicroBatch) -> Sums:
    """Over every pair of a ranking that is no tie. Each response has one pick."""
    scores, ranks = outputs.scores(), batch.notes["rank"]
    beats = (batch.examples[:, None] == batch.examples) & (ranks[:, None] < ranks)  # [P, P]

    def over_pairs(values: Tensor) -> Tensor:
        return torch.where(beats, values, 0).sum()

    def wins(values: Tensor) -> Tensor:
        return over_pairs(((values[:, None] - values).sign() + 1) / 2)

    return {
        "loss": over_pairs(-F.logsigmoid(scores[:, None] - scores)),
        "accuracy": wins(scores),
        "longer_wins": wins(batch.notes["length"]),
        "score": over_pairs((scores[:, None] + scores) / 2),
    }


NEXT_TOKEN = Objective(cross_entropy, count_picks)
PREFERENCE = Objective(bradley_terry, count_pairs)
