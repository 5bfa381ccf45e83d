"""The planner's formulas against the memory that real workers use."""

from pathlib import Path
from typing import Any

from benchmarks.harness import measure, prepare_text, raygpt
from llm.hardware import probe_hardware
from llm.model.config import preset
from llm.model.memory import Sharding
from llm.train.plan import Workload, memory_needed
from llm.workers import request_workers

VOCAB_SIZE = 4096
# The model, workers, ZeRO stage, sequence length and sequences a pass.
CASES = {
    "activations": ("25m", 1, 0, 512, 8),
    "zero0": ("124m", 1, 0, 512, 2),
    "zero1": ("124m", 2, 1, 256, 1),
    "zero2": ("124m", 2, 2, 256, 1),
    "zero3": ("124m", 2, 3, 256, 1),
    "zero3-large": ("350m", 2, 3, 128, 1),
}


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    """A worker with next to no model shows what the libraries take."""
    shards = prepare_text(data / "tinyshakespeare", VOCAB_SIZE, scratch, validation=0)
    libraries = _peak(shards, "nano", 1, 0, 16, 1)
    results: dict[str, Any] = {"libraries_gb": libraries}
    for name in only or CASES:
        model, workers, zero, length, rows = CASES[name]
        hardware, work = (
            probe_hardware(request_workers(workers), "auto"),
            Workload(length, length, 0, False),
        )
        parts, each = memory_needed(
            preset(model, VOCAB_SIZE), Sharding(workers, zero), False, work, hardware, muon=True
        )
        planned = (sum(parts.values()) + each * rows * length) / 1e9
        used = _peak(shards, *CASES[name]) - libraries
        results[name] = {"planned_gb": planned, "used_gb": used, "error": planned / used - 1}
    return results


def _peak(shards: Path, model: str, workers: int, zero: int, length: int, rows: int) -> float:
    layout = {"workers": workers, "zero": zero, "micro_batch_tokens": rows * length}
    run = {"model": model, "seq_len": length, "batch_size": rows * workers, "steps": 3}
    out = shards.with_name(f"{model}-{zero}")
    command = raygpt("pretrain", data=shards, **run, **layout, schedule="constant", out=out)
    return measure(command, memory=True).largest_process_gb
