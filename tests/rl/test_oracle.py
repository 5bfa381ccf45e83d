"""With few enough responses to list, the optimum is known: reference * exp(reward / beta)."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch

from llm.data.sequences import Sequence
from llm.model.stored import Model
from llm.rl.settings import PPOSettings
from llm.rl.stages import ppo
from llm.storage import Location
from llm.tokenizer import Tokenizer
from llm.train.finetune import DPOSettings, dpo
from llm.train.forward import Frozen
from tests.helpers import CONFIG, metrics, random_model, write_records

pytestmark = pytest.mark.slow
LETTERS, LENGTH, BETA = "ab", 3, 0.3
TEXTS = ["".join(t) for n in range(LENGTH + 1) for t in itertools.product(LETTERS, repeat=n)]
CODE = """
def reward(prompts, responses, **columns):
    return [("ab" in r) + 0.5 * r.startswith("b") + 0.2 * len(r) for r in responses]
"""
exec(CODE, functions := {})
REWARDS = np.array(functions["reward"]([], TEXTS))


@pytest.fixture(scope="module")
def start(home):
    """Its ids are the end of text, a and b."""
    definition = tokenizers.Tokenizer(tokenizers.models.BPE({"$": 0, "a": 1, "b": 2}, []))
    definition.add_special_tokens(["$"])
    definition.decoder = tokenizers.decoders.Fuse()
    tokenizer = Tokenizer(definition.to_str(), {"eos_token": "$"}, None)
    config = replace(CONFIG, vocab_size=3, width=32, tied=False)
    random_model(config, tokenizer, seed=1).save(Location.of(home / "letters"))
    return str(home / "letters")


def log_probs(folder, ended):
    """Of each text. RL cuts the longest ones off before they can end."""
    model = Model.open(folder)
    responses = [[*model.tokenizer.encode(text), 0][: LENGTH + ended] for text in TEXTS]
    examples = [(Sequence.continuing([2, 1], response),) for response in responses]
    each = Frozen(model, torch.float32).measure(examples, 999)
    totals = np.add.reduceat(each, np.cumsum([0, *map(len, responses)])[:-1])
    return totals - np.logaddexp.reduce(totals) if ended else totals


def distance(policy, reference, beta):
    best = reference + REWARDS / beta
    return np.exp(policy) @ (policy - best + np.logaddexp.reduce(best))


def check(start, out, ended):
    reference, policy = log_probs(start, ended), log_probs(out, ended)
    assert np.exp(policy).sum() == pytest.approx(1, abs=1e-4)
    assert distance(reference, reference, BETA) > 1
    assert distance(policy, reference, BETA) < 0.01
    doubled = reference + REWARDS / (2 * BETA)
    assert distance(doubled - np.logaddexp.reduce(doubled), reference, BETA) > 0.1, "beta matters"


def test_ppo_finds_the_optimum(start, tmp_path):
    (tmp_path / "reward.py").write_text(CODE)
    settings = PPOSettings(
        data=[write_records(tmp_path / "prompts.jsonl", [{"prompt": "ba"}])],
        model=start,
        reward=[f"{tmp_path}/reward.py:reward"],
        out=str(tmp_path / "out"),
        steps=90,
        batch_size=256,
        minibatches=1,
        max_tokens=LENGTH,
        kl_weight=BETA,
        lr=2e-3,
        schedule="cosine",
        precision="fp32",
    )
    ppo(settings)
    check(start, settings.out, ended=False)


def test_dpo_finds_the_optimum_from_labels_drawn_by_bradley_terry(start, tmp_path):
    dice, records = np.random.default_rng(0), []
    for _ in range(1500):  # Under Gumbel noise, each pair of a ranking follows Bradley-Terry.
        scores = REWARDS + dice.gumbel(size=len(TEXTS))
        records.append({"prompt": "ba", "responses": TEXTS, "scores": scores.tolist()})
    data, out = write_records(tmp_path / "rankings.jsonl", records), str(tmp_path / "out")
    dpo(
        DPOSettings(
            data=[data],
            model=start,
            out=out,
            beta=BETA,
            lr=3e-3,
            batch_size=50,
            epochs=6,
            precision="fp32",
        )
    )
    assert metrics(out)[0] == pytest.approx(math.log(2), abs=1e-5)
    check(start, out, ended=True)
