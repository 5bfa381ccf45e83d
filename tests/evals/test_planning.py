import itertools
from xml.etree import ElementTree

import numpy as np
import pytest

from jobs.planner import PlanSettings, plan
from jobs.scaling import ScalingSettings, scaling


def test_a_known_law_is_recovered_through_noise_and_an_outlier(tmp_path):
    def law(n, d):
        return 1.8 + 480 / n**0.35 + 2000 / d**0.37

    dice, grid = (
        np.random.default_rng(0),
        itertools.product(np.geomspace(1e7, 1e10, 7), np.geomspace(1e9, 1e12, 7)),
    )
    rows = [f"{n},{6 * n * d},{law(n, d) * dice.normal(1, 0.001)}" for n, d in grid]
    (file := tmp_path / "runs.csv").write_text(
        "\n".join(["Model Size,Training FLOP,loss", *rows, "1e8,1e19,9"])
    )
    result = scaling(ScalingSettings(data=str(file), flops=1e23, out=str(tmp_path)))
    for name, true in {"E": 1.8, "alpha": 0.35, "beta": 0.37}.items():
        assert result[name]["value"] == pytest.approx(true, abs=0.01)
        assert true - 0.02 < result[name]["interval"][0] < result[name]["interval"][1] < true + 0.02
    sizes = np.geomspace(1e9, 1e12, 999)
    assert result["parameters"]["value"] == pytest.approx(
        sizes[law(sizes, 1e23 / 6 / sizes).argmin()], rel=0.1
    )
    assert len(ElementTree.parse(tmp_path / "scaling.svg").findall("{*}circle")) == 50


@pytest.mark.parametrize(
    ("size", "tokens", "flops"), [("175B", "300B", 3.14e23), ("405B", "15.6T", 3.8e25)]
)
def test_published_runs_cost_their_published_flops(size, tokens, flops):
    assert plan(PlanSettings(model=size, tokens=tokens))["flops"] == pytest.approx(flops, rel=0.05)


def test_sharding_is_what_makes_a_large_model_fit():
    result = plan(PlanSettings(model="7b", gpus=8))
    assert [stage["fits"] for stage in result["pretraining"]] == [False, False, True, True]
    assert result["serving"]["cache_bytes_per_token"] == 128 << 10


def test_the_cost_is_that_of_the_stage_that_a_run_would_choose():
    assert [plan(PlanSettings(model="124m", gpus=n))["zero"] for n in (1, 8)] == [0, 2]
