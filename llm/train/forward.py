"""A model's pass over packed examples."""

from collections.abc import Callable
from collections.abc import Sequence as List
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from llm.data.packing import MicroBatch, pack, split
from llm.data.sequences import Example
from llm.model.attention import PackedAttention
from llm.model.device import has_compiler, local_device
from llm.model.gpt import GPT, Attention
from llm.model.head import Softmax, Term, TokenHead
from llm.model.stored import Model


def attention_for(batch: MicroBatch, dtype: torch.dtype) -> Attention:
    if batch.tokens.is_cuda and dtype == torch.bfloat16 and has_compiler():
        from llm.model.flash import FlashAttention  # Triton comes only with a GPU's torch.

        return FlashAttention(batch.positions)
    return PackedAttention(batch.positions)


class Outputs:
    """The model's hidden states at a micro-batch's picks, waiting for its head."""

    def __init__(self, model: GPT, batch: MicroBatch, softmax: Softmax) -> None:
        attention = attention_for(batch, model.dtype)
        hidden = model(batch.tokens.flatten(), batch.positions.flatten(), attention)
        self._hidden = hidden.index_select(0, batch.picks)  # [P, width]
        self._head, self._targets, self._softmax = model.head, batch.targets, softmax

    def scores(self) -> Tensor:
        """What a reward model or critic gives: fp32 [P]."""
        return self._head(self._hidden)

    def log_probs(self) -> Tensor:
        """Of the targets: fp32 [P]."""
        return self._head(self._hidden, self._targets, self._softmax)

    def summed(self, term: Term) -> tuple[Tensor, Tensor]:
        """The sum of a term of each log-probability, and those [P] with no gradient.

        It is a quarter less work in the head than going through `log_probs`.
        """
        return self._head(self._hidden, self._targets, self._softmax, term)

    def logits(self) -> Tensor:
        """[P, vocab], so only for a few picks."""
        return self._head(self._hidden)


class Forward(nn.Module):
    """Makes the model and what reads its outputs one call, as ZeRO 3's hooks expect."""

    def __init__(self, model: GPT, softmax: Softmax) -> None:
        super().__init__()
        self.model, self.softmax = model, softmax

    def forward(self, batch: MicroBatch, read: Callable[[Outputs, MicroBatch], Any]) -> Any:
        return read(Outputs(self.model, batch, self.softmax), batch)

    def natural(self, outputs: Outputs, batch: MicroBatch) -> Tensor:
        return outputs.scores() if self.model.config.scores else outputs.log_probs()


class Frozen:
    """A model that only measures. Unless it `stays`, it leaves the device between uses."""

    def __init__(
        self, model: Model, dtype: torch.dtype, softmax: Softmax | None = None, stays: bool = False
    ) -> None:
        home = local_device() if stays else torch.device("cpu")
        self._forward = Forward(model.build(home, dtype), softmax or Softmax())
        self._at_rest = {weight: weight.data for weight in self._forward.parameters() if not stays}

    @torch.no_grad()
    def measure(self, examples: List[Example], budget: int) -> NDArray[np.float32]:
        """The score or log-probability at every pick, in order."""
        device, forward = local_device(), self._forward
        for weight, stored in self._at_rest.items():
            weight.data = stored.to(device)
        parts = [forward(pack(part, device), forward.natural) for part in split(examples, budget)]
        for weight, stored in self._at_rest.items():
            weight.data = stored
        if self._at_rest:
            torch.cuda.empty_cache()  # Other processes share the device.
        return torch.cat([torch.empty(0, device=device), *parts]).cpu().numpy()


def compile_model(model: GPT, ragged: bool) -> None:
    """The blocks share one graph, so this takes the same time for any depth."""
    for block in model.blocks:
        block.forward = torch.compile(block.forward, dynamic=ragged or None)
    if isinstance(model.head, TokenHead):
        model.head.pick = torch.compile(model.head.pick, dynamic=ragged or None)
