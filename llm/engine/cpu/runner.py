"""The model as Numba kernels: five calls a block. A row's result never depends on the others."""

from collections.abc import Iterable

import numba
import numpy as np
import psutil
import torch
from torch import Tensor

from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.cpu.attention import attend
from llm.engine.cpu.linear import GELU, NORM, SWIGLU, Projection, allocate, padded
from llm.engine.cpu.numbers import Array, F
from llm.engine.cpu.tiles import LANES
from llm.engine.layout import Layout
from llm.model.config import GPTConfig
from llm.model.gpt import parameter_shapes, rotation_at
from llm.model.memory import CACHE_SHARE
from llm.model.stored import Model

NORM_BEFORE = {"attention_norm": "qkv", "mlp_norm": "up", "norm": "head"}


class _Block:
    def __init__(self, config: GPTConfig, dtype: torch.dtype) -> None:
        width, hidden = config.width, config.mlp_width
        self.qkv = Projection(sum(config.qkv_widths), width, dtype, NORM)
        self.gains = np.empty((2, config.head_dim * (config.family == "qwen3")), F)
        self.out = Projection(width, config.qkv_widths[0], dtype)
        self.up = Projection(hidden if config.classic else 2 * hidden, width, dtype, NORM)
        self.down = Projection(width, hidden, dtype, GELU if config.classic else SWIGLU)
        self.cache: Array = np.empty(0)


class CpuRunner:
    overlaps = False
    step_tokens = 512

    def __init__(self, model: Model, dtype: torch.dtype, int8: bool) -> None:
        """Activations are fp32. `dtype` is that of the cache, and of the products unless `int8`."""
        self._config = config = model.config
        self._dtype, products = dtype, torch.int8 if int8 else dtype
        threads = torch.get_num_threads()
        self._threads = min(threads, numba.get_num_threads())
        torch.set_num_threads(threads)  # They share OpenMP, which Numba has just reset.
        self._embeddings: dict[str, Tensor] = {}
        self._blocks = [_Block(config, products) for _ in range(config.layers)]
        # GPT-2's last norm has channels so large that int8 would cost 3% in perplexity.
        in_head = dtype if config.classic else products
        self.head = Projection(config.vocab_size, config.width, in_head, NORM)
        self.head.rule_out(model.tokenizer.size)
        self.load_weights((name, model.weights(name)) for name in parameter_shapes(config))

    def memory_for_cache(self) -> float:
        return psutil.virtual_memory().available * CACHE_SHARE["cpu"]

    def allocate_cache(self, blocks: int, most_requests: int) -> None:
        depth = -(-self._config.head_dim // LANES) * LANES
        shape = (len(self._blocks), blocks, self._config.kv_heads, 2, BLOCK_TOKENS * depth)
        for block, cache in zip(self._blocks, allocate(shape, self._dtype), strict=True):
            block.cache = cache

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        numba.set_num_threads(self._threads)
        for name, tensor in weights:
            *path, module, kind = name.split(".")
            owner = self._blocks[int(path[1])] if path else self
            if module.startswith("embed"):
                self._embeddings[module] = tensor.to(self._dtype, copy=True)
                if module == "embed" and self._config.tied:
                    self.head.load(tensor)
            elif module in NORM_BEFORE:
                projection = getattr(owner, NORM_BEFORE[module])
                setattr(projection, "gain" if kind == "weight" else "shift", _floats(tensor))
                projection.eps = self._config.norm_eps
            elif module in ("q_norm", "k_norm"):
                self._blocks[int(path[1])].gains[int(module == "k_norm")] = _floats(tensor)
            elif kind == "bias":
                getattr(owner, module).bias[: len(tensor)] = _floats(tensor)
            else:
                getattr(owner, module).load(tensor)

    def run(self, layout: Layout, drawn: Tensor | None) -> Tensor:
        config, threads, count = self._config, self._threads, len(layout.tokens)
        numba.set_num_threads(threads)  # It is a setting of the calling thread.
        positions, rotation = torch.from_numpy(layout.positions), np.empty((2, 0, 0), F)
        x = np.zeros((count, padded(config.width)), F)
        x[:, : config.width] = self._embeddings["embed"][layout.tokens].float().numpy()
        if config.classic:
            x[:, : config.width] += self._embeddings["embed_position"][positions].float().numpy()
        else:
            rotation = rotation_at(positions, config)[:, :, 0].numpy()
        mixed = np.empty((count, config.qkv_widths[0]), F)
        places = (layout.positions, layout.slots, layout.firsts, layout.table)
        shape = (config.heads, config.head_dim)
        for block in self._blocks:
            qkv, eps = block.qkv(x, threads), config.norm_eps
            attend(threads, qkv, block.gains, eps, rotation, places, block.cache, *shape, mixed)
            block.out(mixed, threads, add_to=x)
            block.down(block.up(x, threads), threads, add_to=x)
        return torch.from_numpy(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return torch.from_numpy(self.head(hidden.numpy(), self._threads))


def _floats(tensor: Tensor) -> Array:
    return tensor.to(torch.float32, copy=True).numpy()
