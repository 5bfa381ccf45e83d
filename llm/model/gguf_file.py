"""GGUF, the file that llama.cpp loads."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
import torch
from torch import Tensor

from llm.errors import require
from llm.model.config import GPTConfig
from llm.model.gpt import parameter_shapes, rotary_frequencies
from llm.model.stored import Model

Stored = Literal["fp32", "bf16", "int8"]
KINDS = {
    "fp32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "bf16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "int8": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
NAMES = {
    "embed": "token_embd",
    "embed_position": "position_embd",
    "norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "qkv": "attn_qkv",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "out": "attn_output",
    "mlp_norm": "ffn_norm",
    "up": "ffn_up",
    "down": "ffn_down",
}


def write_gguf(model: Model, path: Path, precision: Stored) -> None:
    config, (kind, file_type) = model.config, KINDS[precision]
    family = "llama" if config.family == "mistral" else config.family
    require(
        family == "llama" or config.classic or not config.out_bias,
        f"llama.cpp has no {family} model with attention_bias",
    )
    writer = gguf.GGUFWriter(path, family, use_temp_file=True)
    writer.add_file_type(file_type)
    _add_shape(writer, config)
    _add_tokenizer(writer, model)
    for name, tensor in _tensors(model):
        block = gguf.GGML_QUANT_SIZES[kind][0]
        exact = tensor.ndim == 1 or name.startswith("position") or tensor.shape[1] % block
        stored = gguf.GGMLQuantizationType.F32 if exact else kind
        values = gguf.quantize(np.ascontiguousarray(tensor.float().numpy()), stored)
        writer.add_tensor(name, values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: Any, config: GPTConfig) -> None:
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    if config.classic:
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rotary_base)


def _tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    config, cpu = model.config, torch.device("cpu")
    if config.rotary_scaling:
        unscaled = rotary_frequencies(replace(config, rotary_scaling=None), cpu)
        yield "rope_freqs.weight", unscaled / rotary_frequencies(config, cpu)
    for name in parameter_shapes(config):
        *block, module, kind = name.split(".")
        tensor = model.weights(name)
        parts = {NAMES[module]: tensor}
        if module == "qkv" and not config.classic:
            q, k, v = tensor.split(config.qkv_widths)
            if config.family in ("llama", "mistral"):  # There it turns neighbours, not halves.
                halves = (-1, 2, config.head_dim // 2)
                q, k = (x.unflatten(0, halves).transpose(1, 2).flatten(0, 2) for x in (q, k))
            parts = {"attn_q": q, "attn_k": k, "attn_v": v}
        elif module == "up" and not config.classic:
            parts = dict(zip(("ffn_gate", "ffn_up"), tensor.chunk(2), strict=True))
        for part, values in parts.items():
            yield ".".join([*(["blk", block[1]] if block else []), part, kind]), values


def _add_tokenizer(writer: Any, model: Model) -> None:
    tokenizer, types = model.tokenizer, gguf.TokenType
    definition = json.loads(tokenizer.definition)
    bpe = definition["model"]
    require("merges" in bpe, "only a BPE tokenizer can be written to GGUF")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in bpe["merges"]]
    spelled = {id: (token, types.NORMAL) for token, id in bpe["vocab"].items()}
    if bpe.get("byte_fallback"):
        spelled |= {bpe["vocab"][t]: (t, types.BYTE) for t in map("<0x{:02X}>".format, range(256))}
    for token, added in tokenizer.added.items():
        spelled[added["id"]] = token, types.CONTROL if added["special"] else types.USER_DEFINED
    rows = [spelled.get(id, (f"[PAD{id}]", types.UNUSED)) for id in range(model.config.vocab_size)]
    writer.add_token_list([token for token, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    if bpe.get("byte_fallback"):  # SentencePiece merges the pair that makes the best token first.
        ranks = {"".join(pair): -float(rank) for rank, pair in reversed([*enumerate(merges)])}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([ranks.get(token, -1e9) for token, _ in rows])
    else:
        writer.add_tokenizer_model("gpt2")
        require(tokenizer.word_rule, "llama.cpp has no rule that cuts words as this tokenizer does")
        writer.add_tokenizer_pre(str(tokenizer.word_rule))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.start_id)
    writer.add_add_bos_token(bool(tokenizer.prefix))
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_eot_token_id(model.stop_ids[0])
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
