"""How a run will use its workers: the cheapest layout that fits their memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from llm.errors import UserError, require
from llm.hardware import Hardware, probe_hardware
from llm.model.config import GPTConfig
from llm.model.head import chunk_rows
from llm.model.memory import (
    Sharding,
    activation_bytes,
    buffer_bytes,
    flops_per_token,
    head_bytes,
    state_bytes,
)
from llm.train.settings import Training
from llm.workers import Workers

USABLE_MEMORY = 0.85  # The rest is for fragmentation and the libraries themselves.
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
    workers: Workers
    hardware: Hardware
    sharding: Sharding
    recompute: bool
    micro_batch_tokens: int
    compile: bool
    ragged: bool

    def on(self, count: int) -> Plan:
        """What fits the fewest workers fits more."""
        return replace(self, sharding=replace(self.sharding, workers=count))

    @property
    def choices(self) -> dict[str, object]:
        return {
            "workers": [self.workers.least, self.workers.most],
            "zero": self.sharding.zero,
            "precision": "bf16" if self.hardware.dtype == torch.bfloat16 else "fp32",
            "micro_batch_tokens": self.micro_batch_tokens,
            "recompute": self.recompute,
            "offload": self.sharding.offload,
            "compile": self.compile,
        }

    def __str__(self) -> str:
        hardware, count = self.hardware, self.sharding.workers
        parts = [
            f"{count} {'GPU' if hardware.cuda else 'CPU'} worker" + "s" * (count > 1),
            f"ZeRO {self.sharding.zero}",
            str(self.choices["precision"]),
            f"{self.micro_batch_tokens:,} tokens a pass",
            *["recomputed activations"] * self.recompute,
            *["offloaded optimizer"] * self.sharding.offload,
            *["compiled"] * self.compile,
            *["no C++ compiler, so the plain path"] * (not hardware.compiler),
        ]
        return ", ".join(parts)


def make_plan(
    settings: Training,
    config: GPTConfig,
    work: Workload,
    workers: Workers,
    hardware: Hardware | None = None,
) -> Plan:
    hardware = hardware or probe_hardware(workers, settings.precision)
    device = "cuda" if hardware.cuda else "cpu"
    require(
        hardware.compiler or not settings.compile,
        "--compile needs a C++ compiler on PATH, and Python's headers",
    )
    speed = (
        TYPICAL_FLOPS["cuda"] if hardware.cuda else TYPICAL_FLOPS[hardware.dtype] * hardware.threads
    )
    seconds = work.tokens * flops_per_token(config, work.length) / (speed * workers.most)
    repaid = hardware.compiler and seconds > COMPILE_REPAID_SECONDS
    compile_ = repaid if settings.compile is None else settings.compile

    usable = hardware.memory * USABLE_MEMORY
    fewest = max(settings.micro_batch_tokens or 0, work.largest_example)
    shortfalls = []
    for sharding, recompute in _layouts(settings, workers, hardware):
        parts, each = memory_needed(
            config, sharding, recompute, work, hardware, settings.optimizer == "muon"
        )
        fixed = sum(parts.values())
        if fixed + fewest * each <= usable:
            fitting = min(int(usable - fixed) // each, FAST_MICRO_BATCH[device])
            tokens = settings.micro_batch_tokens or 1 << fitting.bit_length() - 1
            return Plan(workers, hardware, sharding, recompute, tokens, compile_, work.ragged)
        shortfalls.append((fixed + fewest * each, fixed))
    require(shortfalls, "--offload needs --zero 2 or 3")
    needed, fixed = min(shortfalls)
    raise UserError(
        f"the run does not fit: a worker needs {needed / 1e9:.1f} GB ({fixed / 1e9:.1f} for "
        f"weights, gradients and optimizer, and the rest for {fewest:,} tokens), and can use "
        f"{usable / 1e9:.1f} GB. Use more GPUs, a smaller model or a shorter --seq-len, and leave "
        "--zero, --micro-batch-tokens, --recompute and --offload unset"
    )


def memory_needed(
    config: GPTConfig,
    sharding: Sharding,
    recompute: bool,
    work: Workload,
    hardware: Hardware,
    muon: bool,
) -> tuple[dict[str, int], int]:
    """The bytes that a worker always needs, by kind, and those for each token of a pass."""
    device, itemsize = "cuda" if hardware.cuda else "cpu", hardware.dtype.itemsize
    parts = {
        kind: work.copies * n for kind, n in state_bytes(config, sharding, itemsize, muon).items()
    }
    parts["weights"] += work.frozen_bytes
    parts["buffers"] = buffer_bytes(config, sharding, itemsize)
    rows = chunk_rows(config.vocab_size, hardware.memory * hardware.cuda)
    parts["activations"] = head_bytes(config, min(rows, FAST_MICRO_BATCH[device]))
    flash = hardware.cuda and itemsize == 2 and hardware.compiler
    return parts, activation_bytes(
        config, 0 if flash else work.length, itemsize, recompute, hardware.cuda
    )


def usual_stages(workers: int, cuda: bool) -> list[int]:
    """Only from stage 2 on does DeepSpeed send gradients while the backward pass still runs."""
    return [1, 2, 3][cuda:] if workers > 1 else [0, 2]


def _layouts(
    settings: Training, workers: Workers, hardware: Hardware
) -> Iterator[tuple[Sharding, bool]]:
    """Those that the settings allow, the fastest first."""

    def choices(given: bool | None, possible: bool = True) -> list[bool]:
        return [given] if given is not None else [False, True][: 1 + possible]

    stages = usual_stages(workers.most, hardware.cuda)
    for offload in choices(settings.offload, possible=hardware.cuda):
        for recompute in choices(settings.recompute):
            for zero in stages if settings.zero is None else [settings.zero]:
                if zero >= 2 or not offload:
                    yield Sharding(workers.least, zero, offload), recompute
