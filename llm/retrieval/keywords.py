"""Passages in SQLite, whose FTS5 ranks them by BM25."""

import math
import re
import sqlite3
import threading
import unicodedata
from collections.abc import Iterable
from typing import Any

from llm.data.words import UNSPACED
from llm.retrieval.passages import Passage

SCHEMA = """
CREATE TABLE passages (text TEXT, source TEXT, line INTEGER);
CREATE VIRTUAL TABLE words USING fts5 (
    text, content='', tokenize="porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
);
"""
IDEOGRAPH = re.compile("[" + "".join(f"{chr(a)}-{chr(b)}" for a, b in UNSPACED) + "]")
MOST_WORDS = 64  # Of a query.
# English words that say nothing of a subject. Documents seldom ask, so some would seem rare.
POINTERS = {"it", "its", "that", "this", "they", "them", "their", "those", "these", "he", "she"}
POINTERS |= {"him", "his", "her"}
FILLERS = POINTERS | {"who", "what", "when", "where", "which", "why", "how", "i", "me", "my", "you"}
FILLERS |= {"a", "an", "the", "is", "are", "was", "were", "do", "does", "did", "can", "should", "s"}
FILLERS |= {"and", "or", "of", "to", "in", "on", "for", "about", "tell", "more", "please", "so"}


def build(passages: Iterable[Passage]) -> bytes:
    """The database's file. A passage's rowid is its place, from 0."""
    database = sqlite3.connect(":memory:")
    database.executescript(SCHEMA)
    with database:
        for row, passage in enumerate(passages):
            insert = "INSERT INTO passages (rowid, text, source, line) VALUES (?, ?, ?, ?)"
            database.execute(insert, (row, *passage))
            insert = "INSERT INTO words (rowid, text) VALUES (?, ?)"
            database.execute(insert, (row, _spaced(passage.text)))
    return database.serialize()


class Keywords:
    def __init__(self, file: bytes) -> None:
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.deserialize(file)
        self._lock = threading.Lock()
        ((self._count,),) = self._ask("SELECT count(*) FROM passages")

    def passage(self, row: int) -> Passage:
        return Passage(*self._ask("SELECT * FROM passages WHERE rowid = ?", row)[0])

    def weigh(self, query: str) -> dict[str, float]:
        """The query's words, quoted for FTS5, each with its inverse document frequency."""
        weights = {}
        for word in [word for word in words_of(query) if word not in FILLERS][-MOST_WORDS:]:
            ((found,),) = self._ask("SELECT count(*) FROM words(?)", f'"{word}"')
            weights[f'"{word}"'] = math.log((self._count + 1) / (found + 0.5))
        return weights

    def best(self, words: dict[str, float], count: int) -> dict[int, float]:
        """Rows and their scores, the best first."""
        sql = "SELECT rowid, -rank FROM words(?) ORDER BY rank LIMIT ?"
        return dict(self._ask(sql, " OR ".join(words), count)) if words else {}

    def coverage(self, words: dict[str, float], row: int) -> float:
        """The share of the words' weight that a passage holds."""
        sql = "SELECT 1 FROM words(?) WHERE rowid = ?"
        held = sum(weight for word, weight in words.items() if self._ask(sql, word, row))
        return held / (sum(words.values()) or 1)

    def _ask(self, sql: str, *values: str | int) -> list[Any]:
        with self._lock:
            return self._database.execute(sql, values).fetchall()


def words_of(query: str) -> list[str]:
    letters = (c if unicodedata.category(c)[0] in "LNM" else " " for c in _spaced(query))
    return list(dict.fromkeys("".join(letters).lower().split()))


def follows_on(question: str) -> bool:
    """Whether its subject seems to lie in an earlier question."""
    words = words_of(question)
    continues = words[:1] == ["and"] or words[:2] in (["what", "about"], ["how", "about"])
    return continues or FILLERS.issuperset(words) or not POINTERS.isdisjoint(words)


def _spaced(text: str) -> str:
    """In a script with no spaces, each character is a word."""
    return IDEOGRAPH.sub(r" \g<0> ", unicodedata.normalize("NFKC", text))
