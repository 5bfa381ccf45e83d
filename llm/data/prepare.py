"""`raygpt prepare`: tokenize a corpus into shards, on Ray Data."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from llm import cluster
from llm.console import progress, say
from llm.data.pipeline import map_in_order
from llm.data.readers import find_files, read_documents
from llm.data.shards import Shard, write_manifest, write_shard
from llm.data.split import hold_out
from llm.errors import require
from llm.runs import Result, Run
from llm.storage import Location, fingerprint
from llm.tokenizer import Tokenizer

SHARD_CHARS = 32 << 20
VALIDATION_BYTES = 20e6


@dataclass(frozen=True, kw_only=True)
class PrepareSettings:
    data: list[str]
    """Text files, files of records, or folders of either."""
    tokenizer: str
    """A tokenizer's folder, or any model."""
    out: str
    """The folder to write."""
    text_column: str = "text"
    """The field of a record that holds its text."""
    validation: float | None = None
    """The share of the text to hold out. Default: 2%, and at most about 20 MB."""


def prepare(settings: PrepareSettings) -> Result:
    """Tokenize text into Arrow shards, with a validation split."""
    files, tokenizer = find_files(settings.data), Tokenizer.open(settings.tokenizer)
    share = settings.validation
    if share is None:
        share = min(0.02, VALIDATION_BYTES / (sum(files.values()) or 1))
    require(0 <= share < 1, "--validation must be at least 0, and below 1")
    inputs = {"data": fingerprint(files), "tokenizer": tokenizer.fingerprint}
    run = Run.open("prepare", settings, inputs, shared=files)
    if run.result:
        return run.result

    cluster.connect()
    groups = _groups(files)
    task = _Task(groups, settings.text_column, tokenizer, share, run.out)
    shards: list[Shard] = []
    dropped: Counter[str] = Counter()
    with progress("prepare", len(groups)) as update:
        for done, outcome in enumerate(map_in_order(task, len(groups)), 1):
            shards += [Shard(**shard) for shard in outcome["shards"]]
            dropped.update(outcome["dropped"])
            update(done, f"{sum(shard.tokens for shard in shards):,} tokens")
    require(any(shard.split == "train" for shard in shards), "--data holds too little text")

    totals = write_manifest(run.out, shards, tokenizer, dict(dropped))
    held = sum(shard.tokens for shard in shards if shard.split == "validation")
    say("prepare: {documents:,} documents, {tokens:,} tokens, {:,} held out".format(held, **totals))
    return run.finish(totals | {"validation_tokens": held})


def _groups(files: dict[Location, int]) -> list[list[Location]]:
    """Small files share a task, and so a shard."""
    groups: list[list[Location]] = []
    room = 0
    for file, size in files.items():
        if size > room or not groups:
            groups.append([])
            room = SHARD_CHARS
        groups[-1].append(file)
        room -= size
    return groups


@dataclass(frozen=True)
class _Task:
    groups: list[list[Location]]
    text_column: str
    tokenizer: Tokenizer
    validation: float
    out: Location

    def __call__(self, group: int) -> dict[str, Any]:
        shards, dropped = [], Counter[str]()
        for part, texts in enumerate(self._parts(group, dropped)):
            first = group == part == 0 and self.validation > 0
            for split, kept in hold_out(texts, self.validation, at_least_one=first).items():
                if kept:
                    name = f"{group:05}-{part:03}"
                    shards.append(asdict(write_shard(self.out, split, name, kept, self.tokenizer)))
        return {"shards": shards, "dropped": dropped}

    def _parts(self, group: int, dropped: Counter[str]) -> Iterator[list[str]]:
        texts: list[str] = []
        size = 0
        for file in self.groups[group]:
            for text in read_documents(file, self.text_column):
                if not text.strip():
                    dropped["empty"] += 1
                    continue
                texts.append(text)
                size += len(text)
                if size >= SHARD_CHARS:
                    yield texts
                    texts, size = [], 0
        if texts:
            yield texts
