"""`raygpt index`: make documents searchable."""

import posixpath
from dataclasses import dataclass

import numpy as np

from llm.console import progress, say
from llm.data.paths import find_files
from llm.data.readers import TextSettings, file_format
from llm.errors import require
from llm.model.device import choose_dtype, local_device
from llm.model.outside import OutsideModel
from llm.retrieval.embedding import Embedder, Vectors, pools_by_mean
from llm.retrieval.index import write_index
from llm.retrieval.passages import Passage, read_passages
from llm.runs import Result, Run
from llm.storage import Location, fingerprint
from llm.workers import Workers, map_on_workers, request_workers

MOST_PASSAGES, EMBEDDED_AT_ONCE = 500_000, 512  # Every replica holds the index in memory.
MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".ico", ".mp3", ".mp4", ".woff2")


@dataclass(frozen=True, kw_only=True)
class IndexSettings(TextSettings):
    out: str = "runs/index"
    """The folder to write."""
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A folder or a hub name, or "none" to search by keywords alone."""
    passage_bytes: int = 1000
    """The longest passage."""
    workers: int | None = None
    """Default: one a GPU, or else one."""


def index(settings: IndexSettings) -> Result:
    """Cut documents into passages, and index those by their words and by their meaning."""
    require(100 <= settings.passage_bytes <= 2000, "--passage-bytes must be from 100 to 2000")
    out = Location.of(settings.out)
    files = {f: n for f, n in find_files(settings.data).items() if not f.uri.startswith(f"{out}/")}
    if media := [file for file in files if file_format(file) in MEDIA]:
        say(f"left out {len(media):,} pictures, sounds or the like, first {media[0]}")
        files = {file: size for file, size in files.items() if file_format(file) not in MEDIA}
    passages, skipped = _read(settings, list(files))
    encoder = None
    if settings.encoder != "none":
        pools_by_mean(encoder := OutsideModel.open(settings.encoder, "--encoder"))
    inputs = {"data": fingerprint(files), "encoder": encoder.fingerprint if encoder else "none"}
    run = Run.open(
        "index", settings, inputs, ("workers",), encoder.files_to_share if encoder else ()
    )
    if run.result:
        return run.result
    vectors = _embed(passages, encoder, request_workers(settings.workers)) if encoder else None
    write_index(out, passages, vectors, encoder)
    say(f"index: {len(passages):,} passages from {len(files):,} files, in {settings.out}")
    return run.finish({"files": len(files), "passages": len(passages), "skipped": skipped})


def _read(settings: IndexSettings, files: list[Location]) -> tuple[list[Passage], int]:
    """Each passage once, and how many records were broken. Clients see no path above the files."""
    reading, found = settings.reading(), dict[str, Passage]()
    root = posixpath.dirname(posixpath.commonprefix([file.uri for file in files]))
    for file in files:
        source = file.uri.removeprefix(root).lstrip("/")
        for each in read_passages(
            file, source, settings.text_column, reading, settings.passage_bytes
        ):
            found.setdefault(each.text, each)
            require(
                len(found) <= MOST_PASSAGES, f"an index holds {MOST_PASSAGES:,} passages at most"
            )
    require(found, "the documents hold no text")
    reading.report()
    return list(found.values()), len(reading.skipped or [])


def _embed(passages: list[Passage], encoder: OutsideModel, workers: Workers) -> Vectors:
    def work(worker: int, count: int) -> list[Vectors]:
        mine = passages[len(passages) * worker // count : len(passages) * (worker + 1) // count]
        embedder, found = Embedder(encoder, choose_dtype("auto", local_device())), []
        with progress("index", len(mine)) as update:
            for start in range(0, len(mine), EMBEDDED_AT_ONCE):
                batch = mine[start : start + EMBEDDED_AT_ONCE]
                found.append(embedder.embed([passage.text for passage in batch]))
                update(start + len(batch), "")
        return found

    return np.concatenate([part for share in map_on_workers(workers, work) for part in share])
