import os
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from llm.data.sequences import Sequence
from llm.engine.cpu.runner import CpuRunner
from llm.engine.engine import Engine, EngineSettings
from llm.engine.request import Request, Sampling
from llm.errors import UserError
from llm.model.config import classic_config
from llm.model.device import has_native_bf16
from llm.model.gpt import parameter_shapes
from llm.model.head import Softmax
from llm.model.stored import Model
from llm.train.forward import Frozen
from tests.helpers import CONFIG, CPU, random_model


def engine_for(model, **settings):
    return Engine(model, EngineSettings(**{"precision": "fp32"} | settings))


def requests(count=12, **sampling):
    dice = random.Random(0)
    shared = dice.choices(range(400), k=40)
    prompts = [
        shared[: dice.choice([0, 32, 40])] + dice.choices(range(400), k=dice.randint(1, 60))
        for _ in range(count)
    ]
    return [
        Request(prompt, Sampling(max_tokens=dice.randint(1, 50), seed=index, **sampling))
        for index, prompt in enumerate(prompts)
    ]


def run(engine, batch):
    list(engine.run(batch))
    return [request.response for request in batch]


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def overlap(request, monkeypatch):
    """The order of work that a GPU gets, where a pass starts before its tokens are known."""
    run_known = CpuRunner.run

    def run(self, layout, drawn):
        unknown = layout.tokens < 0
        if unknown.any():
            layout.tokens[unknown] = drawn.numpy()[-1 - layout.tokens[unknown]]
        return run_known(self, layout, drawn)

    monkeypatch.setattr(CpuRunner, "overlaps", request.param)
    monkeypatch.setattr(CpuRunner, "run", run)


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.6, "top_k": 9}, {"temperature": 1.5, "top_p": 0.5}], ids=str
)
def test_log_probabilities_are_the_learners(model, sampling, overlap):
    batch = requests(**sampling)
    run(engine_for(model), batch)
    learner = Frozen(model, torch.float32, Softmax(batch[0].sampling.temperature))
    expected = learner.measure([(Sequence.continuing(r.prompt, r.response),) for r in batch], 300)
    np.testing.assert_allclose([c.logprob for r in batch for c in r.chosen], expected, atol=1e-4)


def test_a_seeded_request_is_the_same_alone_in_a_crowd_and_when_preempted(
    model, monkeypatch, overlap
):
    stops = {"stop_ids": tuple(range(8))}
    alone = [run(engine_for(model), [request])[0] for request in requests(**stops)]
    monkeypatch.setattr(CpuRunner, "step_tokens", 24)
    cramped, batch = engine_for(model, cache_tokens=176, max_batch=8), requests(**stops)
    strangers = [Request([1, 2, 3], Sampling(max_tokens=60)) for _ in range(4)]
    run(cramped, strangers + batch[::-1])
    assert [request.response for request in batch] == alone
    assert cramped.scheduler.preemptions
    assert {request.finish for request in batch} == {"stop", "length"}
    assert cramped.pool.free == cramped.pool.total


def test_prompts_are_scored_through_chunks_and_preemption(model, monkeypatch, overlap):
    monkeypatch.setattr(CpuRunner, "step_tokens", 24)
    batch = requests(score_from=1)
    batch += [
        Request(r.prompt[:n], Sampling(max_tokens=0, score_from=1)) for r in batch for n in (1, 33)
    ]
    run(engine_for(model, cache_tokens=176, max_batch=8), batch)
    examples = [(Sequence.continuing(r.prompt[:1], r.prompt[1:]),) for r in batch if r.prompt[1:]]
    expected = Frozen(model, torch.float32, Softmax()).measure(examples, 300)
    np.testing.assert_allclose([c.logprob for r in batch for c in r.scored], expected, atol=1e-4)


def test_a_shared_prefix_is_run_once_until_the_weights_change(model, tokenizer):
    def greedy():
        return Request(list(range(100)), Sampling(max_tokens=8, temperature=0))

    engine, other = engine_for(model), random_model(CONFIG, tokenizer, seed=1)
    run(engine, [greedy()])
    assert next(engine.run([greedy()])).reused == 96

    engine.load_weights((name, other.weights(name)) for name in parameter_shapes(CONFIG))
    swapped, fresh = (next(e.run([greedy()])) for e in (engine, engine_for(other)))
    assert swapped.chosen == fresh.chosen


def test_cancelling_at_any_point_frees_the_blocks(model, overlap):
    engine, batch, dice = (
        engine_for(model, cache_tokens=320, max_batch=4),
        requests(30),
        random.Random(1),
    )
    for request in batch:
        engine.add(request)
    while engine.busy:
        engine.step()
        engine.cancel(dice.choice(batch))
    assert engine.pool.free == engine.pool.total


