"""What is masked in a document, and why one is dropped."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from llm.data.readers import RECORD_FORMATS, file_format, read_documents, read_records
from llm.data.words import UNSPACED, Hashes, Words, ngrams, repetition
from llm.errors import require
from llm.storage import Location

Preset = Literal["none", "basic", "english"]
EXCLUDED_WORDS = 13  # In a row, as GPT-3 was checked.
# Each pattern is tried only where a cue is present, which starts with a fixed character and so is
# quick to find. The endings keep `x@self.weight` as it is.
ENDINGS = (
    "com|org|net|edu|gov|mil|int|info|biz|name|io|co|me|ai|app|dev|tech|xyz|online|email|cloud|eu|"
    "uk|ie|de|at|ch|fr|be|it|es|pt|nl|se|no|dk|fi|is|pl|cz|sk|hu|ro|bg|gr|hr|si|rs|ee|lv|lt|ua|by|"
    "ru|kz|tr|il|ir|ae|sa|eg|ma|za|ng|ke|cn|tw|hk|jp|kr|in|pk|bd|lk|sg|my|th|vn|ph|id|au|nz|us|ca|"
    "mx|br|ar|cl|pe|uy|ve"
)
DOMAIN = rf"(?!self\.)(?:[\w-]{{1,63}}\.){{1,5}}(?:{ENDINGS})(?![\w(])"
EMAIL = rf"(?<![\w.+-])(?!git@)[\w.+-]{{1,64}}@{DOMAIN}"
KEY_STARTS = (
    "AKIA",
    "AIza",
    "ghp_",
    "gho_",
    "ghs_",
    "github_pat_",
    "hf_",
    "sk-",
    "sk_live_",
    "xox",
)
KEY = rf"(?<![\w-])(?:{'|'.join(KEY_STARTS)})(?=[\w-]*\d|[A-Z]{{16}})(?=[\w-]*[A-Z])[\w-]{{16,}}"
KEY_HEADER = r"(?:(?<=PRIVATE KEY-----)|(?<=PRIVATE KEY BLOCK-----))"  # PEM's, and PGP's.
PRIVATE_KEY = KEY_HEADER + r"(?:\\n|\s)+[\w+/=\s\\:,.()@<>-]{64,16384}?(?=-----END)"
MASKS = {
    "e-mail address": ([r"@\w"], re.compile(EMAIL, re.ASCII | re.IGNORECASE), "name@example.com"),
    "key": (["AKIA|AIza", r"_[\w-]{16}", "sk-", "xox"], re.compile(KEY, re.ASCII), "REDACTED"),
    "private key": (["PRIVATE KEY"], re.compile(PRIVATE_KEY), " REDACTED "),
}
STOP_WORDS = "the be to of and that have with"
# Gopher's limits on the share of characters in the commonest n-gram, and in repeated ones.
COMMONEST = {2: 0.20, 3: 0.18, 4: 0.16}
REPEATED = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.10}


def mask(text: str) -> tuple[str, dict[str, int]]:
    """The text without its secrets, and how many of each kind there were."""
    counts = {}
    for kind, (cues, pattern, stand_in) in MASKS.items():
        if any(re.search(cue, text) for cue in cues):
            text, counts[kind] = pattern.subn(stand_in, text)
    return text, counts


@dataclass(frozen=True)
class Rules:
    preset: Preset
    blocked: str | None  # A regular expression.
    excluded: Hashes  # Sorted.

    @staticmethod
    def open(preset: Preset, block: Iterable[Location], exclude: Iterable[Location]) -> Rules:
        lines = [
            line
            for file in block
            for d in read_documents(file, "text")
            for line in d.text.splitlines()
        ]
        phrases = [_phrase(line) for line in lines if line.strip()]
        require(phrases or not block, "--block holds no phrase")
        words = (
            Words.of(text, punctuation=False).hashes for file in exclude for text in _texts(file)
        )
        grams = [np.empty(0, np.uint64), *(ngrams(each, EXCLUDED_WORDS) for each in words)]
        excluded = np.unique(np.concatenate(grams))
        require(len(excluded) or not exclude, f"--exclude holds no text of {EXCLUDED_WORDS} words")
        return Rules(preset, "|".join(phrases) or None, excluded)

    def judge(self, texts: list[str]) -> Iterator[tuple[str | None, Words]]:
        """Why each is dropped, if it is, and its words. The user's lists see it unmasked."""
        blocked = [False] * len(texts)
        if self.blocked:  # Arrow's engine tries all the phrases in one pass.
            blocked = pc.match_substring_regex(texts, self.blocked, ignore_case=True).to_pylist()
        for given, is_blocked in zip(texts, blocked, strict=True):
            words = Words.of(text := given if self.preset == "none" else mask(given)[0])
            if is_blocked or self._overlaps(given):
                yield "blocked phrase" if is_blocked else "overlaps --exclude", words
            else:
                yield (
                    next((reason for reason, fails in self._tests(text, words) if fails), None),
                    words,
                )

    def _overlaps(self, text: str) -> bool:
        if not len(self.excluded):
            return False
        grams = ngrams(Words.of(text, punctuation=False).hashes, EXCLUDED_WORDS)
        return bool(
            (self.excluded.take(self.excluded.searchsorted(grams), mode="clip") == grams).any()
        )

    def _tests(self, text: str, words: Words) -> Iterator[tuple[str, bool]]:
        if self.preset == "none":
            return
        count, characters = len(words.hashes), int(words.lengths.sum())
        yield "empty", not count
        yield "garbled", words.broken > max(2, 0.02 * len(text))
        repeated = _repeated_characters(words, 0.1 * characters)
        yield "one phrase over and over", count >= 100 and repeated.get(10, 0) > 0.9 * characters
        if self.preset == "english":
            yield from _english_tests(text, words, count, characters)
            yield (
                "repeated phrases",
                any(n > REPEATED[size] * characters for size, n in repeated.items()),
            )


