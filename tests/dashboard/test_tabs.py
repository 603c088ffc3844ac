"""What a real TensorBoard shows of a folder with every awkward kind of run in it."""

import math
import re

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from tests.dashboard.reports import MARKUP, audited, monitored, stopped
from tests.dashboard.server import Server
from torchstab import tags
from torchstab.dashboard.board import Board
from torchstab.dashboard.folders import Destination
from torchstab.dashboard.report import Report

pytestmark = pytest.mark.xdist_group("tensorboard")
OWN_LAYOUT = {"mine": {"loss": ["Multiline", ["train_loss"]], "band": ["Margin", ["a", "b", "c"]]}}
RUNS = ("killed", "moved", "bare", "early", "nan")
NAME = {run: f"version_{number}" for number, run in enumerate(RUNS)}


def board_on(logger):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.25)
    return Board(Destination(logger.experiment, f"{logger.log_dir}/torchstab"), [optimizer])


def log(logger, report, first=0, last=math.inf, shift=0):
    readings = [(step, tag, v) for tag, points in report.history.items() for step, v in points]
    for step, tag, value in sorted(readings):
        if first <= step <= last:
            logger.log_metrics({tag: value + shift}, step)


def train(logger, report, first_step=None, width=None):
    board = board_on(logger)
    if width is not None:
        logger.log_hyperparams({"width": width})
    earlier = {t: [p for p in ps if p[0] < (first_step or 0)] for t, ps in report.history.items()}
    board.open(lambda: Report(earlier), first_step)
    log(logger, report, first_step or 0)
    board.close(lambda: report, 49)
    logger.finalize("success")


def everything():
    report, audit = stopped(floor=0.1), audited()
    report.history |= audit.history
    report.audit = audit.audit
    return report


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")

    def logger(run):
        return TensorBoardLogger(root, name="", version=NAME[run])

    # Its checkpoint is of step 29. Step 29 never reached the disk, and steps 39 and 49 did.
    killed = logger("killed")
    board_on(killed)
    killed.log_hyperparams({"width": 2})
    log(killed, monitored(), last=19)
    log(killed, monitored(), first=39, shift=100)
    killed.finalize("failed")
    train(logger("killed"), monitored(), first_step=30, width=2)
    train(logger("moved"), everything(), first_step=30, width=3)

    train(logger("bare"), monitored())
    (early := logger("early")).log_hyperparams({"width": 5})
    early.experiment.add_custom_scalars(OWN_LAYOUT)
    train(early, monitored())
    train(logger("nan"), monitored(final_loss=math.nan), width=6)
    return root


@pytest.fixture(scope="module", params=[True, False], ids=["fast loader", "python loader"])
def server(logdir, request):
    with Server(logdir, fast=request.param) as started:
        started.wait_for("final/train_loss", len(RUNS))
        yield started


def test_there_are_no_sub_runs(server):
    assert sorted(server.get("runs")) == sorted(NAME.values())


@pytest.mark.parametrize("run", ["killed", "moved"])
def test_a_resumed_run_shows_its_whole_history_once(server, run):
    assert server.scalars(NAME[run], tags.DISTANCE) == monitored().history[tags.DISTANCE]


def test_hparams_hold_the_users_columns_and_ours_whenever_theirs_were_logged(server):
    rows = server.rows()
    assert [rows[NAME[run]].get("width") for run in RUNS] == [2, 3, None, 5, 6]
    for run in ("killed", "bare", "early"):
        row = rows[NAME[run]]
        assert (row["torchstab/optimizer"], row["torchstab/lr"]) == ("SGD", 0.25)
        assert (row["final/parameter_distance"], row["final/train_loss"]) == (5, 0.25)
    assert rows[NAME["moved"]]["final/parameter_distance"] == 3
    assert [tag for tag in rows[NAME["nan"]] if tag.startswith("final/")] == ["final/train_loss"]


def test_whichever_run_tensorboard_takes_its_columns_from_has_ours(logdir):
    for run in set(RUNS) - {"bare"}:
        events = EventAccumulator(str(logdir / NAME[run])).Reload()
        content = events.SummaryMetadata(metadata.EXPERIMENT_TAG).plugin_data.content
        experiment = metadata.parse_experiment_plugin_data(content)
        columns = [info.name for info in experiment.hparam_infos]
        assert columns == ["width", "torchstab/optimizer", "torchstab/lr"]
        assert {"hp_metric", "final/gap"} < {info.name.tag for info in experiment.metric_infos}


def test_hyperparameters_that_are_logged_after_the_fit_are_not_hidden(tmp_path):
    train(logger := TensorBoardLogger(tmp_path), Report())
    logger.log_hyperparams({"width": 1})
    logger.finalize("success")
    row = EventAccumulator(logger.log_dir).Reload().SummaryMetadata(metadata.SESSION_START_INFO_TAG)
    assert "width" in metadata.parse_session_start_info_plugin_data(row.plugin_data.content).hparams


@pytest.mark.parametrize("width", [None, 2])
def test_other_runs_get_no_file_and_the_writer_keeps_no_patch(tmp_path, width):
    (other := TensorBoardLogger(tmp_path, "", 0)).log_hyperparams({"width": 1})
    other.finalize("success")
    before = {path: path.read_bytes() for path in tmp_path.glob("version_0/*")}
    logger = TensorBoardLogger(tmp_path, "", 1)
    owners = (logger.experiment, logger.experiment.file_writer)
    names = [set(vars(owner)) for owner in owners]
    train(logger, Report(), width=width)
    assert {path: path.read_bytes() for path in tmp_path.glob("version_0/*")} == before
    assert [set(vars(owner)) for owner in owners] == names


def test_our_charts_stand_beside_the_users_and_each_has_curves(server):
    categories = {c["title"]: c for c in server.get("plugin/custom_scalars/layout")["category"]}
    assert categories.keys() == {"mine", "torchstab"}
    assert categories["mine"]["chart"] == [
        {"title": "loss", "multiline": {"tag": ["train_loss"]}},
        {"title": "band", "margin": {"series": [{"value": "a", "lower": "b", "upper": "c"}]}},
    ]
    charts, logged = categories["torchstab"]["chart"], everything().history
    assert len({chart["title"] for chart in charts}) == len(charts) == 8
    for chart in charts:
        if "margin" in chart:
            assert set(chart["margin"]["series"][0].values()) <= logged.keys()
        else:
            assert any(re.match(p, tag) for p in chart["multiline"]["tag"] for tag in logged)


def test_the_monitor_alone_has_no_chart_of_another_study_and_keeps_an_earlier_layout(tmp_path):
    (logger := TensorBoardLogger(tmp_path)).experiment.add_custom_scalars(OWN_LAYOUT)
    train(logger, monitored())
    events = EventAccumulator(logger.log_dir).Reload()
    layout = events.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0]
    assert b"mine" in layout
    assert b"Distance by layer" in layout
    assert b"early_stopping" not in layout
    assert b"audit" not in layout


@pytest.mark.slow
def test_every_tab_shows_in_a_browser(server, browser):
    for tab, text in {
        "custom_scalars": "Generalization gap, with its 95% interval",
        "images": "stability/estimates",
        "text": f"The layers that moved most: {MARKUP}",
        "hparams": "final/parameter_distance",
    }.items():
        page = browser.new_page()
        page.goto(f"{server.url}/#{tab}", timeout=120_000)
        expect(page.get_by_text(text).locator("visible=true").first).to_be_visible(timeout=120_000)
        page.close()
