"""The model on a GPU: Triton's kernels around cuBLAS, and CUDA graphs for decoding."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.gpu.attention import PagedAttention, cut_into_tiles, tile_rows
from llm.engine.gpu.graphs import DecodeGraphs
from llm.engine.gpu.linear import Projection
from llm.engine.layout import Layout
from llm.model.device import to_device
from llm.model.gpt import GPT, activate, parameter_shapes
from llm.model.head import aligned
from llm.model.layers import Linear
from llm.model.memory import CACHE_SHARE
from llm.model.stored import Model


class GpuRunner:
    """It also runs on a CPU, under Triton's interpreter and with nothing captured."""

    overlaps = True
    step_tokens = 8192

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, int8: bool) -> None:
        self._config, self._vocab_size = model.config, model.tokenizer.size
        self._device, self._dtype = device, dtype
        padded = replace(model.config, vocab_size=aligned(model.config.vocab_size))
        self._model = GPT.empty(padded, torch.device("meta"), dtype, dtype)
        self._projections = {
            module: Projection(module, int8, device)
            for module in self._model.modules()
            if isinstance(module, Linear)
        }
        self._model.place(device).requires_grad_(False)
        self.load_weights((name, model.weights(name)) for name in parameter_shapes(model.config))
        self._cache = torch.empty(0)
        self._graphs: DecodeGraphs | None = None

    def memory_for_cache(self) -> float:
        cuda = self._device.type == "cuda"
        return torch.cuda.mem_get_info()[0] * CACHE_SHARE["cuda"] if cuda else torch.inf

    def allocate_cache(self, blocks: int, most_requests: int) -> None:
        config, device = self._config, self._device
        self._cache, self._graphs = torch.empty(0), None  # Graphs hold the cache's address.
        torch.cuda.empty_cache()
        if blocks:
            shape = (
                config.layers,
                2,
                (blocks + 1) * BLOCK_TOKENS,
                config.kv_heads,
                config.head_dim,
            )
            self._cache = torch.empty(shape, device=device, dtype=self._dtype)
            longest = min(blocks, -(-config.context // BLOCK_TOKENS))
            self._graphs = DecodeGraphs(self._decode, most_requests, longest, blocks, device)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """In place, so that the graphs stay valid."""
        for name, tensor in weights:
            path, _, kind = name.rpartition(".")
            module = self._model.get_submodule(path)
            if isinstance(module, Linear) and kind == "weight":
                self._projections[module].load(tensor)
            else:
                module.get_parameter(kind)[: len(tensor)].copy_(tensor)

    def run(self, layout: Layout, drawn: Tensor | None) -> Tensor:
        send = partial(to_device, device=self._device)
        tokens = send(layout.tokens)
        if drawn is not None:
            tokens = tokens.where(tokens >= 0, drawn[(-1 - tokens).clamp(min=0)])
        if self._graphs and len(layout.tokens) == len(layout.table):
            return self._graphs.run(layout, tokens)
        rows, group = tile_rows(self._config, decoding=False)
        tiles = cut_into_tiles(layout.firsts, rows // group)
        places = map(send, (layout.positions, layout.slots, layout.table, tiles))
        return self._forward(tokens, *places, decoding=False)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._model.head(hidden).float()
        logits[:, self._vocab_size :] = -torch.inf
        return logits

    def _decode(self, tokens: Tensor, positions: Tensor, slots: Tensor, table: Tensor) -> Tensor:
        rows = torch.arange(len(tokens), device=tokens.device)
        tiles = torch.stack([rows, rows, rows + 1], 1)
        return self._forward(tokens, positions, slots, table, tiles, decoding=True)

    def _forward(self, tokens: Tensor, *places: Tensor, decoding: bool) -> Tensor:
        config, projections = self._config, self._projections
        positions, slots, table, tiles = places
        x, rotation = self._model.start(tokens, positions)
        attend = PagedAttention(
            config, self._cache, rotation, positions, slots, table, tiles, decoding
        )
        block: Any
        for layer, block in enumerate(self._model.blocks):
            qkv = projections[block.qkv](x, block.attention_norm)
            gains = (block.q_norm.weight, block.k_norm.weight) if config.family == "qwen3" else None
            projections[block.out](attend(layer, qkv, gains), add_to=x)
            hidden = projections[block.up](x, block.mlp_norm, gated=not config.classic)
            projections[block.down](activate(hidden, True) if config.classic else hidden, add_to=x)
        return self._model.norm(x)
