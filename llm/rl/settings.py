"""The settings of PPO and GRPO, and the job that they resolve to."""

import math
from dataclasses import dataclass
from typing import Literal

from llm.data.feeds import WindowFeed
from llm.errors import require
from llm.model.stored import Model
from llm.rl.rewards import Panel
from llm.storage import Location
from llm.train.finetune import FinetuneSettings
from llm.train.optimizer import Rates
from llm.train.plan import Plan
from llm.train.settings import FREE

PLACEMENT = ("rollout_workers", "reward_workers", "reward_actors")
RL_FREE = (*FREE, *PLACEMENT, "reward_timeout", "allow_reward_change")


@dataclass(frozen=True, kw_only=True)
class RLSettings(FinetuneSettings):
    data: list[str]
    """Files of prompts, or of conversations or preferences, whose answers are left out."""
    model: str
    """The policy to start from, and to stay near."""
    reward: list[str]
    """A reward model, a classifier as MODEL[:LABEL], FILE.py:NAME, a URL or final-number.
    Several are added up."""
    reward_weight: list[float] | None = None
    """One for each --reward. Default: 1 each."""
    eval_reward: str | None = None
    """A judge that is never trained on. It picks the best checkpoint, in place of --reward."""
    reward_timeout: float = 600
    """Seconds after which an iteration's rewards count as hung."""
    allow_reward_change: bool = False
    """Resume the run although its rewards have changed."""
    batch_size: int | None = 64
    """Episodes an iteration, over all workers. An iteration is a step."""
    schedule: Literal["wsd", "cosine", "constant"] = "constant"
    """After the warm-up, wsd holds the rate, and then lowers it linearly."""
    max_tokens: int = 128
    """The longest response."""
    temperature: float = 1.0
    minibatches: int = 4
    """Updates in one pass over an iteration's episodes."""
    passes: int = 2
    """Passes over an iteration's episodes."""
    kl_weight: float = 0.05
    """The penalty for each nat by which a response is likelier than under --model."""
    kl_target: float | None = None
    """Adapt the penalty, to hold a response's KL near so many nats."""
    policy_clip: float = 0.2
    """A token gains nothing from becoming more than this share less likely in an iteration."""
    policy_clip_high: float | None = None
    """The same for becoming more likely. Default: --policy-clip."""
    unfinished_penalty: float | None = None
    """Taken off the score of a response that is cut off. Default: 1 for PPO on a chat model."""
    pretrain_data: str | None = None
    """Shards. Each update also learns from as many windows of them as it has episodes."""
    pretrain_weight: float = 1.0
    """The weight of their mean loss, beside the policy's mean loss."""
    overlap: bool = False
    """Write the next iteration's responses while this one's are learned from."""
    rollout_workers: int = 0
    """Workers that only write responses. With none, the engines share the learners' devices."""
    reward_workers: int = 0
    """Workers that only judge. With none, the rewards share the learners' devices."""
    reward_actors: int | None = None
    """Processes that judge. Default: one a device if a reward is a model, and otherwise one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("max_tokens", "temperature", "minibatches", "passes", "kl_target")
        self.require_positive("policy_clip", "policy_clip_high", "pretrain_weight")
        self.require_positive("reward_timeout", "reward_actors")
        self.require_not_negative("kl_weight", "rollout_workers", "reward_workers")
        require(self.kl_weight or not self.kl_target, "--kl-target needs a --kl-weight to start at")
        weights = self.reward_weight or [1.0] * len(self.reward)
        require(self.reward, "give a --reward")
        require(len(weights) == len(self.reward), "give a --reward-weight for each --reward")
        require(all(map(math.isfinite, weights)), "--reward-weight must be finite")

    @property
    def samples(self) -> int:
        """Responses to each prompt."""
        return 1


@dataclass(frozen=True, kw_only=True)
class PPOSettings(RLSettings):
    gamma: float = 1.0
    """The discount."""
    lam: float = 0.95
    """GAE's lambda."""
    value_clip: float = 0.2
    critic_lr: float | None = None
    """Default: three times --lr."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("critic_lr", "value_clip")
        require(
            0 <= self.gamma <= 1 and 0 <= self.lam <= 1, "--gamma and --lam must be from 0 to 1"
        )


@dataclass(frozen=True, kw_only=True)
class GRPOSettings(RLSettings):
    group_size: int = 8
    """Responses to each prompt. Each is judged against the others."""
    kl_weight: float = 0.0
    """The weight of each token's KL to --model in the loss. At 0, no reference is loaded."""
    policy_clip_high: float | None = 0.28
    """A token gains nothing from becoming more than this share more likely in an iteration."""
    minibatches: int = 2
    """Updates in one pass over an iteration's episodes."""
    passes: int = 1
    """Passes over an iteration's episodes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.group_size >= 2, "--group-size must be at least 2")
        whole = self.step_examples % self.group_size == 0
        require(whole, f"--batch-size must be a multiple of --group-size {self.group_size}")

    @property
    def samples(self) -> int:
        return self.group_size


@dataclass(frozen=True)
class RLJob:
    settings: RLSettings  # With every default settled.
    out: Location
    policy: Model
    critic: Model | None
    rewards: Panel
    plan: Plan  # Of the learners.
    policy_rates: Rates
    critic_rates: Rates
    longest: int  # A prompt with its response.
    pretraining: WindowFeed | None

    @property
    def name(self) -> str:
        return "ppo" if self.critic else "grpo"

    @property
    def engines(self) -> int:
        return self.settings.rollout_workers or self.plan.sharding.workers

    @property
    def has_reference(self) -> bool:
        return bool(self.critic or self.settings.kl_weight)
