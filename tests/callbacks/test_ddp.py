"""Two processes with gloo on loopback. Every wait has a time-out, so a hang fails."""

import os
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.callbacks.projects import Net, Project, assert_same_weights, distance
from torchstab import Swap
from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor

ROOT = Path(__file__).parents[2]
JOB = ["-m", "tests.callbacks.ddp_job"]


def run_together(commands):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    jobs = [psutil.Popen([sys.executable, *c], cwd=ROOT, env=environment) for c in commands]
    try:
        assert [job.wait(timeout=200) for job in jobs] == [0] * len(jobs)
    finally:
        for job in filter(psutil.Process.is_running, jobs):
            for process in [*job.children(recursive=True), job]:
                process.kill()


def torchrun(folder):
    rendezvous = [
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_network_port()}",
    ]
    return [
        ["-m", "torch.distributed.run", *rendezvous, f"--node-rank={node}", *JOB, folder, "2"]
        for node in range(2)
    ]


@pytest.mark.parametrize(
    "launch",
    [lambda folder: [[*JOB, folder, "1"]], pytest.param(torchrun, marks=pytest.mark.slow)],
    ids=["ddp", "nodes"],
)
def test_guarantees_hold_and_ranks_agree(tmp_path, launch):
    run_together(launch(str(tmp_path)))
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    for name, own in first.items():
        for key in ("history", "decision", "hits"):
            assert own[key] == second[name][key]
        assert own["hits"] == [own["decision"][2]] * 2
        assert (own["resumed_null"], own["resumed_hits"]) == (0, [2, 2])
        for actual, expected in own["pairs"] + second[name]["pairs"]:
            assert_same_weights(actual, expected)
    assert first["automatic"]["decision"][1] is not None


def test_ddp_spawn_brings_the_results_back():
    before = dict(os.environ)
    monitor = StabilityMonitor([Swap(17, 5), Swap(3, 3)])
    stopping = StabilityEarlyStopping(restore_best=False, patience=1, metric="loss", smooth=False)
    try:
        trainer = Project().fit(monitor, stopping, strategy="ddp_spawn", devices=2, max_epochs=20)
    finally:
        os.environ.clear()
        os.environ.update(before)
    main = trainer.lightning_module
    assert_same_weights(monitor.shadows[1], main)
    last = monitor.history["stability/parameter_distance_max"][-1][1]
    assert last == pytest.approx(distance(main, monitor.shadows[0]), rel=1e-5)
    assert stopping.stopped_epoch == stopping.best_epoch + 1
    assert stopping.reason in monitor.summary()


class BuildsItsMonitor(Net):
    def configure_callbacks(self):
        return StabilityMonitor()


@pytest.mark.slow
def test_ddp_spawn_ends_well_if_the_callback_exists_only_in_the_workers():
    options = {"strategy": "ddp_spawn", "devices": 2, "max_epochs": 1}
    with mock.patch.dict(os.environ):
        trainer = Project(BuildsItsMonitor).fit(**options)
    assert trainer.state.finished


@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_sigterm_to_one_process_ends_both(rank):
    port = str(find_free_network_port())
    run_together([["-m", "tests.callbacks.sigterm_job", port, str(rank)]])
