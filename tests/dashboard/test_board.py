"""The dashboard, as a real TensorBoard server and a real browser show it."""

import json
import re
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect, sync_playwright
from torch import nn

from tests.callbacks.projects import Net, Points, Project, X, Y, fit
from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor

ODD_NAME = "<b>$x_1$*[y](z)"


class Pictures(Points):
    def example(self, row):
        return X[row : row + 16].reshape(1, 8, 12), Y[row]


class WithOwnDashboard(Net):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        layers = {ODD_NAME: nn.Linear(96, width), "out": nn.Linear(width, 3)}
        self.net = nn.ModuleDict(layers)

    def forward(self, x):
        return self.net["out"](self.net[ODD_NAME](x.flatten(1)).tanh())

    def on_train_start(self):
        self.logger.experiment.add_custom_scalars({"mine": {"loss": ["Multiline", ["train_loss"]]}})


def both():
    return StabilityMonitor(2, chaos_floor=True), StabilityEarlyStopping(patience=2)


class Server:
    def __init__(self, logdir):
        command = ["-m", "tensorboard.main", "--logdir", logdir, "--host=127.0.0.1", "--port=0"]
        self.process = subprocess.Popen(
            [sys.executable, *command], stderr=subprocess.PIPE, text=True
        )
        found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in self.process.stderr)
        self.url = next(filter(None, found))[0]

    def get(self, path, body=None):
        query = "" if body is None else f"?{urllib.parse.urlencode({'request': json.dumps(body)})}"
        with urllib.request.urlopen(f"{self.url}/data/{path}{query}", timeout=30) as response:
            return json.load(response)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    monitor, stopping = both()
    logger = TensorBoardLogger(logdir)
    Project(WithOwnDashboard, Pictures).fit(monitor, stopping, logger=logger, max_epochs=10)
    server = Server(logdir)
    try:
        while "final/stability" not in json.dumps(server.get("plugin/scalars/tags")):
            time.sleep(0.2)
        yield server, monitor
    finally:
        server.process.terminate()
        server.process.wait()


@pytest.mark.xdist_group("tensorboard")
def test_our_layout_stands_beside_the_users_and_every_chart_has_curves(served):
    server, monitor = served
    categories = {c["title"]: c for c in server.get("plugin/custom_scalars/layout")["category"]}
    assert categories.keys() == {"mine", "torchstab"}
    for chart in categories["torchstab"]["chart"]:
        patterns = chart["multiline"]["tag"]
        assert sum(any(re.match(p, tag) for p in patterns) for tag in monitor.report().history) >= 2


@pytest.mark.xdist_group("tensorboard")
def test_hparams_hold_the_users_columns_and_our_final_readings(served):
    server, monitor = served
    request = {"allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"], "sliceSize": 10}
    (group,) = server.get("plugin/hparams/session_groups", request)["sessionGroups"]
    assert group["hparams"] == {"width": 8, "torchstab/optimizer": "SGD", "torchstab/lr": 0.1}
    metrics = {metric["name"]["tag"]: metric["value"] for metric in group["metricValues"]}
    last = monitor.history["stability/parameter_distance"][-1][1]
    assert metrics["final/parameter_distance"] == pytest.approx(last)
    assert "hp_metric" in metrics


@pytest.mark.xdist_group("tensorboard")
@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs Chromium")
def test_every_tab_shows_in_a_browser(served):
    server, _ = served
    offline = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        for tab, text in {
            "custom_scalars": "Distance by layer",
            "images": "stability/tradeoff",
            "text": f"net.{ODD_NAME} (",
            "hparams": "final/parameter_distance",
        }.items():
            page = browser.new_page()
            page.goto(f"{server.url}/#{tab}")
            shown = page.get_by_text(text).locator("visible=true").first
            expect(shown).to_be_visible(timeout=60_000)
            page.close()
        browser.close()


def test_event_files_hold_the_figures_once(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    fit(StabilityMonitor(), logger=logger, max_epochs=30)
    assert sum(file.stat().st_size for file in Path(logger.log_dir).rglob("events.*")) < 250_000
