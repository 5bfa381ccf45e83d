"""int8 weights on a GPU, with a scale for each output. Decoding reads half as many bytes."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

TILE = {"ROWS": 16, "COLUMNS": 32, "DEPTH": 256}
FEW_ROWS = 64  # With more, arithmetic is the limit, and cuBLAS does that best.


class Int8Linear(nn.Module):
    def __init__(self, shape: torch.Size, bias: nn.Parameter | None) -> None:
        """It starts on the meta device."""
        super().__init__()
        self.codes = nn.Buffer(torch.empty(shape, dtype=torch.int8, device="meta"))
        self.scales = nn.Buffer(torch.empty(shape[0], device="meta"))
        self.bias = bias

    def load(self, weight: Tensor) -> None:
        weight = weight.to(self.codes.device, torch.float32)
        self.scales.copy_(weight.abs().amax(1).clamp(min=1e-20) / 127)
        self.codes.copy_((weight / self.scales[:, None]).round())

    def forward(self, x: Tensor) -> Tensor:
        out = int8_product(x, self.codes, self.scales)
        return out if self.bias is None else out + self.bias


@torch.library.custom_op("raygpt::int8_product", mutates_args=())
def int8_product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    if len(x) > FEW_ROWS:
        return F.linear(x, codes.to(x.dtype)).mul_(scales)
    out = x.new_empty(len(x), len(codes))
    grid = triton.cdiv(len(codes), TILE["COLUMNS"]), triton.cdiv(len(x), TILE["ROWS"])
    multiply[grid](x.contiguous(), codes, scales, out, len(x), *codes.shape, **TILE)
    return out


@int8_product.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x, codes, scales, out, rows, outputs, inputs,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, inputs, DEPTH):
        at = start + tl.arange(0, DEPTH)
        left = tl.load(x + row * inputs + at, (row < rows) & (at < inputs), 0.0)
        present = (column < outputs) & (at < inputs)[:, None]
        right = tl.load(codes + column * inputs + at[:, None], present, 0)
        total += tl.dot(left, right.to(left.dtype), input_precision="ieee")
    total *= tl.load(scales + column, column < outputs, 0.0)
    tl.store(out + row * outputs + column, total, (row < rows) & (column < outputs))
