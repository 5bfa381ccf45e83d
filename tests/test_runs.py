from dataclasses import dataclass

import pytest

from jobs.sample_data import SampleDataSettings, write_sample_data
from llm.errors import UserError
from llm.runs import Run
from tests.helpers import raygpt


@dataclass
class Settings:
    out: str
    data: str = "a.txt"
    lr: float = 0.1
    workers: int = 1


def reopen(out, contents="x", **changes):
    return Run.open("train", Settings(str(out), **changes), {"data": contents}, free=("workers",))


def test_a_finished_run_gives_its_result_again(tmp_path):
    reopen(tmp_path).finish({"loss": 1.0})
    assert reopen(tmp_path, workers=2, data="moved.txt").result == {"loss": 1.0}


def test_another_run_is_refused_with_the_difference(tmp_path):
    reopen(tmp_path).finish({"loss": 1.0})
    with pytest.raises(UserError, match=r"--lr was 0\.1, and is now 0\.2"):
        reopen(tmp_path, lr=0.2)
    with pytest.raises(UserError, match="the contents of --data differ"):
        reopen(tmp_path, contents="y")


def test_a_run_that_saved_nothing_can_be_tried_with_other_settings(tmp_path):
    reopen(tmp_path)
    assert reopen(tmp_path, lr=0.2).result is None


@pytest.mark.parametrize("name", ["config.yaml", "tokenizer.json", "metrics.jsonl"])
def test_the_users_own_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("a: !mine")
    with pytest.raises(UserError, match="would overwrite"):
        reopen(tmp_path)
    assert (tmp_path / name).read_text() == "a: !mine"


def test_a_folder_that_another_process_is_writing_is_refused(tmp_path):
    settings = SampleDataSettings(out=str(tmp_path))
    running = Run.open("sample-data", settings, {})
    assert "in use" in raygpt("sample-data", "--out", tmp_path).stderr
    running.finish({})


@pytest.mark.parametrize("name", ["corpus.jsonl", "report.json", "chat_template.jinja"])
def test_a_users_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        write_sample_data(SampleDataSettings(out=str(tmp_path)))
