import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from jobs.inspection import InspectSettings, inspect
from llm.data.examples import Dropped, Encoder
from llm.data.layouts import standardise
from llm.data.paths import find_files
from llm.data.records import load_dataset
from llm.errors import UserError
from llm.train.objectives import PREFERENCE
from tests.helpers import assistant, user, write_records

QUESTION = "Add these.\n\n1 2"
CONVERSATIONS = [
    {"messages": [user(QUESTION), assistant("3")]},
    {"messages": [user([{"type": "text", "text": QUESTION}]), assistant("3")]},
    {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": "3"}]},
    {"instruction": "Add these.", "input": "1 2", "output": "3"},
    {"instruction": "Add these.", "context": "1 2", "response": "3"},
    {"question": "Add these.", "context": "1 2", "answer": "3"},
    {"prompt": QUESTION, "completion": "3", "messages": None},
    {"prompt": [user(QUESTION)], "completion": [assistant("3")]},
]
PAIRS = [
    {"prompt": QUESTION, "chosen": "3", "rejected": "4"},
    {"instruction": "Add these.", "input": "1 2", "output": "?", "chosen": "3", "rejected": "4"},
    {"prompt": [user(QUESTION)], "chosen": [assistant("3")], "rejected": [assistant("4")]},
    {"chosen": [user(QUESTION), assistant("3")], "rejected": [user(QUESTION), assistant("4")]},
    {k: f"\n\nHuman: {QUESTION}\n\nAssistant: {n}" for k, n in (("chosen", 3), ("rejected", 4))},
    {"prompt": QUESTION, "responses": ["3", "4"], "ranks": [1, 2]},
    {"messages": [user(QUESTION)], "responses": ["3", "4"], "scores": [9.5, 2]},
]


@pytest.fixture
def encoder(tokenizer):
    return Encoder(tokenizer, limit=64)


def spell(tokenizer, ids):
    return tokenizer.decode(ids.tolist(), keep_special=True)


@pytest.mark.parametrize("record", CONVERSATIONS)
def test_each_layout_teaches_the_answer_and_its_end(encoder, tokenizer, record):
    (sequence,) = encoder.conversation(record)
    assert spell(tokenizer, sequence.tokens) == f"<|user|>{QUESTION}<|end|><|assistant|>3"
    assert spell(tokenizer, sequence.targets) == "3<|end|>"


@pytest.mark.parametrize("record", PAIRS)
def test_each_layout_gives_the_same_pair(encoder, tokenizer, record):
    assert [(spell(tokenizer, s.tokens), *s.notes["rank"]) for s in encoder.ranking(record)] == [
        (f"<|user|>{QUESTION}<|end|><|assistant|>3<|end|>", 0),
        (f"<|user|>{QUESTION}<|end|><|assistant|>4<|end|>", 1),
    ]


@pytest.mark.parametrize("record", CONVERSATIONS + PAIRS)
def test_each_layout_gives_the_same_prompt(encoder, tokenizer, record):
    expected = f"<|user|>{QUESTION}<|end|><|assistant|>"
    assert tokenizer.decode(encoder.prompt(record).ids, keep_special=True) == expected


def test_without_a_template_a_prompt_is_plain_text(tokenizer):
    encoder = Encoder(replace(tokenizer, chat_template=None), limit=64)
    assert encoder.prompt({"prompt": "Once upon"}).ids == tokenizer.encode("Once upon")


def test_drops_are_counted_and_no_prompt_is_on_both_sides(encoder, tmp_path):
    records = [{"prompt": f"q{n % 50}", "chosen": "a", "rejected": f"b{n}"} for n in range(200)]
    records += [{"prompt": "q", "chosen": "a", "rejected": other} for other in ("a", "b " * 99)]
    files = find_files([write_records(tmp_path / "a.jsonl", records)])
    data = load_dataset(files, {}, encoder.ranking)
    assert data.dropped == {"the responses are the same": 1, "longer than 64 tokens": 1}
    train, held_out = (
        {tuple(pair[0].tokens) for pair in side} for side in (data.train, data.held_out)
    )
    assert (len(train), len(held_out), len(data.train) + len(data.held_out)) == (48, 2, 200)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, r"a\.jsonl:2: no prompt"),
        ({"prompt": "a"}, r"a\.jsonl:2: no answer"),
        ({"prompt": "a", "completion": 3}, r"a\.jsonl:2: field 'completion' must be a string"),
        (
            {"messages": [{"role": "bot", "content": "a"}]},
            r"a\.jsonl:2: messages\[0\] has the role",
        ),
        ({"messages": "hello"}, r"a\.jsonl:2: 'messages' must be a list"),
    ],
)
def test_a_bad_record_is_named(encoder, tmp_path, record, message):
    files = find_files([write_records(tmp_path / "a.jsonl", [CONVERSATIONS[0], record])])
    with pytest.raises(UserError, match=message):
        load_dataset(files, {}, encoder.conversation)


