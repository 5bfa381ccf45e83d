"""Documents cut into passages, where a reader would cut them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from llm.data.readers import RECORD_FORMATS, Reading, file_format, read_documents
from llm.storage import Location

NOTHING_FOUND = "I found nothing about that in the documents."
# The best first: before a heading, and after a paragraph, a sentence, a line or a word.
BREAKS = [re.compile(each) for each in (r"\n(?=#+ )", r"\n\s*\n", r"[.!?]\s|。", r"\n", r"\s")]


class Passage(NamedTuple):
    text: str
    source: str
    line: int  # Where it starts in a text file, or else that of its record.


def as_sources(passages: list[Passage], first: int) -> list[dict[str, Any]]:
    """As a reply lists them. The one with index 0 is cited as [1]."""
    return [{"index": index, **passage._asdict()} for index, passage in enumerate(passages, first)]


def read_passages(
    file: Location, source: str, text_column: str, reading: Reading, size: int
) -> Iterator[Passage]:
    is_text, line = file_format(file) not in RECORD_FORMATS, 1
    for document in read_documents(file, text_column, reading):
        for piece in cut(document.text, size):
            if text := piece.strip():
                start = line + piece.count("\n", 0, piece.index(text))
                yield Passage(text, source, start if is_text else document.line)
            line += piece.count("\n")


def cut(text: str, size: int) -> Iterator[str]:
    """Pieces that add up to the text. `size` is in bytes, which follow tokens in any script."""
    start = 0
    while start < len(text):
        piece = text[start : start + size].encode()[:size].decode(errors="ignore")
        if start + len(piece) < len(text):
            found = ([m.end() for m in kind.finditer(piece, len(piece) // 2)] for kind in BREAKS)
            piece = piece[: next((ends[-1] for ends in found if ends), len(piece))]
        yield piece
        start += len(piece)
