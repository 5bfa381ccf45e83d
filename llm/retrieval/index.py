"""A stored index, and searching it by keywords, by meaning, or by both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import safetensors.numpy

from llm.errors import require
from llm.model.outside import OutsideModel
from llm.retrieval import keywords
from llm.retrieval.embedding import Vectors
from llm.retrieval.passages import Passage
from llm.storage import Location

FORMAT = 1
MANIFEST, PASSAGES, VECTORS = "manifest.json", "passages.sqlite", "vectors.safetensors"
Method = Literal["keyword", "embedding", "fused"]
CANDIDATES = 100  # From each ranking.
LEAST_COVERAGE = 0.5


def write_index(
    folder: Location, passages: list[Passage], vectors: Vectors | None, encoder: OutsideModel | None
) -> None:
    (folder / PASSAGES).write(keywords.build(passages))
    if vectors is not None:
        (folder / VECTORS).write(safetensors.numpy.save({"vectors": vectors.astype(np.float16)}))
    named = encoder and {key: getattr(encoder, key) for key in ("name", "revision", "fingerprint")}
    (folder / MANIFEST).write_json({"format": FORMAT, "passages": len(passages), "encoder": named})


@dataclass(frozen=True)
class StoredIndex:
    folder: Location
    encoder: OutsideModel | None

    @staticmethod
    def open(path: str) -> StoredIndex:
        folder = Location.of(path)
        is_whole = (folder / MANIFEST).is_file() and (folder / PASSAGES).is_file()
        require(is_whole, f"{path} holds no finished index: run `raygpt index`")
        manifest = (folder / MANIFEST).read_json()
        version = manifest["format"]
        require(version == FORMAT, f"{path} has format {version}: upgrade raygpt")
        if not (named := manifest["encoder"]):
            return StoredIndex(folder, None)
        encoder = OutsideModel.open(named["name"], "the index's encoder", named["revision"])
        require(
            named["revision"] or encoder.fingerprint == named["fingerprint"],
            f"{named['name']} has changed since {path} was made: index the documents again",
        )
        return StoredIndex(folder, encoder)


class Index:
    def __init__(self, folder: Location, embed: Callable[[list[str]], Vectors] | None) -> None:
        self._keywords, self._embed = keywords.Keywords((folder / PASSAGES).read()), embed
        if embed:
            stored = safetensors.numpy.load((folder / VECTORS).read())
            self._vectors = stored["vectors"].astype(np.float32)

    def search(
        self, query: str, count: int, method: Method, least_similarity: float
    ) -> list[Passage]:
        """The best first. Each is near the query in meaning, or holds most of its rarer words."""
        words = self._keywords.weigh(query)
        scores = self._keywords.best(words, CANDIDATES)
        if self._embed:
            # einsum keeps to this thread, where BLAS would compete with the engine.
            cosines = np.einsum("pw,w->p", self._vectors, self._embed([query])[0])
            nearest = np.argpartition(-cosines, min(CANDIDATES, len(cosines)) - 1)[:CANDIDATES]
            if method != "keyword":
                by_meaning = {row: float(cosines[row]) for row in sorted(nearest.tolist())}
                scores = _fuse(by_meaning, scores) if method == "fused" else by_meaning
        return [
            self._keywords.passage(row)
            for row in sorted(scores, key=scores.__getitem__, reverse=True)[:count]
            if (self._embed and cosines[row] >= least_similarity)
            or self._keywords.coverage(words, row) >= LEAST_COVERAGE
        ]


def _fuse(*rankings: dict[int, float]) -> dict[int, float]:
    """The sum of each ranking's scores, once those are scaled to run from 0 to 1."""
    fused: dict[int, float] = {}
    for scores in filter(None, rankings):
        low, high = min(scores.values()), max(scores.values())
        for row, score in scores.items():
            fused[row] = fused.get(row, 0) + ((score - low) / (high - low) if high > low else 1)
    return fused