def test_what_could_never_run_is_refused_and_the_limit_itself_runs(model):
    engine = engine_for(model)
    for prompt, most, message in [
        ([1] * 190, 3, "context of 192"),
        ([], 1, "empty"),
        ([401], 1, "ids"),
    ]:
        with pytest.raises(UserError, match=message):
            engine.add(Request(prompt, Sampling(max_tokens=most)))
    with pytest.raises(UserError, match="KV cache of 32"):
        engine_for(model, cache_tokens=32).add(Request([1] * 32, Sampling()))
    (request,) = engine.run([Request([1] * 190, Sampling())])
    assert (len(request.response), request.finish) == (2, "length")


@pytest.mark.parametrize("most", [0, 1])
def test_a_repeated_prompt_of_any_length_still_runs(model, most):
    engine = engine_for(model)
    for length in [*range(1, 36)] * 2:
        (request,) = engine.run([Request(list(range(length)), Sampling(max_tokens=most))])
        assert len(request.response) == most


def test_requests_of_one_step_share_their_prompt_and_score_only_their_ends(model):
    start = list(range(70))
    shared, whole = (
        [Request(start + [n] * n, Sampling(max_tokens=0, score_from=first)) for n in (1, 9, 20)]
        for first in (70, 1)
    )
    run(engine_for(model), shared)
    run(engine_for(model), whole)
    assert [request.reused for request in shared + whole] == [0, 64, 64, 0, 0, 0]
    assert [request.scored for request in shared] == [request.scored[69:] for request in whole]


WIDE = replace(CONFIG, width=128, heads=6, kv_heads=1, head_dim=80, mlp_width=200, qkv_bias=True)
SHAPES = {"odd": CONFIG, "wide": WIDE, "classic": classic_config(401, 192, 66, 2, 2, 100)}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03), ("int8", 0.08)]
)
def test_each_precision_is_near_the_plain_model_whatever_the_batch(
    tokenizer, shape, precision, tolerance
):
    model, batch, alone = random_model(SHAPES[shape], tokenizer), requests(), requests()
    run(engine_for(model, precision=precision), batch)
    examples = [(Sequence.continuing(r.prompt, r.response),) for r in batch]
    expected = Frozen(model, torch.float32).measure(examples, 300)
    assert np.abs([c.logprob for r in batch for c in r.chosen] - expected).mean() < tolerance
    run(engine_for(model, precision=precision, max_batch=1), alone)
    assert [request.chosen for request in alone] == [request.chosen for request in batch]


def test_what_an_earlier_request_left_in_a_block_cannot_reach_the_next(model):
    engine, expected = engine_for(model), run(engine_for(model), requests())
    engine.step()
    for block in engine._runner._blocks:
        block.cache.fill(np.nan)
    assert run(engine, requests()) == expected


@pytest.mark.slow
def test_the_kernels_also_run_on_a_cpu_with_no_dot_product_instructions(tmp_path):
    plain = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    command = [sys.executable, "-m", "tests.engine.products"]
    subprocess.run(command, env=os.environ | plain, check=True)


def test_rows_that_the_tokenizer_has_no_text_for_are_masked_here_and_in_the_learner(tokenizer):
    model, batch = random_model(replace(CONFIG, vocab_size=800), tokenizer), requests()
    assert max(map(max, run(engine_for(model), batch))) < tokenizer.size
    learner = Frozen(model, torch.float32, Softmax(vocab_size=tokenizer.size))
    expected = learner.measure([(Sequence.continuing(r.prompt, r.response),) for r in batch], 300)
    np.testing.assert_allclose([c.logprob for r in batch for c in r.chosen], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not has_native_bf16(CPU), reason="bf16 would be emulated, for minutes")
def test_in_bf16_the_gap_to_the_learner_is_near_that_within_transformers(from_hub):
    folder = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, engine = (opened := Model.open(folder)), engine_for(opened, precision="bf16")
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    prompts = torch.tensor(model.tokenizer.encode(topics["assert"])[:96]).view(8, 12)
    for temperature in (0.7, 1.0):
        sampling = partial(Sampling, max_tokens=32, temperature=temperature)
        batch = [Request(ids, sampling(seed=seed)) for seed, ids in enumerate(prompts.tolist())]
        run(engine, batch)
        examples = [(Sequence.continuing(r.prompt, r.response),) for r in batch]
        learned = Frozen(model, torch.bfloat16, Softmax(temperature)).measure(examples, 999)
        ours = np.abs([c.logprob for r in batch for c in r.chosen] - learned).mean()

        ids, cache = torch.tensor([request.tokens for request in batch]), DynamicCache()
        with torch.no_grad():
            steps = ids[:, :-1].split([12] + [1] * 31, 1)
            cached = torch.stack([theirs(s, past_key_values=cache).logits[:, -1] for s in steps], 1)
            both = torch.stack([cached, theirs(ids).logits[:, 11:-1]]).float() / temperature
        picked = both.log_softmax(3).take_along_dim(ids[None, :, 12:, None], 3)
        reference = picked.diff(dim=0).abs().mean().item()
        assert ours <= 2 * reference
