import argparse
import inspect
import random
from pydoc_data.topics import topics

import numpy as np
import pytest

from llm.data.cleaning import Rules, mask
from llm.data.duplicates import keys_of
from llm.data.words import Words
from llm.storage import Location

PROSE = (
    "The harbour was quiet that morning, and the boats lay still on grey water. An old man walked "
    "along the wall with his dog, stopping now and then to look at nets that had been left to dry. "
    "Nobody else was about, although smoke rose from several chimneys in the town behind him, and "
    "somewhere a bell had begun to ring."
)
OTHERS = {
    "code": inspect.getsource(argparse.HelpFormatter)
    + "y = x@self.weight + a@b.T\nhf_hub_download_url_path()",
    "verse": "".join(
        f"Verse {n} is here,\nAnd the wind blows cold, and the wind blows cold.\n" for n in range(9)
    ),
    "japanese": "今日は朝から雨が降っていたので、家で本を読んで過ごしました。",
    "hindi": "आज सुबह से बारिश हो रही थी, इसलिए मैं घर पर रहा।",
    "short": "ok",
}


def reason(text, preset="basic", block=(), exclude=()):
    return next(Rules.open(preset, block, exclude).judge([text]))[0]


@pytest.mark.parametrize("kind", OTHERS)
def test_the_default_leaves_code_verse_and_other_scripts_alone(kind):
    assert (reason(OTHERS[kind]), mask(OTHERS[kind])[0]) == (None, OTHERS[kind])


@pytest.mark.parametrize(
    ("text", "preset", "expected"),
    [
        (PROSE, "english", None),
        (" \n", "basic", "empty"),
        (PROSE.replace("e", "\ufffd"), "basic", "garbled"),
        ("buy cheap pills now " * 50, "basic", "one phrase over and over"),
        ("安い薬を買う" * 50, "basic", "one phrase over and over"),
        ("buy cheap pills now " * 50, "none", None),
        (PROSE[:99], "english", "under 50 words"),
        (PROSE + " #tag" * 9, "english", "many symbols"),
        ("- " + PROSE.replace(". ", "\n- "), "english", "mostly bullets"),
        (PROSE.replace(". ", "...\n"), "english", "lines trail off"),
        (f"{PROSE} {list(range(1000, 1030))}", "english", "few words with letters"),
        (PROSE[::-1], "english", "few common words"),
        (PROSE + " Lorem ipsum", "english", "placeholder text"),
        (PROSE + "\nHome" * 3, "english", "repeated lines"),
        (f"{PROSE} {PROSE[:99]}", "english", "repeated phrases"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_each_rule_catches_its_kind(text, preset, expected):
    assert reason(text, preset) == expected


def test_secrets_are_masked():
    body = "\n".join(["Ab1+" * 16] * 3)
    text = f"a.b+c@mail.example.org, {'AKIA' + 'Q' * 16} {'ghp_' + 'aB3' * 12} git@github.com:a/b "
    masked, counts = mask(f"{text}-----BEGIN RSA PRIVATE KEY-----\n{body}\n-----END")
    assert masked.startswith("name@example.com, REDACTED REDACTED git@github.com:a/b")
    assert masked.endswith("KEY----- REDACTED -----END")
    assert counts == {"e-mail address": 1, "key": 2, "private key": 1}
    start = "-----BEGIN PGP PRIVATE KEY BLOCK-----"
    pgp = f"{start}\nVersion: GnuPG v1.4 (GNU/Linux)\n\n{body}\n=Ab1+\n-----END"
    assert mask(pgp)[0] == f"{start} REDACTED -----END"


def test_an_address_is_blocked_before_it_is_masked(tmp_path):
    (block := Location.of(tmp_path / "block.txt")).write(b"ann@example.org")
    assert reason("Write to ann@example.org.", block=[block]) == "blocked phrase"


def test_phrases_are_blocked_as_whole_words_and_evaluation_text_in_any_spelling(tmp_path):
    block, exclude = Location.of(tmp_path / "block.txt"), Location.of(tmp_path / "test.jsonl")
    block.write("\ufeffold  MAN\r\n\r\nc++\r\n雨\r\n".encode())
    for text, blocked in {
        PROSE: 1,
        "bold mango": 0,
        "In C++.": 1,
        "cc": 0,
        OTHERS["japanese"]: 1,
    }.items():
        assert reason(text, block=[block]) == ("blocked phrase" if blocked else None)
    exclude.write(f'{{"id": 1, "q": ["{PROSE[:90].upper().replace(",", "")}"]}}'.encode())
    assert reason(f"Intro. {PROSE}", exclude=[exclude]) == "overlaps --exclude"
    assert reason(PROSE[40:], exclude=[exclude]) is None


def test_near_duplicates_meet_and_distant_pairs_do_not():
    """Each pair is as close to its bound as it can be."""
    dice, vocabulary = random.Random(0), sorted(set(" ".join(topics.values()).lower().split()))

    def share_that_meets(kept, within):
        met = []
        for _ in range(4000):
            first = dice.choices(vocabulary, k=204)
            second = first[: kept + 4] + dice.choices(vocabulary, k=200 - kept)
            a, b = ({*zip(*(w[i:] for i in range(5)), strict=False)} for w in (first, second))
            if within(len(a & b) / len(a | b)):
                keys = [keys_of(Words.of(" ".join(words))) for words in (first, second)]
                met.append((keys[0] == keys[1]).any())
        return np.mean(met)

    assert share_that_meets(184, lambda jaccard: jaccard >= 0.85) >= 0.95
    assert share_that_meets(133, lambda jaccard: jaccard < 0.5) <= 0.01
