import runpy
import sys
from pathlib import Path

import pytest

from tests.helpers import metrics, write_records


@pytest.mark.slow
def test_a_script_adds_an_objective_and_a_reward(model_folder, tmp_path, monkeypatch):
    records = [{"prompt": f"Count to {n}", "completion": "No."} for n in range(40)]
    data = write_records(tmp_path / "talks.jsonl", records)
    monkeypatch.setattr(sys, "argv", ["", model_folder, data, str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/extend.py"), run_name="__main__")
    losses = metrics(tmp_path / "focal")
    assert losses[-1] < losses[0]
    assert all(-2 < reward < 0 for reward in metrics(tmp_path / "grpo", "reward"))
