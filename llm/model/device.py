"""What this machine can do."""

import ctypes
import gc
import os
import platform
import shutil
import sysconfig
import time
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

Precision = Literal["auto", "bf16", "fp32"]


class Card(NamedTuple):
    """As its maker states them."""

    flops: float  # Dense bf16, a second.
    bandwidth: float  # Bytes a second.
    memory: float
    link: float  # Bytes a second that it can send to others of its node.


CARDS = {
    "H200": Card(989e12, 4.8e12, 141e9, 450e9),
    "H100 PCIe": Card(756e12, 2.0e12, 80e9, 64e9),
    "H100 NVL": Card(835e12, 3.9e12, 94e9, 64e9),
    "H100": Card(989e12, 3.35e12, 80e9, 450e9),
    "A100": Card(312e12, 2.0e12, 80e9, 300e9),
    "L40S": Card(362e12, 0.864e12, 48e9, 32e9),
}


def local_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def gpu_bytes(device: torch.device) -> int:
    """0 if it is no GPU."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def to_device(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """The host does not wait for the copy, nor for the work that is queued before it."""
    tensor = torch.from_numpy(np.asarray(values))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """ "auto" takes bf16 where the hardware multiplies it natively."""
    if precision == "auto":
        precision = "bf16" if has_native_bf16(device) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def has_compiler() -> bool:
    """With Python's headers. A GPU needs them too, for Triton's launchers."""
    default = "clang++" if os.uname().sysname == "Darwin" else "g++"
    headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    return headers and shutil.which(os.environ.get("CXX", default)) is not None


def tune_host(threads: int, reused_bytes: int = 1 << 30) -> None:
    """Set up a process that does nothing but run a model.

    Freed tensors of up to `reused_bytes` are kept. A larger one is mapped anew each time, and then
    faulted in page by page.
    """
    torch.set_num_threads(threads)
    gc.set_threshold(50_000)  # A collection stalls the step, and a GPU with it.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, reused_bytes)


def card_limits(device: torch.device) -> Card | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((limits for card, limits in CARDS.items() if card in name), None)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What utilisation is stated against: a known card's peak, or the best product measured."""
    if dtype == torch.bfloat16 and (limits := card_limits(device)):
        return limits.flops
    size = 8192 if device.type == "cuda" else 1024
    matrix, seconds = torch.randn(size, size, device=device).to(dtype), []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
