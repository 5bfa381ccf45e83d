"""Our GPT-2 124M in a loop with neither Ray nor DeepSpeed. Takes one JSON argument."""

import json
import sys
import time

import numpy as np
import torch

from llm.cluster import cores
from llm.data.packing import pack
from llm.data.sequences import Sequence
from llm.model.config import preset
from llm.model.device import choose_dtype, local_device, tune_host
from llm.model.gpt import GPT, initial_weight
from llm.model.head import Softmax
from llm.train.forward import Forward, compile_model
from llm.train.objectives import cross_entropy


def main() -> None:
    job, device = json.loads(sys.argv[1]), local_device()
    tune_host(cores())
    model = GPT.empty(
        preset("gpt2-124m", 50_257), device, choose_dtype("auto", device), torch.float32
    )
    for name, parameter in model.named_parameters():
        parameter.data.copy_(initial_weight(name, parameter.shape, seed=0))
    compile_model(model, ragged=False)
    forward, optimizer = (
        Forward(model, Softmax()),
        torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
    )
    speeds = []
    for step in range(job["steps"]):
        rows, began = (
            np.random.default_rng(step).integers(50_257, size=(job["rows"], 1025)),
            time.perf_counter(),
        )
        batch = pack([(Sequence.predicting(row, np.ones(1025)),) for row in rows], device)
        (forward(batch, cross_entropy)["loss"] / len(batch.picks)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        speeds.append(len(batch.picks) / (time.perf_counter() - began))
    print(json.dumps({"speeds": speeds}))


if __name__ == "__main__":
    main()
