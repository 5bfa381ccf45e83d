"""`raygpt prepare` against datatrove, against bare `tokenizers`, and on large inputs."""

import json
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import tokenizers

from benchmarks.corpus import documents, write_corpus
from benchmarks.harness import ROUNDS, Measured, measure, peer, race, raygpt, read_lines
from llm.cluster import cores
from llm.hub import TOKENIZER_FILES, locate
from llm.storage import Location

TOKENIZER, MEGABYTES = "openai-community/gpt2", 200


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    cases = {words: partial(_against_peer, words) for words in ("spaces", "spacy")}
    cases |= {"bare": partial(_rules_off), "growth": partial(_growth), "file": partial(_one_file)}
    results = {name: cases[name](data, scratch) for name in only or cases}
    return results | {"ratio": results.get("spaces", {}).get("ratio")}


def _corpus(data: Path, scratch: Path, megabytes: int = MEGABYTES) -> Path:
    folder = scratch / f"corpus-{megabytes}"
    return folder if folder.exists() else write_corpus(data, folder, megabytes)


def _ours(text: Path, scratch: Path, clean: str, memory: bool = False) -> Measured:
    Location.of(out := scratch / "shards").delete()
    return measure(
        raygpt("prepare", data=text, tokenizer=TOKENIZER, clean=clean, out=out), memory=memory
    )


def _against_peer(words: str, data: Path, scratch: Path) -> dict[str, Any]:
    """Its words come from spaCy by default. Split at spaces, they are ours, and it is faster."""
    corpus, out = _corpus(data, scratch), scratch / words
    job = {"data": str(corpus), "out": str(out), "words": words, "tasks": cores()}
    job |= {"tokenizer": _tokenizer_file(), "workers": cores()}

    def theirs() -> Measured:
        Location.of(out).delete()
        return measure(peer("clean.py", job, "datatrove"))

    _, last, times = race(lambda: _ours(corpus, scratch, "english"), theirs)
    columns = [pa.ipc.open_file(file).read_all() for file in (scratch / "shards").glob("*.arrow")]
    rows = pa.concat_tables(columns).select(["source", "line"]).to_pylist()
    kept = {f"{Path(row['source']).name}:{row['line']}" for row in rows}
    ids = {id for file in (out / "ids").iterdir() for id in file.read_text().split()}
    texts = {record["id"]: record["text"] for f in corpus.iterdir() for record in read_lines(f)}
    # Which of two equal copies stays is no disagreement.
    differing = {texts[id] for id in kept} ^ {texts[id] for id in ids}
    return (
        times
        | last.result
        | {
            "documents": len(texts),
            "kept": [len(kept), len(ids)],
            "same_verdict": 1 - len(kept ^ ids) / len(texts),
            "same_verdict_by_text": 1 - len(differing) / len(texts),
        }
    )


def _rules_off(data: Path, scratch: Path) -> dict[str, Any]:
    """The bare rate is that of texts in memory, with nothing read or written."""
    corpus, tokenizer = _corpus(data, scratch), tokenizers.Tokenizer.from_file(_tokenizer_file())
    texts = [json.loads(line)["text"] for file in corpus.iterdir() for line in file.open()]
    ours, bare = [], []
    for _ in range(ROUNDS):
        ours.append(_ours(corpus, scratch, "none").seconds)
        began = time.perf_counter()
        for start in range(0, len(texts), 1000):
            tokenizer.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
        bare.append(time.perf_counter() - began)
    ratio = statistics.median(bare) / statistics.median(ours)
    return {"seconds": sorted(ours), "bare_seconds": sorted(bare), "ratio": ratio}


def _growth(data: Path, scratch: Path) -> dict[str, Any]:
    sizes = (MEGABYTES // 2, MEGABYTES * 5)
    return {
        f"{n} MB": _costs(_ours(_corpus(data, scratch, n), scratch, "english", True)) for n in sizes
    }


def _one_file(data: Path, scratch: Path) -> dict[str, float]:
    texts, size = documents(data), 0
    with (text := scratch / "one.txt").open("w") as file:
        while size < 1e9:
            size += file.write(next(texts) + "\n\n")
    return _costs(_ours(text, scratch, "basic", memory=True))


def _costs(measured: Measured) -> dict[str, float]:
    return {name: value for name, value in vars(measured).items() if name != "result"}


def _tokenizer_file() -> str:
    return (locate(TOKENIZER, TOKENIZER_FILES) / "tokenizer.json").uri
