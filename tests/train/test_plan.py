from dataclasses import replace

import numpy as np
import pytest
import torch

from llm.errors import UserError
from llm.hardware import Hardware
from llm.model.config import preset
from llm.model.memory import activation_bytes
from llm.train.plan import Workload, make_plan
from llm.train.settings import Training, parse_count
from llm.workers import Workers
from tests.helpers import CPU, outputs_of, random_model


def plan(name, gpus, gigabytes=80, compiler=True, tokens=1e10, **settings):
    hardware = Hardware(True, 1, gigabytes * 10**9, torch.bfloat16, compiler)
    work = Workload(2048, 2048, tokens, ragged=False)
    return make_plan(
        Training(out="", **settings),
        preset(name, 32_768),
        work,
        Workers(gpus, gpus, True, 1),
        hardware,
    )


def test_the_layout_shards_only_as_far_as_the_memory_needs():
    def layout(*arguments):
        made = plan(*arguments)
        return made.sharding.zero, made.sharding.offload

    assert layout("124m", 1) == (0, False)
    assert layout("1b", 8) == (2, False)
    assert layout("7b", 8, 64) == (2, False)
    assert layout("7b", 8, 32) == (3, False)
    assert layout("7b", 1) == (2, True)


def test_a_run_that_cannot_fit_says_what_to_change():
    with pytest.raises(UserError, match=r"needs \d+\.\d GB .* can use 13\.6 GB\. Use more GPUs"):
        plan("7b", 1, gigabytes=16)


def test_only_a_long_run_with_a_compiler_is_compiled():
    assert plan("124m", 1).compile
    assert not plan("124m", 1, tokens=1e6).compile
    assert "no C++ compiler" in str(plan("124m", 1, compiler=False))


def test_the_schedules():
    def scales(**settings):
        return [Training(out="", steps=10, warmup=1, **settings).lr_scale(s) for s in range(1, 11)]

    assert scales(schedule="wsd", decay=0.4) == pytest.approx([0.5, *[1] * 5, 0.8, 0.6, 0.4, 0.2])
    cosine = scales(schedule="cosine")
    assert cosine[:2] == [0.5, 1]
    assert cosine[1:] == sorted(cosine[1:], reverse=True)
    assert 0 < cosine[-1] < 0.05


def test_the_length_of_a_run():
    assert [parse_count(text) for text in ("10B", "1.5m", "2e3", "7")] == [10**10, 1.5e6, 2000, 7]
    assert Training(out="", batch_size=4, tokens="1K").sized(99, 10).steps == 25
    assert Training(out="", batch_size=4, epochs=2).sized(99, 10).steps == 50


@pytest.mark.parametrize("name", ["3m", "gpt2-124m"])
def test_the_formula_for_activations_is_what_autograd_keeps(name, tokenizer):
    def kept_and_planned(layers):
        config, sizes = replace(preset(name, tokenizer.size), layers=layers), {}
        gpt = random_model(config, tokenizer).build(CPU, torch.bfloat16).requires_grad_()

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs_of(gpt, [0] * 128)
        kept = sum(sizes.values()) - sum(sizes.get(p.data_ptr(), 0) for p in gpt.parameters())
        return np.array([kept / 128, activation_bytes(config, 128, 2, False, fused=False)])

    kept, planned = kept_and_planned(2) - kept_and_planned(1)
    assert planned == pytest.approx(kept, rel=0.1)
