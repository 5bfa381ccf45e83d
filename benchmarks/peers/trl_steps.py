"""One pass of a TRL trainer, grouped by length. Prints each step's real tokens and seconds."""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback

job, steps, clock = json.loads(sys.argv[1]), [], {"tokens": 0}
tokenizer = AutoTokenizer.from_pretrained(job["model"], pad_token="<empty_output>")
records = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
lengths = [len(tokenizer("".join(record.values()))["input_ids"]) for record in records]


class Timer(TrainerCallback):
    def on_step_begin(self, *_, **__):
        clock["began"] = time.perf_counter()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            steps.append(
                (logs["num_tokens"] - clock["tokens"], time.perf_counter() - clock["began"])
            )
            clock["tokens"] = logs["num_tokens"]


config, trainer, options = {
    "sft": (trl.SFTConfig, trl.SFTTrainer, {}),
    "reward": (trl.RewardConfig, trl.RewardTrainer, {}),
    "dpo": (trl.DPOConfig, trl.DPOTrainer, {"precompute_ref_log_probs": True}),
}[job["stage"]]
arguments = config(
    output_dir=tempfile.mkdtemp(),
    model_init_kwargs={"dtype": torch.float32, "attn_implementation": "eager"},
    num_train_epochs=1,
    per_device_train_batch_size=job["batch_size"],
    max_length=job["seq_len"],
    learning_rate=job["lr"],
    gradient_checkpointing=False,
    optim="adamw_torch_fused",
    bf16=True,
    use_cpu=True,
    torch_compile=job["compile"],
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    **options,
)
learner = trainer(
    job["model"],
    args=arguments,
    train_dataset=Dataset.from_list(records),
    processing_class=tokenizer,
    callbacks=[Timer()],
)
# Its own sampler groups a file this small poorly. Each batch here is as even as can be.
batches = torch.tensor(lengths).argsort().view(-1, job["batch_size"])
order = batches[torch.randperm(len(batches), generator=torch.Generator().manual_seed(0))]
learner._get_train_sampler = lambda *_: order.flatten().tolist()
learner.train()
print(json.dumps({"steps": steps}))
