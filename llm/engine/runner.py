"""What the engine needs of a device."""

from collections.abc import Iterable
from typing import Literal, Protocol

import torch
from torch import Tensor

from llm.engine.layout import Layout
from llm.errors import require
from llm.model.device import choose_dtype, has_compiler
from llm.model.stored import Model

EnginePrecision = Literal["auto", "bf16", "fp32", "int8"]


class Runner(Protocol):
    overlaps: bool  # Its calls return before their work is done.
    step_tokens: int

    def memory_for_cache(self) -> float: ...

    def allocate_cache(self, blocks: int, most_requests: int) -> None:
        """With no blocks, it gives the memory up."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None: ...

    def run(self, layout: Layout, drawn: Tensor | None) -> Tensor:
        """Each token's last hidden state: [N, width]. `drawn` has the ids that `layout` lacks."""

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 [N, >= vocab]. Ids that the tokenizer has no text for get no probability."""


def cache_dtype(precision: EnginePrecision, device: torch.device) -> torch.dtype:
    return choose_dtype("auto" if precision == "int8" else precision, device)


def open_runner(model: Model, precision: EnginePrecision, device: torch.device) -> Runner:
    """Numba and Triton are each slow to import, and only one is needed."""
    dtype, int8 = cache_dtype(precision, device), precision == "int8"
    if device.type == "cpu":
        from llm.engine.cpu.runner import CpuRunner

        return CpuRunner(model, dtype, int8)
    require(has_compiler(), "on a GPU, the engine needs g++ and Python's headers, for Triton")
    from llm.engine.gpu.runner import GpuRunner

    return GpuRunner(model, device, dtype, int8)
