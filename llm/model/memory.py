"""What a model costs in memory and arithmetic. Each formula gives bytes or FLOPs."""

from dataclasses import dataclass

from llm.model.config import GPTConfig
from llm.model.gpt import parameter_shapes
from llm.model.layers import learns

BUCKET_ELEMENTS = 1 << 25  # DeepSpeed allocates its default of 5e8 even for a tiny model.
CACHE_SHARE = {"cpu": 0.4, "cuda": 0.8}  # Of the memory that an engine's weights leave free.


@dataclass(frozen=True)
class Sharding:
    workers: int
    zero: int
    offload: bool = False  # The fp32 weights and the optimizer's moments are in host memory.


def is_hidden_matrix(name: str) -> bool:
    """These are the parameters that Muon updates."""
    return name.startswith("blocks.") and name.endswith(".weight") and "norm" not in name


def count_parameters(config: GPTConfig) -> int:
    return sum(shape.numel() for shape in parameter_shapes(config).values())


def count_in_matrices(config: GPTConfig) -> int:
    shapes = parameter_shapes(config)
    return sum(shape.numel() for name, shape in shapes.items() if is_hidden_matrix(name))


def flops_per_token(config: GPTConfig, length: int) -> float:
    """Forward and backward, with attention counted over the causal half of `length`."""
    head = 0 if config.scores else config.vocab_size * config.width
    attention = config.layers * config.heads * config.head_dim * length
    return 6.0 * (count_in_matrices(config) + head + attention)


def state_bytes(config: GPTConfig, sharding: Sharding, itemsize: int, muon: bool) -> dict[str, int]:
    """What one worker keeps on its device. `itemsize` is 2 for bf16, and 4 for fp32."""
    shapes, zero = parameter_shapes(config), sharding.zero
    count = sum(shape.numel() for name, shape in shapes.items() if learns(name, config))
    frozen = itemsize * (count_parameters(config) - count)
    moments = 8 * count - (4 * count_in_matrices(config) if muon else 0)
    if zero == 0:  # Its weights are their own fp32 master.
        return {"weights": 4 * count + frozen, "gradients": 4 * count, "optimizer": moments}
    whole_gradients = (4 if itemsize == 4 else 6) * count  # bf16 ones stay beside the sums.
    return {
        "weights": (itemsize * count + frozen) // (sharding.workers if zero == 3 else 1),
        "gradients": whole_gradients if zero == 1 else 4 * count // sharding.workers,
        "optimizer": 0 if sharding.offload else (4 * count + moments) // sharding.workers,
    }


def buffer_bytes(config: GPTConfig, sharding: Sharding, itemsize: int) -> int:
    """What a step needs in passing, beside the state and the activations."""
    count = sum(s.numel() for name, s in parameter_shapes(config).items() if learns(name, config))
    if sharding.zero == 0:  # The fp32 matrices, as they were cast for the pass.
        return 2 * count * (itemsize == 2)
    # A bucket of gradients on their way, and this worker's own in one flat tensor.
    bucket, own = min(count, BUCKET_ELEMENTS), count // sharding.workers * (not sharding.offload)
    ahead = itemsize * bucket * (sharding.zero == 3)  # Weights that are gathered before their turn.
    return 4 * (bucket + own) + ahead


def activation_bytes(
    config: GPTConfig, length: int, itemsize: int, recompute: bool, fused: bool
) -> int:
    """What one token keeps for the backward pass, if it keeps its attention over `length`."""
    queries, keys, _ = config.qkv_widths
    attention = sum(config.qkv_widths) + 2 * queries + keys + config.heads * length
    mlp = config.mlp_width * (2 if config.classic else 4)
    normed = 2 * config.width + (queries + keys) * (config.family == "qwen3")
    # Unless it is fused, an RMSNorm keeps its input and its output in fp32.
    norms = normed * (itemsize if fused or config.classic else 8)
    block = itemsize * (2 * config.width + attention + mlp) + norms
    kept = config.layers * (itemsize * config.width if recompute else block)
    return kept + 2 * block  # One block is also at work.


def cache_bytes_per_token(config: GPTConfig, itemsize: int) -> int:
    return 2 * config.layers * config.kv_heads * config.head_dim * itemsize


def head_bytes(config: GPTConfig, chunk_rows: int) -> int:
    """A chunk of logits with its gradient, and the gradient of the head's matrix."""
    return 0 if config.scores else config.vocab_size * (12 * chunk_rows + 8 * config.width)
