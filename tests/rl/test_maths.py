from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llm.rl.advantages import estimate_advantages, token_rewards, whiten
from llm.rl.losses import clipped_policy, clipped_value


def test_advantages_are_the_discounted_sums_of_each_response_alone():
    dice, gamma, lam = np.random.default_rng(0), 0.9, 0.8
    lengths, scores = np.array([1, 7, 3, 12]), dice.normal(size=4)
    log_ratios, values = dice.normal(size=(2, lengths.sum()))
    rewards = token_rewards(scores, log_ratios, lengths, kl_weight=0.1)

    expected, cuts = [], lengths.cumsum()[:-1]
    for score, ratios, value in zip(
        scores, np.split(log_ratios, cuts), np.split(values, cuts), strict=True
    ):
        surprises = -0.1 * ratios + gamma * np.append(value[1:], 0) - value
        surprises[-1] += score
        expected += [
            surprises[t:] @ (gamma * lam) ** np.arange(len(value) - t) for t in range(len(value))
        ]
    np.testing.assert_allclose(estimate_advantages(rewards, values, lengths, gamma, lam), expected)


def test_whitening_one_token_stays_finite():
    assert whiten(np.array([3.0])) == 0
    assert whiten(np.array([1.0, 5.0])) == pytest.approx([-1, 1])


def test_the_policy_gains_nothing_beyond_the_clip():
    log_probs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    notes = {"log_prob": torch.zeros(5), "advantage": torch.tensor([1.0, -1, 1, -1, 2])}
    sums = clipped_policy(
        SimpleNamespace(log_probs=lambda: log_probs), SimpleNamespace(notes=notes), 0.2
    )
    sums["loss"].backward()
    assert log_probs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])
    assert sums["clip_fraction"] == 2


def test_the_critic_gains_nothing_beyond_the_clip():
    values = torch.tensor([0.5, -0.5, 0.1], requires_grad=True)
    notes = {"value": torch.zeros(3), "return": torch.ones(3)}
    sums = clipped_value(SimpleNamespace(scores=lambda: values), SimpleNamespace(notes=notes), 0.2)
    sums["loss"].backward()
    assert values.grad.tolist() == pytest.approx([0, -1.5, -0.9])
