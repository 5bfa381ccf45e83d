import json
import os
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest

from jobs.commands import COMMANDS
from jobs.recipe import RecipeSettings, resolve, run_recipe
from jobs.sample_data import follows_rule
from llm.errors import UserError
from tests.helpers import await_until, background, living, raygpt


def stages(recipe, *flags):
    settings = COMMANDS["run"].parse([str(recipe), "--out", "/runs", *flags])
    return {stage.command.name: stage.settings for stage in resolve(settings)}


def test_stages_hand_over_and_flags_beat_the_recipe():
    flags = ["--sft.lr", "1e-5", "--pretrain.tokens=2M", "--ppo.data", "/runs/a b", "/runs/c"]
    found = stages("quickstart", *flags, "--sft.compile", "false")
    assert (found["prepare"].tokenizer, found["pretrain"].data) == (
        "/runs/tokenizer",
        ["/runs/prepare"],
    )
    assert (found["ppo"].model, found["ppo"].reward) == ("/runs/sft", ["/runs/reward"])
    assert (found["sft"].lr, found["sft"].batch_size, found["sft"].compile) == (1e-5, 64, False)
    assert (found["pretrain"].steps, found["pretrain"].tokens) == (None, "2M")
    assert found["ppo"].data == ["/runs/a b", "/runs/c"]


def test_prepare_reads_the_tokenizers_files_as_that_did():
    found = stages("quickstart", "--tokenizer.text-column", "body", "--tokenizer.skip-bad")
    assert (found["prepare"].text_column, found["prepare"].skip_bad) == ("body", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sft: {model: a, data: missing.jsonl}", "sft: missing.jsonl: no such file"),
        ("ppo: {model: a, data: /, reward: 'missing.py:f'}", "ppo: missing.py: no such file"),
        ("sft: {model: ./nope, data: /}", "sft: ./nope: no such file"),
        ("sft: {model: a, data: 'nope/*.jsonl'}", r"sft: nope/\*\.jsonl: no such file"),
        ("sft:\n  lr: 1\n  lr: 2", "lr comes twice"),
        ("stf: {}", "the nearest is 'sft'"),
        ("sft: [", "not valid YAML"),
        ("- sft", "must map each command"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        stages(tmp_path / "recipe.yaml")


def test_an_unknown_key_names_the_nearest(capsys):
    with pytest.raises(SystemExit, match="2"):
        stages("quickstart", "--ppo.kl-wieght", "1")
    assert "--kl-weight" in capsys.readouterr().err


@pytest.mark.slow
def test_the_quickstart_runs_with_no_compiler_and_is_then_skipped(tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name in ("bash", "sh", "uname"):  # Ray starts its workers through a shell.
        (tools / name).symlink_to(shutil.which(name))
    brief = [f"--{stage}.steps=2" for stage in ("pretrain", "sft", "reward", "ppo")]
    brief += [f"--{stage}.workers=1" for stage in ("sft", "reward", "ppo")]  # Quicker to start.
    line = ["run", "quickstart", "--out", tmp_path / "out", *brief, "--tour.questions=4", "--json"]
    bare = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")}
    done = raygpt(*line, env=bare | {"PATH": str(tools)})
    assert done.returncode == 0, done.stderr
    assert "no C++ compiler, so the plain path" in done.stderr
    assert f"raygpt serve --model {tmp_path}/out/ppo" in done.stderr
    results = json.loads(done.stdout)
    assert list(results["tour"]["follow_rule"]) == ["pretrain", "sft", "ppo"]

    pairs = Path(tmp_path, "out/sample-data/rule-made-pairs.jsonl").read_text().splitlines()
    assert all(
        follows_rule(p["chosen"]) > follows_rule(p["rejected"]) for p in map(json.loads, pairs)
    )
    again = raygpt(*line)
    assert again.stderr.count("is already finished") == 7
    assert json.loads(again.stdout)["ppo"] == results["ppo"]


@pytest.mark.slow
def test_ctrl_c_ends_a_server_with_all_its_processes(model_folder):
    with background("serve", "--model", model_folder, "--port", 0) as server:
        url = next(line for line in server.stderr if line.startswith("serving")).split()[-1]
        family = psutil.Process(server.pid).children(recursive=True)
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0
    await_until(lambda: not living(family), seconds=5)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(url.split(":")[2].removesuffix("/v1"))))


def test_a_recipe_that_exports_can_be_run_again(model_folder, tmp_path):
    (file := tmp_path / "r.yaml").write_text(f"export: {{model: {model_folder}, out: '{{out}}/m'}}")
    settings = RecipeSettings(recipe=str(file), out=str(tmp_path))
    assert run_recipe(settings) == run_recipe(settings) == {"export": {"out": f"{tmp_path}/m"}}
