"""Recall at 5 of real questions' known passages, and whether a miss is known for one."""

import functools
import json
import statistics
import time
from pathlib import Path
from typing import Any, get_args

from benchmarks.harness import measure, raygpt, write_records
from llm.model.device import choose_dtype, local_device
from llm.retrieval.embedding import Embedder
from llm.retrieval.index import Index, Method, StoredIndex
from serve.assistant.settings import AssistantSettings

INDEXED, TOP = 400, 5  # The other questions' passages are left out.


def run(data: Path, scratch: Path, only: list[str] | None) -> dict[str, Any]:
    records = json.loads((data / "pref_qa_feedback/dev_feedback.json").read_text())
    records = [record for record in records if record["passages"]]
    known = [{" ".join(parts[1:]) for parts in record["passages"]} for record in records]
    texts = sorted(set.union(*known[:INDEXED]))
    file = write_records(scratch / "passages.jsonl", ({"text": text} for text in texts))
    built = measure(raygpt("index", data=file, out=scratch / "index"))
    stored = StoredIndex.open(str(scratch / "index"))
    assert stored.encoder
    embedder = Embedder(stored.encoder, choose_dtype("auto", local_device()))
    embed = functools.cache(lambda text: embedder.embed([text]))
    index = Index(stored.folder, lambda queries: embed(queries[0]))

    def found(number: int, method: Method, least: float) -> set[str]:
        passages = index.search(records[number]["question"], TOP, method, least)
        return {texts[passage.line - 1] for passage in passages}

    def recall(method: Method, least: float) -> float:
        pairs = ((found(n, method, least), known[n]) for n in range(INDEXED))
        return statistics.mean(len(got & wanted) / min(len(wanted), TOP) for got, wanted in pairs)

    def silent(numbers: range, least: float) -> float:
        return statistics.mean(not found(n, "fused", least) for n in numbers)

    began, default = time.perf_counter(), AssistantSettings.least_similarity
    recall("fused", default)
    return {
        "passages": built.result["passages"],
        "index_seconds": built.seconds,
        "query_seconds": (time.perf_counter() - began) / INDEXED,
        "recall": {method: recall(method, -1) for method in get_args(Method)},
        "by_least_similarity": {
            least: {
                "recall": recall("fused", least),
                "nothing_for_indexed": silent(range(INDEXED), least),
                "nothing_for_others": silent(range(INDEXED, len(records)), least),
            }
            for least in sorted({0.3, default, 0.5})
        },
    }
