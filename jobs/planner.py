"""`raygpt plan`: what a run would take, before it is paid for."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.table import Table

from llm.console import output
from llm.errors import require
from llm.hardware import Hardware
from llm.hub import locate
from llm.model.config import PRESETS, GPTConfig, preset
from llm.model.device import CARDS, Card
from llm.model.hf_config import from_hf
from llm.model.memory import (
    CACHE_SHARE,
    Sharding,
    cache_bytes_per_token,
    count_parameters,
    flops_per_token,
)
from llm.rl.settings import PPOSettings
from llm.rl.stages import workload
from llm.runs import Result
from llm.train.plan import USABLE_MEMORY, Workload, memory_needed, usual_stages
from llm.train.settings import parse_count

NODE_GPUS, NETWORK_BYTES = 8, 400e9  # A node has eight links of 400 Gb/s to the others.
SENT_BYTES = {0: 8, 1: 6, 2: 6, 3: 8}  # For a parameter: fp32 gradients, and bf16 weights.


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    model: str
    """A preset, any model with a config.json, or a size such as 175B."""
    tokens: str | None = None
    """Such as 300B. Default: 20 for each parameter."""
    gpu: str = "H100"
    """H100, H100 PCIe, H100 NVL, H200, A100 or L40S."""
    gpus: int = 8
    seq_len: int | None = None
    """Default: the model's context, and at most 4096."""
    batch_size: int = 512
    """Sequences a step, over all GPUs."""
    vocab_size: int = 32_768
    """For a preset or a size."""
    utilisation: float = 0.4
    """The share of the cards' nominal peak that training reaches."""
    price: float = 2.5
    """Dollars for an hour of one GPU."""


def plan(settings: PlanSettings) -> Result:
    """Memory, time and cost of pretraining, and memory for PPO and for serving."""
    require(settings.gpu in CARDS, f"--gpu must be one of {', '.join(CARDS)}")
    numbers = (settings.gpus, settings.batch_size, settings.vocab_size, settings.seq_len or 1)
    require(min(numbers) > 0 and settings.price >= 0, "the numbers must be above 0")
    require(0 < settings.utilisation <= 1, "--utilisation is a share: above 0, and at most 1")
    config, card, gpus = _config(settings), CARDS[settings.gpu], settings.gpus
    parameters, length = count_parameters(config), settings.seq_len or min(config.context, 4096)
    tokens = parse_count(settings.tokens) if settings.tokens else 20 * parameters
    flops = tokens * flops_per_token(config, length)
    steps = tokens / (settings.batch_size * length)
    computing = flops / (gpus * card.flops * settings.utilisation) / steps
    link = card.link if gpus <= NODE_GPUS else min(card.link, NETWORK_BYTES)
    hardware = Hardware(True, 1, int(card.memory), torch.bfloat16, True)
    rl = PPOSettings(data=[], model="", reward=["any"], out="", batch_size=settings.batch_size)

    def stages(work: Workload, muon: bool) -> list[dict[str, Any]]:
        return [_stage(config, Sharding(gpus, zero), work, hardware, muon) for zero in range(4)]

    training = stages(Workload(length, length, tokens, ragged=False), muon=True)
    for stage in training:
        stage["sending_seconds"] = SENT_BYTES[stage["zero"]] * parameters * (1 - 1 / gpus) / link
    fitting = [training[zero] for zero in usual_stages(gpus, True) if training[zero]["fits"]]
    chosen = min(fitting, key=lambda stage: stage["recompute"], default=training[-1])
    seconds = steps * max(computing, chosen["sending_seconds"])
    result = {
        "parameters": parameters,
        "tokens": tokens,
        "flops": flops,
        "zero": chosen["zero"],
        "step_seconds": computing,
        "days": seconds / 86_400,
        "gpu_hours": (hours := seconds / 3600 * gpus),
        "dollars": hours * settings.price,
        "pretraining": training,
        "ppo": stages(workload(rl, config, length, tokens, gpus, hardware), muon=False),
        "serving": _serving(config, card, length),
    }
    _show(result, settings, length)
    return result


def _config(settings: PlanSettings) -> GPTConfig:
    if settings.model in PRESETS:
        return preset(settings.model, settings.vocab_size)
    if not re.fullmatch(r"[\d.]+[MBT]", settings.model.upper()):
        return from_hf((locate(settings.model, ["config.json"]) / "config.json").read_json())
    # The 7b preset's proportions, with the MLP's width taking up what is left.
    size, model = parse_count(settings.model), preset("7b", settings.vocab_size)
    heads = max(4, round(model.heads * (size / 7e9) ** (1 / 3) / 4) * 4)
    shape = replace(
        model, width=128 * heads, layers=heads, heads=heads, kv_heads=heads // 4, mlp_width=0
    )
    left = (size - count_parameters(shape)) // (3 * shape.width * shape.layers)
    require(left > 0, f"--model {settings.model} is too small for its vocabulary: use a preset")
    return replace(shape, mlp_width=left)


def _stage(
    config: GPTConfig, sharding: Sharding, work: Workload, hardware: Hardware, muon: bool
) -> dict[str, Any]:
    """With one sequence a pass, and recomputing only if it would not fit without."""
    for recompute in (False, True):
        parts, each = memory_needed(config, sharding, recompute, work, hardware, muon)
        parts["activations"] += each * work.length
        if fits := sum(parts.values()) <= hardware.memory * USABLE_MEMORY:
            break
    return {"zero": sharding.zero, "bytes": parts, "recompute": recompute, "fits": fits}


def _serving(config: GPTConfig, card: Card, length: int) -> dict[str, int]:
    weights, each = 2 * count_parameters(config), cache_bytes_per_token(config, 2)
    room = int(max(card.memory - weights, 0) * CACHE_SHARE["cuda"] // each)
    return {
        "weights": weights,
        "cache_bytes_per_token": each,
        "cache_tokens": room,
        "conversations": room // length,
    }


def _show(result: Result, settings: PlanSettings, length: int) -> None:
    output.print(
        "{parameters:,} parameters and {tokens:,} tokens take {flops:.2e} FLOPs: {days:,.1f} days, "
        "{gpu_hours:,.0f} GPU hours and ${dollars:,.0f}. "
        "A step computes for {step_seconds:.2f} s, at ZeRO {zero}.".format(**result)
    )
    for name in ("pretraining", "ppo"):
        first = result[name][0]
        table = Table(
            "ZeRO",
            *first["bytes"],
            "fits",
            *["sends, s"] * (name != "ppo"),
            title=f"{name}: GB on each GPU",
        )
        for stage in result[name]:
            fits = ("recompute" if stage["recompute"] else "yes") if stage["fits"] else "no"
            sending = [f"{stage['sending_seconds']:.2f}"] if name != "ppo" else []
            table.add_row(
                str(stage["zero"]),
                *(f"{n / 1e9:,.1f}" for n in stage["bytes"].values()),
                fits,
                *sending,
            )
        output.print(table, soft_wrap=False)
    serving = result["serving"]
    output.print(
        f"Serving on one GPU: {serving['weights'] / 1e9:,.1f} GB of weights, and a cache for "
        f"{serving['conversations']:,} conversations of {length:,} tokens.\n"
        f"It assumes {settings.gpus} {settings.gpu} at {settings.utilisation:.0%} of peak and "
        f"${settings.price:g} an hour, bf16, one sequence a pass, "
        "sending at the same time as computing, and no failures."
    )
