import json
import sys

import pytest
from torch import nn

from torchstab.recipes.benchmarks import optimizers as benchmark


def test_the_command_reports_every_optimizer_against_its_baseline(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "resnet18", lambda: nn.Linear(8, 8))
    benchmark.optimizers(tmp_path / "[red]runs", rounds=3)
    (path,) = tmp_path.rglob("results.json")
    baselines = {row["name"]: row["baseline"] for row in json.loads(path.read_text())["timings"]}
    assert baselines["HeavyBall"] == "SGD fused"
    assert baselines["NAG"] == "SGD fused Nesterov"
    assert baselines["SGLD"] == "torch-sgld"
    assert str(path) in capsys.readouterr().out


def test_ratios_are_taken_within_rounds():
    contenders = [benchmark.Contender(name, None, "theirs") for name in ("ours", "theirs")]
    seconds = {"ours": [2.0, 3.0, 40.0], "theirs": [1.0, 6.0, 20.0]}
    ours, theirs = benchmark.summarize("cpu", contenders, seconds)
    assert (ours.ratio, ours.milliseconds, theirs.ratio) == (2, 3000, 1)


def test_bad_input_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="--rounds"):
        benchmark.optimizers(tmp_path, rounds=1)
    monkeypatch.setitem(sys.modules, "torch_sgld", None)
    with pytest.raises(ValueError, match="`benchmarks` extra"):
        benchmark.optimizers(tmp_path)
