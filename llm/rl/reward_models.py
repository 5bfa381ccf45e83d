"""Rewards that are models: ours, and any sequence classifier that transformers can run."""

import importlib.util
from dataclasses import dataclass
from datetime import datetime

import torch

from llm.data.examples import Encoder
from llm.data.sequences import Sequence
from llm.errors import require
from llm.hub import hub_source, locate
from llm.model.device import local_device
from llm.model.stored import Model
from llm.rl.episode import Episode, Judge
from llm.storage import Location, fingerprint
from llm.tokenizer import Tokenizer
from llm.train.forward import Frozen

CLASSIFIER_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
CLASSIFIER_BATCH = 16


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
            return encoder.whole(episode.conversation).ids

        def judge(episodes: list[Episode]) -> list[float]:
            examples = [(Sequence.scored(ids(episode)[-context:]),) for episode in episodes]
            return scorer.measure(examples, budget).tolist()

        return judge


@dataclass(frozen=True)
class ClassifierReward:
    """Its one output, or the log-odds of a label."""

    name: str
    label: int | None
    files: dict[Location, int]
    today: datetime

    @staticmethod
    def open(name: str, label: str, today: datetime) -> "ClassifierReward":
        require(
            importlib.util.find_spec("transformers"), f"--reward {name} needs the classifiers extra"
        )
        folder = locate(name, CLASSIFIER_FILES)
        require(folder.is_local, f"--reward {name}: transformers reads only folders and hub names")
        config = (folder / "config.json").read_json()
        usual = {str(index): f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
        labels = {text: int(index) for index, text in config.get("id2label", usual).items()}
        require(
            label in labels or (len(labels) == 1 and not label),
            f"--reward {name}: name the label to reward, as {name}:LABEL, from {list(labels)}",
        )
        source = name if hub_source(folder) else str(folder)
        return ClassifierReward(
            source, labels[label] if len(labels) > 1 else None, folder.files(), today
        )

    @property
    def fingerprint(self) -> str:
        return f"{fingerprint(self.files)}:{self.label}"

    @property
    def files_to_share(self) -> list[Location]:
        return [file for file in self.files if not hub_source(file)]

    def load(self, dtype: torch.dtype, budget: int) -> Judge:
        """A label is about the response alone. One output is about the prompt with it."""
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        folder, device = locate(self.name, CLASSIFIER_FILES), local_device()
        model = AutoModelForSequenceClassification.from_pretrained(folder.uri, dtype=dtype).to(
            device
        )
        tokenizer = AutoTokenizer.from_pretrained(folder.uri, split_special_tokens=True)
        context = getattr(model.config, "max_position_embeddings", tokenizer.model_max_length)
        limit = min(tokenizer.model_max_length, context)
        chat = tokenizer.chat_template and Encoder(Tokenizer.load(folder), limit, self.today)
        size = (
            1 if None in (tokenizer.pad_token_id, model.config.pad_token_id) else CLASSIFIER_BATCH
        )

        def encode(episode: Episode) -> dict[str, list[int]]:
            if chat:
                return {"input_ids": chat.whole(episode.conversation).ids[-limit:]}
            texts = (
                [episode.text] if self.label is not None else [episode.prompt.text, episode.text]
            )
            return dict(tokenizer(*texts, truncation=True, max_length=limit))

        @torch.inference_mode()
        def judge(episodes: list[Episode]) -> list[float]:
            encoded, scores = [encode(episode) for episode in episodes], []
            for start in range(0, len(encoded), size):
                batch = tokenizer.pad(encoded[start : start + size], size > 1, return_tensors="pt")
                logits = model(**batch.to(device)).logits.float()
                found = logits[:, self.label or 0].clone()
                if (
                    self.label is not None
                    and model.config.problem_type != "multi_label_classification"
                ):
                    logits[:, self.label] = -torch.inf
                    found -= logits.logsumexp(1)
                scores += found.tolist()
            return scores

        return judge
