import random

import pytest
import torch
import transformers

from llm.engine.request import Choice, Request, Sampling
from llm.engine.sampling import GROUP, sample
from llm.engine.text import Transcript

DRAWS = 4000


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.3},
        {"top_k": 3, "top_p": 0.9},
        {"top_p": 0.9, "temperature": 2.0},  # A nucleus of over 512 tokens.
        {"min_p": 0.2},
        {"top_k": 40, "top_p": 0.7, "min_p": 0.1, "temperature": 1.3, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(settings):
    logits, prompt = (
        2 * torch.randn(1, 2500, generator=torch.Generator().manual_seed(0)),
        list(range(700)),
    )
    expected = logits.clone()
    for name, processor in {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }.items():
        if name in settings:
            expected = processor(settings[name])(torch.tensor([prompt]), expected)

    request = Request(prompt, Sampling(seed=0, **settings))
    ids = torch.tensor(
        [choice.id for choice in sample(logits.repeat(DRAWS, 1), [request] * DRAWS).choices()]
    )
    assert expected[0, ids].isfinite().all()
    probs, order = expected[0].softmax(0).sort()
    shares = ids.bincount(minlength=2500)[order] / DRAWS
    assert (shares - probs).cumsum(0).abs().max() < 1.95 / DRAWS**0.5  # Kolmogorov's 0.1% bound.


def test_rounding_seldom_changes_a_seeded_draw():
    logits, noise = torch.randn(2, 200, 50_000, generator=torch.Generator().manual_seed(0))

    def draws(rows):
        return [
            c.id
            for c in sample(rows, [Request([0], Sampling(seed=s)) for s in range(200)]).choices()
        ]

    pairs = zip(draws(logits + 1e-3 * noise), draws(logits), strict=True)
    assert sum(first != second for first, second in pairs) <= 2  # A race is that close 1 in 1,000.


def test_a_token_of_no_weight_never_wins_the_race():
    """In fp32, this seed's stream holds a time of zero."""
    logits = torch.full((1, 2048 * GROUP), -40.0)
    logits[0, 0] = 0
    assert sample(logits, [Request([0], Sampling(seed=1016))]).ids.tolist() == [0]


def test_penalties_count_the_response_and_bias_is_added():
    settings = {"presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {3: 2.0}}
    request = Request([0], Sampling(temperature=0, top_logprobs=4, **settings))
    request.tokens += [1, 2, 2]
    request.chosen = [Choice(id, 0) for id in request.response]
    (choice,) = sample(torch.zeros(1, 4), [request]).choices()
    assert choice.id == 3
    assert [choice.top[id] - choice.top[0] for id in range(4)] == pytest.approx([0, -1.5, -2, 2])


def test_no_part_of_a_stop_string_is_streamed_and_a_false_start_is_released(tokenizer):
    dice = random.Random(0)
    for _ in range(300):
        text, stops = "".join(dice.choices("ab 日", k=14)), ["".join(dice.choices("ab 日", k=3))]
        transcript, pieces = Transcript(tokenizer, Request([9], Sampling()), stops), []
        for id in tokenizer.encode(text):
            pieces += [] if transcript.stopped else [transcript.push(id)]
        assert "".join(pieces) + transcript.flush() == text.split(stops[0])[0]
