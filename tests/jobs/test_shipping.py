import pytest

from jobs import shipping
from jobs.commands import COMMANDS
from jobs.recipe import resolve
from jobs.shipping import Shipment
from llm.errors import UserError


@pytest.fixture
def shipment(tmp_path, monkeypatch):
    files = {
        "my talks.jsonl": "{}",
        "code/judge.py": "import json\nfrom helpers import scale",
        "code/helpers/scale.py": "",
        "code/private.py": "PASSWORD = 1",
        "code/requirements.txt": "# Judging\nsympy>=1  # for sums\n",
        "sft/model/config.json": "{}",
        "sft/checkpoints/step-1/manifest.json": "{}",
        "recipe.yaml": "ppo: {data: my talks.jsonl, model: sft, reward: 'code/judge.py:score'}",
    }
    for name, text in files.items():
        (tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "home" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "home")
    return Shipment(tmp_path / "parcel")


@pytest.mark.parametrize(
    "words",
    [
        ["ppo", "--data", "my t*.jsonl", "--model=sft", "--reward", "code/judge.py:score"],
        ["run", "recipe.yaml"],
    ],
)
def test_a_job_finds_its_inputs_and_gets_nothing_else(shipment, words, monkeypatch):
    name, *flags = shipment.pack([*words, "--out", "s3://b/out"])
    monkeypatch.chdir(shipment.folder)
    settings = COMMANDS[name].parse(flags)
    settings = resolve(settings)[0].settings if name == "run" else settings

    code, _, function = settings.reward[0].partition(":")
    assert function == "score"
    assert all(
        (shipment.folder / p).is_file()
        for p in [*settings.data, code, f"{settings.model}/config.json"]
    )
    shipped = {file.name for file in shipment.folder.rglob("*.*")} - {"recipe.yaml"}
    assert shipped == {"my talks.jsonl", "config.json", "judge.py", "scale.py"}
    assert shipment.requirements == ["sympy>=1"]


def test_each_rewards_requirements_are_installed(shipment, tmp_path):
    (tmp_path / "home/other.py").write_text("")
    (tmp_path / "home/requirements.txt").write_text("six")
    rewards = ["--reward", "code/judge.py:score", "other.py:score"]
    shipment.pack(["ppo", "--data=s3://b/a", "--model=a/b", "--out=s3://b", *rewards])
    assert shipment.requirements == ["sympy>=1", "six"]


def test_a_database_is_never_copied(shipment, tmp_path):
    words = ["serve", "--model=a/b", "--tools=sql", "--database"]
    with pytest.raises(UserError, match="shared mount"):
        shipment.pack([*words, "recipe.yaml"])
    assert shipment.pack(whole := [*words, str(tmp_path / "home/recipe.yaml")]) == whole


def test_uris_and_hub_names_are_left_alone(shipment):
    words = ["sft", "--data", "s3://b/talks", "--model", "org/model", "--out", "/shared/out"]
    assert shipment.pack(words) == words


def test_a_large_local_input_is_refused(shipment, monkeypatch):
    monkeypatch.setattr(shipping, "MOST_BYTES", 1)
    with pytest.raises(UserError, match="object storage"):
        Shipment(shipment.folder).pack(
            ["sft", "--data=my talks.jsonl", "--model=a/b", "--out=s3://b"]
        )


def test_a_full_path_is_shipped_for_a_command_with_no_out(shipment, tmp_path):
    words = ["eval", "--model=a/b", "--data", str(tmp_path / "home/my talks.jsonl")]
    assert (shipment.folder / shipment.pack(words)[-1]).is_file()
