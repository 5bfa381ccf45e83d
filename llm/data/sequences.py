"""What a learner is given, whatever it is learning."""

from collections.abc import Sequence as List
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Sequence:
    """Inputs, and the picked ones among them at which the model's output counts."""

    tokens: NDArray[np.int32]  # [T]
    picks: NDArray[np.int32]  # [P], places in `tokens`.
    targets: NDArray[np.int32]  # [P], the token after each pick.
    notes: dict[str, NDArray[np.float32]] = field(default_factory=dict)  # [P] each.
    positions: NDArray[np.int32] | None = None  # [T], if they start again inside.

    @staticmethod
    def predicting(ids: ArrayLike, weights: ArrayLike) -> Sequence:
        """Learn each id whose weight is not zero from the ids before it."""
        tokens, shifted = np.asarray(ids, np.int32), np.asarray(weights, np.float32)[1:]
        picks = np.flatnonzero(shifted).astype(np.int32)
        return Sequence(tokens[:-1], picks, tokens[picks + 1], {"weight": shifted[picks]})

    @staticmethod
    def continuing(prompt: List[int], response: List[int]) -> Sequence:
        return Sequence.predicting([*prompt, *response], [0] * len(prompt) + [1] * len(response))

    @staticmethod
    def scored(ids: ArrayLike) -> Sequence:
        """Have a score head judge the whole, at its last token."""
        tokens = np.asarray(ids, np.int32)
        return Sequence(tokens, np.array([len(tokens) - 1], np.int32), np.zeros(1, np.int32))

    def noting(self, **notes: ArrayLike) -> Sequence:
        """Attach a number to each pick, or the same number to all, for an objective to use."""
        arrays = {name: np.full(len(self.picks), note, np.float32) for name, note in notes.items()}
        return replace(self, notes=self.notes | arrays)


Example = tuple[Sequence, ...]
"""A window of text, a conversation, a pair or a ranking. It never spans micro-batches."""


def count_tokens(example: Example) -> int:
    return sum(len(sequence.tokens) for sequence in example)


def annotate(examples: List[Example], **notes: NDArray[np.floating]) -> list[Example]:
    """Hand out arrays that have a number for each pick of all the examples, end to end."""
    end = 0

    def noted(sequence: Sequence) -> Sequence:
        nonlocal end
        start, end = end, end + len(sequence.picks)
        return sequence.noting(**{name: values[start:end] for name, values in notes.items()})

    return [tuple(map(noted, example)) for example in examples]


def deal(examples: List[Example], hands: int) -> list[list[int]]:
    """Share the examples' indices out, so that each worker has about as many tokens."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = np.zeros(hands)
    for index in sorted(range(len(examples)), key=lambda index: -count_tokens(examples[index])):
        lightest = loads.argmin()
        dealt[lightest].append(index)
        loads[lightest] += count_tokens(examples[index])
    return dealt