def _repeated_characters(words: Words, least: float) -> dict[int, int]:
    """Those in repeated n-grams, by n. They fall as n grows, so it ends once they are few."""
    found = {}
    for n in REPEATED:
        found[n] = repetition(words.hashes, words.lengths, n)[1]
        if found[n] <= least:
            break
    return found


def _english_tests(
    text: str, words: Words, count: int, characters: int
) -> Iterator[tuple[str, bool]]:
    """Gopher's (Rae et al., 2021), and C4's for whole pages (Raffel et al., 2020)."""
    lines = list(filter(None, map(str.strip, text.split("\n"))))
    firsts, most = "".join(map(itemgetter(0), lines)), 0.3 * len(lines)
    dots = text.count("...") + text.count("…")
    yield "under 50 words", count < 50
    yield "odd word length", not 3 <= characters / count <= 10
    yield "many symbols", max(text.count("#"), dots) > 0.1 * count
    yield "mostly bullets", sum(map(firsts.count, "•-*")) > 0.9 * len(lines)
    yield "lines trail off", dots > most and sum(x.endswith(("...", "…")) for x in lines) > most
    yield "few words with letters", words.lettered < 0.8 * count
    yield "few common words", (_stop_words()[:, None] == words.hashes).any(1).sum() < 2
    yield "placeholder text", "orem ipsum" in text
    yield "braces", "{" in text
    for kind, parts in {"lines": lines, "paragraphs": re.split(r"\n\n+", text.strip())}.items():
        distinct = set(parts)
        again = sum(map(len, parts)) - sum(map(len, distinct))
        yield f"repeated {kind}", len(distinct) < 0.7 * len(parts) or again > 0.2 * len(text)
    for n, limit in COMMONEST.items():
        yield "repeated phrases", repetition(words.hashes, words.lengths, n)[0] > limit * characters


@functools.cache
def _stop_words() -> Hashes:
    return Words.of(STOP_WORDS).hashes


def _phrase(line: str) -> str:
    """Whole words, where the script has spaces between them."""
    escaped = r"\s+".join(map(re.escape, line.split()))
    unspaced = any(first <= ord(line.strip()[0]) <= last for first, last in UNSPACED)
    return escaped if unspaced else rf"(?:^|[^\pL\pN]){escaped}(?:$|[^\pL\pN])"


def _texts(file: Location) -> Iterator[str]:
    """Of a record, all the strings in it, in order."""

    def strings(value: Any) -> list[str]:
        items = list(value.values()) if isinstance(value, dict) else value
        return (
            [s for item in items for s in strings(item)]
            if isinstance(items, list)
            else [str(value)]
        )

    if file_format(file) in RECORD_FORMATS:
        return (" ".join(strings(record.fields)) for record in read_records(file))
    return (document.text for document in read_documents(file, "text"))
