import re
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchstab.recipes.cli import main


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["torchstab", *map(str, arguments)])
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # `seed_everything` sets them.
        monkeypatch.setenv(name, "0")
    with pytest.raises(SystemExit) as ending:
        main()
    return ending.value.code


def test_the_demo_learns_and_says_what_happened(tmp_path, monkeypatch, capsys):
    assert run(monkeypatch, "demo", "--epochs=4", "--logdir", tmp_path / "my runs") == 0
    output = capsys.readouterr().out
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 65
    assert "Restored the weights" in output
    assert f"tensorboard --logdir '{tmp_path}/my runs'" in output
    events = EventAccumulator(str(tmp_path / "my runs/demo/version_0")).Reload()
    assert len(events.Tags()["images"]) == 4


def test_the_overhead_benchmark_reports_time_and_memory(tmp_path, monkeypatch):
    arguments = ["--quick", "--repeats=1", "--case=transformer", "--logdir", tmp_path]
    assert run(monkeypatch, "benchmark", "overhead", *arguments) == 0
    row = (tmp_path / "benchmark-overhead/table.md").read_text().splitlines()[2].split("|")
    assert 0.5 < float(row[-2].strip(" x")) < 1.5


def test_bad_input_ends_with_a_message(monkeypatch):
    assert "Unknown case 'nope'" in run(monkeypatch, "benchmark", "overhead", "--case=nope")
