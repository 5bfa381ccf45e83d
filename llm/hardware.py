"""What each worker of a stage has to work with."""

from dataclasses import dataclass

import psutil
import torch

from llm.cluster import cores
from llm.model.device import Precision, choose_dtype, gpu_bytes, has_compiler, local_device
from llm.workers import Workers, run_on_worker


@dataclass(frozen=True)
class Hardware:
    cuda: bool
    threads: int
    memory: int  # Bytes on a worker's device.
    dtype: torch.dtype
    compiler: bool


def probe_hardware(workers: Workers, precision: Precision) -> Hardware:
    """Ask a worker, as the driver may be on a head with no GPU."""

    def look() -> Hardware:
        device = local_device()
        cuda, neighbours = device.type == "cuda", max(1, cores() // workers.threads)
        host_share = psutil.virtual_memory().available // min(workers.most, neighbours)
        memory = gpu_bytes(device) or host_share
        dtype = choose_dtype(precision, device)
        return Hardware(cuda, workers.threads, memory, dtype, has_compiler())

    return run_on_worker(workers, look)
