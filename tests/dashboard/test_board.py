"""What real runs leave in their log folders."""

import json
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks.projects import Linear, Points, Project, X, Y, fit, shuffled
from torchstab import Audit, Monitor, StabilityLoop, StabilityWarning, Stopping, Swap, tags
from torchstab.callbacks import StabilityMonitor
from torchstab.dashboard import board


class Pictures(Points):
    def __init__(self, rows):
        super().__init__(rows)
        self.paths = [f"private_{row}.png" for row in self.rows]

    def example(self, row):
        return X[row].expand(16, 6).reshape(1, 8, 12), Y[row]


class Viewer(Linear):
    def forward(self, x):
        return self.net(x.flatten(1)[:, :6])


class BreakOff(L.Callback):
    def __init__(self, error):
        self.error = error

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 16:
            raise self.error


def written(folder):
    return json.loads(Path(folder, "torchstab", "summary.json").read_text())


def scalars(folder, tag):
    points = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload().Tensors(tag)
    return [(point.step, float(make_ndarray(point.tensor_proto))) for point in points]


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_any_logger_gets_the_two_files(tmp_path, kind):
    monitor, logger = StabilityMonitor(), kind(tmp_path)
    fit(monitor, module=Linear, logger=logger)
    assert written(logger.log_dir) == monitor.to_dict()
    page = Path(logger.log_dir, "torchstab", "report.html").read_text(encoding="utf-8")
    assert monitor.summary().splitlines()[0] in page
    assert sum(file.stat().st_size for file in Path(logger.log_dir).rglob("events.*")) < 100_000


@pytest.mark.parametrize(
    ("error", "ending"), [(KeyboardInterrupt(), "interrupted"), (OSError("no disk"), "failed")]
)
def test_a_run_that_breaks_off_has_the_verdict_of_its_last_check(tmp_path, error, ending):
    logger = CSVLogger(tmp_path)
    with pytest.raises((SystemExit, type(error))):
        fit(StabilityMonitor(), BreakOff(error), module=Linear, logger=logger)
    found = written(logger.log_dir)
    assert (found["ending"], found["monitor"]["step"]) == (ending, 11)
    assert found["verdict"] in ("stable", "not stable")


@pytest.mark.parametrize("version", [0, 1], ids=["same folder", "new folder"])
def test_a_resumed_fit_shows_the_curve_of_an_unbroken_one(tmp_path, version):
    def run(*callbacks, version, **options):
        logger = TensorBoardLogger(tmp_path, "", version, prefix="p")
        project = Project(Linear, loaders=lambda data: shuffled(data, shuffle=False))
        project.fit(StabilityMonitor(), *callbacks, logger=logger, **options)
        return scalars(logger.log_dir, f"p-{tags.DISTANCE}")

    saving = ModelCheckpoint(tmp_path, "last")
    with pytest.raises(OSError, match="killed"):
        run(saving, BreakOff(OSError("killed")), version=0, enable_checkpointing=True)
    assert run(version=version, ckpt_path=saving.best_model_path) == run(version=2)


@pytest.mark.parametrize("show_data", [True, False])
def test_one_argument_keeps_pictures_and_names_out_of_the_logs(tmp_path, show_data):
    logger = TensorBoardLogger(tmp_path)
    Project(Viewer, Pictures).fit(StabilityMonitor(show_data=show_data), logger=logger)
    logs = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (b"private" in logs) == (b"stability/examples" in logs) == show_data


def test_two_loops_in_one_folder_are_two_runs_with_their_own_rates(tmp_path):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

    for folder, rate in ((tmp_path, 0.5), (tmp_path / "run_2", 0.25)):
        model, loader = torch.nn.Linear(6, 3), shuffled(Points())
        optimizer = torch.optim.SGD(model.parameters(), rate)
        with StabilityLoop(model, optimizer, loader=loader, loss=loss, logdir=tmp_path) as run:
            for batch in loader:
                run.step(step, batch)
        events = EventAccumulator(str(folder)).Reload()
        row = events.SummaryMetadata(metadata.SESSION_START_INFO_TAG).plugin_data.content
        settings = metadata.parse_session_start_info_plugin_data(row).hparams
        assert settings["torchstab/lr"].number_value == rate
        assert scalars(folder, tags.DISTANCE) == [
            (5, pytest.approx(run.history[tags.DISTANCE][0][1]))
        ]


def test_a_long_run_is_reported_while_it_lasts(tmp_path, monkeypatch):
    class Reader(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.found = written(logger.log_dir)

    monkeypatch.setattr(board, "FIRST_REFRESH_SECONDS", 0)
    logger, reader = CSVLogger(tmp_path), Reader()
    fit(StabilityMonitor(), reader, module=Linear, logger=logger, max_epochs=2)
    assert (reader.found["ending"], reader.found["last_step"]) == ("running", 5)


def test_a_refused_run_leaves_an_earlier_report(tmp_path):
    fit(StabilityMonitor(), module=Linear, logger=TensorBoardLogger(tmp_path, "", ""))
    earlier = written(tmp_path)
    with pytest.raises(ValueError, match="out of range"):
        fit(StabilityMonitor(Swap(999, 0)), logger=TensorBoardLogger(tmp_path, "", ""))
    assert written(tmp_path) == earlier


def test_a_report_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "torchstab").write_text("the user's")
    with pytest.warns(StabilityWarning, match="could not be written"):
        fit(StabilityMonitor(), module=Linear, logger=CSVLogger(tmp_path, "", ""))
    assert (tmp_path / "torchstab").read_text() == "the user's"


@pytest.mark.filterwarnings("ignore::torchstab.StabilityWarning")
@pytest.mark.parametrize("kind", [Monitor, Stopping, lambda: Audit(2)])
@pytest.mark.parametrize("rate", [1e-7, 0.3])
def test_a_constant_in_the_loss_changes_no_verdict(kind, rate):
    def verdict(constant):
        def loss(model, batch):
            return F.cross_entropy(model(batch[0]), batch[1], reduction="none") + constant

        def step(model, optimizer, batch):
            optimizer.zero_grad()
            loss(model, batch).mean().backward()
            optimizer.step()

        torch.manual_seed(0)
        inputs, model, study = torch.randn(120, 6), torch.nn.Linear(6, 3), kind()
        loader = DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), 40)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        with StabilityLoop(model, optimizer, loader=loader, loss=loss, studies=[study]) as run:
            for _ in range(4):
                for batch in loader:
                    run.step(step, batch)
                run.end_epoch()
        return study.to_dict()["verdict"]

    assert verdict(-5) == verdict(0) == verdict(50)
    assert (verdict(50) == "did not learn") == (rate < 1e-3)
