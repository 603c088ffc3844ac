"""Log and checkpoint folders that are URLs."""

import json
import os

import fsspec
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from tests.callbacks.projects import Linear, Points, fit, shuffled
from torchstab import StabilityLoop, Stopping
from torchstab.callbacks import StabilityEarlyStopping
from torchstab.dashboard.events import find_events

FILES = fsspec.filesystem("memory")


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield f"memory://{tmp_path.name}"
    FILES.rm(tmp_path.name, recursive=True)
    assert not [name for name in os.listdir() if name.startswith("memory")]


def has_dashboard(folder):
    return any(find_events(folder, ["stability/summary"]))


@pytest.mark.filterwarnings("ignore:The held-out loss only tracks")
@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_lightning_writes_the_report_and_the_kept_checkpoint(url, kind, monkeypatch):
    stopping, logger = StabilityEarlyStopping(), kind(url)
    contribute = Stopping.contribute

    def with_a_file(study, report):
        contribute(study, report)
        report.files["answer.json"] = "42"

    monkeypatch.setattr(Stopping, "contribute", with_a_file)
    options = {"logger": logger, "enable_checkpointing": True, "max_epochs": 6}
    fit(stopping, ModelCheckpoint(), module=Linear, **options)
    assert json.loads(FILES.cat(f"{logger.log_dir}/torchstab/summary.json")) == stopping.to_dict()
    assert stopping.best_model_path.startswith(f"{logger.log_dir}/checkpoints/kept-")
    assert FILES.exists(stopping.best_model_path)
    for folder in ("torchstab", "checkpoints"):
        assert FILES.cat(f"{logger.log_dir}/{folder}/answer.json") == b"42"
    assert has_dashboard(logger.log_dir) == (kind is TensorBoardLogger)
    assert FILES.cat(stopping.save_report(f"{url}/mine.html")).startswith(b"<!doctype")


def test_each_loop_gets_a_folder_of_its_own(url):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def step(model, optimizer, batch):
        loss(model, batch).backward()
        optimizer.step()

    for folder in (url, f"{url}/run_2"):
        model, loader = torch.nn.Linear(6, 3), shuffled(Points())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with StabilityLoop(model, optimizer, loader=loader, loss=loss, logdir=url) as run:
            for batch in loader:
                run.step(step, batch)
        assert FILES.exists(f"{folder}/torchstab/report.html")
        assert has_dashboard(folder)
