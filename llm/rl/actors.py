"""RL's three roles. Each is a plain class, of which Ray makes actors."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from llm import cluster
from llm.data.examples import Prompt
from llm.data.sequences import Example
from llm.engine.engine import Engine, EngineSettings
from llm.engine.request import Request, Sampling
from llm.engine.text import text_of
from llm.model.device import tune_host
from llm.model.head import Softmax
from llm.rl.episode import Episode, Review
from llm.rl.losses import policy_objective, value_objective
from llm.rl.rewards import Scores
from llm.rl.settings import PPOSettings, RLJob
from llm.rl.transfer import Link
from llm.train.checkpoint import Checkpoints
from llm.train.forward import Frozen
from llm.train.group import Group
from llm.train.learner import Learner, Metrics, Mix


class Linked:
    def address(self) -> str:
        return cluster.rendezvous()

    def link(self, *arguments: Any) -> None:
        self._link = Link(*arguments)


class RolloutActor(Linked):
    def start(self, job: RLJob) -> None:
        self._hardware, self._settings = job.plan.hardware, job.settings
        tune_host(self._hardware.threads)
        batch = -(-job.settings.step_examples // job.engines)
        settings = EngineSettings(
            precision=job.settings.precision,
            max_batch=batch,
            cache_tokens=batch * (job.longest + 16),
        )
        self._engine = Engine(job.policy.merged(), settings)
        list(self._engine.run([Request([0], Sampling(max_tokens=1))]))  # Compile, while all start.
        self._rest()

    def load(self, parcel: Any, shapes: dict[str, torch.Size]) -> None:
        self._engine.load_weights(self._link.receive(parcel, shapes, self._hardware.dtype).items())
        if self._hardware.cuda:  # The sender may reuse its memory once we return.
            torch.cuda.synchronize()

    def generate(self, seeded: list[tuple[Prompt, str]]) -> list[Episode]:
        """Only the stop ids come from the model's generation config."""
        model, settings = self._engine.model, self._settings
        common: dict[str, Any] = {
            "max_tokens": settings.max_tokens,
            "temperature": settings.temperature,
            "stop_ids": tuple(model.stop_ids),
        }
        requests = [Request(prompt.ids, Sampling(seed=seed, **common)) for prompt, seed in seeded]
        list(self._engine.run(requests))
        self._rest()
        episodes = []
        for (prompt, _), request in zip(seeded, requests, strict=True):
            text = text_of(model.tokenizer, request)
            log_probs = [choice.logprob for choice in request.chosen]
            episodes.append(Episode(prompt, request.response, log_probs, text, str(request.finish)))
        return episodes

    def _rest(self) -> None:
        self._engine.pool.forget()  # A resumed run would not have these prefixes.
        if self._hardware.cuda and not (self._settings.rollout_workers or self._settings.overlap):
            self._engine.give_up_cache()


class RewardActor:
    def start(self, job: RLJob) -> None:
        tune_host(job.plan.hardware.threads)
        self._score = job.rewards.load(job.plan.hardware.dtype, job.plan.micro_batch_tokens)

    def score(self, episodes: list[Episode], held_out: bool) -> Scores:
        return self._score(episodes, held_out)


class LearnerActor(Linked):
    """One shard of the policy and of any critic, and the starting policy as the reference."""

    def start(self, job: RLJob, rank: int, address: str) -> tuple[dict[str, Any] | None, list[str]]:
        """Returns the state of the checkpoint that was resumed, if any, and warnings."""
        settings, plan, self._job = job.settings, job.plan, job
        group = Group.join(address, rank, plan.sharding, plan.hardware)
        softmax = Softmax(settings.temperature, job.policy.tokenizer.size)
        self._policy = Learner(job.policy, plan, job.policy_rates, settings.clip, group, softmax)
        self._critic = job.critic and Learner(
            job.critic, plan, job.critic_rates, settings.clip, group
        )
        self._reference = None
        if job.has_reference and not settings.lora:
            self._reference = Frozen(job.policy, plan.hardware.dtype, softmax)
        self._current = replace(job.policy, weights=self._policy.zero.gather).merged()
        learners = {"model": self._policy} | ({"critic": self._critic} if self._critic else {})
        self._checkpoints = Checkpoints(job.out, learners, settings.keep_checkpoints)
        warnings: list[str] = []
        return self._checkpoints.restore(warnings.append), warnings

    def review(self, examples: list[Example]) -> Review:
        self._checkpoints.raise_if_failed()
        reference = nothing = np.empty(0, np.float32)
        if self._reference:
            reference = self._reference.measure(examples, self._job.plan.micro_batch_tokens)
        elif self._job.has_reference:
            reference = self._policy.read_unadapted(examples)
        values = self._critic.read(examples) if self._critic else nothing
        return Review(self._policy.read(examples), reference, values)

    def learn(self, minibatches: list[list[Example]], step: int, kl_weight: float) -> list[Metrics]:
        settings, group, updates = self._job.settings, self._policy.group, []
        low, lr_scale = settings.policy_clip, settings.lr_scale(step)
        objective = policy_objective(low, settings.policy_clip_high or low, kl_weight)
        for index, examples in enumerate(
            minibatches, (step - 1) * settings.passes * settings.minibatches
        ):
            mix = None
            if feed := self._job.pretraining:
                mix = Mix(feed.batch(index, group.rank, group.size), settings.pretrain_weight)
            updates.append(self._policy.step(examples, objective, lr_scale, mix))
            if self._critic and isinstance(settings, PPOSettings):
                critic = self._critic.step(examples, value_objective(settings.value_clip), lr_scale)
                updates[-1]["value_loss"] = critic["loss"]
        torch.cuda.empty_cache()  # The engine may need the room.
        return updates

    def weights(self, names: list[str], sends: bool) -> Any:
        """All shards take part."""
        bucket = {
            name: self._current.weights(name).to(self._job.plan.hardware.dtype) for name in names
        }
        if self._job.plan.hardware.cuda:
            torch.cuda.synchronize()
        return self._link.send(bucket) if sends else None

    def save(self, state: dict[str, Any], wait: bool) -> None:
        self._checkpoints.save(state, wait=wait)

    def finish_saving(self) -> None:
        self._checkpoints.wait()
