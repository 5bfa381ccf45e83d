"""`raygpt prepare`: clean, deduplicate and tokenize a corpus into shards, on Ray Data."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from llm import cluster
from llm.console import progress, say
from llm.data.cleaning import Preset, Rules, mask
from llm.data.duplicates import count_partitions, find_later_copies, keys_of, write_keys
from llm.data.paths import find_files
from llm.data.pieces import Piece, cut_into_pieces
from llm.data.pipeline import map_in_order
from llm.data.readers import Document, TextSettings, read_documents
from llm.data.shards import Shard, write_manifest, write_shard
from llm.data.split import hold_out
from llm.data.tally import Tally, excerpt
from llm.errors import require
from llm.runs import Result, Run
from llm.storage import Location, fingerprint
from llm.tokenizer import Tokenizer

SHARD_CHARS = 32 << 20
VALIDATION_BYTES = 20e6


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(TextSettings):
    tokenizer: str
    """A tokenizer's folder, or any model."""
    out: str
    """The folder to write. Running the command again resumes it."""
    clean: Preset = "basic"
    """basic suits any script, and code. english adds Gopher's and C4's rules for prose."""
    block: list[str] | None = None
    """Files with a word or phrase on each line. A document that holds one is dropped."""
    exclude: list[str] | None = None
    """Evaluation sets. A document that shares 13 words in a row with one is dropped."""
    validation: float | None = None
    """The share of the text to hold out. Default: 2%, and at most about 20 MB."""

    @property
    def has_rules(self) -> bool:
        return bool(self.clean != "none" or self.block or self.exclude)


def prepare(settings: PrepareSettings) -> Result:
    """Turn text into Arrow shards, with a validation split and a report of what was dropped."""
    files, block, exclude = (
        find_files(p or []) for p in (settings.data, settings.block, settings.exclude)
    )
    tokenizer, share = Tokenizer.open(settings.tokenizer), settings.validation
    if share is None:
        share = min(0.02, VALIDATION_BYTES / (sum(files.values()) or 1))
    require(0 <= share < 1, "--validation must be at least 0, and below 1")
    reading, named = settings.reading(), {"data": files, "block": block, "exclude": exclude}
    inputs = {name: fingerprint(found) for name, found in named.items()}
    run = Run.open("prepare", settings, inputs | {"tokenizer": tokenizer.fingerprint}, shared=files)
    if run.result:
        return run.result
    rules = Rules.open(settings.clean, block, exclude)

    cluster.connect()
    digest = hashlib.sha256(f"{settings} {inputs} {[*files]} {tokenizer.fingerprint}".encode())
    work = run.out / ".work" / digest.hexdigest()[:16]
    job = _Job(settings, cut_into_pieces(files, reading), rules, tokenizer, share, run.out, work)
    if settings.has_rules:
        kept = list(job.run("clean", job.judge, len(job.pieces)))
        first = next((piece for piece, count in enumerate(kept) if count), 0)
        job = replace(job, first=first)
    if settings.clean != "none":
        job = replace(job, partitions=count_partitions(sum(kept)))
        list(job.run("deduplicate", job.find_copies, job.partitions))
    shards, tally = list[Shard](), Tally()
    for outcome in job.run("tokenize", job.tokenize, len(job.pieces)):
        shards += [Shard(**shard) for shard in outcome["shards"]]
        tally.add(outcome)

    enough = any(shard.split == "train" for shard in shards)
    require(enough, f"--data holds too little text; dropped: {dict(tally.dropped) or 'nothing'}")
    totals = write_manifest(run.out, shards, tokenizer, dict(tally.dropped))
    report = tally.report(totals["documents"], totals["tokens"], sum(s.text_bytes for s in shards))
    (run.out / "report.json").write_json(report)
    held = sum(shard.tokens for shard in shards if shard.split == "validation")
    say("prepare: {documents:,} documents, {tokens:,} tokens, {:,} held out".format(held, **totals))
    result = run.finish(totals | {"validation_tokens": held})
    (run.out / ".work").delete()
    return result


