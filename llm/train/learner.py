"""The one learner. Pretraining, SFT, reward models and PPO differ only in their objective."""

import math
from collections.abc import Callable, Iterator
from collections.abc import Sequence as List
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm.data.packing import MicroBatch, filler, pack, split
from llm.data.sequences import Example, count_tokens
from llm.model.device import local_device
from llm.model.gpt import GPT
from llm.model.head import Softmax
from llm.model.layers import Adapted, learns
from llm.model.stored import Model
from llm.train.forward import Forward, Outputs, compile_model
from llm.train.group import Group
from llm.train.objectives import NEXT_TOKEN, Objective, Sums
from llm.train.optimizer import PiecewiseOptimizer, Rates
from llm.train.plan import Plan
from llm.train.zero import Zero, weights_dtype

Metrics = dict[str, float]


@dataclass(frozen=True)
class Mix:
    """Text whose next-token loss is added to a step's own."""

    examples: List[Example]
    weight: float


class Learner:
    """Every worker makes the same calls, each with its own share of the examples."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        rates: Rates,
        clip: float,
        group: Group,
        softmax: Softmax | None = None,
    ) -> None:
        self.model, self.group = model, group
        self._device, self._budget = local_device(), plan.micro_batch_tokens
        dtype = plan.hardware.dtype
        gpt = GPT.empty(model.config, self._device, dtype, weights_dtype(plan.sharding, dtype))
        gpt.recompute = plan.recompute
        self._adapted = [m for m in gpt.modules() if isinstance(m, Adapted) and m.adapted]
        for name, parameter in gpt.named_parameters():
            if not learns(name, model.config):
                parameter.requires_grad_(False).copy_(model.weights(name))
        if plan.compile:
            compile_model(gpt, plan.ragged)
        self.optimizer = PiecewiseOptimizer(gpt, rates, self._device, dtype)
        self._forward = Forward(gpt, softmax or Softmax())
        self.zero = Zero(self._forward, gpt, self.optimizer, plan.sharding, clip, group)

    def start_afresh(self) -> None:
        """Take the model's weights, one tensor at a time."""
        for piece in self.optimizer.pieces:
            if piece.size:
                whole = self.model.weights(piece.name).flatten()
                piece.weight.copy_(whole[piece.start : piece.start + piece.size])
        self.zero.publish()

    def step(
        self, examples: List[Example], objective: Objective, lr_scale: float, mix: Mix | None = None
    ) -> Metrics:
        """One update on the mean loss over all workers. If that is not finite, nothing changes."""
        sums, count, tokens = self._add_gradient(examples, objective, 1.0)
        mixed = mix and self._add_gradient(mix.examples, NEXT_TOKEN, mix.weight)
        self.optimizer.scale = lr_scale
        self.zero.step()
        norm = self.zero.gradient_norm().item()  # The host first waits here, with all work queued.
        self.optimizer.updates += math.isfinite(norm)
        extra = {"pretrain_loss": self._means(*mixed[:2])["loss"]} if mixed else {}
        return self._means(sums, count) | extra | {"grad_norm": norm, "tokens": tokens}

    def evaluate(self, examples: List[Example], objective: Objective) -> Metrics:
        batches, count, _ = self._share(examples, objective)
        with _inference():
            return self._means(
                [self.zero.forward(batch, objective.sums) for batch in batches], count
            )

    def read(
        self, examples: List[Example], reader: Callable[[Outputs, MicroBatch], Tensor] | None = None
    ) -> NDArray[np.float32]:
        """What `reader` gives at every pick, in order. By default, log-probabilities or scores."""
        batches, _, _ = self._share(examples, None)
        with _inference():
            parts = [self.zero.forward(batch, reader or self._forward.natural) for batch in batches]
        return torch.cat(parts).float().cpu().numpy()

    def read_unadapted(self, examples: List[Example]) -> NDArray[np.float32]:
        """What the base model under the adapter gives."""
        for module in self._adapted:
            module.adapted = False
        try:
            return self.read(examples)
        finally:
            for module in self._adapted:
                module.adapted = True

    def _add_gradient(
        self, examples: List[Example], objective: Objective, weight: float
    ) -> tuple[list[Sums], float, int]:
        batches, count, tokens = self._share(examples, objective)
        totals = []
        for batch in batches:
            sums = self.zero.forward(batch, objective.sums)
            loss = sums["loss"] * (weight * self.group.size / count)
            # This factor is 1, unless the loss is not finite: then it spoils the gradient too.
            self.zero.backward(loss * (1 + 0 * loss.detach()))
            totals.append({name: value.detach() for name, value in sums.items()})
        return totals, count, tokens

    def _share(
        self, examples: List[Example], objective: Objective | None
    ) -> tuple[Iterator[MicroBatch], float, int]:
        """As many micro-batches as every other worker has, and the count and tokens of them all."""
        parts = split(examples, self._budget)
        count = sum(map(objective.count, examples)) if objective else 0
        table = self.group.stack(len(parts), count, sum(map(count_tokens, examples)))
        parts += [[filler()]] * (max(int(table[:, 0].max()), 1) - len(parts))
        batches = (pack(part, self._device) for part in parts)
        return batches, float(table[:, 1].sum()) or 1.0, int(table[:, 2].sum())

    def _means(self, sums: list[Sums], count: float) -> Metrics:
        names = list(sums[0])
        mine = torch.stack([torch.stack([part[name] for name in names]) for part in sums])
        totals = self.group.stack(*mine.double().sum(0).tolist()).sum(0)
        return dict(zip(names, (totals / count).tolist(), strict=True))


@contextmanager
def _inference() -> Iterator[None]:
    """Without gradients, the blocks would be compiled a second time, for little gain."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
