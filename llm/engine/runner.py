"""Turns scheduled work into tensors, and runs the model on them."""

from collections.abc import Iterable

import psutil
import torch
from torch import Tensor, nn

from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.paged import PagedAttention, cache_bytes_per_token, new_cache
from llm.engine.scheduler import Work
from llm.errors import require
from llm.model.device import has_native_bf16, has_onednn
from llm.model.gpt import Linear
from llm.model.head import TokenHead
from llm.model.stored import Model

CACHE_SHARE = {"cpu": 0.4, "cuda": 0.8}  # Of the memory that the weights leave free.


class PackedLinear(nn.Module):
    """Holds its matrix as oneDNN's kernels want it, or they would rearrange it at each call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self.load(weight)

    def load(self, weight: Tensor) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


class Runner:
    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype) -> None:
        self._config, self._vocab_size = model.config, model.tokenizer.size
        self._device, self._dtype = device, dtype
        self._model = model.build(device, dtype)
        self._packed: dict[str, PackedLinear] = {}
        self._cache = torch.empty(0)
        if (
            device.type == "cpu"
            and has_onednn()
            and (dtype == torch.float32 or has_native_bf16(device))
        ):
            self._pack()

    def allocate_cache(self, tokens: int, share: float) -> int:
        """Room for `tokens`, or as many as fit in our `share` of the memory. Returns the blocks."""
        device = self._device
        free = (
            torch.cuda.mem_get_info()[0]
            if device.type == "cuda"
            else psutil.virtual_memory().available
        )
        fitting = (
            free
            * CACHE_SHARE[device.type]
            * share
            // cache_bytes_per_token(self._config, self._dtype)
        )
        blocks = -(-int(min(tokens, fitting)) // BLOCK_TOKENS)
        require(blocks, "the model leaves no memory for a KV cache")
        self._cache = new_cache(self._config, blocks, device, self._dtype)
        return blocks

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            packed = self._packed.get(name)
            if packed is None:
                self._model.get_parameter(name).copy_(tensor)
            if name == "embed.weight" and self._config.tied:
                packed = self._packed.get("head.weight")
            if packed is not None:
                packed.load(tensor.to(self._dtype))

    def run(self, work: Work) -> Tensor:
        """The final hidden state of each token, in the order of the work: [N, width]."""
        tokens = [
            id for request, n in work for id in request.tokens[request.cached : request.cached + n]
        ]
        attention = PagedAttention(self._cache, work)
        return self._model(
            torch.tensor(tokens, device=self._device), attention.positions, attention
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 [N, vocab], without the rows that the tokenizer has no text for."""
        return self._model.head(hidden)[:, : self._vocab_size].float()

    def _pack(self) -> None:
        for name, module in list(self._model.named_modules()):
            if isinstance(module, Linear | TokenHead):
                packed = PackedLinear(module.weight, getattr(module, "bias", None))
                self._model.set_submodule(name, packed)
                self._packed[f"{name}.weight"] = packed
