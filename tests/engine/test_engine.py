import random

import numpy as np
import pytest
import torch

from llm.data.sequences import Sequence
from llm.engine import engine as engine_module
from llm.engine.engine import Engine, EngineSettings
from llm.engine.request import Request, Sampling
from llm.errors import UserError
from llm.model.gpt import parameter_shapes
from llm.model.head import Softmax
from llm.train.forward import Frozen
from tests.helpers import CONFIG, random_model


def engine_for(model, **settings):
    return Engine(model, EngineSettings(precision="fp32", **settings))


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


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.6, "top_k": 9}, {"temperature": 1.5, "top_p": 0.5}], ids=str
)
def test_log_probabilities_are_the_learners(model, sampling, onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    batch = requests(**sampling)
    run(engine_for(model), batch)
    learner = Frozen(model, torch.float32, Softmax(batch[0].sampling.temperature))
    expected = learner.measure([(Sequence.continuing(r.prompt, r.response),) for r in batch], 300)
    np.testing.assert_allclose([c.logprob for r in batch for c in r.chosen], expected, atol=1e-4)


def test_a_seeded_request_is_the_same_alone_in_a_crowd_and_when_preempted(model, monkeypatch):
    alone = [run(engine_for(model), [request])[0] for request in requests()]
    monkeypatch.setitem(engine_module.STEP_TOKENS, "cpu", 24)
    cramped, batch = engine_for(model, cache_tokens=176, max_batch=8), requests(score_prompt=False)
    preempted, preempt = [], cramped.scheduler._preempt
    monkeypatch.setattr(cramped.scheduler, "_preempt", lambda r: (preempted.append(r), preempt(r)))
    strangers = [Request([1, 2, 3], Sampling(max_tokens=60)) for _ in range(4)]
    run(cramped, strangers + batch[::-1])
    assert [request.response for request in batch] == alone
    assert preempted
    assert cramped.pool.free == cramped.pool.total


def test_prompts_are_scored_through_chunks_and_preemption(model, monkeypatch):
    monkeypatch.setitem(engine_module.STEP_TOKENS, "cpu", 24)
    batch = requests(score_prompt=True)
    batch += [
        Request(r.prompt[:n], Sampling(max_tokens=0, score_prompt=True))
        for r in batch
        for n in (1, 33)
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
    engine.add(again := greedy())
    assert engine.scheduler.schedule() == [(again, 4)]
    engine.cancel(again)

    engine.load_weights((name, other.weights(name)) for name in parameter_shapes(CONFIG))
    swapped, fresh = (next(e.run([greedy()])) for e in (engine, engine_for(other)))
    assert swapped.chosen == fresh.chosen


def test_cancelling_at_any_point_frees_the_blocks(model):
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
