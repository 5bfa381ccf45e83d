"""The shape of a model, and the presets."""

from dataclasses import dataclass
from typing import Literal

Family = Literal["gpt2", "llama", "mistral", "qwen2", "qwen3"]


@dataclass(frozen=True)
class RotaryScaling:
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Adapter:
    rank: int
    rows: tuple[int, ...]  # The ids of the tokens whose embeddings learn.


@dataclass(frozen=True)
class GPTConfig:
    family: Family
    vocab_size: int
    context: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    tied: bool
    norm_eps: float = 1e-6
    rotary_base: float = 10_000.0
    rotary_scaling: RotaryScaling | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    scores: bool = False  # The head gives one number a token: a reward model or a critic.
    score_offset: float = 0.0
    adapter: Adapter | None = None  # With one, all else is frozen but a score head.

    @property
    def classic(self) -> bool:
        """GPT-2's layout: learned positions, LayerNorm and GELU."""
        return self.family == "gpt2"

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]


def classic_config(
    vocab_size: int, context: int, width: int, layers: int, heads: int, mlp_width: int
) -> GPTConfig:
    shape = (vocab_size, context, width, layers, heads, heads, width // heads, mlp_width)
    return GPTConfig(
        "gpt2", *shape, tied=True, norm_eps=1e-5, qkv_bias=True, out_bias=True, mlp_bias=True
    )


# name: (context, width, layers, heads, kv_heads, head_dim, mlp_width, tied)
QWEN3_PRESETS = {
    "nano": (256, 64, 4, 2, 2, 32, 192, True),
    "tiny": (256, 128, 4, 4, 4, 32, 384, True),
    "3m": (256, 192, 5, 3, 3, 64, 512, True),
    "12m": (1024, 384, 6, 6, 6, 64, 1024, True),
    "25m": (1024, 512, 7, 8, 8, 64, 1408, True),
    "124m": (1024, 768, 12, 12, 12, 64, 2048, True),
    "350m": (2048, 1024, 24, 16, 8, 64, 3072, True),
    "1b": (2048, 2048, 16, 16, 8, 128, 6144, False),
    "3b": (4096, 3072, 28, 24, 8, 128, 8192, False),
    "7b": (4096, 4096, 32, 32, 8, 128, 13312, False),
}
PRESETS = (*QWEN3_PRESETS, "gpt2-124m")


def preset(name: str, vocab_size: int) -> GPTConfig:
    if name == "gpt2-124m":
        return classic_config(vocab_size, 1024, 768, 12, 12, 3072)
    return GPTConfig("qwen3", vocab_size, *QWEN3_PRESETS[name])
