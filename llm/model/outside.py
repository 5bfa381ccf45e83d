"""Classifiers and encoders of any layout, which `transformers` runs."""

import importlib.util
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llm.errors import require
from llm.hub import hub_source, locate
from llm.model.device import local_device
from llm.storage import Location, fingerprint

FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors", "1_Pooling/config.json"]
BATCH_TOKENS = 2048
Encoded = dict[str, list[int]]


@dataclass(frozen=True)
class OutsideModel:
    """It is checked in the driver, and loaded where it runs."""

    name: str
    revision: str | None
    found_at: Location
    files: dict[Location, int]

    @staticmethod
    def open(name: str, flag: str, revision: str | None = None) -> OutsideModel:
        require(
            importlib.util.find_spec("transformers"),
            f"{flag} {name} needs the classifiers extra: pip install 'transformers>=5,<6'",
        )
        folder = locate(name, FILES, revision)
        require(folder.is_local, f"{flag} {name}: transformers reads only folders and hub names")
        require((folder / "config.json").is_file(), f"{flag} {name} has no config.json")
        source, revision = hub_source(folder) or (folder.uri, None)
        return OutsideModel(source, revision, folder, folder.files())

    @property
    def folder(self) -> Location:
        """Another node fetches a hub's model for itself."""
        here = all(file.is_file() for file in self.files)
        return self.found_at if here else locate(self.name, FILES, self.revision)

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.files)

    @property
    def files_to_share(self) -> list[Location]:
        return [] if self.revision else list(self.files)

    def labels(self) -> dict[str, int]:
        config = (self.folder / "config.json").read_json()
        usual = {str(index): f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
        return {text: int(index) for index, text in config.get("id2label", usual).items()}


class Loaded:
    def __init__(self, source: OutsideModel, dtype: torch.dtype, classifies: bool) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        kind: Any = transformers.AutoModel
        kind = transformers.AutoModelForSequenceClassification if classifies else kind
        self.folder = source.folder
        self.model = kind.from_pretrained(self.folder.uri, dtype=dtype).to(local_device())
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            self.folder.uri, split_special_tokens=True, padding_side="right"
        )
        most = self.tokenizer.model_max_length
        self.limit: int = min(most, getattr(self.model.config, "max_position_embeddings", most))
        pads = self.tokenizer.pad_token_id, getattr(self.model.config, "pad_token_id", None)
        self._pads, self._encoding = None not in pads, threading.Lock()

    @property
    def has_rival_labels(self) -> bool:
        """Whether their probabilities add up to 1."""
        config = self.model.config
        return config.num_labels > 1 and config.problem_type != "multi_label_classification"

    def encode(self, texts: list[str], **options: Any) -> list[Encoded]:
        with self._encoding:  # A call changes the tokenizer's own settings.
            columns = self.tokenizer(texts, verbose=False, **options)
        names = self.tokenizer.model_input_names
        rows = zip(*(columns[name] for name in names), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def logits(self, inputs: list[Encoded]) -> Tensor:
        """fp32 [inputs, labels]"""
        found = torch.empty(len(inputs), self.model.config.num_labels)
        for rows, outputs, _ in self.passes(inputs):
            found[rows] = outputs.logits.float().cpu()
        return found

    def log_odds(self, inputs: list[Encoded], labels: list[int]) -> Tensor:
        """Of each of some labels: [inputs, labels]."""
        logits = self.logits(inputs)
        if not self.has_rival_labels:
            return logits[:, labels]
        rivals = [logits.index_fill(1, torch.tensor(label), -torch.inf) for label in labels]
        return logits[:, labels] - torch.stack(rivals, 1).logsumexp(2)

    def passes(self, inputs: list[Encoded]) -> Iterator[tuple[list[int], Any, Tensor]]:
        """Batches of like lengths: their places in `inputs`, their outputs, and their masks."""
        left = sorted(range(len(inputs)), key=lambda row: len(inputs[row]["input_ids"]))
        while left:
            longest = len(inputs[left[-1]]["input_ids"]) or 1
            count = min(max(BATCH_TOKENS // longest * self._pads, 1), len(left))
            rows = [left.pop() for _ in range(count)]
            batch = self.tokenizer.pad([inputs[i] for i in rows], self._pads, return_tensors="pt")
            with torch.no_grad():
                outputs = self.model(**batch.to(self.model.device))
            yield rows, outputs, batch["attention_mask"]
