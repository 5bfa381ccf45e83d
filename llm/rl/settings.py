"""PPO's settings, and the job that they resolve to."""

from dataclasses import dataclass
from typing import Literal

from llm.errors import require
from llm.model.stored import Model
from llm.rl.rewards import Reward
from llm.storage import Location
from llm.train.optimizer import Rates
from llm.train.plan import Plan
from llm.train.settings import Training


@dataclass(frozen=True, kw_only=True)
class PPOSettings(Training):
    data: list[str]
    """Files of prompts, or of conversations or preferences, whose answers are left out."""
    model: str
    """The policy to start from, and to stay near."""
    reward: str
    """A reward model, or a Python function as FILE.py:NAME."""
    chat_template: str | None = None
    """A Jinja file, or "default" for ours, in place of the model's."""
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
    gamma: float = 1.0
    """The discount."""
    lam: float = 0.95
    """GAE's lambda."""
    policy_clip: float = 0.2
    value_clip: float = 0.2
    critic_lr: float | None = None
    """Default: three times --lr."""
    unfinished_penalty: float | None = None
    """Taken off the score of a response that is cut off. Default: 1 for a chat model, else 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("max_tokens", "temperature", "minibatches", "passes", "critic_lr")
        self.require_positive("policy_clip", "value_clip")
        require(self.kl_weight >= 0, "--kl-weight cannot be negative")
        require(
            0 <= self.gamma <= 1 and 0 <= self.lam <= 1, "--gamma and --lam must be from 0 to 1"
        )


@dataclass(frozen=True)
class PPOJob:
    settings: PPOSettings  # With every default settled.
    out: Location
    policy: Model
    critic: Model
    reward: Reward
    plan: Plan
    policy_rates: Rates
    critic_rates: Rates
    longest: int  # A prompt with its response.
