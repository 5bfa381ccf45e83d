"""Each kernel and fast path against the plain one. A check gives its error, or raises."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.bare import random_model
from llm.data.packing import pack
from llm.data.sequences import Example, Sequence
from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.engine import Engine, EngineSettings
from llm.engine.gpu.attention import PagedAttention, cut_into_tiles, tile_rows
from llm.engine.gpu.linear import FEW_ROWS, PROJECT, WIDENED_ROWS, Projection
from llm.engine.gpu.runner import GpuRunner
from llm.engine.request import Request, Sampling
from llm.model.attention import PackedAttention
from llm.model.config import GPTConfig, classic_config
from llm.model.device import local_device, to_device
from llm.model.flash import FlashAttention
from llm.model.gpt import GPT, Norm, activate, parameter_shapes
from llm.model.head import Softmax
from llm.model.layers import Linear
from llm.model.stored import Model
from llm.storage import Location
from llm.train.forward import Forward, compile_model

CONFIG = GPTConfig("qwen3", 300, 512, 96, 2, 6, 2, 32, 128, tied=True)
WIDE = replace(CONFIG, head_dim=128)
CLASSIC = classic_config(300, 512, 48, 1, 2, 96)
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.15}  # Of the largest difference.
Result = dict[str, float]

if not torch.cuda.is_available():  # Triton's interpreter runs its programs one by one.
    PROJECT.update(COLUMNS=64, DEPTH=256)


def cases(scratch: Path, tiny: bool) -> dict[str, Callable[[], Result]]:
    found: dict[str, Callable[[], Result]] = {"check export": partial(export, scratch)}
    for dtype in [*TOLERANCES][: 1 if tiny else 2]:  # Triton's interpreter has no bf16.
        found |= {
            f"check prefill {dtype}": partial(attention, dtype, [0, 15, 70], [17, 1, 40], WIDE),
            f"check decode {dtype}": partial(attention, dtype, [0, 15, 16, 200], [1] * 4),
            f"check projection {dtype}": partial(projection, dtype, int8=False),
            f"check int8 projection {dtype}": partial(projection, dtype, int8=True),
            f"check packing {dtype}": partial(packing, dtype),
            f"check engine {dtype}": partial(engine, dtype),
            f"check classic engine {dtype}": partial(engine, dtype, config=CLASSIC),
        }
    if not tiny:
        found["check flash"] = partial(flash, torch.bfloat16, [1, 700, 3, 150], WIDE)
        found["check int8 engine"] = partial(engine, torch.bfloat16, int8=True)
    return found


def attention(
    dtype: torch.dtype, cached: list[int], counts: list[int], config: GPTConfig = CONFIG
) -> Result:
    """The paged kernels, over scattered blocks, with NaN wherever nothing was written."""
    device, dice = local_device(), np.random.default_rng(0)
    longest = -(-max(np.add(cached, counts)) // BLOCK_TOKENS)
    table = dice.permutation(len(counts) * longest).reshape(-1, longest)
    shape = (1, 2, table.size * BLOCK_TOKENS, config.kv_heads, config.head_dim)
    cache, new, expected = torch.full(shape, torch.nan, device=device, dtype=dtype), [], []
    for blocks, old, count in zip(table, cached, counts, strict=True):
        positions = torch.arange(old + count, device=device)
        slots = (
            torch.tensor(blocks, device=device)[positions // BLOCK_TOKENS] * BLOCK_TOKENS
            + positions % BLOCK_TOKENS
        )
        heads = [config.heads, config.kv_heads, config.kv_heads]
        qkv = torch.randn(old + count, sum(heads), config.head_dim, device=device).to(dtype)
        q, k, v = qkv.split(heads, 1)
        cache[0, 0, slots[:old]], cache[0, 1, slots[:old]] = k[:old], v[:old]
        expected.append(PackedAttention(positions[None])(q.float(), k.float(), v.float())[old:])
        new.append((qkv[old:], positions[old:], slots[old:]))
    qkv, positions, slots = map(torch.cat, zip(*new, strict=True))
    decoding = max(counts) == 1
    rows, group = tile_rows(config, decoding)
    tiles = cut_into_tiles(np.cumsum([0, *counts]), rows // group)
    places = to_device(table, device), to_device(tiles, device)
    paged = PagedAttention(config, cache, None, positions, slots, *places, decoding)
    return _compare(paged(0, qkv.flatten(1), None), torch.cat(expected).flatten(1), dtype)


def flash(dtype: torch.dtype, lengths: list[int], config: GPTConfig) -> Result:
    """Its result and its three gradients."""
    device, heads = local_device(), [config.heads, config.kv_heads, config.kv_heads]
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    qkv = torch.randn(sum(lengths), sum(heads), config.head_dim, device=device).to(dtype)
    upstream, results = torch.randn_like(qkv[:, : config.heads]), []
    for attention, given in ((FlashAttention, qkv), (PackedAttention, qkv.float())):
        out = attention(positions)(*given.requires_grad_().split(heads, 1))
        results.append(torch.cat([out, *torch.autograd.grad(out, given, upstream)], 1))
    return _compare(results[0], results[1], dtype)


def projection(dtype: torch.dtype, int8: bool) -> Result:
    """One row, a few and many, at sizes that fill no tile. int8 holds these weights exactly."""
    device, errors = local_device(), []
    weight = torch.randint(-127, 128, (100, 600), device=device) / 2048
    weight[:, 0] = 127 / 2048
    layer = Linear(600, 100, True, None).to(device, dtype)
    norm = Norm(600, CONFIG).to(device, dtype)
    bias = layer.get_parameter("bias").data.normal_().float()
    gains = norm.weight.data.uniform_().float()
    subject = Projection(layer.requires_grad_(False), int8, device)
    subject.load(weight)
    for rows in (1, FEW_ROWS, 35, WIDENED_ROWS + 1):
        x, y = (torch.randn(rows, n, device=device).to(dtype) for n in (600, 100))
        normed = F.rms_norm(x.float(), [600], gains, norm.eps)
        gated = activate(F.linear(normed, weight, bias), classic=False)
        added = y + F.linear(x.float(), weight, bias)
        found = [subject(x, norm, gated=True), subject(x, add_to=y)]
        errors.append(_compare(torch.cat(found, 1), torch.cat([gated, added], 1), dtype))
    return max(errors, key=lambda result: result["error"])


def packing(dtype: torch.dtype) -> Result:
    """Packed and compiled, sequences give the same log-probabilities and gradient as alone."""
    model, device, dice = random_model(CONFIG), local_device(), np.random.default_rng(0)
    examples = [
        (Sequence.continuing([1], dice.integers(300, size=n).tolist()),) for n in (90, 1, 33, 200)
    ]
    fast, plain = (model.build(device, kind).requires_grad_() for kind in (dtype, torch.float32))
    if device.type == "cuda":
        compile_model(fast, ragged=True)
    total, log_probs = Forward(fast, Softmax())(
        pack(examples, device), lambda outputs, _: outputs.summed(lambda given, rows: given)
    )
    alone = _alone(plain, examples)
    for loss in (total, alone.sum()):
        (loss / len(alone)).backward()
    gradients = [
        torch.cat([p.grad.flatten() for p in gpt.parameters() if p.grad is not None]).float()
        for gpt in (fast, plain)
    ]
    size = gradients[1].abs().max()
    _compare(gradients[0] / size, gradients[1] / size, dtype)
    return _compare(log_probs, alone, dtype)


def engine(dtype: torch.dtype, int8: bool = False, config: GPTConfig = CONFIG) -> Result:
    """Its log-probabilities are the learner's, also after new weights and a new cache."""
    model, dice = random_model(config), np.random.default_rng(0)
    halved = replace(model, weights=lambda name: model.weights(name) / 2)
    subject = gpu_engine(halved, dtype, int8, max_batch=3, cache_tokens=128)
    list(subject.run([Request([1, 2], Sampling(max_tokens=3))]))
    subject.load_weights((name, model.weights(name)) for name in parameter_shapes(config))
    requests = [
        Request(dice.integers(300, size=n).tolist(), Sampling(max_tokens=new, seed=n, top_p=0.9))
        for n, new in ((15, 4), (1, 2), (30, 4), (20, 2))
    ]
    list(subject.run(requests[:3]))
    subject.give_up_cache()
    list(subject.run(requests[3:]))
    examples = [(Sequence.continuing(r.prompt, r.response),) for r in requests]
    expected = _alone(model.build(local_device(), torch.float32), examples)
    found = torch.tensor([choice.logprob for request in requests for choice in request.chosen])
    return _compare(found, expected, torch.bfloat16 if int8 else dtype)


