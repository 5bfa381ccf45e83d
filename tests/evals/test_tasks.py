import json
import math

import numpy as np
import pytest
import torch

from llm.data.readers import STRICT, Reading
from llm.engine.engine import EngineSettings
from llm.errors import UserError
from llm.evals.evaluate import EvalSettings, evaluate
from llm.evals.statistics import chance_of_so_bad, ratio_interval, share
from llm.evals.subjects import Endpoint, LocalModel, require_one_key_holder
from llm.evals.tasks import Question, read_questions, with_shots
from llm.storage import Location
from llm.workers import Workers
from tests.helpers import CONFIG, CPU, outputs_of, random_model, raygpt, write_records

ASKED = Question("Question: Why?\nAnswer:", ["a", "b"], 1)


@pytest.mark.parametrize(
    ("task", "record", "expected"),
    [
        ("arc", {"query": "Question: Why?", "choices": ["a", "b"], "gold": 1}, ASKED),
        (
            "arc",
            {
                "question": "Why?",
                "choices": {"text": ["a", "b"], "label": ["1", "2"]},
                "answerKey": "2",
            },
            ASKED,
        ),
        ("piqa", {"goal": "Why?", "sol1": "a", "sol2": "b"}, ASKED),
        ("multiple-choice", {"question": "Why?", "choices": ["a", "b"], "answer": "B"}, ASKED),
        ("arc", {"prompt": "p", "choices": ["1", "2"], "label": "1"}, Question("p", ["1", "2"], 1)),
        ("exact-match", {"prompt": "p", "answer": ["a", 7]}, Question("p", ["a", "7"])),
        ("lambada", {"text": "to be or"}, Question("to be", ["or"])),
        (
            "hellaswag",
            {
                "activity_label": "Run",
                "ctx_a": "Go [title] On.",
                "ctx_b": "he",
                "endings": ["a [step] c", "b"],
            },
            Question("Run: Go. On. He", ["a c", "b"], 1),
        ),
    ],
)
def test_each_layout_is_read(tmp_path, task, record, expected):
    (tmp_path / "valid-labels.lst").write_text("1\n")
    file = Location.of(write_records(tmp_path / "valid.jsonl", [record]))
    assert read_questions(task, [file], STRICT) == [expected]


def test_a_broken_line_never_shifts_the_labels_beside_it(tmp_path):
    (tmp_path / "valid-labels.lst").write_text("1\n0\n")
    (tmp_path / "valid.jsonl").write_text('{"goal"\n{"goal": "a", "sol1": "b", "sol2": "c"}')
    with pytest.raises(UserError, match=r"valid\.jsonl:1"):
        read_questions("piqa", [Location.of(tmp_path / "valid.jsonl")], Reading(skipped=[]))


def test_one_key_is_not_sent_to_two_hosts(monkeypatch):
    monkeypatch.setenv("RAYGPT_ENDPOINT_KEY", "secret")
    with pytest.raises(UserError, match="would be sent to both"):
        require_one_key_holder([Endpoint("https://a.invalid"), Endpoint("https://b.invalid")])


def test_no_question_is_shown_its_own_answer():
    questions = [Question(f"q{n}", [f"a{n}"]) for n in range(4)]
    for n, question in enumerate(with_shots(questions, questions, 3, seed=0)):
        assert question.context.count("a") == 3 and f"a{n}" not in question.context


def test_choices_are_weighed_as_the_plain_model_weighs_them(model, model_folder, tmp_path):
    records = [
        {"prompt": f"The value of {n} is " * 4 + "x", "choices": ["a list", "no"], "answer": 0}
        for n in range(6)
    ]
    data, out = write_records(tmp_path / "a.jsonl", records), tmp_path / "rows.jsonl"
    evaluate(
        EvalSettings(
            model=model_folder, data=[data], task="multiple-choice", precision="fp32", out=str(out)
        )
    )
    gpt, encode = model.build(CPU, torch.float32), model.tokenizer.encode
    for record, row in zip(records, map(json.loads, out.read_text().splitlines()), strict=True):
        for choice, nats in zip(record["choices"], row["nats"], strict=True):
            ids, first = encode(f"{record['prompt']} {choice}"), len(encode(record["prompt"]))
            each = outputs_of(gpt, ids).log_softmax(1)[range(len(ids) - 1), ids[1:]]
            assert nats == pytest.approx(each[first - 1 :].sum().item(), abs=1e-4)


def test_intervals_and_the_paired_test_give_the_known_values():
    assert share("x", [0] * 10)["x_interval"] == pytest.approx([0, 0.2775], abs=1e-4)
    assert ratio_interval([1, 2, 3]) == pytest.approx(
        [2 - 1.96 / 3**0.5, 2 + 1.96 / 3**0.5], abs=1e-3
    )
    exact = sum(math.comb(12, wins) for wins in range(4)) / 2**12  # McNemar's test.
    assert chance_of_so_bad([1] * 3 + [-1] * 9 + [0] * 50) == pytest.approx(exact, abs=0.01)
    assert chance_of_so_bad(np.zeros(9)) == 1


@pytest.mark.slow
def test_a_regression_under_a_reward_stops_a_recipe(model, model_folder, tokenizer, tmp_path):
    random_model(CONFIG, tokenizer, seed=1).save(Location.of(tmp_path / "other"))
    (tmp_path / "judge.py").write_text(
        "def first(prompts, responses, **columns):\n"
        "    import pathlib\n"
        "    mark = pathlib.Path(__file__).with_name('judged')\n"
        "    later = mark.exists()\n"
        "    mark.touch()\n"
        "    return [float(later)] * len(prompts)\n"
    )
    data = write_records(tmp_path / "a.jsonl", [{"prompt": str(n)} for n in range(10)])
    stage = {"model": model_folder, "baseline": f"{tmp_path}/other", "data": data, "task": "reward"}
    stage |= {"reward": f"{tmp_path}/judge.py:first", "max-tokens": 4, "precision": "fp32"}
    (tmp_path / "gate.yaml").write_text(
        json.dumps({"eval": stage, "export": {"model": model_folder, "out": f"{tmp_path}/x"}})
    )
    done = raygpt("run", tmp_path / "gate.yaml", "--out", tmp_path / "out", "--json")
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["eval"]["win_rate"] == 0
    assert not (tmp_path / "x").exists()


def test_a_small_context_is_shared_between_the_question_and_the_answer(model):
    subject = LocalModel(model, EngineSettings(), Workers(1, 1, False, 1))
    requests = [subject.request([1] * length, max_tokens=256) for length in (50, 500)]
    assert [(len(r.prompt), r.sampling.max_tokens) for r in requests] == [(50, 142), (96, 96)]
