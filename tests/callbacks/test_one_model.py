"""Guarantee E: after a stop, every way to get the model gives the one that was judged and kept."""

import copy
import os

import lightning as L
import pytest
import schedulefree
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks as cb
from torch.utils.data import DataLoader

from tests.callbacks.projects import (
    QUIET,
    Linear,
    Points,
    Project,
    Validated,
    X,
    Y,
    assert_same_weights,
    shuffled,
    swapped_rows,
    with_validation,
)
from tests.callbacks.training_setups import Deterministic, ScoredGan, moving_average, optimized
from torchstab import StabilityWarning, Swap
from torchstab.callbacks import StabilityEarlyStopping, UseSolution
from torchstab.optim import NAG, ProximalPoint

pytestmark = pytest.mark.filterwarnings("ignore:.*was called without a model")
HELDOUT = "early_stopping/heldout_loss"
FRESH = range(200, 240)


class Tested(Validated):
    __test__ = False

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def stopper(**options):
    return StabilityEarlyStopping(metric="loss", smooth=False, patience=3, **options)


def saving(folder, project, *callbacks, **options):
    settings = {"max_epochs": 60, "enable_checkpointing": True, "default_root_dir": folder}
    return project.fit(*callbacks, **settings | options)


@pytest.mark.parametrize("averaged", [False, True])
def test_every_way_to_get_the_model_gives_the_kept_one(tmp_path, averaged):
    project = Project(Tested, callbacks=lambda: [moving_average(0.7)] if averaged else [])
    stopping = stopper()
    trainer = saving(tmp_path, project, stopping)
    kept = project.fit(max_epochs=stopping.best_epoch + 1).lightning_module.eval()
    loss = pytest.approx(F.cross_entropy(kept(X[FRESH]), Y[FRESH]).item())
    loader, model = DataLoader(Points(FRESH), len(FRESH)), trainer.lightning_module

    assert stopping.best_epoch < stopping.stopped_epoch
    assert trainer.validate(model, loader, verbose=False)[0]["val_loss"] == loss
    trainer.save_checkpoint(tmp_path / "by_hand.ckpt")
    assert trainer.test(dataloaders=loader, verbose=False)[0]["test_loss"] == loss
    assert (
        trainer.validate(dataloaders=loader, ckpt_path="best", verbose=False)[0]["val_loss"] == loss
    )
    assert torch.equal(trainer.predict(dataloaders=loader)[0], kept(X[FRESH]))
    assert trainer.checkpoint_callback.best_model_path == stopping.best_model_path
    assert_same_weights(model, kept)
    for path in (stopping.best_model_path, tmp_path / "by_hand.ckpt"):
        assert_same_weights(Tested.load_from_checkpoint(path), kept)


@pytest.mark.parametrize("averaged", [False, True])
def test_the_kept_and_the_last_checkpoint_both_resume_from_the_last_step(tmp_path, averaged):
    project = Project(
        Deterministic,
        loaders=lambda data: shuffled(data, shuffle=False),
        callbacks=lambda: [moving_average(0.7)] if averaged else [],
    )
    first, whole = (stopper(train_to_end=True) for _ in range(2))
    saver = saving(tmp_path, project, first, max_epochs=14).checkpoint_callback
    project.fit(whole, max_epochs=16)
    assert first.best_epoch < 13
    for path in (first.best_model_path, saver.last_model_path):
        torch.load(path, weights_only=True)
        resumed = stopper(train_to_end=True)
        project.fit(resumed, ckpt_path=path, max_epochs=16)
        for tag in (HELDOUT, "early_stopping/parameter_distance"):
            assert resumed.history[tag] == whole.history[tag]


def test_a_second_fit_does_not_delete_the_kept_checkpoint(tmp_path):
    stopping = stopper()
    trainer = saving(tmp_path, Project(), stopping)
    path, trainer.should_stop = stopping.best_model_path, False
    with pytest.warns(StabilityWarning, match="restored"):
        trainer.fit(trainer.lightning_module, shuffled(Points()))
    files = {str(file) for file in (tmp_path / "checkpoints").glob("*.ckpt")}
    assert files == {path, stopping.best_model_path, trainer.checkpoint_callback.last_model_path}


def test_a_checkpoint_on_the_users_metric_keeps_its_own_choice(tmp_path):
    project = Project(Validated, loaders=with_validation)
    savers = [cb.ModelCheckpoint(tmp_path / str(i), monitor="val_loss", mode="max") for i in (0, 1)]
    stopping = stopper()
    model = saving(tmp_path, project, stopping, savers[0]).lightning_module
    saving(tmp_path, project, savers[1], max_epochs=stopping.stopped_epoch + 1)
    assert_same_weights(*(torch.load(saver.best_model_path)["state_dict"] for saver in savers))
    assert_same_weights(torch.load(stopping.best_model_path)["state_dict"], model)


@pytest.mark.parametrize("saver", [[], [cb.ModelCheckpoint(save_top_k=0)]])
def test_a_trainer_that_saves_nothing_gets_no_file(tmp_path, saver):
    stopping = stopper()
    saving(tmp_path, Project(), stopping, *saver, enable_checkpointing=bool(saver))
    assert (stopping.best_model_path, os.listdir(tmp_path)) == (None, [])


