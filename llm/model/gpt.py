"""The model. It sees N tokens in a flat list; the attention object knows which belong together."""

import functools
import math
import zlib
from collections.abc import Mapping
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llm.model.config import GPTConfig
from llm.model.head import ScoreHead, TokenHead
from llm.model.layers import Embedding, Linear


class Attend(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q: [N, heads, head_dim]. k, v: [N, kv_heads, head_dim]. Result: like q."""


class Attention(Protocol):
    def layer(self, index: int) -> Attend: ...


class Norm(nn.Module):
    """LayerNorm in the classic layout, otherwise RMSNorm."""

    def __init__(self, width: int, config: GPTConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if config.classic else None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        if self.bias is None:
            return F.rms_norm(x, weight.shape, weight, self.eps)
        return F.layer_norm(x, weight.shape, weight, self.bias.to(x.dtype), self.eps)


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        width, hidden = config.width, config.mlp_width
        self.attention_norm = Norm(width, config)
        self.qkv = Linear(width, sum(config.qkv_widths), config.qkv_bias, config.adapter)
        if config.family == "qwen3":
            self.q_norm = Norm(config.head_dim, config)
            self.k_norm = Norm(config.head_dim, config)
        self.out = Linear(config.qkv_widths[0], width, config.out_bias, config.adapter)
        self.mlp_norm = Norm(width, config)
        self.up = Linear(
            width, hidden if config.classic else 2 * hidden, config.mlp_bias, config.adapter
        )
        self.down = Linear(hidden, width, config.mlp_bias, config.adapter)

    def forward(self, x: Tensor, rotation: Tensor | None, attend: Attend) -> Tensor:
        """x: [N, width]. rotation: [2, N, 1, head_dim / 2]."""
        config = self.config
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (-1, config.head_dim))
        q, k, v = qkv.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
        if config.family == "qwen3":
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        x = x + self.out(attend(q, k, v).flatten(1))
        return x + self.down(activate(self.up(self.mlp_norm(x)), config.classic))


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is that of the activations. The weights are not initialised."""
        super().__init__()
        self.config, self.dtype = config, dtype
        self.recompute = False  # Keep only each block's input for the backward pass.
        self.embed = Embedding(config.vocab_size, config.width, config.adapter)
        if config.classic:
            self.embed_position = Embedding(config.context, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = Norm(config.width, config)
        self.head = ScoreHead(config) if config.scores else TokenHead(config)
        self._tie()

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """tokens, positions: [N]. Result: [N, width], ready for the head."""
        x, rotation = self.start(tokens, positions)
        for index, block in enumerate(self.blocks):
            inputs = (x, rotation, attention.layer(index))
            x = (
                checkpoint(block, *inputs, use_reentrant=False)
                if self.recompute
                else block(*inputs)
            )
        return self.norm(x)

    def start(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        """The first block's input, and the rotation that every block is given."""
        if self.config.classic:
            return (self.embed(tokens) + self.embed_position(positions)).to(self.dtype), None
        return self.embed(tokens).to(self.dtype), rotation_at(positions, self.config)

    @staticmethod
    def empty(
        config: GPTConfig, device: torch.device, dtype: torch.dtype, weights: torch.dtype
    ) -> GPT:
        with torch.device("meta"):
            model = GPT(config, dtype).to(weights)
        return model.place(device)

    def place(self, device: torch.device) -> GPT:
        """Give every tensor new memory on `device`, which is not initialised."""
        self.to_empty(device=device)
        self._tie()
        return self

    def _tie(self) -> None:
        if self.config.tied and not self.config.scores:
            for name, parameter in self.embed.named_parameters():
                setattr(self.head, name, parameter)


def activate(hidden: Tensor, classic: bool) -> Tensor:
    """GELU, or SwiGLU, which halves the width."""
    if classic:
        return F.gelu(hidden, approximate="tanh")
    gate, value = hidden.chunk(2, dim=1)
    return F.silu(gate) * value


def rotation_at(positions: Tensor, config: GPTConfig) -> Tensor:
    """The cosines and sines of rotary embedding: [2, N, 1, head_dim / 2]."""
    angles = positions[:, None, None] * rotary_frequencies(config, positions.device)
    return torch.stack([angles.cos(), angles.sin()])


@functools.cache
def rotary_frequencies(config: GPTConfig, device: torch.device) -> Tensor:
    exponents = torch.arange(0, config.head_dim, 2, device=device) / config.head_dim
    frequencies = 1.0 / config.rotary_base**exponents
    if scaling := config.rotary_scaling:
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        span = scaling.high_freq_factor - scaling.low_freq_factor
        kept = ((turns - scaling.low_freq_factor) / span).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
    return frequencies


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[0], rotation[1]
    first, second = x.chunk(2, dim=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([half.to(x.dtype) for half in turned], dim=-1)


@functools.lru_cache
def parameter_shapes(config: GPTConfig) -> Mapping[str, torch.Size]:
    with torch.device("meta"):
        return {name: parameter.shape for name, parameter in GPT(config).named_parameters()}


def initial_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Seeded by name, so that it does not matter who makes which tensor, or in what order."""
    if name.endswith("norm.weight"):
        return torch.ones(shape)
    # A block starts as the identity, and a head starts with no opinion.
    if name.endswith(("bias", "out.weight", "down.weight", "head.weight", "lora_b", "lora_rows")):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    std = 0.02 if name.startswith("embed") else shape[1] ** -0.5
    return torch.randn(shape, generator=generator) * std
