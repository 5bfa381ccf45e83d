"""What judges the responses: a weighted sum of rewards, each named by the user."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from llm.data.examples import Prompt
from llm.data.layouts import Fields
from llm.errors import UserError, require
from llm.hub import MODEL_FILES, locate, split_suffix
from llm.model.hf_config import from_hf
from llm.model.stored import Model
from llm.rl.episode import Episode, Judge
from llm.rl.reward_code import BUILT_IN, CodeReward, FunctionReward, ServiceReward, wanted_number
from llm.rl.reward_models import ClassifierReward, ModelReward
from llm.storage import Location
from llm.user_code import UserFunction

Scores = NDArray[np.float64]  # [episodes, parts]


class Reward(Protocol):
    """It is checked in the driver, and loaded in an actor."""

    @property
    def fingerprint(self) -> str: ...
    @property
    def files_to_share(self) -> list[Location]: ...
    def load(self, dtype: torch.dtype, budget: int, stays: bool = False) -> Judge: ...


@dataclass(frozen=True)
class Panel:
    parts: dict[str, Reward]  # By the label under which each is logged.
    weights: list[float]  # A part past their end judges only held-out responses.

    @staticmethod
    def open(names: list[str], weights: list[float], policy: Model, today: datetime) -> Panel:
        parts: dict[str, Reward] = {}
        for index, name in enumerate(names):
            label = re.sub(r"\W+", "_", re.split("[:/]", name.rstrip("/"))[-1])
            parts[f"{label}_{index}" if label in parts else label] = open_reward(
                name, policy, today
            )
        return Panel(parts, weights)

    @property
    def has_models(self) -> bool:
        return not all(isinstance(part, CodeReward) for part in self.parts.values())

    def checking(self, encode: Callable[[Fields], Prompt]) -> Callable[[Fields], Prompt]:
        """Refuse a record as it is read, and not hours later, when it is drawn."""

        def checked(fields: Fields) -> Prompt:
            wanted_number(fields.get("answer"))
            return encode(fields)

        return checked if CodeReward("final-number") in self.parts.values() else encode

    def fingerprints(self) -> dict[str, str]:
        prints, count = [part.fingerprint for part in self.parts.values()], len(self.weights)
        return {"reward": " ".join(prints[:count]), "eval_reward": " ".join(prints[count:])}

    def load(
        self, dtype: torch.dtype, budget: int, stays: bool = False
    ) -> Callable[[list[Episode], bool], Scores]:
        """Unless a model `stays` on the device, it makes room for a learner between uses."""
        judges = [(label, part.load(dtype, budget, stays)) for label, part in self.parts.items()]

        def score(episodes: list[Episode], held_out: bool) -> Scores:
            columns = []
            for label, judge in judges[: None if held_out else len(self.weights)]:
                columns.append(judge(episodes) if episodes else [])
                finite = np.isfinite(columns[-1]).all()
                require(finite, f"the reward {label} gave a score that is NaN or infinite")
            return np.array(columns, np.float64).T

        return score

    def total(self, scores: Scores) -> NDArray[np.float64]:
        return scores[:, : len(self.weights)] @ self.weights

    def figures(self, scores: Scores) -> dict[str, float]:
        means = zip(self.parts, scores.mean(0).tolist(), strict=False)
        each = {f"reward_{label}": mean for label, mean in means if len(self.parts) > 1}
        return {"reward": float(self.total(scores).mean())} | each


def open_reward(name: str, policy: Model, today: datetime) -> Reward:
    if name in BUILT_IN:
        return CodeReward(name)
    if name.startswith(("http://", "https://")):
        return ServiceReward(name)
    path, suffix = split_suffix(name)
    if path.endswith(".py"):
        return FunctionReward(name, UserFunction.open(name, "--reward"))
    config = locate(path, MODEL_FILES) / "config.json"
    kinds = config.read_json().get("architectures") or [] if config.is_file() else []
    require(
        any(kind.endswith("SequenceClassification") for kind in kinds),
        f"--reward {name} is no reward model: train one with `raygpt reward`",
    )
    try:
        from_hf(config.read_json())
        is_ours = (config.parent / "tokenizer.json").is_file()
    except UserError:  # Another layout, or several labels.
        is_ours = False
    if is_ours:
        return ModelReward(Model.open(path), policy, today)
    return ClassifierReward.open(path, suffix, today)
