"""Chinchilla's law, L = E + A / N^alpha + B / D^beta, fitted by a Huber loss on log L."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
NAMES = ("E", "A", "B", "alpha", "beta")
HUBER, ITERATIONS, RESAMPLES = 1e-3, 200, 200


@dataclass(frozen=True)
class Laws:
    """The best fit, and then fits to resampled runs, whose spread gives the intervals."""

    values: Floats  # [1 + RESAMPLES, 5], in the order of NAMES.

    @staticmethod
    def fit(parameters: Floats, tokens: Floats, losses: Floats) -> Laws:
        logs = np.log([parameters, tokens, losses])
        middle, count = logs.mean(1), len(losses)
        logs -= middle[
            :, None
        ]  # Otherwise a coefficient and its exponent can hardly be told apart.
        grid = itertools.product((-2, -0.3), (-3, -1), (-3, -1), (0.2, 0.6), (0.2, 0.6))
        fits, costs = _descend(np.array([*grid]), logs, np.ones((1, count)))
        weights = np.random.default_rng(0).multinomial(count, [1 / count] * count, 1 + RESAMPLES)
        weights[0] = 1
        fits, _ = _descend(np.tile(fits[costs.argmin()], (len(weights), 1)), logs, weights)
        fits[:, 1:3] += fits[:, 3:] * middle[:2]
        return Laws(np.hstack([np.exp((fits[:, :3] + middle[2]).clip(max=300)), fits[:, 3:]]))

    def loss(self, parameters: Floats | float, tokens: Floats | float) -> Floats:
        e, a, b, alpha, beta = self.values.T
        return e + a / parameters**alpha + b / tokens**beta

    def best_size(self, flops: float) -> Floats:
        """The parameters with the lowest loss, if a token costs 6 FLOPs for each."""
        _, a, b, alpha, beta = self.values.T
        return np.exp((np.log(alpha * a / (beta * b)) + beta * np.log(flops / 6)) / (alpha + beta))


def with_interval(values: Floats) -> dict[str, Any]:
    return {"value": float(values[0]), "interval": np.quantile(values[1:], [0.025, 0.975]).tolist()}


def _descend(fits: Floats, logs: Floats, weights: NDArray[np.number]) -> tuple[Floats, Floats]:
    """Reweighted Levenberg-Marquardt, from each of fits [F, 5] at once. weights: [F, runs]."""

    def measure(fits: Floats) -> tuple[Floats, Floats, Floats]:
        e, a, b, alpha, beta = fits.T[:, :, None]
        terms = np.stack(np.broadcast_arrays(e, a - alpha * logs[0], b - beta * logs[1]), 2)
        predicted = np.logaddexp.reduce(terms, 2)
        shares, errors = np.exp(terms - predicted[..., None]), predicted - logs[2]
        near = np.abs(errors).clip(max=HUBER)
        cost = (weights * near * (np.abs(errors) - near / 2)).sum(1)
        return cost, errors, np.concatenate([shares, -shares[..., 1:] * logs[:2].T], 2)

    damping = np.full(len(fits), 1e-3)
    for _ in range(ITERATIONS):
        cost, errors, slopes = measure(fits)
        weighted = (slopes * (weights / np.abs(errors).clip(min=HUBER))[..., None]).swapaxes(1, 2)
        curvature = weighted @ slopes + damping[:, None, None] * np.eye(5)
        tried = fits - np.linalg.solve(curvature, weighted @ errors[..., None])[..., 0]
        tried[:, 3:] = tried[:, 3:].clip(1e-3, 3)
        better = measure(tried)[0] < cost
        fits = np.where(better[:, None], tried, fits)
        damping = np.where(better, damping / 3, damping * 10).clip(1e-6, 1e12)
    return fits, measure(fits)[0]
