"""A classifier that reads all of a text, however long, and says whether to refuse it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from llm.errors import require
from llm.hub import split_suffix
from llm.model.outside import Encoded, Loaded, OutsideModel
from serve.worker import EngineWorker

WINDOW_TOKENS, WINDOWS_AT_ONCE, REMEMBERED = 512, 4, 10_000


@dataclass(frozen=True)
class GuardChoice:
    source: OutsideModel
    labels: dict[str, int]  # Those to refuse.
    threshold: float

    @staticmethod
    def open(given: str, threshold: float) -> GuardChoice:
        name, suffix = split_suffix(given)
        source = OutsideModel.open(name, "--guard")
        known = source.labels()
        require(
            set(suffix.split(",")) <= known.keys(),
            f"--guard {name}: name the labels to refuse, as {name}:LABEL,LABEL, from {list(known)}",
        )
        return GuardChoice(source, {label: known[label] for label in suffix.split(",")}, threshold)


class Verdict(NamedTuple):
    flagged: bool
    scores: dict[str, float]  # Each label's probability.


class Guard:
    def __init__(self, choice: GuardChoice, dtype: torch.dtype, worker: EngineWorker) -> None:
        self.choice, self._worker = choice, worker
        self._loaded = worker.call(lambda: Loaded(choice.source, dtype, classifies=True))
        self._passed: set[int] = set()  # Each turn brings the earlier ones with it.

    def refuses(self, text: str) -> bool:
        if not text.strip() or hash(text) in self._passed:
            return False
        if self.judge(text).flagged:
            return True
        if len(self._passed) >= REMEMBERED:
            self._passed.clear()
        self._passed.add(hash(text))
        return False

    def judge(self, text: str) -> Verdict:
        """By its worst window. The engine runs between the windows."""
        size, labels = min(self._loaded.limit, WINDOW_TOKENS), self.choice.labels
        windows = self._loaded.encode(
            [text],
            truncation=True,
            max_length=size,
            stride=size // 4,
            return_overflowing_tokens=True,
        )

        def log_odds(some: list[Encoded]) -> torch.Tensor:
            return self._worker.call(lambda: self._loaded.log_odds(some, list(labels.values())))

        starts = range(0, len(windows), WINDOWS_AT_ONCE)
        odds = torch.cat([log_odds(windows[start : start + WINDOWS_AT_ONCE]) for start in starts])
        chances = odds.sigmoid()  # [windows, labels]
        worst = (chances.sum(1) if self._loaded.has_rival_labels else chances).max()
        scores = dict(zip(labels, chances.amax(0).tolist(), strict=True))
        return Verdict(not worst < self.choice.threshold, scores)
