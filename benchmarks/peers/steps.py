"""Steps of GPT-2 124M in `transformers`, with bf16 and compile. Runs in the peers' venv."""

import json
import sys
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def main() -> None:
    job = json.loads(sys.argv[1])
    config = GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False)
    model = GPT2LMHeadModel(config).train()
    model.loss_type = "ForCausalLM"
    compiled, optimizer = (
        torch.compile(model),
        torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
    )
    speeds = []
    for _ in range(job["steps"]):
        ids, began = torch.randint(config.vocab_size, (job["rows"], 1024)), time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16):
            loss = compiled(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        speeds.append(ids.numel() / (time.perf_counter() - began))
    print(json.dumps({"speeds": speeds}))


if __name__ == "__main__":
    main()
