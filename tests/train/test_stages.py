"""Pretraining, SFT and reward training, through Ray Train."""

import json
import math
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm.errors import UserError
from llm.evals.evaluate import EvalSettings, evaluate
from llm.model.stored import Model
from llm.train.finetune import FinetuneSettings, sft, train_reward
from llm.train.pretrain import PretrainSettings, pretrain
from tests.helpers import (
    CPU,
    assistant,
    await_until,
    background,
    living,
    metrics,
    outputs_of,
    user,
    write_records,
)

pytestmark = pytest.mark.slow
STEPS = 180  # Past the end of an epoch.
COMMON = {
    "steps": STEPS,
    "batch_size": 6,
    "seq_len": 48,
    "precision": "fp32",
    "optimizer": "muon",
    "lr": 0.005,
}


@pytest.fixture(scope="module")
def settings(home, shards, model_folder):
    return PretrainSettings(data=[shards], model=model_folder, out=str(home / "unbroken"), **COMMON)


@pytest.fixture(scope="module")
def unbroken(settings):
    return pretrain(settings)


def test_pretraining_lowers_the_loss_that_eval_measures(settings, unbroken):
    assert unbroken["held_out"]["after"] < unbroken["held_out"]["before"] - 1
    measured = evaluate(
        EvalSettings(model=settings.out, data=settings.data, seq_len=48, precision="fp32")
    )
    assert measured["loss"] == pytest.approx(unbroken["val_loss"], abs=1e-4)
    assert measured["bits_per_byte"] == pytest.approx(unbroken["val_bits_per_byte"], abs=1e-4)
    assert metrics(settings.out, "step") == list(range(1, STEPS + 1))
    assert metrics(settings.out, "samples")[-1]


def test_a_finished_run_is_not_run_again_or_changed(settings, unbroken):
    assert pretrain(replace(settings, workers=2)) == unbroken
    with pytest.raises(UserError, match="--seed was 0, and is now 1"):
        pretrain(replace(settings, seed=1))


def test_a_run_survives_a_dead_worker_a_sigterm_and_a_dead_driver(settings, unbroken, tmp_path):
    given = COMMON | {"data": settings.data[0], "model": settings.model, "out": tmp_path}
    command = ["pretrain", *(f"--{k.replace('_', '-')}={v}" for k, v in given.items())]

    def saved():
        return max(
            (int(p.parent.name[5:]) for p in tmp_path.glob("checkpoints/*/manifest.json")),
            default=0,
        )

    def await_progress(process):
        start = saved()
        while saved() < start + 10:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        return psutil.Process(process.pid).children(recursive=True)

    with background(*command, "--workers=2", "--zero=3", "--checkpoint-every=5") as driver:
        living(await_progress(driver), "RayTrainWorker")[0].kill()
        time.sleep(1)
        family = await_progress(driver)
        driver.send_signal(signal.SIGTERM)
        assert driver.wait() == 130
        assert "restarting from the last checkpoint" in driver.stderr.read()
        assert saved() == len(metrics(tmp_path))
        await_until(lambda: not living(family), seconds=5)
    with background(*command, "--workers=2", "--zero=1", "--checkpoint-every=1") as driver:
        family = await_progress(driver)
        driver.kill()
        await_until(lambda: not living(family, "RayTrainWorker"))
    assert saved() < STEPS

    pretrain(replace(settings, out=str(tmp_path), zero=2, micro_batch_tokens=100))
    np.testing.assert_allclose(metrics(tmp_path), metrics(settings.out), atol=1e-4)


def test_an_extended_run_is_the_longer_run(settings, unbroken, tmp_path):
    short = replace(settings, out=str(tmp_path / "short"), steps=40, warmup=5)
    pretrain(short)
    pretrain(replace(settings, out=str(tmp_path / "long"), extend=short.out))
    np.testing.assert_allclose(metrics(tmp_path / "long"), metrics(settings.out), atol=1e-4)
    speeds = [metrics(tmp_path / name, "tokens_per_second")[:16] for name in ("short", "long")]
    assert speeds[0] == speeds[1], "the shared steps were not run again"


def test_a_run_that_diverges_stops_and_says_so(settings, tmp_path):
    with pytest.raises(UserError, match="5 steps in a row were not finite"):
        pretrain(replace(settings, out=str(tmp_path), lr=1e30))
    assert metrics(tmp_path, "skipped")[-5:] == [True] * 5


def test_after_sft_a_model_answers_and_stops_in_transformers(settings, unbroken, tmp_path):
    base = shutil.copytree(Path(settings.out, "model"), tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    (base / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    talks = [{"messages": [user(f"Count {n}"), assistant("one two")]} for n in range(60)]
    data, out = write_records(tmp_path / "talks.jsonl", talks), str(tmp_path / "sft")
    result = sft(
        FinetuneSettings(data=[data], model=str(base), out=out, epochs=15, lr=0.02, workers=2)
    )
    assert result["held_out"]["after"] < 0.3

    tokenizer, theirs = (
        kind.from_pretrained(f"{out}/model") for kind in (AutoTokenizer, AutoModelForCausalLM)
    )
    inputs = tokenizer.apply_chat_template(
        [user("Count 7")], add_generation_prompt=True, return_tensors="pt"
    )
    ids = theirs.generate(**inputs, max_new_tokens=30)[0]
    assert tokenizer.decode(ids).endswith("<|assistant|>one two<|end|>")
    ours = outputs_of(Model.open(out).build(CPU, torch.float32), ids)
    torch.testing.assert_close(ours, theirs(ids[None]).logits[0], atol=1e-4, rtol=0)


def test_a_reward_model_learns_a_preference_and_is_centred(model_folder, tmp_path):
    def pairs(numbers):
        return [
            {"prompt": f"Is it {n}?", "chosen": f"yes {n}", "rejected": f"oh no {n}"}
            for n in numbers
        ]

    data, held_out = (
        write_records(tmp_path / f"{n[0]}.jsonl", pairs(n)) for n in (range(100), [777])
    )
    out = str(tmp_path / "out")
    result = train_reward(
        FinetuneSettings(
            data=[data],
            eval_data=[held_out],
            model=model_folder,
            out=out,
            epochs=4,
            precision="fp32",
        )
    )
    assert metrics(out)[0] == pytest.approx(math.log(2))
    assert (result["val_accuracy"], result["val_longer_wins"]) == (1, 0)
    scorer = Model.open(out)
    gpt, encode = scorer.build(CPU, torch.float32), scorer.tokenizer.encode_markup
    good, bad = (
        outputs_of(gpt, encode(f"<|user|>Is it 777?<|end|><|assistant|>{answer} 777<|end|>"))[-1]
        for answer in ("yes", "oh no")
    )
    assert good == pytest.approx(-bad.item(), abs=1e-4)
    assert good > 0
