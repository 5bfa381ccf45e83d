"""The driver's handle on PPO's actors. Splitting work among them and gathering it happen here."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import ray
import torch
from numpy.typing import NDArray

from llm.console import say
from llm.data.examples import Prompt
from llm.data.packing import stretches
from llm.data.sequences import Example, deal
from llm.model.gpt import parameter_shapes
from llm.model.tensor_files import in_buckets
from llm.rl.actors import LearnerActor, Review, RewardActor, RolloutActor
from llm.rl.episode import Episode
from llm.rl.rewards import ModelReward
from llm.rl.settings import PPOJob
from llm.train.learner import Metrics
from llm.train.supervisor import Watch
from llm.workers import gather, place_actors

T = TypeVar("T")
BUCKET_BYTES = 256 << 20


@contextmanager
def start_roles(job: PPOJob, watch: Watch) -> Iterator["Roles"]:
    """The roles take turns, so one of each shares each worker's device."""
    with place_actors(job.plan.workers, watch.count) as (nodes, actors):
        watch.running_on(nodes)
        judges = watch.count if isinstance(job.reward, ModelReward) else 1
        learners, rollouts = (actors(role, watch.count) for role in (LearnerActor, RolloutActor))
        yield Roles(job, learners, rollouts, actors(RewardActor, judges))


class Roles:
    def __init__(
        self, job: PPOJob, learners: list[Any], rollouts: list[Any], rewards: list[Any]
    ) -> None:
        self._learners, self._rollouts, self._rewards = learners, rollouts, rewards
        shapes = parameter_shapes(job.policy.config).items()
        sized = ((name, torch.empty(shape, device="meta")) for name, shape in shapes)
        self._buckets = [list(bucket) for bucket in in_buckets(sized, BUCKET_BYTES)]

        parcel, address = ray.put(job), learners[0].address.remote()
        starts = [
            learner.start.remote(parcel, rank, address) for rank, learner in enumerate(learners)
        ]
        self.resumed, warnings = gather(
            starts + [a.start.remote(parcel) for a in rollouts + rewards]
        )[0]
        for warning in warnings:
            say(warning)

    def sync_weights(self) -> None:
        """From the learners to the engines, through the object store, a bucket at a time."""
        for names in self._buckets:
            buckets = [learner.weights.remote(names) for learner in self._learners]
            gather([rollout.load.remote(buckets[0]) for rollout in self._rollouts] + buckets[1:])

    def generate(self, prompts: list[Prompt], seed: str) -> list[Episode]:
        seeded = [(prompt, f"{seed} {index}") for index, prompt in enumerate(prompts)]
        shares = zip(self._rollouts, _cut(seeded, len(self._rollouts)), strict=True)
        return list(
            itertools.chain(*gather([actor.generate.remote(share) for actor, share in shares]))
        )

    def score(self, episodes: list[Episode]) -> NDArray[np.float32]:
        shares = zip(self._rewards, _cut(episodes, len(self._rewards)), strict=True)
        return np.concatenate(
            gather([actor.score.remote(share) for actor, share in shares]), dtype=np.float32
        )

    def review(self, examples: list[Example]) -> Review:
        shares = zip(self._learners, stretches(examples, len(self._learners)), strict=True)
        parts = gather([learner.review.remote(share) for learner, share in shares])
        return Review(
            *map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True))
        )

    def learn(self, minibatches: list[list[Example]], lr_scale: float) -> list[Metrics]:
        world = len(self._learners)
        hands = [[[batch[i] for i in hand] for hand in deal(batch, world)] for batch in minibatches]
        shares = zip(self._learners, zip(*hands, strict=True), strict=True)
        return gather([learner.learn.remote(share, lr_scale) for learner, share in shares])[0]

    def save(self, state: dict[str, Any], wait: bool) -> None:
        gather([learner.save.remote(state, wait) for learner in self._learners])


def _cut(items: list[T], parts: int) -> list[list[T]]:
    return [items[len(items) * i // parts : len(items) * (i + 1) // parts] for i in range(parts)]
