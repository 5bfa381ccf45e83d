"""Rewards that are models: ours, and any sequence classifier that transformers can run."""

from dataclasses import dataclass
from datetime import datetime

import torch

from llm.data.examples import Encoder
from llm.data.sequences import Sequence
from llm.errors import require
from llm.model.outside import Encoded, Loaded, OutsideModel
from llm.model.stored import Model
from llm.rl.episode import Episode, Judge
from llm.storage import Location
from llm.tokenizer import Tokenizer
from llm.train.forward import Frozen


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

    def load(self, dtype: torch.dtype, budget: int, stays: bool = False) -> Judge:
        scorer = Frozen(self.model, dtype, stays=stays)
        context, same_ids = self.model.config.context, self.reads_policy_ids
        encoder = Encoder(self.model.tokenizer, context, self.today)

        def ids(episode: Episode) -> list[int]:
            if same_ids:  # It was trained to judge at the end of a turn, so each response gets one.
                body = episode.response[:-1] if episode.finish == "stop" else episode.response
                return [*episode.prompt.ids, *body, self.policy.stop_ids[0]]
            return encoder.whole(episode.conversation).ids

        def judge(episodes: list[Episode]) -> list[float]:
            examples = [(Sequence.scored(ids(episode)[-context:]),) for episode in episodes]
            return scorer.measure(examples, budget).tolist()

        return judge


@dataclass(frozen=True)
class ClassifierReward:
    """Its one output, or the log-odds of a label."""

    source: OutsideModel
    label: int | None
    today: datetime

    @staticmethod
    def open(name: str, label: str, today: datetime) -> ClassifierReward:
        source = OutsideModel.open(name, "--reward")
        labels = source.labels()
        require(
            label in labels or (len(labels) == 1 and not label),
            f"--reward {name}: name the label to reward, as {name}:LABEL, from {list(labels)}",
        )
        return ClassifierReward(source, labels[label] if len(labels) > 1 else None, today)

    @property
    def fingerprint(self) -> str:
        return f"{self.source.fingerprint}:{self.label}"

    @property
    def files_to_share(self) -> list[Location]:
        return self.source.files_to_share

    def load(self, dtype: torch.dtype, budget: int, stays: bool = False) -> Judge:
        """A label is about the response alone. One output is about the prompt with it."""
        loaded = Loaded(self.source, dtype, classifies=True)
        tokenizer, limit = loaded.tokenizer, loaded.limit
        chat = tokenizer.chat_template and Encoder(Tokenizer.load(loaded.folder), limit, self.today)

        def encode(episode: Episode) -> Encoded:
            if chat:
                return {"input_ids": chat.whole(episode.conversation).ids[-limit:]}
            texts = [episode.prompt.text, episode.text][self.label is not None :]
            return dict(tokenizer(*texts, truncation=True, max_length=limit))

        def judge(episodes: list[Episode]) -> list[float]:
            return loaded.log_odds(list(map(encode, episodes)), [self.label or 0])[:, 0].tolist()

        return judge
