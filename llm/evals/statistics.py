"""How sure a score is. Intervals are of 95%."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Z, DRAWS = 1.959964, 10_000


def share(name: str, outcomes: Sequence[float]) -> dict[str, Any]:
    """Their mean, with Wilson's interval, which also holds near 0 and 1."""
    mean, count = sum(outcomes) / len(outcomes), len(outcomes)
    centre, scale = mean + Z**2 / (2 * count), 1 + Z**2 / count
    half = Z * math.sqrt(mean * (1 - mean) / count + (Z / (2 * count)) ** 2)
    return {name: mean, f"{name}_interval": [(centre - half) / scale, (centre + half) / scale]}


def ratio_interval(totals: ArrayLike, sizes: ArrayLike = 1) -> list[float] | None:
    """Of sum(totals) / sum(sizes), with each pair as one draw. One draw shows no spread."""
    totals, sizes = np.broadcast_arrays(np.asarray(totals, float), sizes)
    if len(totals) < 2:
        return None
    ratio = totals.sum() / sizes.sum()
    half = Z * (totals - ratio * sizes).std(ddof=1) * math.sqrt(len(totals)) / sizes.sum()
    return [float(ratio - half), float(ratio + half)]


def chance_of_so_bad(differences: ArrayLike) -> float:
    """The one-sided p-value of a paired test, which flips the differences' signs at random."""
    given, dice = np.asarray(differences, float), np.random.default_rng(0)
    given = given[given != 0]
    sums = np.array([dice.choice([-1, 1], len(given)) @ given for _ in range(DRAWS)])
    return float((1 + (sums <= given.sum() + 1e-9).sum()) / (1 + DRAWS))