@pytest.mark.parametrize(
    "settings",
    [
        {"val_check_interval": 0.5},
        {"val_check_interval": 8, "check_val_every_n_epoch": None},
        {"val_check_interval": 4, "accumulate_grad_batches": 3},
    ],
)
def test_a_checkpoint_on_a_reading_holds_the_weights_that_were_read(tmp_path, settings):
    saver = cb.ModelCheckpoint(tmp_path, monitor=HELDOUT, save_top_k=-1)
    stopping = stopper(block=range(8), train_to_end=True)
    watcher = cb.EarlyStopping(HELDOUT, patience=100)
    project = Project(Validated, loaders=with_validation, trainer=settings)
    saving(tmp_path, project, stopping, saver, watcher, max_epochs=4)
    assert len(saver.best_k_models) >= 3
    for path, score in saver.best_k_models.items():
        state = torch.load(path)["callbacks"][stopping.state_key]
        shadow = Validated().eval()
        shadow.load_state_dict(state["shadows"][0]["replica"]["state_dict"])
        assert score.item() == pytest.approx(F.cross_entropy(shadow(X[:8]), Y[:8]).item())


class OwnAverage(L.Callback):
    def on_fit_start(self, trainer, module):
        self.average = copy.deepcopy(module.state_dict())

    def on_train_batch_end(self, trainer, module, *args):
        for name, parameter in module.named_parameters():
            self.average[name].lerp_(parameter.detach(), 0.3)

    def on_train_end(self, trainer, module):
        self.put_in(module)

    def put_in(self, module):
        module.load_state_dict(self.average)


class AveragesItself(Deterministic):
    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, *args):
        for average, own in zip(self.average.parameters(), self.net.parameters(), strict=True):
            average.lerp_(own.detach(), 0.3)

    def on_train_end(self):
        self.net.load_state_dict(self.average.state_dict())


class ScheduleFree(Deterministic):
    def configure_optimizers(self):
        return schedulefree.SGDScheduleFree(self.parameters(), lr=0.5)

    def on_train_start(self):
        self.trainer.optimizers[0].train()

    def on_train_end(self):
        self.trainer.optimizers[0].eval()


def swa():
    return [cb.StochasticWeightAveraging(0.1, 1, annealing_strategy="linear")]


def proximal(parameters):
    return ProximalPoint(parameters, lr=1, averaging="uniform", max_iter=2)


@pytest.mark.parametrize(
    "project",
    [
        pytest.param(Project(callbacks=lambda: [moving_average(0.7)]), id="ema"),
        pytest.param(Project(Linear, callbacks=swa), id="swa"),
        pytest.param(Project(callbacks=lambda: [OwnAverage()]), id="own callback"),
        pytest.param(Project(AveragesItself), id="own hook"),
        pytest.param(Project(ScheduleFree), id="schedule-free"),
        *(
            pytest.param(Project(optimized(make), callbacks=lambda: [UseSolution()]), id=name)
            for name, make in (("nag", lambda p: NAG(p, 0.1)), ("proximal", proximal))
        ),
    ],
)
def test_what_is_judged_and_kept_is_what_a_run_ending_there_leaves(tmp_path, project):
    stopping = stopper(block=Swap(range(8), range(8, 16)), train_to_end=True)
    trainer = saving(tmp_path, project, stopping, max_epochs=12)
    epochs = stopping.best_epoch + 1
    shorter = project.fit(max_epochs=epochs).lightning_module
    shadow = project.fit(max_epochs=epochs, rows=swapped_rows(stopping.swaps[0])).lightning_module
    heldout = F.cross_entropy(shadow.eval()(X[:8]), Y[:8]).item()
    assert dict(stopping.history[HELDOUT])[stopping.best_step] == pytest.approx(heldout, rel=1e-5)
    assert_same_weights(trainer.lightning_module, shorter)
    saved = torch.load(stopping.best_model_path, weights_only=torch.__version__ >= "2.9")
    assert_same_weights(saved["state_dict"], shorter)


def test_a_stochastic_average_gets_batch_norm_statistics_of_its_own():
    # Not the weights: Lightning takes one more optimizer step in its pass for BatchNorm.
    project, stopping = Project(callbacks=swa), stopper(block=range(8))
    kept = project.fit(stopping, max_epochs=12).lightning_module
    shorter = project.fit(max_epochs=stopping.best_epoch + 1).lightning_module
    assert_same_weights(dict(kept.named_buffers()), dict(shorter.named_buffers()))


def test_the_kept_model_is_saved_after_an_exception_too(tmp_path):
    class Breaks(Tested):
        def on_after_backward(self):
            if self.global_step == 70:
                raise OSError("disk full")

    stopping, saver, module = stopper(train_to_end=True), cb.ModelCheckpoint(tmp_path), Breaks()
    settings = QUIET | {"enable_checkpointing": True, "max_epochs": 20}
    with pytest.raises(OSError, match="disk full"):
        L.Trainer(callbacks=[stopping, saver], **settings).fit(module, shuffled(Points()))
    assert saver.best_model_path == stopping.best_model_path
    assert_same_weights(torch.load(saver.best_model_path)["state_dict"], module)


def test_a_short_run_with_two_optimizers_gets_all_its_checks():
    stopping = StabilityEarlyStopping()
    Project(ScoredGan).fit(stopping, rows=range(96), max_steps=96, max_epochs=-1)
    assert len(stopping.history[HELDOUT]) == 8
