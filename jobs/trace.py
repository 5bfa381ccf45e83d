"""`raygpt trace`: from a phrase in the shards back to the files that it came from."""

from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from llm import cluster
from llm.console import output
from llm.data.pipeline import map_in_order
from llm.data.shards import Shards
from llm.errors import require
from llm.runs import Result

AROUND_CHARS = 40
DECODED = 256  # Documents at once. As Python lists, tokens take ten times the memory.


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
    decode_all = shards.tokenizer.decode_all

    def search(index: int) -> list[dict[str, Any]]:
        rows = pa.ipc.open_file((shards.folder / shards.shards[index].file).read()).get_batch(0)
        found, tokens = [], rows["tokens"]
        batches = (tokens[at : at + DECODED].to_pylist() for at in range(0, len(rows), DECODED))
        for number, text in enumerate(chain.from_iterable(map(decode_all, batches))):
            if (at := text.find(settings.phrase)) >= 0:
                (place,) = rows.drop_columns("tokens").slice(number, 1).to_pylist()
                around = text[max(at - AROUND_CHARS, 0) : at + len(settings.phrase) + AROUND_CHARS]
                found.append(place | {"offset": place["offset"] + at, "text": around})
        return found

    # On one machine, the tokenizer uses every core, and Ray would take longer to start.
    count = len(shards.shards)
    searched = map(search, range(count)) if cluster.is_embedded() else map_in_order(search, count)
    matches = list(islice(chain.from_iterable(searched), settings.most))
    for match in matches:
        output.print("{source}:{line}, character {offset}: {text!r}".format(**match))
    return {"matches": matches}