def export(scratch: Path) -> Result:
    from transformers import AutoModelForCausalLM

    model, device = random_model(CONFIG), local_device()
    replace(model, weights=lambda name: model.weights(name).cpu()).save(
        Location.of(scratch / "model")
    )
    theirs: Any = AutoModelForCausalLM.from_pretrained(scratch / "model")
    ids = torch.arange(100, device=device)
    ours = _logits(model.build(device, torch.float32), ids)
    return _compare(ours, theirs.to(device)(ids[None]).logits[0], torch.float32)


def gpu_engine(model: Model, dtype: torch.dtype, int8: bool = False, **settings: Any) -> Engine:
    runner = GpuRunner(model, local_device(), dtype, int8)
    precision: Any = "fp32" if dtype == torch.float32 else "bf16"
    return Engine(model, EngineSettings(precision=precision, **settings), runner=runner)


def _logits(gpt: GPT, ids: Tensor) -> Tensor:
    positions = torch.arange(len(ids), device=ids.device)
    return gpt.head(gpt(ids, positions, PackedAttention(positions[None])))


def _alone(gpt: GPT, examples: Iterable[Example]) -> Tensor:
    def ids(array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=local_device()).long()

    return torch.cat(
        [
            _logits(gpt, ids(s.tokens)).log_softmax(1)[ids(s.picks), ids(s.targets)]
            for (s,) in examples
        ]
    )


def _compare(found: Tensor, expected: Tensor, dtype: torch.dtype) -> Result:
    error = (found.detach().float().cpu() - expected.detach().cpu()).abs().max().item()
    if not error <= TOLERANCES[dtype]:
        raise AssertionError(f"off by {error}, where {TOLERANCES[dtype]} is allowed")
    return {"error": error}
