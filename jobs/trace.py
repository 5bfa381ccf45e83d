"""`raygpt trace`: from a phrase in the shards back to the files that it came from."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from llm import cluster
from llm.console import output
from llm.data.pipeline import map_in_order
from llm.data.shards import Shards
from llm.errors import require
from llm.runs import Result

AROUND_CHARS = 40


@dataclass(frozen=True, kw_only=True)
class TraceSettings:
    data: str
    """The --out of `raygpt prepare`."""
    phrase: str
    """The exact text to find."""
    most: int = 100
    """Stop after so many documents."""


def trace(settings: TraceSettings) -> Result:
    """List the file, line and character at which each document that has the phrase has it."""
    require(settings.phrase and settings.most > 0, "give a --phrase, and a --most above 0")
    shards = Shards.open(settings.data)

    def search(index: int) -> list[dict[str, Any]]:
        rows = pa.ipc.open_file((shards.folder / shards.shards[index].file).read()).get_batch(0)
        found, texts = [], shards.tokenizer.decode_all(rows["tokens"].to_pylist())
        for number, text in enumerate(texts):
            if (at := text.find(settings.phrase)) >= 0:
                (place,) = rows.drop_columns("tokens").slice(number, 1).to_pylist()
                around = text[max(at - AROUND_CHARS, 0) : at + len(settings.phrase) + AROUND_CHARS]
                found.append(place | {"offset": place["offset"] + at, "text": around})
        return found

    # On one machine, the tokenizer uses every core, and Ray would take longer to start.
    count = len(shards.shards)
    searched = map(search, range(count)) if cluster.is_embedded() else map_in_order(search, count)
    hits = (hit for found in searched for hit in found)
    matches = [hit for _, hit in zip(range(settings.most), hits, strict=False)]
    for match in matches:
        output.print("{source}:{line}, character {offset}: {text!r}".format(**match))
    return {"matches": matches}
