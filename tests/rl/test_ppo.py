from dataclasses import replace

import numpy as np
import pytest

from llm.errors import UserError
from llm.rl.ppo import ppo
from llm.rl.settings import PPOSettings
from llm.storage import Location
from tests.helpers import metrics, write_records

pytestmark = pytest.mark.slow
REWARDS = """
from pathlib import Path

def letters(prompts, responses, letter, messages, finish_reasons, **columns):
    assert [talk[-1]["content"] for talk in messages] == prompts
    assert set(finish_reasons) <= {"stop", "length"}
    calls = Path(__file__).with_name("calls")
    calls.write_text(calls.read_text() + ".")
    if calls.read_text() == "armed" + "." * 8:
        raise RuntimeError("the judge is out")
    return [response.count(wanted) for response, wanted in zip(responses, letter)]

def broken(prompts, responses, **columns):
    return [float("nan")] * len(prompts)
"""


@pytest.fixture
def settings(tmp_path, model_folder):
    (tmp_path / "rewards.py").write_text(REWARDS)
    (tmp_path / "calls").write_text("")
    prompts = [{"prompt": f"Say {n}", "letter": "e"} for n in range(400)]
    return PPOSettings(
        data=[write_records(tmp_path / "prompts.jsonl", prompts)],
        model=model_folder,
        reward=f"{tmp_path}/rewards.py:letters",
        out=str(tmp_path / "out"),
        steps=16,
        batch_size=32,
        minibatches=2,
        max_tokens=6,
        temperature=0.8,
        lr=5e-3,
        precision="fp32",
        eval_every=16,
    )


def test_reward_rises_and_a_broken_run_resumes_exactly_on_other_workers(settings, tmp_path):
    result = ppo(settings)["held_out"]
    assert result["after"] > result["before"] + 1
    assert max(metrics(settings.out, "rollout_gap")) < 1e-4, "the engines get each update"
    assert metrics(settings.out, "kl")[0] == pytest.approx(0, abs=1e-4)

    broken = replace(settings, out=str(tmp_path / "broken"), checkpoint_every="2")
    (tmp_path / "calls").write_text("armed")
    with pytest.raises(UserError, match=r"rewards\.py:10: RuntimeError: the judge is out"):
        ppo(replace(broken, workers=2, zero=3))
    assert len(metrics(broken.out)) == 6
    ppo(replace(broken, workers=2, zero=1))
    for name in ("reward", "loss", "value_loss", "kl"):
        np.testing.assert_allclose(
            metrics(broken.out, name), metrics(settings.out, name), atol=1e-4, rtol=1e-4
        )


def test_a_reward_model_is_raised_and_the_first_ratio_is_one(settings, scorer, tmp_path):
    scorer.save(Location.of(tmp_path / "scorer"))
    once = replace(
        settings, reward=str(tmp_path / "scorer"), passes=1, minibatches=1, steps=40, batch_size=64
    )
    result = ppo(replace(once, policy_clip=1e-4, unfinished_penalty=0))["held_out"]
    assert result["after"] > result["before"] + 0.1
    assert not any(metrics(settings.out, "clip_fraction"))


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("{folder}/rewards.py:missing", "no function 'missing'"),
        ("{folder}/rewards.py", "name the function"),
        ("{folder}/other.py:letters", "no such file"),
        ("{model}", "is no reward model"),
        ("{folder}/rewards.py:broken", "NaN or infinite"),
    ],
)
def test_a_bad_reward_is_named(settings, tmp_path, reward, message):
    with pytest.raises(UserError, match=message):
        ppo(replace(settings, reward=reward.format(folder=tmp_path, model=settings.model)))
