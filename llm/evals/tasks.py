"""The tasks' files as questions. The wording is lm-evaluation-harness's, so scores compare."""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from llm.data.readers import Reading, read_documents, read_records, text_field
from llm.errors import UserError, require
from llm.storage import Location

Fields = dict[str, Any]


@dataclass(frozen=True)
class Question:
    context: str
    answers: list[str]  # The choices, or the one text that is expected. Each follows a space.
    right: int = 0

    @property
    def texts(self) -> list[str]:
        """The context alone, and then with each answer."""
        return [self.context.rstrip(), *(f"{self.context} {answer}" for answer in self.answers)]

    @property
    def solved(self) -> str:
        return f"{self.context} {self.answers[self.right]}"


def read_questions(task: str, files: list[Location], reading: Reading) -> list[Question]:
    questions = []
    for file in files:
        if task == "hellaswag" and ".txt" in file.name.lower():
            questions += _hellaswag_lines(file, reading)
        elif not file.name.endswith(".lst"):
            labels = _labels_beside(file)
            # A line that was skipped would give every later question the wrong label.
            strict = replace(reading, skipped=None) if labels_file(file) else reading
            for record in read_records(file, strict):
                with record.blamed() as fields:
                    questions.append(READERS[task]({"label": next(labels, None)} | fields))
    require(questions, "--data holds no examples")
    return questions


def with_shots(
    questions: list[Question], pool: list[Question], shots: int, seed: int
) -> list[Question]:
    """All get the same solved examples, which are then run once. None is shown its own."""
    require(len(pool) > shots, f"--shots {shots} needs more than {len(pool)} examples")
    drawn = random.Random(seed).sample(pool, shots + 1)

    def after_shots(question: Question) -> Question:
        solved = [shot.solved for shot in drawn if shot.context != question.context][:shots]
        return replace(question, context="\n\n".join([*solved, question.context]))

    return list(map(after_shots, questions))


def _lambada(fields: Fields) -> Question:
    context, _, word = text_field(fields, "text").rpartition(" ")
    return Question(context, [word])


def _hellaswag(fields: Fields) -> Question:
    label, first, second = (
        text_field(fields, name) for name in ("activity_label", "ctx_a", "ctx_b")
    )
    return _endings(
        f"{label}: {first} {second.capitalize()}", fields.get("endings"), fields["label"]
    )


def _hellaswag_lines(file: Location, reading: Reading) -> list[Question]:
    """llama.cpp's layout: a context, the right ending's number, and four endings, a line each."""
    text = "".join(part.text for part in read_documents(file, "text", reading))
    lines = text.rstrip("\n").split("\n")
    require(len(lines) % 6 == 0, f"{file} does not have six lines for each example")
    return [
        _endings(lines[at], lines[at + 2 : at + 6], lines[at + 1]) for at in range(0, len(lines), 6)
    ]


def _endings(context: str, endings: Any, label: Any) -> Question:
    def plain(text: str) -> str:
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    right = _index(label, endings)
    return Question(plain(context), list(map(plain, endings)), right)


def _piqa(fields: Fields) -> Question:
    choices = [text_field(fields, name) for name in ("sol1", "sol2")]
    return Question(_asked(text_field(fields, "goal")), choices, _index(fields["label"], choices))


def _choice(fields: Fields) -> Question:
    """Also ARC, in AI2's layout or MosaicML's."""
    choices, mark = fields.get("choices"), _first(fields, "gold", "answerKey", "answer", "label")
    if isinstance(choices, dict) and mark in choices.get("label", []):
        mark, choices = choices["label"].index(mark), choices.get("text")
    right = _index(mark, choices, may_be_text=mark == fields.get("answer"))
    return Question(_prompt(fields), list(choices or []), right)


def _open_question(fields: Fields) -> Question:
    """Any one of a list of answers is right."""
    given = _first(fields, "answer", "completion")
    answers = given if isinstance(given, list) else [given]
    valid = answers and all(isinstance(answer, str | int | float) for answer in answers)
    require(valid, "the answer must be a string or a number, or a list of those")
    return Question(_prompt(fields), list(map(str, answers)))


def _prompt(fields: Fields) -> str:
    if fields.get("prompt") is not None:
        return text_field(fields, "prompt")
    return _asked(str(_first(fields, "question", "query", "prompt")).removeprefix("Question: "))


def _asked(question: str) -> str:
    return f"Question: {question}\nAnswer:"


def _first(fields: Fields, *names: str) -> Any:
    for name in names:
        if fields.get(name) is not None:
            return fields[name]
    raise UserError(f"expected one of the fields {list(names)}, found {list(fields)}")


def _index(mark: Any, choices: Any, may_be_text: bool = False) -> int:
    """The right choice, given by its number from 0, its text, or its letter."""
    valid = isinstance(choices, list) and choices[1:] and all(isinstance(c, str) for c in choices)
    require(valid, "the choices must be a list of two or more strings")
    numbers, letters = [*map(str, range(len(choices)))], [*"ABCDEFGHIJ"[: len(choices)]]
    for names in (choices * may_be_text, numbers, letters, choices):
        if isinstance(mark, str) and mark in names:
            return names.index(mark)
    require(type(mark) is int and 0 <= mark < len(choices), f"the label {mark!r} names no choice")
    return int(mark)


def labels_file(file: Location) -> Location | None:
    """PIQA keeps the labels of NAME.jsonl in NAME-labels.lst."""
    labels = Location(re.sub(r"\.\w+$", "-labels.lst", file.uri))
    return labels if labels != file and labels.is_file() else None


def _labels_beside(file: Location) -> Iterator[str]:
    labels = labels_file(file)
    return iter(labels.read_text().split() if labels else [])


READERS: dict[str, Callable[[Fields], Question]] = {
    "lambada": _lambada,
    "hellaswag": _hellaswag,
    "arc": _choice,
    "piqa": _piqa,
    "gsm8k": _open_question,
    "multiple-choice": _choice,
    "exact-match": _open_question,
}
