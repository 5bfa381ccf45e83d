"""What is learned. An objective is a pure function to sums, which the learner divides once."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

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
    weights = batch.notes["weight"]
    return {"loss": outputs.summed(lambda log_probs, rows: -weights[rows] * log_probs)[0]}


def bradley_terry(scores: Tensor, batch: MicroBatch) -> Sums:
    """Over every pair of a ranking that is no tie. scores: [S], one for each response."""
    ranks, lengths = batch.notes["rank"][batch.lasts], batch.notes["length"][batch.lasts]
    beats = (batch.examples[:, None] == batch.examples) & (ranks[:, None] < ranks)  # [S, S]

    def over_pairs(values: Tensor) -> Tensor:
        return torch.where(beats, values, 0).sum()

    def wins(values: Tensor) -> Tensor:
        return over_pairs(((values[:, None] - values).sign() + 1) / 2)

    return {
        "loss": over_pairs(-F.logsigmoid(scores[:, None] - scores)),
        "accuracy": wins(scores),
        "longer_wins": wins(lengths),
        "margin": over_pairs(scores[:, None] - scores),
        "score": over_pairs((scores[:, None] + scores) / 2),
    }


def scored_preference(outputs: Outputs, batch: MicroBatch) -> Sums:
    return bradley_terry(outputs.scores(), batch)


def direct_preference(outputs: Outputs, batch: MicroBatch, beta: float) -> Sums:
    """DPO: a response's score is beta times its log-ratio to the reference."""
    log_ratios = outputs.log_probs() - batch.notes["reference"]
    totals = log_ratios.new_zeros(len(batch.lasts)).index_add(0, batch.sequences, log_ratios)
    return bradley_terry(beta * totals, batch)


def dpo_objective(beta: float) -> Objective:
    return Objective(partial(direct_preference, beta=beta), count_pairs)


NEXT_TOKEN = Objective(cross_entropy, count_picks)
PREFERENCE = Objective(scored_preference, count_pairs)
