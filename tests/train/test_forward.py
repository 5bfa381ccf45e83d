import numpy as np
import pytest
import torch

from llm.data.packing import pack, split
from llm.data.sequences import Sequence, count_tokens
from llm.train.forward import Frozen
from tests.helpers import CPU, outputs_of


def ragged(seed):
    dice = np.random.default_rng(seed)
    sizes = dice.integers(2, 90, size=dice.integers(1, 14))
    return [dice.integers(0, 9, size) for size in sizes]  # Many are end-of-text or control ids.


@pytest.mark.parametrize("seed", range(5))
def test_a_packed_sequence_gives_what_it_gives_alone(model, scorer, seed):
    rows, writer, judge = ragged(seed), *(m.build(CPU, torch.float32) for m in (model, scorer))
    packed = Frozen(model, torch.float32).measure(
        [(Sequence.continuing(r[:1], r[1:]),) for r in rows], 200
    )
    alone = [outputs_of(writer, r[:-1]).log_softmax(1)[range(len(r) - 1), r[1:]] for r in rows]
    np.testing.assert_allclose(packed, torch.cat(alone), atol=1e-4)

    scores = Frozen(scorer, torch.float32).measure([(Sequence.scored(r),) for r in rows], 200)
    np.testing.assert_allclose(scores, [outputs_of(judge, r)[-1] for r in rows], atol=1e-4)


def test_micro_batches_keep_the_order_and_waste_little():
    examples = [(Sequence.scored(row),) for seed in range(20) for row in ragged(seed)]
    parts = split(examples, budget=2048)
    assert [id(example) for part in parts for example in part] == list(map(id, examples))
    for part in parts:
        real = sum(map(count_tokens, part))
        assert real <= pack(part, CPU).tokens.numel() < 1.06 * real


@pytest.mark.parametrize("budget", [1, 60, 100, 300])
def test_no_micro_batch_of_several_examples_exceeds_the_budget(budget):
    examples = [(Sequence.scored(row),) for seed in range(20) for row in ragged(seed)]
    parts = split(examples, budget)
    assert sum(map(len, parts)) == len(examples)
    assert all(len(part) == 1 or sum(map(count_tokens, part)) <= budget for part in parts)
