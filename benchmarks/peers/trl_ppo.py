"""TRL's PPO. Runs in a venv of its own, takes one JSON argument and prints one JSON line."""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

job = json.loads(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(
    job["model"], padding_side="left", pad_token="~~~~~~~~~~~~~~~~"
)
learning = torch.bfloat16 if job["pure"] else torch.float32
policy, reference = (
    AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    for dtype in (learning, torch.bfloat16)
)
critic, judge = (
    AutoModelForSequenceClassification.from_pretrained(job["reward"], dtype=dtype)
    for dtype in (learning, torch.bfloat16)
)
score_last_token, result, times = ppo_trainer.get_reward, {"reward": [], "kl": []}, []


def score_as_trained(model, ids, *rest):
    """The reward model learned to judge at an end of text, and its scores are centred."""
    if model is not judge:
        return score_last_token(model, ids, *rest)
    each, last, lengths = score_last_token(
        model, F.pad(ids, (0, 1), value=tokenizer.eos_token_id), *rest
    )
    return each, last + judge.config.score_offset, lengths


class Log(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        times.append(time.perf_counter())
        result["reward"].append(logs["objective/scores"])
        result["kl"].append(logs["objective/kl"])


ppo_trainer.get_reward = score_as_trained
prompts = [json.loads(line)["prompt"] for line in Path(job["prompts"]).read_text().splitlines()]
data = Dataset.from_dict({"input_ids": tokenizer(prompts)["input_ids"]})
config = PPOConfig(
    output_dir=tempfile.mkdtemp(),
    total_episodes=job["iterations"] * job["episodes"],
    per_device_train_batch_size=job["episodes"],  # With accumulation, it would skip updates.
    gradient_accumulation_steps=1,
    num_mini_batches=job["minibatches"],
    num_ppo_epochs=job["passes"],
    learning_rate=job["lr"],
    lr_scheduler_type="constant",
    kl_coef=job["kl_weight"],
    response_length=job["max_tokens"],
    temperature=1.0,
    num_sample_generations=0,
    gradient_checkpointing=False,
    optim="adamw_torch_fused",
    bf16=not job["pure"],
    use_cpu=True,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = PPOTrainer(
    config, tokenizer, policy, reference, judge, data, critic, None, data, callbacks=[Log()]
)
assert (
    config.batch_size == job["episodes"]
    and config.mini_batch_size * job["minibatches"] == job["episodes"]
)
trainer._save_checkpoint = lambda *_, **__: None
times.append(time.perf_counter())
trainer.train()
print(json.dumps(result | {"seconds": [b - a for a, b in itertools.pairwise(times)]}))
