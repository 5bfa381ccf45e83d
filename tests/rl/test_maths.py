from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llm.rl.advantages import estimate_advantages, group_advantages, token_rewards, whiten
from llm.rl.losses import clipped_policy, clipped_value
from llm.rl.reward_code import final_number


def giving(log_probs):
    return SimpleNamespace(summed=lambda term: (term(log_probs, slice(None)).sum(), log_probs))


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
    log_probs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.25]).log().requires_grad_()
    notes = {"log_prob": torch.zeros(5), "advantage": torch.tensor([1.0, -1, 1, -1, 2])}
    sums = clipped_policy(giving(log_probs), SimpleNamespace(notes=notes), 0.2, 0.28, 0)
    sums["loss"].backward()
    assert log_probs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.5])
    assert sums["clip_fraction"] == 2


def test_the_critic_gains_nothing_beyond_the_clip():
    values = torch.tensor([0.5, -0.5, 0.1], requires_grad=True)
    notes = {"value": torch.zeros(3), "return": torch.ones(3)}
    sums = clipped_value(SimpleNamespace(scores=lambda: values), SimpleNamespace(notes=notes), 0.2)
    sums["loss"].backward()
    assert values.grad.tolist() == pytest.approx([0, -1.5, -0.9])


def test_the_kl_in_the_loss_is_the_true_one_in_expectation():
    policy, reference = torch.tensor([[0.7, 0.2, 0.1], [0.3, 0.3, 0.4]])
    drawn = torch.tensor([0] * 7 + [1] * 2 + [2])
    notes = {"log_prob": policy.log()[drawn], "reference": reference.log()[drawn]}
    batch = SimpleNamespace(notes=notes | {"advantage": torch.zeros(10)})
    loss = clipped_policy(giving(notes["log_prob"]), batch, 0.2, 0.2, kl_weight=0.5)["loss"] / 10
    assert loss == pytest.approx(0.5 * (policy * (policy / reference).log()).sum())


def test_a_group_with_equal_scores_has_no_advantage():
    scores = np.array([0.1, 0.1, 0.1, 1, 2, 3], np.float32)
    assert group_advantages(scores, 3) == pytest.approx([0, 0, 0, -(1.5**0.5), 0, 1.5**0.5])


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7.", 7),
        ("so $1,234.50", 1234.5),
        ("9\n#### -2 of 5", -2),
        ("10-3", 3),
        ("1,2", 2),
        ("none", None),
    ],
)
def test_the_final_number_of_an_answer(text, number):
    assert final_number(text) == number