def test_a_ranking_keeps_its_ties_and_computes_each_response_once(encoder):
    record = {"prompt": "q", "responses": ["a", "b", "c", "b"], "scores": [5, 7, 5, 7]}
    example = encoder.ranking(record)
    assert [sequence.notes["rank"][0] for sequence in example] == [1, 0, 1]
    assert PREFERENCE.count(example) == 2


def test_plain_texts_with_a_shared_start_are_cut_between_words(tokenizer):
    encoder = Encoder(replace(tokenizer, chat_template=None), limit=64)
    sides = encoder.preference({"chosen": "It was good", "rejected": "It was gory"})
    assert [tokenizer.decode(side.targets.tolist()) for side in sides] == [" good", " gory"]


def test_inspect_shows_what_is_learned_under_other_names_and_counts_cuts(
    model_folder, tokenizer, tmp_path
):
    talk = [user("a"), assistant("b"), user("c"), assistant("d")]
    with (tmp_path / "a.csv").open("w") as file:
        rows = [["prompt", "dialogue"], ["", json.dumps(talk)]]
        rows += [
            ["", json.dumps([*talk, user("e " * 40), assistant("f")])],
            ["", json.dumps(talk[:1])],
        ]
        csv.writer(file).writerows(rows)
    (tmp_path / "t.jinja").write_text("{{ mood }}" + tokenizer.chat_template)
    settings = {"columns": ["messages=dialogue"], "seq_len": 30, "system": "s"}
    settings |= {
        "chat_template": str(tmp_path / "t.jinja"),
        "chat_template_kwargs": '{"mood": "!"}',
    }
    result = inspect(
        InspectSettings(data=[str(tmp_path / "a.csv")], model=model_folder, **settings)
    )
    assert result["examples"] == 2
    assert result["dropped"] == {"the turns past 30 tokens": 1, "no assistant turn": 1}
    for record in result["records"]:
        ids = np.array(record["token_ids"])
        assert spell(tokenizer, ids).startswith("!<|developer|>s<|end|><|user|>a")
        assert spell(tokenizer, ids[np.flatnonzero(record["weights"])]) == "b<|end|>d<|end|>"


def test_cells_of_messages_a_system_field_and_blank_answers_are_understood(encoder, tokenizer):
    sides = {name: json.dumps([user("q"), assistant(name[0])]) for name in ("chosen", "rejected")}
    (best,) = encoder.conversation(standardise(sides | {"system": "s", "response": ""}, {}))
    assert spell(tokenizer, best.tokens) == "<|developer|>s<|end|><|user|>q<|end|><|assistant|>c"
    assert standardise({"completion": '[{"a": 1}]'}, {}) == {"completion": '[{"a": 1}]'}
    with pytest.raises(Dropped, match="no assistant turn"):
        encoder.conversation({"prompt": "q", "response": ""})
