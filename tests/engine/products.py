"""Checks the CPU's inner loop against NumPy. It is run as a program, for another kind of CPU."""

import numba
import numpy as np
import torch

from llm.engine.cpu.tiles import product


@numba.njit
def multiply(out, x, w):
    product(out, x, w, np.arange(4).reshape(1, 4) * 16, len(w), 64, ())


for dtype, raw in [(torch.float32,) * 2, (torch.bfloat16, torch.uint16), (torch.int8,) * 2]:
    x, w = (torch.randint(-127, 128, (rows, 32)).to(dtype) for rows in (3, 64))
    stored = w ^ -128 if dtype == torch.int8 else w
    panel = stored.view(64, -1, 4 // dtype.itemsize).transpose(0, 1).contiguous()
    out = np.zeros((3, 64), np.float32)
    multiply(out, x.view(raw).numpy(), panel.view(raw).numpy())
    assert (out == (x.float() @ (w.float().T + 128 * (dtype == torch.int8))).numpy()).all(), dtype
