"""One pass of `transformers.Trainer` over token windows. Runs in the peers' venv.

Takes one JSON argument, and prints one JSON line with the validation loss.
"""

import json
import sys
import tempfile

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed


def windows(path: str, length: int) -> list[dict[str, torch.Tensor]]:
    tokens = torch.from_numpy(np.load(path).astype(np.int64))
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return [{"input_ids": row, "labels": row} for row in rows]


class MuonWithAdamW(torch.optim.Muon):
    """`torch.optim.Muon` takes only matrices, so AdamW steps beside it on the same schedule."""

    def __init__(self, model: torch.nn.Module, lr: float) -> None:
        matrices = {p for n, p in model.named_parameters() if ".layers." in n and p.ndim == 2}
        inside = [p for p in model.parameters() if p in matrices]
        super().__init__(inside, lr=lr, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        rest = [p for p in model.parameters() if p not in matrices]
        self.adamw = torch.optim.AdamW(rest, lr, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.adamw.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self.adamw.step()
        super().step()


def main() -> None:
    job = json.loads(sys.argv[1])
    set_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**job["config"], use_cache=False))
    arguments = TrainingArguments(
        output_dir=tempfile.mkdtemp(),
        num_train_epochs=1,
        per_device_train_batch_size=job["batch_size"],
        per_device_eval_batch_size=job["batch_size"],
        learning_rate=job["lr"],
        lr_scheduler_type="cosine",
        warmup_steps=0.05,
        weight_decay=0.1,
        adam_beta2=0.95,
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=True,
        torch_compile=True,
        dataloader_drop_last=True,
        prediction_loss_only=True,
        save_strategy="no",
        logging_steps=50,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=windows(job["train"], job["length"]),
        eval_dataset=windows(job["validation"], job["length"]),
        optimizers=(MuonWithAdamW(model, job["lr"]) if job["muon"] else None, None),
    )
    steps = trainer.train().global_step
    result = {
        "loss": trainer.evaluate()["eval_loss"],
        "tokens": steps * job["batch_size"] * job["length"],
        "parameters": model.num_parameters(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
