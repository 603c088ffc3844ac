"""Outside state and files under Lightning, against separate runs of plain Lightning."""

import builtins
import gc
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.data import TensorDataset

from tests.callbacks.projects import (
    Net,
    Project,
    X,
    Y,
    assert_same_weights,
    swapped_rows,
    with_validation,
)
from torchstab import Swap, UnsupportedSetupError
from torchstab.callbacks import StabilityMonitor

pytestmark = pytest.mark.filterwarnings("error::torchstab.StabilityWarning")

STATE = {}


class KeepsItsBest(Net):
    """Late in the run, a global and a file start to follow its own loss, and to steer it."""

    def __init__(self):
        super().__init__()
        STATE.clear()
        STATE.update(best=9.0, scale=1.0, rows=[])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if self.current_epoch >= 1:
            STATE["rows"].append(loss.item())
        return loss * STATE["scale"] * min(STATE["best"], 1)

    def validation_step(self, batch, batch_idx):
        if self.current_epoch >= 1 and (loss := self.loss(batch).item() / 2) < STATE["best"]:
            STATE["best"] = loss
            torch.save(self.state_dict(), "best.tmp")
            os.replace("best.tmp", "best.pt")

    def on_train_end(self):
        self.load_state_dict(torch.load("best.pt"))


class Anneals(L.Callback):
    def on_train_batch_start(self, *_):
        STATE["scale"] *= 0.95


def test_globals_and_files_are_each_runs_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(KeepsItsBest, loaders=with_validation, callbacks=lambda: [Anneals()])
    plain, left = project.fit().lightning_module, (dict(STATE), Path("best.pt").read_bytes())
    monitor = StabilityMonitor([Swap(3, 3), Swap(17, 5)])
    assert_same_weights(project.fit(monitor).lightning_module, plain)
    assert left == (STATE, Path("best.pt").read_bytes())
    for swap, shadow in zip(monitor.swaps, monitor.shadows, strict=True):
        assert_same_weights(shadow, project.fit(rows=swapped_rows(swap)).lightning_module)


def test_soft_labels_in_the_data_set_are_refused_and_a_buffer_works():
    class Relabels(Net):
        def __init__(self):
            super().__init__()
            self.targets = targets

        def loss(self, batch):
            inputs, soft, index = batch
            logits = self(inputs)
            self.targets[index] = 0.9 * soft + 0.1 * logits.detach().softmax(1)
            return F.cross_entropy(logits, soft)

    class InABuffer(Relabels):
        def __init__(self):
            Net.__init__(self)
            self.register_buffer("targets", targets.clone())

        def loss(self, batch):
            return super().loss((batch[0], self.targets[batch[2]], batch[2]))

    def data(rows):
        return TensorDataset(X[list(rows)], targets, torch.arange(24))

    targets, swap = F.one_hot(Y[:24]).float(), Swap(range(12), range(12, 24))
    with pytest.raises(UnsupportedSetupError, match=r"Training changes .*buffer"):
        Project(Relabels, data).fit(StabilityMonitor(swap, probe=data(range(24))))
    project, monitor = Project(InABuffer, data), StabilityMonitor(Swap(3, 3))
    assert_same_weights(project.fit(monitor).lightning_module, project.fit().lightning_module)
    assert_same_weights(monitor.shadows[0], project.fit().lightning_module)


class Fails(Net):
    def on_train_epoch_end(self):
        raise KeyError


@pytest.mark.parametrize("module", [Net, Fails])
def test_nothing_stays_installed_after_a_fit(module, monkeypatch):
    def installed():
        hooks = list(gc.callbacks), dict(_global_optimizer_pre_hooks), dict(vars(torch.Tensor))
        return type(builtins.open), threading.Thread.start, signal.getsignal(signal.SIGINT), hooks

    def partly_frozen():
        (model := module()).net[0].requires_grad_(False)
        return model

    gc.collect()
    Project().fit()
    monkeypatch.setattr(sys, "addaudithook", lambda _: pytest.fail("It could not be removed."))
    before, monitor = installed(), StabilityMonitor(2)
    with suppress(KeyError):
        Project(partly_frozen).fit(monitor)
    assert len(monitor.shadows) == 2
    assert installed() == before
