from dataclasses import replace

import pandas as pd
import pytest

from tests.recipes.running import run
from torchstab.recipes.benchmarks import suites
from torchstab.recipes.benchmarks.audit import report
from torchstab.recipes.benchmarks.audit.by_hand import MAPIE, SPLIT, run_by_hand
from torchstab.recipes.benchmarks.sources import Folders, Table
from torchstab.recipes.benchmarks.tasks import Task


def test_errors_are_root_mean_squares_and_coverage_is_a_share():
    columns = ["estimate", "test", "covered", "width", "squared error"]
    rows = {
        ("a", 0, "audit"): [1, 0, 1, 4, None],
        ("a", 1, "audit"): [-7, 0, 0, 35.2, None],
        ("a", 0, "audit, after a stop"): [9, 9, 1, 1, None],
        ("a", 0, SPLIT): [None, None, None, None, 100],
    }
    results = pd.DataFrame(rows, [f"loss {name}" for name in columns], dtype=float).T
    found = report.estimates(results.rename_axis(["task", "seed", "method"]), "loss").loc["a"]
    assert found.tolist() == pytest.approx([-3, 5, 0.5, 0.5, 0.5, 1])


@pytest.mark.parametrize("table", ["satellite", "concrete"])
def test_the_conformal_peers_cover_what_they_promise(table):
    figures = run_by_hand(Task(table, Table(table), 600, 200, 6, "Adam", 0.01), 0, Folders())
    for peer in (SPLIT, MAPIE):
        assert figures[peer]["90% held"] == pytest.approx(0.9, abs=0.06)
        assert figures[peer]["95% size"] > figures[peer]["90% size"]


def test_the_command_writes_its_tables_and_runs_no_trial_twice(tmp_path, monkeypatch, capsys):
    tasks = [replace(task, epochs=4) for task in suites.AUDIT["quick"]]
    monkeypatch.setitem(suites.AUDIT, "quick", tasks)
    assert run("benchmark", "audit", "--quick", "--logdir", tmp_path) == 0
    folder = tmp_path / "benchmark-audit" / "quick"
    tables = (folder / "results.md").read_text()
    precision = float(tables.split("| audit | ")[1].split()[0])
    assert precision > 0.8
    assert (folder / "results.png").exists()
    assert str(folder) in capsys.readouterr().out
    written = {path: path.stat().st_mtime_ns for path in folder.glob("*/*.json")}
    assert run("benchmark", "audit", "--quick", "--logdir", tmp_path) == 0
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert len(written) == 10
