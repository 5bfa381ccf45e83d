"""How a run will use its workers: the cheapest layout that fits their memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from llm.errors import UserError, require
from llm.hardware import Hardware
from llm.model.config import GPTConfig
from llm.model.head import CHUNK_ROWS
from llm.model.memory import Sharding, activation_bytes, flops_per_token, head_bytes, state_bytes
from llm.train.settings import Training

USABLE_MEMORY = 0.85  # The rest is for buffers, fragmentation and the libraries themselves.
FAST_MICRO_BATCH = {"cpu": 4096, "cuda": 65_536}  # Tokens. More gain nothing.
TYPICAL_FLOPS = {"cuda": 2e14, torch.bfloat16: 1.5e11, torch.float32: 6e10}  # A GPU, or a core.
COMPILE_REPAID_SECONDS = 150


@dataclass(frozen=True)
class Workload:
    length: int  # Of the longest sequence.
    largest_example: int  # Tokens.
    tokens: float  # In the whole run.
    ragged: bool
    copies: int = 1  # Models that are trained side by side.
    frozen_bytes: int = 0  # What else lives on each worker's device.


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    sharding: Sharding
    recompute: bool
    micro_batch_tokens: int
    compile: bool
    ragged: bool

    def __str__(self) -> str:
        hardware = self.hardware
        parts = [
            f"{hardware.workers} {'GPU' if hardware.gpu else 'CPU'} worker"
            + "s" * (hardware.workers > 1),
            f"ZeRO {self.sharding.zero}",
            "bf16" if hardware.dtype == torch.bfloat16 else "fp32",
            f"{self.micro_batch_tokens:,} tokens a pass",
            *["recomputed activations"] * self.recompute,
            *["offloaded optimizer"] * self.sharding.offload,
            *["compiled"] * self.compile,
            *["no C++ compiler, so the plain path"] * (not hardware.compiler),
        ]
        return ", ".join(parts)


def make_plan(settings: Training, config: GPTConfig, work: Workload, hardware: Hardware) -> Plan:
    device, itemsize = "cuda" if hardware.gpu else "cpu", hardware.dtype.itemsize
    require(hardware.compiler or not settings.compile, "--compile needs a C++ compiler on PATH")
    speed = (
        TYPICAL_FLOPS["cuda"] if hardware.gpu else TYPICAL_FLOPS[hardware.dtype] * hardware.threads
    )
    seconds = work.tokens * flops_per_token(config, work.length) / (speed * hardware.workers)
    repaid = hardware.compiler and seconds > COMPILE_REPAID_SECONDS
    compile_ = repaid if settings.compile is None else settings.compile

    usable = hardware.memory * USABLE_MEMORY
    fewest = max(settings.micro_batch_tokens or 0, work.largest_example)
    shortfalls = []
    for sharding, recompute in _layouts(settings, hardware):
        state = state_bytes(config, sharding, itemsize, settings.optimizer == "muon")
        fixed = work.copies * sum(state.values()) + work.frozen_bytes
        fixed += head_bytes(config, min(CHUNK_ROWS[device], FAST_MICRO_BATCH[device]))
        each = activation_bytes(config, work.length, itemsize, recompute)
        if fixed + fewest * each <= usable:
            fitting = min(int(usable - fixed) // each, FAST_MICRO_BATCH[device])
            tokens = settings.micro_batch_tokens or 1 << fitting.bit_length() - 1
            return Plan(hardware, sharding, recompute, tokens, compile_, work.ragged)
        shortfalls.append((fixed + fewest * each, fixed))
    require(shortfalls, "--offload needs --zero 2 or 3")
    needed, fixed = min(shortfalls)
    raise UserError(
        f"the run does not fit: a worker needs {needed / 1e9:.1f} GB ({fixed / 1e9:.1f} for "
        f"weights, gradients and optimizer, and the rest for {fewest:,} tokens), and can use "
        f"{usable / 1e9:.1f} GB. Use more GPUs, a smaller model or a shorter --seq-len, and leave "
        "--zero, --micro-batch-tokens, --recompute and --offload unset"
    )


def _layouts(settings: Training, hardware: Hardware) -> Iterator[tuple[Sharding, bool]]:
    """Those that the settings allow, the fastest first."""

    def choices(given: bool | None, possible: bool = True) -> list[bool]:
        return [given] if given is not None else [False, True][: 1 + possible]

    stages = [1, 2, 3] if hardware.workers > 1 else [0, 2]
    for offload in choices(settings.offload, possible=hardware.gpu):
        for recompute in choices(settings.recompute):
            for zero in stages if settings.zero is None else [settings.zero]:
                if zero >= 2 or not offload:
                    yield Sharding(hardware.workers, zero, offload), recompute
