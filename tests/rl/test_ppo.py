"""PPO and GRPO, through the real driver and actors."""

import json
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from llm.errors import UserError
from llm.model.stored import Model
from llm.rl import roles
from llm.rl.settings import GRPOSettings, PPOSettings, RLSettings
from llm.rl.stages import grpo, ppo
from llm.storage import Location
from tests.helpers import metrics, write_records

pytestmark = pytest.mark.slow
REWARDS = """
import os, time
from pathlib import Path
import psutil

def letters(prompts, responses, letter, messages, finish_reasons, **columns):
    assert [talk[-1]["content"] for talk in messages] == prompts
    assert set(finish_reasons) <= {"stop", "length"}
    calls = Path(__file__).with_name("calls")
    calls.write_text(calls.read_text() + ".")
    plan, count = calls.read_text().strip("."), calls.read_text().count(".")
    if (plan, count) == ("mishaps", 3):
        raise RuntimeError("a passing failure")
    if (plan, count) == ("mishaps", 5):
        os._exit(1)
    if (plan, count) == ("mishaps", 7):
        for process in psutil.Process().parent().children():
            if "RolloutActor" in str(process.as_dict(["cmdline"])):
                process.kill()
                break
    if plan and count > 10:
        time.sleep(100)
    return [response.count(wanted) for response, wanted in zip(responses, letter)]

def few_letters(prompts, responses, **columns):
    return [-response.count("e") for response in responses]

def short(prompts, responses, **columns):
    return [-len(response) for response in responses]
"""


@pytest.fixture
def settings(tmp_path, model_folder):
    (tmp_path / "rewards.py").write_text(REWARDS)
    (tmp_path / "calls").write_text("")
    prompts = [{"prompt": f"Say {n}", "letter": "e"} for n in range(400)]
    return PPOSettings(
        data=[write_records(tmp_path / "prompts.jsonl", prompts)],
        model=model_folder,
        reward=[f"{tmp_path}/rewards.py:letters"],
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


def test_reward_rises_and_mishaps_and_a_resume_on_other_workers_change_nothing(
    settings, shards, tmp_path, capfd
):
    settings = replace(settings, kl_target=0.1, pretrain_data=shards, pretrain_weight=0.1)
    result = ppo(settings)["held_out"]
    assert result["after"] > result["before"] + 1
    assert max(metrics(settings.out, "rollout_gap")) < 1e-4, "the engines get each update"
    assert metrics(settings.out, "kl")[0] == pytest.approx(0, abs=1e-4)
    assert metrics(settings.out, "kl_weight")[-1] > 1.5 * settings.kl_weight
    assert metrics(settings.out, "pretrain_loss")[-1] < metrics(settings.out, "pretrain_loss")[0]

    broken = replace(settings, out=str(tmp_path / "broken"), checkpoint_every="2")
    (tmp_path / "calls").write_text("mishaps")
    with pytest.raises(UserError, match="no answer in --reward-timeout 5 s"):
        ppo(replace(broken, workers=2, zero=3, reward_timeout=5))
    said = capfd.readouterr().err
    assert "a RewardActor died" in said and "a RolloutActor died" in said
    assert "restarting" not in said
    assert len(metrics(broken.out)) == 6

    (tmp_path / "calls").write_text("")
    (tmp_path / "rewards.py").write_text(REWARDS + "# mended")
    with pytest.raises(UserError, match="contents of --reward differ"):
        ppo(broken)
    ppo(replace(broken, workers=2, zero=1, allow_reward_change=True))
    for name in ("reward", "loss", "value_loss", "kl", "kl_weight", "pretrain_loss"):
        np.testing.assert_allclose(
            metrics(broken.out, name), metrics(settings.out, name), atol=1e-4, rtol=1e-4
        )


def test_lora_raises_a_reward_model_and_the_first_ratio_is_one(settings, scorer, tmp_path):
    scorer.save(Location.of(tmp_path / "scorer"))
    once = replace(settings, reward=[str(tmp_path / "scorer")], passes=1, minibatches=1, lora=8)
    once = replace(
        once, steps=40, batch_size=64, policy_clip=1e-4, unfinished_penalty=0, eval_every=40
    )
    result = ppo(once)["held_out"]
    assert result["after"] > result["before"] + 0.1
    assert not any(metrics(settings.out, "clip_fraction"))
    assert max(metrics(settings.out, "rollout_gap")) < 1e-4, "the engines get the merged weights"
    assert metrics(settings.out, "kl")[-1] > 0.1


def test_grpo_learns_from_stale_rollouts_and_keeps_the_policy_from_before_a_hack(
    settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(roles, "choose_route", lambda *_, **__: "broadcast")
    common = {field.name: getattr(settings, field.name) for field in fields(RLSettings)}
    settings = replace(
        GRPOSettings(**common),
        reward=[*settings.reward, f"{tmp_path}/rewards.py:short"],
        reward_weight=[1, 0.01],
        eval_reward=f"{tmp_path}/rewards.py:few_letters",
        kl_weight=0,
        overlap=True,
        rollout_workers=1,
        eval_every=4,
        checkpoint_every="2",
    )
    result, rows = grpo(settings), Path(settings.out, "metrics.jsonl").read_text().splitlines()
    assert result["held_out"]["after"] > result["held_out"]["before"] + 1
    first, *_, last = map(json.loads, rows)
    assert first["rollout_gap"] < 1e-4 < last["rollout_gap"]
    assert last["reward"] == pytest.approx(last["reward_letters"] + 0.01 * last["reward_short"])
    assert last["kl"] is None and 0 <= last["flat_groups"] < 1
    assert result["best_checkpoint"].endswith("step-4")
    assert Model.open(result["best_checkpoint"]).weights("norm.weight").isfinite().all()
