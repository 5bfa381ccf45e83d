"""A corpus of any size, from the paragraphs of a few real texts."""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path

DOCUMENT_CHARACTERS, FILES = 4000, 8
COPIES, NEAR_COPIES, RECENT = 0.05, 0.05, 10_000


def write_corpus(data: Path, folder: Path, megabytes: int) -> Path:
    """As JSON Lines. A document's id is its file and line."""
    folder.mkdir()
    texts = documents(data)
    for name in (f"{number}.jsonl" for number in range(FILES)):
        with (folder / name).open("w") as file:
            line = size = 0
            while size < megabytes * 1e6 / FILES:
                line += 1
                size += file.write(json.dumps({"id": f"{name}:{line}", "text": next(texts)}) + "\n")
    return folder


def documents(data: Path) -> Iterator[str]:
    """Some repeat an earlier one, whole or with one word in 200 changed."""
    books = [file.read_text("utf-8-sig") for file in sorted((data / "gutenberg").iterdir())]
    parts = [part.strip() for book in books for part in re.split(r"\n\s*\n", book)]
    for file in sorted((data / "wikitext2_raw").iterdir()):
        parts += map(str.strip, file.read_text().splitlines())
    paragraphs = [part for part in parts if 0 < len(part) < DOCUMENT_CHARACTERS // 4]
    dice, recent = random.Random(0), list[str]()
    while True:
        if recent and (kind := dice.random()) < COPIES + NEAR_COPIES:
            words = dice.choice(recent).split(" ")
            for _ in range(len(words) // 200 * (kind >= COPIES)):
                words[dice.randrange(len(words))] = dice.choice(words)
            yield " ".join(words)
            continue
        text = dice.choice(paragraphs)
        while len(text) < DOCUMENT_CHARACTERS:
            text += "\n\n" + dice.choice(paragraphs)
        recent = recent[-RECENT // 2 :] if len(recent) > RECENT else recent
        recent.append(text)
        yield text
