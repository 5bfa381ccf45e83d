"""What judges the responses: a reward model, or the user's Python function."""

import math
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from types import ModuleType
from typing import Any, Protocol

import torch

from llm.data.examples import Encoder
from llm.data.sequences import Sequence
from llm.errors import UserError, require
from llm.messages import Conversation
from llm.model.stored import Model
from llm.rl.episode import Episode
from llm.storage import Location, fingerprint
from llm.train.forward import Frozen

Judge = Callable[[list[Episode]], list[float]]


class Reward(Protocol):
    """It is checked in the driver, and loaded in an actor."""

    @property
    def fingerprint(self) -> str: ...
    @property
    def files_to_share(self) -> list[Location]: ...
    def load(self, dtype: torch.dtype, budget: int) -> Judge: ...


def open_reward(name: str, policy: Model, today: datetime) -> Reward:
    path, _, function = name.rpartition(":")
    if path.endswith(".py"):
        file = Location.of(path)
        require(file.is_file(), f"--reward {path}: no such file")
        reward = FunctionReward(file, function)
        reward.find()
        return reward
    require(not name.endswith(".py"), f"--reward {name}: name the function, as in {name}:NAME")
    model = Model.open(name)
    require(
        model.config.scores, f"--reward {name} is no reward model: train one with `raygpt reward`"
    )
    return ModelReward(model, policy, today)


@dataclass(frozen=True)
class ModelReward:
    model: Model
    policy: Model
    today: datetime

    @property
    def fingerprint(self) -> str:
        return self.model.fingerprint

    @property
    def files_to_share(self) -> list[Location]:
        return self.model.files_to_share

    @property
    def reads_policy_ids(self) -> bool:
        ours, theirs = self.model.tokenizer, self.policy.tokenizer
        same_ids = ours.fingerprint == theirs.fingerprint and ours.added == theirs.added
        return same_ids and ours.chat_template == theirs.chat_template

    def load(self, dtype: torch.dtype, budget: int) -> Judge:
        scorer = Frozen(self.model, dtype)
        context, same_ids = self.model.config.context, self.reads_policy_ids
        encoder = Encoder(self.model.tokenizer, context, self.today)

        def ids(episode: Episode) -> list[int]:
            if same_ids:  # It was trained to judge at the end of a turn, so each response gets one.
                body = episode.response[:-1] if episode.finish == "stop" else episode.response
                return [*episode.prompt.ids, *body, self.policy.stop_ids[0]]
            asked, answer = (
                episode.prompt.conversation,
                {"role": "assistant", "content": episode.text},
            )
            return encoder.whole(Conversation([*asked.messages, answer], asked.tools))

        def judge(episodes: list[Episode]) -> list[float]:
            examples = [(Sequence.scored(ids(episode)[-context:]),) for episode in episodes]
            return scorer.measure(examples, budget).tolist()

        return judge


@dataclass(frozen=True)
class FunctionReward:
    file: Location
    name: str

    @property
    def fingerprint(self) -> str:
        return f"{fingerprint(self.file.files())}:{self.name}"

    @property
    def files_to_share(self) -> list[Location]:
        return [self.file]

    def find(self) -> Callable[..., Any]:
        """Run the file as a module, which can import its neighbours."""
        module = sys.modules["user_reward"] = ModuleType("user_reward")
        module.__file__ = str(self.file)
        sys.path.append(os.path.dirname(module.__file__))
        try:
            exec(compile(self.file.read(), module.__file__, "exec"), vars(module))
        except Exception as error:
            raise self._blame(error) from None
        function = getattr(module, self.name, None)
        if not callable(function):
            raise UserError(f"{self.file} has no function {self.name!r}")
        return function

    def load(self, dtype: torch.dtype, budget: int) -> Judge:
        function = self.find()

        def judge(episodes: list[Episode]) -> list[float]:
            prompts = [episode.prompt for episode in episodes]
            names = {name for prompt in prompts for name in prompt.columns} - {
                "prompts",
                "responses",
            }
            columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
            columns["messages"] = [prompt.conversation.messages for prompt in prompts]
            columns["finish_reasons"] = [episode.finish for episode in episodes]
            texts = [prompt.text for prompt in prompts], [episode.text for episode in episodes]
            try:
                scores = [float(score) for score in function(*texts, **columns)]
            except Exception as error:
                raise self._blame(error) from None
            who = f"{self.file}:{self.name}"
            require(
                len(scores) == len(prompts),
                f"{who} gave {len(scores)} scores for {len(prompts)} responses",
            )
            require(all(map(math.isfinite, scores)), f"{who} gave a score that is NaN or infinite")
            return scores

        return judge

    def _blame(self, error: Exception) -> UserError:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self.file)]
        return UserError(
            f"{self.file}:{lines[-1] if lines else self.name}: {type(error).__name__}: {error}"
        )
