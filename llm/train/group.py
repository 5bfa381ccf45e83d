"""The workers of one stage, joined through torch.distributed."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from llm.hardware import Hardware
from llm.model.device import local_device, tune_host
from llm.model.memory import Sharding

TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Group:
    """For small values, which travel by the host so that no GPU waits for them."""

    rank: int
    size: int
    handle: dist.ProcessGroup

    @staticmethod
    def join(address: str, rank: int, sharding: Sharding, hardware: Hardware) -> Group:
        # Weights that ZeRO 3 gathers in host memory would leave holes that nothing fills.
        size, gathers = sharding.workers, sharding.zero == 3 and not hardware.cuda
        tune_host(hardware.threads, 1 << (20 if gathers else 30))
        # Ray shows each worker only its own GPU.
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
        dist.init_process_group(
            "nccl" if hardware.cuda else "gloo",
            address,
            TIMEOUT,
            size,
            rank,
            device_id=local_device() if hardware.cuda else None,
        )
        return Group.new()

    @staticmethod
    def new() -> Group:
        """Each thread that communicates needs a group of its own."""
        handle = dist.new_group(backend="gloo", timeout=TIMEOUT)
        assert isinstance(handle, dist.ProcessGroup)
        return Group(dist.get_rank(), dist.get_world_size(), handle)

    def gather[T](self, value: T) -> list[T]:
        """Every worker's value, for every worker."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values

    def stack(self, *numbers: float) -> torch.Tensor:
        """Every worker's numbers, in one exchange: [size, len(numbers)]."""
        table = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(table, group=self.handle)
        return table
