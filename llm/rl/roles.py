"""The driver's handle on RL's actors. Splitting work among them and gathering it happen here."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
import torch

from llm.console import say
from llm.data.examples import Prompt
from llm.data.packing import stretches
from llm.data.sequences import Example, deal
from llm.errors import UserError
from llm.model.gpt import parameter_shapes
from llm.model.tensor_files import in_buckets
from llm.nodes import live_nodes
from llm.rl.actors import LearnerActor, RewardActor, RolloutActor
from llm.rl.episode import Episode, Review
from llm.rl.rewards import Scores
from llm.rl.settings import RLJob
from llm.rl.transfer import choose_route
from llm.train.learner import Metrics
from llm.train.supervisor import Watch
from llm.workers import gather, place_actors

BUCKET_BYTES = 256 << 20
REPLACEMENTS = 2  # In one call. Past that, the supervisor starts all roles again.


@contextmanager
def start_roles(job: RLJob, watch: Watch) -> Iterator[Roles]:
    with place_actors(job.plan.workers, watch.count) as (nodes, place):
        watch.running_on(nodes)
        roles = Roles(job, place, set(nodes))
        try:
            yield roles
        except UserError:
            roles.finish_saving()
            raise


class Roles:
    """The first workers learn. The other roles follow on workers of their own, or share those."""

    def __init__(self, job: RLJob, place: Callable[[type, int], Any], nodes: set[str]) -> None:
        self._job, self._place, self._nodes, settings = job, place, nodes, job.settings
        learning = range(job.plan.sharding.workers)
        writing = range(learning.stop, learning.stop + settings.rollout_workers)
        judging = range(writing.stop, writing.stop + settings.reward_workers) or learning
        judges = settings.reward_actors or (len(judging) if job.rewards.has_models else 1)
        self._homes: dict[type, list[int]] = {
            RolloutActor: list(writing or learning),
            RewardActor: list(itertools.islice(itertools.cycle(judging), judges)),
        }
        self._learners = [place(LearnerActor, worker) for worker in learning]
        self._actors = {
            role: [place(role, w) for w in homes] for role, homes in self._homes.items()
        }
        self._route = choose_route(job.plan.hardware.cuda, shared=not writing)
        shapes = parameter_shapes(job.policy.merged().config).items()
        sized = ((name, torch.empty(shape, device="meta")) for name, shape in shapes)
        self._buckets = [
            {n: t.shape for n, t in b.items()} for b in in_buckets(sized, BUCKET_BYTES)
        ]

        self._parcel, address = ray.put(job), self._learners[0].address.remote()
        starts = [
            a.start.remote(self._parcel, rank, address) for rank, a in enumerate(self._learners)
        ]
        starts += [a.start.remote(self._parcel) for a in itertools.chain(*self._actors.values())]
        self.resumed, warnings = gather(starts)[0]
        self._link()
        for warning in warnings:
            say(warning)

    def sync_weights(self) -> None:
        self._surviving(RolloutActor, self._send_weights)

    def generate(self, prompts: list[Prompt], seed: str) -> Callable[[], list[Episode]]:
        """The engines start now. Returns a function that waits for them."""
        seeded = [(prompt, f"{seed} {index}") for index, prompt in enumerate(prompts)]

        def start() -> list[Any]:
            return [
                actor.generate.remote(share) for actor, share in self._share(RolloutActor, seeded)
            ]

        started = [start()]

        def wait() -> list[Episode]:
            return list(itertools.chain(*gather(started.pop() if started else start())))

        return lambda: self._surviving(RolloutActor, wait)

    def score(self, episodes: list[Episode], held_out: bool = False) -> Scores:
        def ask() -> list[Scores]:
            calls = [
                a.score.remote(share, held_out) for a, share in self._share(RewardActor, episodes)
            ]
            return gather(calls, seconds)

        seconds = self._job.settings.reward_timeout
        try:
            return np.concatenate(self._surviving(RewardActor, ask))
        except ray.exceptions.GetTimeoutError:
            raise UserError(
                f"the rewards gave no answer in --reward-timeout {seconds:g} s"
            ) from None

    def review(self, episodes: list[Episode]) -> Review:
        examples: list[Example] = [(episode.sequence,) for episode in episodes]
        shares = zip(self._learners, stretches(examples, len(self._learners)), strict=True)
        parts = gather([learner.review.remote(share) for learner, share in shares])
        return Review(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))

    def learn(self, minibatches: list[list[Example]], step: int, kl_weight: float) -> list[Metrics]:
        world = len(self._learners)
        hands = [[[batch[i] for i in hand] for hand in deal(batch, world)] for batch in minibatches]
        calls = [
            learner.learn.remote([batch[rank] for batch in hands], step, kl_weight)
            for rank, learner in enumerate(self._learners)
        ]
        return gather(calls)[0]

    def save(self, state: dict[str, Any], wait: bool) -> None:
        gather([learner.save.remote(state, wait) for learner in self._learners])

    def finish_saving(self) -> None:
        gather([learner.finish_saving.remote() for learner in self._learners])

    def _share[T](self, role: type, items: list[T]) -> Iterator[tuple[Any, list[T]]]:
        """In order, and with each group of responses whole."""
        actors, size = self._actors[role], self._job.settings.samples
        cuts = np.linspace(0, -(-len(items) // size), len(actors) + 1).round().astype(int) * size
        return zip(actors, (items[a:b] for a, b in itertools.pairwise(cuts)), strict=True)

    def _link(self) -> None:
        members = [self._learners[0], *self._actors[RolloutActor]]
        address = self._learners[0].address.remote()
        calls = [
            m.link.remote(self._route, address, r, len(members)) for r, m in enumerate(members)
        ]
        gather(calls + [learner.link.remote(self._route) for learner in self._learners[1:]])

    def _send_weights(self) -> None:
        """A bucket at a time. Handles go from each learner to the engine beside it."""
        route, engines = self._route, self._actors[RolloutActor]
        gather([engine.address.remote() for engine in engines])  # A broadcast waits for the dead.
        for shapes in self._buckets:
            sent = [
                learner.weights.remote(list(shapes), sends=rank == 0 or route == "handle")
                for rank, learner in enumerate(self._learners)
            ]
            parcels = {"handle": sent, "store": sent[:1] * len(engines)}.get(
                route, [None] * len(engines)
            )
            loads = [
                e.load.remote(parcel, shapes) for e, parcel in zip(engines, parcels, strict=True)
            ]
            gather(loads + sent[1:])

    def _surviving[T](self, role: type, work: Callable[[], T]) -> T:
        """Do the work again, if it failed because an actor of this role had died."""
        for _ in range(REPLACEMENTS):
            try:
                return work()
            except ray.exceptions.ActorDiedError:
                actors = self._actors[role]
                dead = [index for index, actor in enumerate(actors) if _is_dead(actor)]
                if not dead or self._nodes - live_nodes().keys():
                    raise
            say(f"a {role.__name__} died: starting another")
            for index in dead:
                actors[index] = self._place(role, self._homes[role][index])
            gather([actors[index].start.remote(self._parcel) for index in dead])
            if role is RolloutActor:
                self._link()
                self._send_weights()
        return work()


def _is_dead(actor: Any) -> bool:
    try:
        ray.get(actor.__ray_ready__.remote())
    except ray.exceptions.ActorDiedError:
        return True
    return False
