"""Which text is held out. The text itself decides, so copies of it fall on the same side."""

import hashlib
import itertools
from collections.abc import Iterator

from llm.data.readers import Document

PASSAGE_CHARS = 16 << 10


def lot(text: str) -> float:
    """A number in [0, 1) that looks random and depends on the text alone."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) / 2**48


def hold_out(
    documents: list[Document], share: float, at_least_one: bool
) -> dict[str, list[Document]]:
    """Sort text into "train" and "validation".

    A short document goes whole to one side. A long one gives up passages, so that a few books
    still yield a varied validation set; what lies between them stays in one piece.
    """
    passages = [list(_passages(document.text, PASSAGE_CHARS)) for document in documents]
    if at_least_one and [len(parts) for parts in passages] == [1]:
        passages = [list(_passages(documents[0].text, len(documents[0].text) // 10 or 1))]
    lots = {passage: lot(passage) for parts in passages for passage in parts}
    if at_least_one:
        share = max(share, min(lots.values()))
    splits: dict[str, list[Document]] = {"train": [], "validation": []}
    for document, parts in zip(documents, passages, strict=True):
        offset = document.offset
        for held, run in itertools.groupby(parts, lambda passage: lots[passage] <= share):
            text = "".join(run)
            splits["validation" if held else "train"].append(
                document._replace(text=text, offset=offset)
            )
            offset += len(text)
    return splits


def _passages(text: str, length: int) -> Iterator[str]:
    """Cut at the first line end after `length` characters, if there is one near."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + length, start + 2 * length) + 1 or start + length
        yield text[start:end]
        start = end
