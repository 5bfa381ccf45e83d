"""From Hopper on, a kernel can start while the one before it ends, which hides its launch."""

import functools

import torch
import triton
import triton.language as tl


@functools.cache
def starting_early() -> dict[str, bool]:
    """The options for a kernel that calls `await_inputs`."""
    possible = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
    return {"EARLY": possible, "launch_pdl": possible}


@triton.jit
def await_inputs(EARLY: tl.constexpr):
    """Before this, a kernel may read weights, but no activation, and may write nothing."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
