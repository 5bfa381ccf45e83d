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
from llm.model.config import Adapter, classic_config
from llm.model.flash import FlashAttention
from llm.model.gpt import GPT
from llm.model.head import Softmax
from llm.rl.losses import policy_objective, value_objective
from llm.train import forward
from llm.train.objectives import NEXT_TOKEN, PREFERENCE, dpo_objective
from llm.train.optimizer import Piece, PiecewiseOptimizer, Rates
from tests.helpers import CONFIG

META = torch.device("meta")
WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys({}))
runpy.run_module("benchmarks", run_name="__main__")
"""
AHEAD_OF_TIME = """
import triton
from triton.backends.compiler import GPUTarget
from llm.engine.gpu import attention, linear
from llm.model import flash

sizes = dict(HEADS=8, KV_HEADS=2, GROUP=4, PADDED_GROUP=4, HEAD_DIM=128, DEPTH=128, ROWS=16)
sizes |= dict(KEYS=64, BLOCK=16, MOST_SPLITS=8, INPUTS=512, OUTPUTS=512, GATED=True, ADD=True)
kinds = dict.fromkeys(["tokens", "rows", "splits", "table_row", "q_row", "k_row", "v_row"], "i32")
kinds |= dict.fromkeys(["slots", "positions", "table", "tiles"], "*i64")
kinds |= dict.fromkeys(["parts", "log_totals", "means", "scales", "rotation"], "*fp32")
kinds |= {"weight": "*i8", "spans": "*i32", "scale": "fp32", "eps": "fp32"}
kernels = dict.fromkeys([attention.prepare, attention.attend, attention.join_splits], {})
kernels |= {linear.project: linear.PROJECT, linear.multiply: linear.MULTIPLY}
kernels |= {linear.swiglu: {"COLUMNS": 1024}}
kernels |= dict.fromkeys([flash.forward, flash.query_gradient, flash.key_gradient], flash.TILE)
for kernel, tile in kernels.items():
    names = kernel.arg_names
    signature = {n: "constexpr" if n.isupper() else kinds.get(n, "*bf16") for n in names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, n in enumerate(names) if n.islower()}
    options = {name: value for name, value in tile.items() if name.islower()}
    for card, shared_kb in {86: 99, 90: 227}.items():
        given = sizes | tile
        constants = {name: given[name] for name in names if name.isupper()}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", card, 32), options)
        assert compiled.metadata.shared <= shared_kb * 1024, (kernel, compiled.metadata.shared)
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


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(1, 1, 16), (4, 2, 24)])
def test_flash_attention_and_its_gradients_are_those_of_plain_attention(heads, kv_heads, head_dim):
    config = replace(CONFIG, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    assert gpu_checks.flash(torch.float32, [1, 140, 3, 30], config)["error"] < 2e-5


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
    monkeypatch.setattr(forward, "attention_for", lambda b, _: FlashAttention(b.positions))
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
