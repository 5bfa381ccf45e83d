import random

import numpy as np

from llm.data.order import GROUP_STEPS, Order


def test_each_epoch_has_every_example_once():
    dice = random.Random(0)
    for _ in range(40):
        examples, batch = dice.choice([1, 2, 7, 128, 999, 2500]), dice.randint(1, 9)
        order = Order(examples, batch, dice.randrange(99), run_length=dice.choice([1, 3, 16]))
        visited = order.batches(0, 2 * examples // batch + 1).ravel()
        for epoch in visited[:examples], visited[examples : 2 * examples]:
            assert sorted(epoch) == list(range(examples))


def test_a_step_is_found_without_those_before_it():
    order = Order(1000, 6, seed=3, run_length=4)
    assert (order.batches(160, 400) == order.batches(0, 400)[160:]).all()
    assert Order(10**12, 512, 0, 16).batches(10**9, 10**9 + 1).shape == (1, 512)


def test_seeds_and_epochs_shuffle_differently():
    first, second = Order(1000, 10, seed=0).batches(0, 200).reshape(2, -1)
    other = Order(1000, 10, seed=1).batches(0, 100).ravel()
    for shuffled in (second, other, np.arange(1000)):
        assert abs(np.corrcoef(first, shuffled)[0, 1]) < 0.1


def test_a_slot_reads_whole_runs_while_a_batch_mixes_them():
    runs = Order(10**6, 8, seed=0, run_length=16).batches(0, GROUP_STEPS) // 16
    assert len(np.unique(runs[:, 0])) == GROUP_STEPS // 16
    assert all(len(set(batch)) == 8 for batch in runs)
