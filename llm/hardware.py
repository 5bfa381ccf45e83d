"""What each worker of a stage will have to work with."""

from dataclasses import dataclass

import psutil
import torch

from llm import cluster
from llm.errors import require
from llm.model.device import Precision, choose_dtype, has_compiler, local_device


@dataclass(frozen=True)
class Hardware:
    workers: int
    gpu: bool
    threads: int
    memory: int  # Bytes on a worker's device.
    dtype: torch.dtype
    compiler: bool

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": 1, "GPU": 1} if self.gpu else {"CPU": self.threads}


def find_hardware(workers: int | None, precision: Precision) -> Hardware:
    """A worker is a GPU, or else an equal share of the cores."""
    device, cores = local_device(), cluster.cores()
    gpu = device.type == "cuda"
    most, unit = (torch.cuda.device_count(), "GPUs") if gpu else (cores, "cores and no GPU")
    workers = workers or (most if gpu else 1)
    require(workers <= most, f"--workers {workers} is too many: this machine has {most} {unit}")
    if gpu:
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().available // workers
    dtype = choose_dtype(precision, device)
    return Hardware(workers, gpu, max(1, cores // workers), memory, dtype, has_compiler())
