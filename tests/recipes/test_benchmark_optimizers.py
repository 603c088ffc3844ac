import sys

import pytest
from torch import nn

from tests.recipes.running import run
from torchstab.recipes.benchmarks import optimizers as benchmark


def test_the_command_reports_every_optimizer_against_its_baseline(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "resnet18", lambda: nn.Linear(8, 8))
    benchmark.optimizers(tmp_path / "[red]runs", rounds=3)
    (path,) = tmp_path.rglob("results.md")
    rows = [line.strip("| ").split(" | ") for line in path.read_text().splitlines()]
    baselines = {row[0]: row[-1] for row in rows}
    assert baselines["HeavyBall"] == "SGD fused"
    assert baselines["NAG"] == "SGD fused Nesterov"
    assert baselines["SGLD"] == "torch-sgld"
    assert str(path.parent) in capsys.readouterr().out


def test_ratios_are_taken_within_rounds():
    contenders = [benchmark.Contender(name, None, "theirs") for name in ("ours", "theirs")]
    seconds = {"ours": [2.0, 3.0, 40.0], "theirs": [1.0, 6.0, 20.0]}
    table = benchmark.summarize(contenders, seconds)
    assert table[["ratio", "ms"]].to_numpy().tolist() == [[2, 3000], [1, 6000]]


def test_bad_input_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    assert run("benchmark", "optimizers", "--rounds", 1) == 2
    monkeypatch.setitem(sys.modules, "torch_sgld", None)
    with pytest.raises(ValueError, match="`benchmarks` extra"):
        benchmark.optimizers(tmp_path)
