import io
import json
import signal
import sys

import pytest

from jobs import cli
from jobs.commands import COMMANDS
from llm import cluster
from llm.console import output
from llm.data.bpe import TokenizerSettings, train_tokenizer
from llm.storage import Location
from llm.tokenizer import Tokenizer
from tests.helpers import CONFIG, random_model, write_records


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, where starting Ray is a failure."""
    monkeypatch.setattr(cluster, "connect", lambda: pytest.fail("Ray was started"))
    monkeypatch.setattr(cluster, "disconnect", lambda: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(output, "quiet", False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["raygpt", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def foreign(home, corpus):
    """A model with another tokenizer."""
    out = home / "foreign"
    train_tokenizer(TokenizerSettings(data=[str(corpus)], out=str(out), vocab_size=300))
    random_model(CONFIG, Tokenizer.open(str(out))).save(Location.of(out))
    return out


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(command, name):
    status, printed, _ = command(name, "--help")
    assert status == 0
    assert f"raygpt {name}" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pretrian", "the nearest is 'pretrain'"),
        ("pretrain --data {shards} --model tiny --out {out} --stepz 3", "--steps"),
        ("tokenizer --data missing.txt --out {out}", "missing.txt: no such file"),
        ("pretrain --data {corpus} --model tiny --out {out}", "run `raygpt prepare`"),
        ("pretrain --data {shards} --model {foreign} --out {out}", "another tokenizer"),
        ("eval --data {shards} --model {foreign}", "another tokenizer"),
        ("pretrain --data {shards} --model ./tinny --out {out}", "The presets are"),
        ("pretrain --data {shards} --model tiny --out {out} --workers 4096", "this machine has"),
        ("pretrain --data {shards} --model tiny --out {out} --steps 0", "--steps must be above 0"),
        ("pretrain --data {shards} --model tiny --out {out} --tokens lots", "--tokens lots"),
        (
            "pretrain --data {shards} --model 7b --out {out} --micro-batch-tokens 99999999",
            "does not fit",
        ),
        ("sft --data {corpus} --model {model} --out {out}", "corpus.jsonl:1: no prompt"),
        ("reward --data {talks} --model {model} --out {out}", "talks.jsonl:1: a preference needs"),
        ("generate --model {model} --prompt a --max-tokens 999", "context of 192"),
        ("serve --model {out}", "no such model folder"),
    ],
)
def test_a_mistake_exits_2_before_ray_starts(
    command, line, message, shards, corpus, foreign, model_folder, tmp_path
):
    talks = write_records(tmp_path / "talks.jsonl", [{"prompt": "a", "completion": "b"}])
    places = {"shards": shards, "corpus": corpus, "foreign": foreign, "model": model_folder}
    status, printed, complaint = command(
        *line.format(out=tmp_path / "out", talks=talks, **places).split()
    )
    assert (status, printed) == (2, "")
    assert message in complaint
    assert {file.name for file in tmp_path.glob("out/*")} <= {"config.yaml", ".lock"}


def test_generate_prints_text_or_one_json_object(command, model_folder, tokenizer):
    line = [
        "generate",
        "--model",
        model_folder,
        "--prompt",
        "A class",
        "--max-tokens",
        12,
        "--seed",
        4,
    ]
    text, result = command(*line)[1], json.loads(command(*line, "--json")[1])
    assert text == result["text"] + "\n" == tokenizer.decode(result["token_ids"]) + "\n"
    assert len(result["token_ids"]) == 12


def test_chat_answers_each_line_and_forgets_what_no_longer_fits(command, model_folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"Question {n}\n" for n in range(12))))
    status, printed, notices = command(
        "chat", "--model", model_folder, "--max-tokens", 16, "--system", "Hi", "--json"
    )
    messages = json.loads(printed)["messages"]
    assert status == 0
    assert "forgotten" in notices
    assert [message["role"] for message in messages[:3]] == ["system", "user", "assistant"]
    assert messages[-2]["content"] == "Question 11"


def test_a_report_overlays_runs_and_keeps_text_as_text(command, tmp_path):
    sample = {"prompt": "<script>alert(1)</script>", "response": "a & b"}
    for name in "ab":
        (tmp_path / name).mkdir()
        rows = [{"step": step, "loss": None if step == 3 else 9 / step} for step in range(1, 999)]
        write_records(
            tmp_path / name / "metrics.jsonl", [*rows, {"step": 999, "samples": [sample]}]
        )
    page = tmp_path / "page.html"
    for _ in range(2):
        assert command("report", tmp_path / "a", tmp_path / "b", "--out", page)[0] == 0
    html = page.read_text()
    assert html.count("<polyline") == html.count("&lt;script&gt;") == 2
    assert "<script" not in html
    assert "http" not in html
    assert command("report", tmp_path / "a", "--out", tmp_path / "b" / "metrics.jsonl")[0] == 2
