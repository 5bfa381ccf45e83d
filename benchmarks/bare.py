"""Our model, objectives and optimizer on one device, with neither Ray nor DeepSpeed."""

import time
import zlib
from collections.abc import Callable

import numpy as np
import tokenizers
import torch

from llm.data.packing import pack, split
from llm.data.sequences import Example, Sequence
from llm.model.config import GPTConfig
from llm.model.device import local_device
from llm.model.gpt import GPT, parameter_shapes
from llm.model.head import Softmax
from llm.model.stored import Model
from llm.tokenizer import Tokenizer
from llm.train.forward import Forward, compile_model
from llm.train.objectives import Objective
from llm.train.optimizer import Piece, PiecewiseOptimizer, Rates


def random_model(config: GPTConfig) -> Model:
    """No weight is zero, so that each shows in the output. They are drawn on the device."""
    words = tokenizers.models.WordLevel({str(id): id for id in range(config.vocab_size)}, "0")
    tokenizer = Tokenizer(tokenizers.Tokenizer(words).to_str(), {"eos_token": "0"}, None)
    shapes, device = parameter_shapes(config), local_device()

    def weights(name: str) -> torch.Tensor:
        dice = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shapes[name], generator=dice, device=device) * config.width**-0.5
        return noise + name.endswith("norm.weight")

    return Model(config, tokenizer, weights)


class BareLearner:
    def __init__(
        self, model: Model, dtype: torch.dtype, compiled: bool, ragged: bool = False
    ) -> None:
        self._device = local_device()
        self.gpt = GPT.empty(model.config, self._device, dtype, torch.float32)
        named = dict(self.gpt.named_parameters())
        for name, parameter in named.items():
            parameter.data.copy_(model.weights(name))
        if compiled:
            compile_model(self.gpt, ragged)
        self._forward = Forward(self.gpt, Softmax())
        self._optimizer = PiecewiseOptimizer(self.gpt, Rates(1e-4, None, 0), self._device, dtype)
        self._optimizer.adopt(
            [Piece(n, p.shape, 0, p.numel(), p, 0, [p.numel()]) for n, p in named.items()]
        )

    def step(self, examples: list[Example], objective: Objective, budget: int) -> None:
        count = sum(map(objective.count, examples))
        for part in split(examples, budget):
            (self._forward(pack(part, self._device), objective.sums)["loss"] / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.gpt.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._optimizer.updates += bool(norm.isfinite())

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def measure(self, examples: list[Example], budget: int) -> np.ndarray:
        batches = (pack(part, self._device) for part in split(examples, budget))
        return torch.cat([self._forward(b, self._forward.natural) for b in batches]).cpu().numpy()


def random_windows(config: GPTConfig, rows: int, length: int) -> list[Example]:
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(rows, length + 1))
    return [(Sequence.predicting(row, np.ones(length + 1)),) for row in ids]


def seconds(work: Callable[[], object]) -> float:
    """With the device idle before and after."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else int
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began