@dataclass(frozen=True)
class _Job:
    """Three passes. The first and last read the text; what lies between them is small."""

    settings: PrepareSettings
    pieces: list[Piece]
    rules: Rules
    tokenizer: Tokenizer
    validation: float
    out: Location
    work: Location
    first: int = 0  # The piece that makes sure of a validation split.
    partitions: int = 0

    def run(self, stage: str, task: Callable[[int], Any], count: int) -> Iterator[Any]:
        """Each task's outcome. One that an earlier run stored is not worked out again."""

        def once(index: int) -> Any:
            if not (stored := self.work / f"{stage}-{index}.json").is_file():
                stored.write_json(task(index))
            return stored.read_json()

        with progress(stage, count) as update:
            for done, outcome in enumerate(map_in_order(once, count), 1):
                update(done, "")
                yield outcome

    def judge(self, piece: int) -> int:
        """Store why documents are dropped, and the others' keys. Returns how many are kept."""
        reasons, keys = {}, {}
        batches = ([d.text for d in batch] for batch in _in_batches(self._read(piece, Tally())))
        for number, (reason, words) in enumerate(v for b in batches for v in self.rules.judge(b)):
            if reason:
                reasons[number] = reason
            else:
                keys[number] = keys_of(words)
        (self.work / f"reasons-{piece}.json").write_json(reasons)
        write_keys(self.work / f"keys-{piece}", keys)
        return len(keys)

    def find_copies(self, partition: int) -> None:
        files = [self.work / f"keys-{piece}" for piece in range(len(self.pieces))]
        ids = find_later_copies(files, partition, self.partitions)
        bounds = ids.searchsorted(np.arange(len(files) + 1) << 32) + len(files) + 1
        (self.work / f"copies-{partition}").write(np.append(bounds, ids).tobytes())

    def tokenize(self, piece: int) -> dict[str, Any]:
        shards, tally, reasons, numbers = [], Tally(), self._reasons(piece), itertools.count()
        owed = piece == self.first and self.validation > 0
        found = self._read(piece, tally)
        found = found if self.settings.clean == "none" else _masked(found, tally)
        for part, batch in enumerate(_in_batches(found)):
            kept = []
            for document in batch:
                if reason := reasons.get(next(numbers)):
                    tally.drop(reason, excerpt(document.origin, document.text))
                else:
                    kept.append(document)
            splits = hold_out(kept, self.validation, at_least_one=owed) if kept else {}
            owed &= not kept
            for split, documents in splits.items():
                if documents:
                    name = f"{piece:05}-{part:03}"
                    shard, lengths = write_shard(self.out, split, name, documents, self.tokenizer)
                    shards.append(asdict(shard))
                    tally.keep(lengths)
        return vars(tally) | {"shards": shards}

    def _reasons(self, piece: int) -> dict[int, str]:
        stored = (
            (self.work / f"reasons-{piece}.json").read_json() if self.settings.has_rules else {}
        )
        reasons = {int(number): reason for number, reason in stored.items()}
        for file in (self.work / f"copies-{partition}" for partition in range(self.partitions)):
            bounds = np.frombuffer(file.read_range(8 * piece, 8 * piece + 16), np.int64)
            ids = np.frombuffer(file.read_range(*(8 * bounds).tolist()), np.int64)
            reasons |= dict.fromkeys((ids & 0xFFFFFFFF).tolist(), "duplicate")
        return reasons

    def _read(self, piece: int, tally: Tally) -> Iterator[Document]:
        reading = self.settings.reading()
        for file, span in self.pieces[piece]:
            for document in read_documents(file, self.settings.text_column, reading, span):
                if document.text:
                    yield document
                else:
                    tally.drop("empty", document.origin)
        for complaint in reading.skipped or []:
            tally.drop("broken", complaint)


def _masked(documents: Iterator[Document], tally: Tally) -> Iterator[Document]:
    end = 0
    for document in documents:
        text, counts = mask(document.text)
        offset = document.offset and end  # It counts the characters that are kept.
        end = offset + len(text)
        tally.masked.update(counts)
        yield document._replace(text=text, offset=offset)


def _in_batches(documents: Iterator[Document]) -> Iterator[list[Document]]:
    """A shard's worth at a time."""
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        if (size := size + len(document.text)) >= SHARD_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
