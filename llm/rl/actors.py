"""PPO's three roles. Each is a plain class, of which Ray makes actors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llm import cluster
from llm.data.examples import Prompt
from llm.data.sequences import Example
from llm.engine.engine import Engine, EngineSettings
from llm.engine.request import Request, Sampling
from llm.engine.text import Transcript
from llm.model.device import tune_host
from llm.model.head import Softmax
from llm.rl.episode import Episode
from llm.rl.losses import policy_objective, value_objective
from llm.rl.settings import PPOJob
from llm.train.checkpoint import Checkpoints
from llm.train.forward import Frozen
from llm.train.group import Group
from llm.train.learner import Learner, Metrics


@dataclass(frozen=True)
class Review:
    """For each token of some responses, end to end."""

    log_probs: NDArray[np.float32]
    reference: NDArray[np.float32]  # Log-probabilities under the starting policy.
    values: NDArray[np.float32]


class RolloutActor:
    def start(self, job: PPOJob) -> None:
        hardware, self._settings = job.plan.hardware, job.settings
        tune_host(hardware.threads)
        batch = -(-job.settings.step_examples // job.plan.sharding.workers)
        settings = EngineSettings(
            precision=job.settings.precision,
            max_batch=batch,
            cache_tokens=batch * (job.longest + 16),
        )
        self._engine = Engine(job.policy, settings)

    def load(self, weights: dict[str, Tensor]) -> None:
        self._engine.load_weights(weights.items())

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
        self._engine.pool.forget()  # A resumed run would not have these prefixes.
        episodes = []
        for (prompt, _), request in zip(seeded, requests, strict=True):
            transcript = Transcript(model.tokenizer, request)
            text = "".join(map(transcript.push, request.response)) + transcript.flush()
            log_probs = [choice.logprob for choice in request.chosen]
            episodes.append(Episode(prompt, request.response, log_probs, text, str(request.finish)))
        return episodes


class RewardActor:
    def start(self, job: PPOJob) -> None:
        tune_host(job.plan.hardware.threads)
        self._judge = job.reward.load(job.plan.hardware.dtype, job.plan.micro_batch_tokens)

    def score(self, episodes: list[Episode]) -> list[float]:
        return self._judge(episodes) if episodes else []


class LearnerActor:
    """One shard of the policy and of the critic, and a frozen copy of the starting policy."""

    def address(self) -> str:
        return cluster.rendezvous()

    def start(
        self, job: PPOJob, rank: int, address: str
    ) -> tuple[dict[str, Any] | None, list[str]]:
        """Returns the state of the checkpoint that was resumed, if any, and warnings."""
        settings, plan, self._job = job.settings, job.plan, job
        group = Group.join(address, rank, plan.sharding.workers, plan.hardware)
        softmax = Softmax(settings.temperature, job.policy.tokenizer.size)
        self._policy = Learner(job.policy, plan, job.policy_rates, settings.clip, group, softmax)
        self._critic = Learner(job.critic, plan, job.critic_rates, settings.clip, group)
        self._reference = Frozen(job.policy, plan.hardware.dtype, softmax)
        learners = {"model": self._policy, "critic": self._critic}
        self._checkpoints = Checkpoints(job.out, learners, settings.keep_checkpoints)
        warnings: list[str] = []
        return self._checkpoints.restore(warnings.append), warnings

    def review(self, examples: list[Example]) -> Review:
        self._checkpoints.raise_if_failed()
        reference = self._reference.measure(examples, self._job.plan.micro_batch_tokens)
        return Review(self._policy.read(examples), reference, self._critic.read(examples))

    def learn(self, minibatches: list[list[Example]], lr_scale: float) -> list[Metrics]:
        settings, steps = self._job.settings, []
        for examples in minibatches:
            policy = self._policy.step(examples, policy_objective(settings.policy_clip), lr_scale)
            critic = self._critic.step(examples, value_objective(settings.value_clip), lr_scale)
            steps.append(policy | {"value_loss": critic["loss"]})
        return steps

    def weights(self, names: list[str]) -> dict[str, Tensor]:
        """All shards take part, and the first one answers."""
        gathered = {name: self._policy.zero.gather(name) for name in names}
        return gathered if self._policy.group.rank == 0 else {}

    def save(self, state: dict[str, Any], wait: bool) -> None:
        self._checkpoints.save(state)
        if wait:
            self._checkpoints.wait()
