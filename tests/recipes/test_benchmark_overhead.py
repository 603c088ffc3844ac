import math

import pandas as pd
import pytest

from tests.recipes.running import run
from torchstab.recipes.benchmarks.overhead.command import cost_table


@pytest.mark.slow
def test_the_benchmark_has_a_row_for_each_trainer(tmp_path):
    arguments = ["--quick", "--cpu", "--repeats=1", "--case=top-third", "--size=small"]
    assert run("benchmark", "overhead", *arguments, "--logdir", tmp_path) == 0
    table = (tmp_path / "benchmark-overhead/results.md").read_text()
    for trainer in ("lightning", "attach", "loop"):
        assert f"| audit: top-third, small, {trainer} |" in table


def test_costs_are_geometric_means_with_students_interval_on_their_logs():
    seconds = {
        ("mlp, small, loop", 0, "plain"): 2,
        ("mlp, small, loop", 0, "audit"): 4,
        ("mlp, small, loop", 0, "fold by hand"): 1.5,
        ("mlp, small, loop", 1, "plain"): 2,
        ("mlp, small, loop", 1, "audit"): 4.41,
    }
    trials = pd.Series(seconds).rename_axis(["task", "seed", "method"]).to_frame("seconds")
    (row,) = cost_table(trials).itertuples(index=False)
    margin = 100 * math.expm1(12.706 * math.log(1.05))
    assert tuple(row) == pytest.approx((2, 2.1, margin, 4.75), rel=1e-3)
