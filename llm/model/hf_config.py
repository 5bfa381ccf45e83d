"""Hugging Face's config.json, in and out."""

from dataclasses import asdict, fields, replace
from typing import Any

from llm.errors import UserError, require
from llm.model.config import GPTConfig, RotaryScaling, classic_config

CLASS_PREFIXES = {
    "gpt2": "GPT2",
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
}
# Settings that change the maths, and the values of each that we implement.
IMPLEMENTED: dict[str, list[Any]] = {
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
    "add_cross_attention": [False],
    "attention_chunk_size": [None],
    "auto_map": [None],
    "hidden_act": ["silu", "swish"],
    "is_causal": [True],
    "partial_rotary_factor": [1, None],
    "quantization_config": [None],
    "rope_interleaved": [False],
    "rope_type": ["default", "llama3"],
    "scale_attn_by_inverse_layer_idx": [False],
    "scale_attn_weights": [True],
}
DEFAULT_CONTEXT = {"llama": 2048, "mistral": 131_072, "qwen2": 32_768, "qwen3": 32_768}


def from_hf(hf: dict[str, Any]) -> GPTConfig:
    family = hf.get("model_type")
    require(family in CLASS_PREFIXES, f"model_type {family!r} is not one of {list(CLASS_PREFIXES)}")
    rotary = dict(hf.get("rope_scaling") or hf.get("rope_parameters") or {})
    rotary.setdefault("rope_type", rotary.get("type", "default"))
    for name, value in (hf | rotary).items():
        require(value in IMPLEMENTED.get(name, [value]), f"{name} = {value!r} is not implemented")
    try:
        config = _classic(hf) if family == "gpt2" else _rotary(hf, rotary)
    except KeyError as error:
        raise UserError(f"{error} is missing") from None

    windowed = family == "mistral" or hf.get("use_sliding_window")
    window = hf.get("sliding_window", 4096) if windowed else None
    require(
        (window or config.context) >= config.context,
        f"sliding_window = {window} is not implemented",
    )

    if not any(name.endswith("SequenceClassification") for name in hf.get("architectures") or []):
        return config
    labels = len(hf["id2label"]) if "id2label" in hf else hf.get("num_labels", 2)
    require(labels == 1, f"num_labels = {labels} is not implemented: a reward model has one")
    return replace(config, scores=True, score_offset=hf.get("score_offset", 0.0))


def _classic(hf: dict[str, Any]) -> GPTConfig:
    shape = [hf[name] for name in ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")]
    return replace(
        classic_config(*shape, mlp_width=hf.get("n_inner") or 4 * hf["n_embd"]),  # type: ignore[misc]
        norm_eps=hf.get("layer_norm_epsilon", 1e-5),
        tied=hf.get("tie_word_embeddings", True),
    )


def _rotary(hf: dict[str, Any], rotary: dict[str, Any]) -> GPTConfig:
    family, heads = hf["model_type"], hf["num_attention_heads"]
    bias = family in ("llama", "qwen3") and hf.get("attention_bias", False)
    scaling = None
    if rotary["rope_type"] == "llama3":
        scaling = RotaryScaling(*(rotary[field.name] for field in fields(RotaryScaling)))
    return GPTConfig(
        family=family,
        vocab_size=hf["vocab_size"],
        context=hf.get("max_position_embeddings", DEFAULT_CONTEXT[family]),
        width=hf["hidden_size"],
        layers=hf["num_hidden_layers"],
        heads=heads,
        kv_heads=hf.get("num_key_value_heads") or heads,
        head_dim=hf.get("head_dim") or (128 if family == "qwen3" else hf["hidden_size"] // heads),
        mlp_width=hf["intermediate_size"],
        tied=hf.get("tie_word_embeddings", False),
        norm_eps=hf.get("rms_norm_eps", 1e-6),
        rotary_base=float(rotary.get("rope_theta") or hf.get("rope_theta", 10_000)),
        rotary_scaling=scaling,
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        mlp_bias=family == "llama" and hf.get("mlp_bias", False),
    )


def to_hf(config: GPTConfig) -> dict[str, Any]:
    head = "LMHeadModel" if config.classic else "ForCausalLM"
    hf: dict[str, Any] = {
        "model_type": config.family,
        "architectures": [
            CLASS_PREFIXES[config.family] + ("ForSequenceClassification" if config.scores else head)
        ],
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied,
        "dtype": "float32",
    }
    if config.scores:  # The score head has no bias in transformers, which ignores the offset.
        hf |= {"id2label": {"0": "reward"}, "label2id": {"reward": 0}}
        hf |= {"score_offset": config.score_offset}
    if config.classic:
        return hf | {
            "n_positions": config.context,
            "n_embd": config.width,
            "n_layer": config.layers,
            "n_head": config.heads,
            "n_inner": config.mlp_width,
            "layer_norm_epsilon": config.norm_eps,
            "activation_function": "gelu_new",
        }
    scaling = config.rotary_scaling and {"rope_type": "llama3", **asdict(config.rotary_scaling)}
    return hf | {
        "max_position_embeddings": config.context,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "intermediate_size": config.mlp_width,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "attention_bias": config.out_bias,
        "mlp_bias": config.mlp_bias,
        "sliding_window": None,
        # transformers 5 reads the first key, and earlier versions the other two.
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": config.rotary_base,
            **(scaling or {}),
        },
        "rope_theta": config.rotary_base,
        "rope_scaling": scaling,
    }
