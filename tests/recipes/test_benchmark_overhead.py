import json

import pytest

from tests.recipes.running import run
from torchstab.recipes.benchmarks.overhead.cases import CASES
from torchstab.recipes.benchmarks.overhead.measuring import Cost


def test_the_benchmark_finds_that_a_checkpoint_holds_frozen_weights_once(tmp_path):
    arguments = ["--quick", "--repeats=1", "--case=stopping-frozen", "--logdir", tmp_path]
    assert run("benchmark", "overhead", *arguments) == 0
    (cost,) = json.loads((tmp_path / "benchmark-overhead/results.json").read_text())["costs"]
    assert 1 < cost["checkpoint_ratio"] < 1.1
    assert "stopping-frozen" in (tmp_path / "benchmark-overhead/table.md").read_text()


def test_the_interval_is_students_on_the_logs_of_the_ratios():
    cost = Cost(CASES[0], "cpu", 1, [1.0, 4.0], 1, 1, 1, 1, 1, None)
    assert cost.ratio == pytest.approx(2)
    assert cost.margin == pytest.approx(12.706 * 0.6931, rel=1e-3)
