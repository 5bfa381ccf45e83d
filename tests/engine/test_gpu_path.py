"""The GPU's code with no GPU: in Triton's interpreter, compiled ahead of time, and on fakes."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import gpu_checks
from llm.data import packing
from llm.data.sequences import Sequence
from llm.engine.request import Request, Sampling
from llm.engine.sampling import sample
from llm.model.attention import FlashAttention, PackedAttention
from llm.model.config import Adapter, classic_config
from llm.model.gpt import GPT
from llm.model.head import Softmax
from llm.rl.losses import policy_objective, value_objective
from llm.train import forward
from llm.train.objectives import NEXT_TOKEN, PREFERENCE, dpo_objective
from llm.train.optimizer import Piece, PiecewiseOptimizer, Rates
from tests.helpers import CONFIG, CPU

META = torch.device("meta")
WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys({}))
runpy.run_module("benchmarks", run_name="__main__")
"""
AHEAD_OF_TIME = """
import triton
from triton.backends.compiler import GPUTarget
from llm.engine.gpu import attention, int8

sizes = dict(HEAD_DIM=128, DEPTH=128, GROUP=4, PADDED_GROUP=4, ROWS=16, KEYS=64)
sizes |= dict(BLOCK=16, SPLITS=8, COLUMNS=32)
kinds = dict.fromkeys(["q", "k", "v", "keys", "values", "out", "x"], "*bf16")
kinds |= dict.fromkeys(["slots", "positions", "table", "tiles"], "*i64")
kinds |= dict.fromkeys(["parts", "log_totals", "scales"], "*fp32")
kinds |= {"codes": "*i8", "scale": "fp32"}
for kernel in (attention.write_cache, attention.attend, attention.join_splits, int8.multiply):
    constants = {name: sizes[name] for name in kernel.arg_names if name.isupper()}
    signature = {n: "constexpr" if n.isupper() else kinds.get(n, "i32") for n in kernel.arg_names}
    for card in (80, 90):
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", card, 32)).asm["cubin"]
"""


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(2, 2, 16), (6, 2, 24), (8, 1, 8)])
@pytest.mark.parametrize(
    ("cached", "counts"),
    [([0, 15, 63, 16], [65, 1, 2, 16]), ([0, 15, 16, 63, 64, 130], [1] * 6)],
    ids=["prefill", "decode"],
)
def test_paged_attention_is_plain_attention(heads, kv_heads, head_dim, cached, counts, monkeypatch):
    monkeypatch.setattr("llm.engine.gpu.attention.MOST_SPLITS", 2)
    config = replace(CONFIG, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    assert gpu_checks.attention(torch.float32, cached, counts, config)["error"] < 1e-5


@pytest.mark.slow
def test_int8_weights_stay_near_the_plain_model():
    assert 1e-4 < gpu_checks.engine(torch.float32, int8=True)["error"] < 0.1


@pytest.mark.slow
def test_each_kernel_compiles_for_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", AHEAD_OF_TIME], env=environment, check=True)


@pytest.mark.slow
def test_the_gpu_benchmark_runs_here_with_no_cluster_libraries():
    """Its check of the engine covers the graphs' buffers, buckets and filler rows."""
    program = WITHOUT.format(["ray", "deepspeed", "pydantic", "tyro", "llguidance", "gguf"])
    done = subprocess.run(
        [sys.executable, "-c", program, "gpu", "--tiny", "--json"],
        stdout=subprocess.PIPE,
        check=True,
    )
    result = json.loads(done.stdout)
    assert result["check engine torch.float32"]["error"] < 1e-4
    assert {"train", "decode", "ppo", "ratio"} < result.keys()


def ragged_examples(scored=False):
    notes = dict.fromkeys(["length", "reference", "log_prob", "advantage", "value", "return"], 1)
    make = Sequence.scored if scored else partial(Sequence.continuing, [1])
    return [
        tuple(make([2] * n).noting(rank=n, **notes) for n in sizes) for sizes in ((5, 40), (17, 1))
    ]


def test_flash_attention_is_told_where_each_sequence_starts(monkeypatch):
    def each_alone(q, k, v, starts, key_starts, longest, longest_key, window_size):
        sizes = starts.diff().tolist()
        assert (window_size, starts.dtype, sum(sizes)) == ((-1, 0), torch.int32, len(q))
        assert max(sizes) <= longest
        parts = zip(sizes, *(x.split(sizes) for x in (q, k, v)), strict=True)
        return torch.cat([PackedAttention(torch.arange(n)[None])(*qkv) for n, *qkv in parts])

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", each_alone)
    batch = packing.pack(ragged_examples(), CPU)
    inputs = torch.randn(batch.tokens.numel(), 8, 8).split([4, 2, 2], 1)
    flash = FlashAttention(batch.starts, batch.tokens.shape[1])
    torch.testing.assert_close(flash(*inputs), PackedAttention(batch.positions)(*inputs))


class OneDevice(torch.utils._python_dispatch.TorchDispatchMode):
    """Mixing devices raises here. So does reading a meta tensor, which has no values."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        leaves = torch.utils._pytree.tree_leaves((arguments, options))
        devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim}
        assert len(devices) <= 1, function
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize(
    ("config", "objective"),
    [
        (CONFIG, NEXT_TOKEN),
        (classic_config(401, 64, 32, 1, 2, 64), policy_objective(0.2, 0.2, 0.1)),
        (replace(CONFIG, adapter=Adapter(2, (0, 3))), dpo_objective(0.1)),
        (replace(CONFIG, scores=True), PREFERENCE),
        (replace(CONFIG, scores=True), value_objective(0.2)),
    ],
)
def test_a_step_keeps_to_the_device_and_never_waits_for_it(config, objective, monkeypatch):
    monkeypatch.setattr(forward, "attention_for", lambda b, _: FlashAttention(b.starts, 64))
    gpt = GPT.empty(config, META, torch.bfloat16, torch.float32)
    optimizer = PiecewiseOptimizer(gpt, Rates(0.1, 0.1, 0.1), META, torch.bfloat16)
    optimizer.adopt(
        [Piece(n, p.shape, 0, p.numel(), p, 0, [p.numel()]) for n, p in gpt.named_parameters()]
    )
    with OneDevice():
        sums = forward.Forward(gpt, Softmax(0.7, 400))(
            packing.pack(ragged_examples(config.scores), META), objective.sums
        )
        sums["loss"].backward()
        optimizer.step()
    assert {value.device for value in sums.values()} == {META}


def test_sampling_keeps_to_the_device_and_never_waits_for_it(monkeypatch):
    monkeypatch.setattr("llm.engine.sampling.Drawn", lambda logits, ids, *_: ids)
    settings = [
        {"temperature": 0},
        {"top_p": 0.5, "min_p": 0.1},
        {"top_k": 3, "logit_bias": {1: 2.0}},
    ]
    requests = [Request([1], Sampling(repetition_penalty=1.1, **each)) for each in settings]
    with OneDevice():
        assert sample(torch.empty(3, 5000, device=META), requests).shape == (3, 1)
