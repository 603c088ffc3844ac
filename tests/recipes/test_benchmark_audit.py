from dataclasses import replace

import pytest
import torch

from tests.recipes.running import run
from torchstab.recipes.benchmarks.audit import command, report
from torchstab.recipes.benchmarks.audit.sources import Definitions, Folders, Table
from torchstab.recipes.benchmarks.audit.tasks import DEVELOPMENT, EVALUATION, QUICK


def test_the_suites_share_no_source():
    def pools(tasks):
        fields = ("name", "half")
        return {(type(t.source), *(getattr(t.source, f, None) for f in fields)) for t in tasks}

    assert not pools(DEVELOPMENT) & pools(EVALUATION)
    first, second = (Table("letters", half).pool(Folders()).targets for half in (0, 1))
    assert torch.equal(torch.cat([first, second]), Table("letters").pool(Folders()).targets)


@pytest.mark.parametrize("task", QUICK[1:], ids=lambda task: task.noise)
def test_exactly_the_marked_labels_are_wrong(task):
    clean, noisy = QUICK[0].draw(3, Folders()), task.draw(3, Folders())
    assert torch.equal(noisy.is_wrong, noisy.train.targets != clean.train.targets)
    assert noisy.is_wrong.float().mean() == pytest.approx(task.share, abs=0.06)
    pairs = torch.stack([clean.train.targets, noisy.train.targets])[:, noisy.is_wrong]
    assert (pairs.unique(dim=1).shape[1] <= clean.outputs) == (task.noise == "confused")


def test_errors_are_root_mean_squares_and_coverage_is_a_share():
    def trial(value):
        guess = {"loss": {"value": value, "low": value - 2, "high": value + 2, "truth": 0}}
        return {"data": "a", "last": guess, "stopped": guess, "splits": {"loss": [(10, 4)]}}

    row = report.estimates([trial(1), trial(-7)]).loc["loss", "a"]
    assert row[["bias", "error", "split", "own split", "covered"]].tolist() == [-3, 5, 10, 6, 0.5]


def test_missing_data_is_named_with_its_remedy(tmp_path):
    with pytest.raises(ValueError, match="Install Debian's wordnet-base"):
        Definitions(0).pool(Folders(wordnet=tmp_path))


def test_the_command_writes_its_tables_and_runs_no_trial_twice(tmp_path, monkeypatch, capsys):
    pytest.importorskip("cleanlab")
    monkeypatch.setattr(command, "QUICK", [replace(task, epochs=4) for task in QUICK[:2]])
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
    assert len(written) == 3
