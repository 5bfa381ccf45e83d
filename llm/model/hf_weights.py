"""Hugging Face's safetensors files, in and out, one tensor or one bounded file at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from llm.errors import UserError, require
from llm.hub import MODEL_FILES, hub_source, locate
from llm.model.config import GPTConfig
from llm.model.gpt import parameter_shapes
from llm.model.tensor_files import TensorFile, in_buckets, serialize
from llm.storage import Location

Weights = Callable[[str], Tensor]
"""Gives a whole parameter by our name for it."""

SHARD_BYTES = 512 << 20  # One is in memory three times over while it is written.
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
CLASSIC_NAMES = {
    "embed": ["wte"],
    "embed_position": ["wpe"],
    "norm": ["ln_f"],
    "attention_norm": ["ln_1"],
    "qkv": ["attn.c_attn"],
    "out": ["attn.c_proj"],
    "mlp_norm": ["ln_2"],
    "up": ["mlp.c_fc"],
    "down": ["mlp.c_proj"],
}
ROTARY_NAMES = {
    "embed": ["embed_tokens"],
    "norm": ["norm"],
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "q_norm": ["self_attn.q_norm"],
    "k_norm": ["self_attn.k_norm"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


class HFWeights:
    def __init__(self, folder: Location, config: GPTConfig) -> None:
        self._folder, self._config = folder, config
        self._shapes = parameter_shapes(config)
        names = [SINGLE_FILE]
        if not (folder / SINGLE_FILE).is_file():
            require((folder / INDEX_FILE).is_file(), f"{folder} has no {SINGLE_FILE}")
            names = sorted(set((folder / INDEX_FILE).read_json()["weight_map"].values()))
        opened = {folder / name: TensorFile(folder / name) for name in names}
        self.files = {location: file.size for location, file in opened.items()}
        # GPT-2's own file leaves the "transformer." off its names.
        self._places = {_bare(key): (file, key) for file in opened.values() for key in file.entries}
        for key in (key for name in self._shapes for key in _hf_names(name, config)):
            require(_bare(key) in self._places, f"{folder} has no tensor {key}")

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._folder, self._config)

    def __call__(self, name: str) -> Tensor:
        places = [self._places[_bare(key)] for key in _hf_names(name, self._config)]
        tensor = torch.cat([file.whole(key) for file, key in places])
        tensor = tensor.T if _transposed(name, tensor, self._config) else tensor
        if tensor.shape != self._shapes[name]:
            raise UserError(
                f"{self._folder}: the shape of {places[0][1]} disagrees with config.json"
            )
        return tensor


def _reopen(folder: Location, config: GPTConfig) -> HFWeights:
    """Another node has a hub cache of its own."""
    if (source := hub_source(folder)) and not (folder / "config.json").is_file():
        folder = locate(source[0], MODEL_FILES, revision=source[1])
    return HFWeights(folder, config)


def save_weights(
    folder: Location, config: GPTConfig, weights: Weights, shard_bytes: int = SHARD_BYTES
) -> None:
    files: dict[str, str] = {}
    total = 4 * sum(shape.numel() for shape in parameter_shapes(config).values())
    for number, bucket in enumerate(in_buckets(_hf_tensors(config, weights), shard_bytes), 1):
        file = SINGLE_FILE if total <= shard_bytes else f"model-{number:05}.safetensors"
        (folder / file).write(serialize(bucket))
        files |= dict.fromkeys(bucket, file)
    if total > shard_bytes:
        (folder / INDEX_FILE).write_json({"metadata": {"total_size": total}, "weight_map": files})


def _hf_tensors(config: GPTConfig, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    for name in parameter_shapes(config):
        tensor, keys = weights(name).float(), _hf_names(name, config)
        tensor = tensor.T if _transposed(name, tensor, config) else tensor
        parts = tensor.split(config.qkv_widths) if len(keys) == 3 else tensor.chunk(len(keys))
        for key, part in zip(keys, parts, strict=True):
            yield key, part.clone(memory_format=torch.contiguous_format)


def _hf_names(name: str, config: GPTConfig) -> list[str]:
    """The tensors that are stacked to make our parameter."""
    *block, module, kind = name.split(".")
    if module == "head":
        return ["score.weight" if config.scores else "lm_head.weight"]
    body, layers, names = (
        ("transformer", "h", CLASSIC_NAMES) if config.classic else ("model", "layers", ROTARY_NAMES)
    )
    prefix = f"{body}.{layers}.{block[1]}" if block else body
    return [f"{prefix}.{part}.{kind}" for part in names[module]]


def _transposed(name: str, tensor: Tensor, config: GPTConfig) -> bool:
    return config.classic and name.startswith("blocks.") and tensor.ndim == 2


def _bare(key: str) -> str:
    return key.removeprefix("transformer.").removeprefix("model.")
