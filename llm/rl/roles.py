"""The driver's handle on PPO's actors. Splitting work among them and gathering it happen here."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import ray
import torch
from numpy.typing import NDArray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from llm.console import say
from llm.data.examples import Prompt
from llm.data.packing import stretches
from llm.data.sequences import Example, deal
from llm.errors import UserError
from llm.model.gpt import parameter_shapes
from llm.model.tensor_files import in_buckets
from llm.rl.actors import LearnerActor, Review, RewardActor, RolloutActor
from llm.rl.episode import Episode
from llm.rl.rewards import ModelReward
from llm.rl.settings import PPOJob
from llm.train.learner import Metrics

T = TypeVar("T")
BUCKET_BYTES = 256 << 20
PLACEMENT_SECONDS = 1800


@contextmanager
def start_roles(job: PPOJob) -> Iterator["Roles"]:
    """The roles take turns, so one of each shares each worker's device."""
    hardware = job.plan.hardware
    group = ray.util.placement_group([hardware.resources] * hardware.workers)

    def actors(role: type, count: int) -> list[Any]:
        remote = ray.remote(num_cpus=0, num_gpus=0.3 * hardware.gpu)(role)
        places = (PlacementGroupSchedulingStrategy(group, index) for index in range(count))
        return [remote.options(scheduling_strategy=place).remote() for place in places]

    try:
        if not group.wait(PLACEMENT_SECONDS):
            raise UserError(
                f"no room came up for {hardware.workers} workers with {hardware.resources}"
            )
        judges = hardware.workers if isinstance(job.reward, ModelReward) else 1
        learners, rollouts = (
            actors(role, hardware.workers) for role in (LearnerActor, RolloutActor)
        )
        yield Roles(job, learners, rollouts, actors(RewardActor, judges))
    finally:
        ray.util.remove_placement_group(group)  # That ends its actors.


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
        self.resumed, warnings = _get(
            starts + [a.start.remote(parcel) for a in rollouts + rewards]
        )[0]
        for warning in warnings:
            say(warning)

    def sync_weights(self) -> None:
        """From the learners to the engines, through the object store, a bucket at a time."""
        for names in self._buckets:
            buckets = [learner.weights.remote(names) for learner in self._learners]
            _get([rollout.load.remote(buckets[0]) for rollout in self._rollouts] + buckets[1:])

    def generate(self, prompts: list[Prompt], seed: str) -> list[Episode]:
        seeded = [(prompt, f"{seed} {index}") for index, prompt in enumerate(prompts)]
        shares = zip(self._rollouts, _cut(seeded, len(self._rollouts)), strict=True)
        return list(
            itertools.chain(*_get([actor.generate.remote(share) for actor, share in shares]))
        )

    def score(self, episodes: list[Episode]) -> NDArray[np.float32]:
        shares = zip(self._rewards, _cut(episodes, len(self._rewards)), strict=True)
        return np.concatenate(
            _get([actor.score.remote(share) for actor, share in shares]), dtype=np.float32
        )

    def review(self, examples: list[Example]) -> Review:
        shares = zip(self._learners, stretches(examples, len(self._learners)), strict=True)
        parts = _get([learner.review.remote(share) for learner, share in shares])
        return Review(
            *map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True))
        )

    def learn(self, minibatches: list[list[Example]], lr_scale: float) -> list[Metrics]:
        world = len(self._learners)
        hands = [[[batch[i] for i in hand] for hand in deal(batch, world)] for batch in minibatches]
        shares = zip(self._learners, zip(*hands, strict=True), strict=True)
        return _get([learner.learn.remote(share, lr_scale) for learner, share in shares])[0]

    def save(self, state: dict[str, Any], wait: bool) -> None:
        _get([learner.save.remote(state, wait) for learner in self._learners])


def _cut(items: list[T], parts: int) -> list[list[T]]:
    return [items[len(items) * i // parts : len(items) * (i + 1) // parts] for i in range(parts)]


def _get(calls: list[Any]) -> list[Any]:
    """An actor's complaint about the user's input is passed on bare."""
    try:
        return ray.get(calls)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise error.cause from None
        raise
