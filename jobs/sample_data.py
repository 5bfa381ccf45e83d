"""`raygpt sample-data`: a corpus, conversations and preferences from Python's own library."""

import ast
import json
import random
import re
import sysconfig
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from llm.console import say
from llm.data.split import lot
from llm.runs import Result, Run
from llm.storage import Location

SKIPPED = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data", "lib2to3"}
HELD_OUT_SHARE = 0.06
SHORTEST, LONGEST = 4, 12


@dataclass(frozen=True, kw_only=True)
class SampleDataSettings:
    out: str
    """The folder to write."""
    source_share: float = 0.05
    """The share of the library's source files that join its prose in the corpus."""


def follows_rule(answer: str) -> bool:
    """The rule behind the pairs: one finished sentence of 4 to 12 words, none of them repeated."""
    words = re.findall(r"[\w']+", answer.lower())
    one_sentence = re.fullmatch(r"[A-Z][^.\n]*\.", answer.strip())
    return bool(one_sentence) and SHORTEST <= len(words) == len(set(words)) <= LONGEST


def write_sample_data(settings: SampleDataSettings) -> Result:
    """Held-out modules are kept out of the corpus too, so that no stage has seen them."""
    present = [file.name for file in Location.of(settings.out).children()]
    ours = [name for name in present if name.startswith(("corpus", "conversations", "rule-made"))]
    run = Run.open("sample-data", settings, {}, writes=ours)
    if run.result:
        return run.result
    corpus = list(topics.values())
    known: dict[str, str] = {}
    held_out: dict[str, str] = {}
    for module, source in _modules():
        docs = dict(_docstrings(module, source))
        if lot(module) < HELD_OUT_SHARE:
            held_out |= docs
            continue
        known |= docs
        corpus.append("\n\n".join(f"{name}: {doc}" for name, doc in docs.items()))
        if lot(source) < settings.source_share:
            corpus.append(source)

    files: dict[str, list[dict[str, Any]]] = {"corpus": [{"text": text} for text in corpus if text]}
    for suffix, docs in {"": known, "-held-out": held_out}.items():
        answers = _answers(docs)
        files[f"conversations{suffix}"] = [
            {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
            for q, a in answers.items()
        ]
        files[f"rule-made-pairs{suffix}"] = _pairs(answers)

    for name, records in files.items():
        (run.out / f"{name}.jsonl").write("".join(json.dumps(r) + "\n" for r in records).encode())
    counts = {name: len(records) for name, records in files.items()}
    say("sample-data: " + ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    return run.finish(counts)


def _answers(docs: dict[str, str]) -> dict[str, str]:
    """A docstring's first paragraph, if it is short, says what the thing does."""
    summaries = {name: " ".join(doc.split("\n\n")[0].split()) for name, doc in docs.items()}
    return {f"What does {name} do?": text for name, text in summaries.items() if len(text) < 160}


def _pairs(answers: dict[str, str]) -> list[dict[str, Any]]:
    dice, bad = random.Random(0), [text for text in answers.values() if not follows_rule(text)]
    return [
        {"prompt": question, "chosen": answer, "rejected": _break_rule(answer, bad, dice)}
        for question, answer in answers.items()
        if follows_rule(answer)
        for _ in range(2)
    ]


def _break_rule(answer: str, bad: list[str], dice: random.Random) -> str:
    words = answer.removesuffix(".").split()
    at, few = dice.randrange(1, len(words)), dice.randint(1, SHORTEST - 1)
    spoiled = [
        " ".join([*words[:at], dice.choice(words), *words[at:]]) + ".",  # A word comes twice.
        " ".join(words[:few]) + ".",
        " ".join([*words[: few - 1], words[-1]]) + ".",
        " ".join([*words[:2], words[-1]]) + ".",
        answer[dice.randint(1, len(words[0]) + 1) :],  # It starts in the middle.
        " ".join(words[:at]) + ". " + " ".join(words[at:]) + ".",
        " ".join(words),
        *dice.sample(bad, 2),
    ]
    return dice.choice([text for text in spoiled if not follows_rule(text)])


def _modules() -> Iterator[tuple[str, str]]:
    root = Path(sysconfig.get_path("stdlib"))
    for top in sorted(path for path in root.iterdir() if path.name not in SKIPPED):
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            parts = path.relative_to(root).with_suffix("").parts
            if path.suffix == ".py" and not SKIPPED & set(parts):
                yield ".".join(parts).removesuffix(".__init__"), path.read_text("utf-8", "replace")


def _docstrings(module: str, source: str) -> Iterator[tuple[str, str]]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    scopes: list[tuple[str, Any]] = [(module.rpartition(".")[2], tree)]
    for name, scope in scopes:
        if doc := ast.get_docstring(scope):
            yield name, doc
        definitions = (n for n in scope.body if isinstance(n, ast.FunctionDef | ast.ClassDef))
        scopes += [(f"{name.rpartition('.')[2]}.{node.name}", node) for node in definitions]
