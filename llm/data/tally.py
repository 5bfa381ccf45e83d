"""What `prepare` did to a corpus: counts that add up over its pieces, and their report."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.table import Table
from rich.text import Text

from llm.console import console, say

EXAMPLES, EXCERPT_CHARS = 3, 120


@dataclass
class Tally:
    dropped: Counter[str] = field(default_factory=Counter)
    masked: Counter[str] = field(default_factory=Counter)
    lengths: Counter[str] = field(default_factory=Counter)  # Rows, by the power of two above.
    examples: dict[str, list[str]] = field(default_factory=dict)

    def drop(self, reason: str, example: str) -> None:
        self.dropped[reason] += 1
        if len(shown := self.examples.setdefault(reason, [])) < EXAMPLES:
            shown.append(example)

    def keep(self, lengths: NDArray[np.int64]) -> None:
        self.lengths.update(map(str, (1 << np.frexp(lengths - 1)[1]).tolist()))

    def add(self, other: dict[str, Any]) -> None:
        for name in ("dropped", "masked", "lengths"):
            getattr(self, name).update(other.get(name))
        for reason, found in other["examples"].items():
            self.examples[reason] = (self.examples.get(reason, []) + found)[:EXAMPLES]

    def report(self, documents: int, tokens: int, text_bytes: int) -> dict[str, Any]:
        """Show it too."""
        table = Table("dropped", "documents", "first example")
        for reason, count in self.dropped.most_common():
            table.add_row(reason, f"{count:,}", Text(self.examples[reason][0]))
        if table.rows:
            console.print(table, soft_wrap=False)
        for kind, count in (+self.masked).items():
            say(f"masked {count:,}: {kind}")
        return {
            "dropped": {
                why: {"count": n, "examples": self.examples[why]} for why, n in self.dropped.items()
            },
            "masked": +self.masked,
            "tokens_per_document": tokens / documents,
            "bytes_per_token": text_bytes / tokens,
            "rows_of_at_most": {size: self.lengths[size] for size in sorted(self.lengths, key=int)},
        }


def excerpt(origin: str, text: str) -> str:
    return f"{origin}: {text[:EXCERPT_CHARS]!r}"
