"""Faults, memory, and the rest of a Trainer's life: tuning, testing, fitting again."""

import builtins
import copy
import gc
import math
import multiprocessing
import os
import pickle
import signal
import sys

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks as cb
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import TensorDataset
from torch.utils.tensorboard import SummaryWriter

from tests.callbacks.projects import (
    QUIET,
    Augmented,
    Linear,
    Net,
    Points,
    Project,
    Validated,
    X,
    Y,
    assert_same_weights,
    fit,
    seed_all,
    shared_by_all,
    shuffled,
    swapped_rows,
)
from torchstab import StabilityWarning, Swap
from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor
from torchstab.isolation.weights import same_memory

SWAP = Swap(17, 5)


@pytest.fixture(autouse=True)
def keep_ctrl_c():
    # After a Ctrl-C, Lightning leaves the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with shared_by_all([]):
        yield
    signal.signal(signal.SIGINT, previous)


def patches_on(trainer, loader):
    loop = trainer.fit_loop
    owners = [loop, loop.epoch_loop, loop.epoch_loop.val_loop, trainer.strategy, loader]
    owners += trainer.callbacks
    return [
        name
        for owner in owners
        for name in vars(owner)
        if callable(getattr(type(owner), name, None))
    ]


class Interrupts(Net):
    """Ctrl-C arrives in the middle of a shadow's step."""

    presses = 1

    def __init__(self):
        super().__init__()
        torch.shared_by_all[:] = range(self.presses)

    def on_after_backward(self):
        while self.global_step == 8 and not self.trainer.is_global_zero and torch.shared_by_all:
            torch.shared_by_all.pop()
            os.kill(os.getpid(), signal.SIGINT)


class InterruptsTwice(Interrupts):
    presses = 2


class Raises(Net):
    def on_after_backward(self):
        if self.global_step == 8:
            raise OSError("disk full")


@pytest.mark.parametrize(
    ("module", "ending"), [(Net, ()), (Interrupts, SystemExit), (Raises, OSError)]
)
def test_no_patch_or_worker_outlives_the_fit(tmp_path, module, ending):
    loader = shuffled(Points(), num_workers=1, persistent_workers=True)
    monitor, originals = StabilityMonitor(), (builtins.print, torch.save)
    saver = cb.ModelCheckpoint(tmp_path)
    trainer = L.Trainer(callbacks=[monitor, saver], **QUIET | {"enable_checkpointing": True})
    try:
        trainer.fit(module(), loader)
        assert not ending
    except ending:
        pass
    assert patches_on(trainer, loader) == []
    assert multiprocessing.active_children() == []
    assert (builtins.print, torch.save) == originals
    assert [len(part) for part in next(iter(loader))] == [4, 4]
    assert pickle.loads(pickle.dumps(monitor)).history == monitor.history != {}
    loader._iterator._shutdown_workers()


@pytest.mark.filterwarnings("error::torchstab.StabilityWarning")
def test_a_checkpoint_saved_on_ctrl_c_has_its_shadows_in_step(tmp_path):
    stopping = StabilityEarlyStopping()
    callbacks = [StabilityMonitor([SWAP, Swap(3, 3)]), stopping, cb.OnExceptionCheckpoint(tmp_path)]
    with pytest.raises(SystemExit):
        fit(*callbacks, module=Interrupts, enable_checkpointing=True)
    path = tmp_path / "on_exception.ckpt"
    assert_same_weights(torch.load(path)["state_dict"], fit(max_steps=9).lightning_module)
    assert "Restored" in stopping.reason
    monitor = StabilityMonitor([SWAP, Swap(3, 3)])
    assert_same_weights(fit(monitor, ckpt_path=path).lightning_module, monitor.shadows[1])


def test_a_checkpoint_saved_with_shadows_behind_says_so_on_resume(tmp_path):
    saver = cb.OnExceptionCheckpoint(tmp_path)
    with pytest.raises(SystemExit):
        fit(StabilityMonitor(SWAP), saver, module=InterruptsTwice, enable_checkpointing=True)
    with pytest.warns(StabilityWarning, match="out of step"):
        fit(StabilityMonitor(SWAP), ckpt_path=saver.ckpt_path)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ((torch.full((1, 6), math.nan), Y[:1]), "NaN"),
        ((X[:1], torch.tensor([7])), "raised IndexError"),
    ],
)
def test_a_failing_shadow_is_reported_and_the_others_go_on(example, message):
    monitor = StabilityMonitor([Swap(3, 0, source=TensorDataset(*example)), SWAP])
    with pytest.warns(StabilityWarning, match=f"{message}.*readings end here"):
        trainer = fit(monitor)
    assert_same_weights(trainer.lightning_module, fit().lightning_module)
    assert_same_weights(monitor.shadows[1], fit(rows=swapped_rows(SWAP)).lightning_module)
    assert all(math.isfinite(value) for points in monitor.history.values() for _, value in points)
    assert message in monitor.summary()


def test_a_shadow_that_cannot_be_saved_leaves_the_checkpoint_whole(tmp_path):
    class Particular(Net):
        def on_save_checkpoint(self, checkpoint):
            assert self.trainer.is_global_zero

    saver = cb.ModelCheckpoint(tmp_path)
    with pytest.warns(StabilityWarning, match="could not be saved"):
        trainer = fit(StabilityMonitor(), saver, module=Particular, enable_checkpointing=True)
    assert_same_weights(trainer.lightning_module, torch.load(saver.best_model_path)["state_dict"])


def test_a_replacement_that_cannot_be_read_does_not_end_the_run():
    monitor = StabilityMonitor(Swap([3, 4], [0, 1], source=Points([0, 9999])))
    with pytest.warns(StabilityWarning, match="cannot be read.*IndexError"):
        assert fit(monitor).current_epoch == 3


def test_what_a_module_prints_and_saves_is_the_main_models(tmp_path, capsys):
    class Saves(Net):
        def __init__(self, writer):
            super().__init__()
            self.writer = writer

        def on_train_epoch_end(self):
            print("epoch done")
            (tmp_path / "weights.pt").unlink(missing_ok=True)
            torch.save(self.state_dict(), tmp_path / "partial")
            os.replace(tmp_path / "partial", tmp_path / "weights.pt")
            (tmp_path / "bias.txt").write_text(str(self.net[0].bias.tolist()))
            self.trainer.save_checkpoint(tmp_path / "own.ckpt")

        def on_save_checkpoint(self, checkpoint):
            torch.save(checkpoint.pop("state_dict"), tmp_path / "export.pt")
            checkpoint["weights"] = self.state_dict()

        def on_train_batch_end(self, outputs, *args):
            self.writer.add_scalar("loss", outputs["loss"], self.global_step)

    with SummaryWriter(str(tmp_path / "own")) as writer:
        main = fit(StabilityMonitor(), module=lambda: Saves(writer)).lightning_module
    steps = [event.step for event in EventAccumulator(writer.log_dir).Reload().Scalars("loss")]
    assert steps == list(range(1, 19))
    assert (tmp_path / "bias.txt").read_text() == str(main.net[0].bias.tolist())
    assert_same_weights(main, torch.load(tmp_path / "export.pt"))
    assert capsys.readouterr().out.count("epoch done") == 3
    assert_same_weights(main, torch.load(tmp_path / "weights.pt"))
    assert_same_weights(main, torch.load(tmp_path / "own.ckpt")["weights"])


def test_a_dataset_that_caches_is_not_filled_by_reading_ahead():
    class Caches(Augmented):
        def __init__(self, rows):
            super().__init__(rows)
            self.cache = {}

        def __getitem__(self, index):
            if index not in self.cache:
                self.cache[index] = super().__getitem__(index)
            return self.cache[index]

    project = Project(dataset=Caches)
    monitored = project.fit(StabilityMonitor(), StabilityEarlyStopping(restore_best=False))
    assert_same_weights(monitored.lightning_module, project.fit().lightning_module)


class Collects(Net):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def on_train_batch_end(self, outputs, *args):
        self.outputs.append(outputs["loss"])


def test_memory_stays_flat_over_ten_times_the_steps():
    counts = []

    class Counts(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.outputs.clear()
            if trainer.current_epoch in (3, 39):
                gc.collect()
                counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))

    stopping = StabilityEarlyStopping(train_to_end=True)
    fit(StabilityMonitor(2), stopping, Counts(), module=Collects, max_epochs=40)
    # The kept and the lowest check have tensors of their own once they are no longer the latest.
    # One more for each check would be 36.
    assert counts[1] <= counts[0] + 10


def test_datasets_and_frozen_weights_are_not_copied(tmp_path):
    class Holds(Net):
        def __init__(self):
            super().__init__()
            self.data, self.table, self.array = Points(), torch.zeros(2**16), np.zeros(2**23 + 1)
            self.net[0].requires_grad_(False)

    monitor, saver = StabilityMonitor(2), cb.ModelCheckpoint(tmp_path)
    main = fit(monitor, saver, module=Holds, enable_checkpointing=True).lightning_module
    for shadow in monitor.shadows:
        assert shadow.data is main.data
        assert np.shares_memory(shadow.array, main.array)
        assert same_memory(shadow.table, main.table)
        assert same_memory(shadow.net[0].weight, main.net[0].weight)
    saved = torch.load(saver.best_model_path)["callbacks"]["StabilityMonitor"]["shadows"][0]
    assert "net.0.weight" not in saved["replica"]["state_dict"]


class Tunable(Validated):
    lr, batch_size, rows = 0.1, 4, range(24)

    def train_dataloader(self):
        return shuffled(Points(self.rows), batch_size=self.batch_size, drop_last=True)

    def val_dataloader(self):
        return shuffled(Points(), shuffle=False, batch_size=24)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def find_rate(trainer, module):
    Tuner(trainer).lr_find(module, min_lr=1e-3, max_lr=0.3, num_training=15)


def find_batch_size(trainer, module):
    Tuner(trainer).scale_batch_size(module, init_val=2, max_trials=2, steps_per_trial=1)


@pytest.mark.filterwarnings("error::torchstab.StabilityWarning")
@pytest.mark.parametrize(
    ("tune", "finder"),
    [
        (find_rate, list),
        (find_batch_size, list),
        (None, lambda: [cb.LearningRateFinder(1e-3, 0.3, 15)]),
    ],
)
def test_tuning_comes_first_and_shadows_follow_the_real_fit(tmp_path, tune, finder):
    def tuned_fit(*callbacks):
        seed_all()
        module = Tunable()
        trainer = L.Trainer(callbacks=[*callbacks, *finder()], default_root_dir=tmp_path, **QUIET)
        if tune:
            tune(trainer, module)
        trainer.fit(module)
        return module

    monitor = StabilityMonitor([Swap(3, 3), SWAP])
    main = tuned_fit(monitor)
    assert_same_weights(main, tuned_fit())
    assert_same_weights(monitor.shadows[0], main)
    assert monitor.history["stability/parameter_distance_max"][-1][1] > 0


@pytest.mark.filterwarnings("ignore::torchstab.StabilityWarning")
def test_fast_dev_run_takes_its_one_step():
    assert fit(StabilityMonitor(), StabilityEarlyStopping(), fast_dev_run=True).global_step == 1


def test_validate_test_and_predict_leave_the_readings_alone(tmp_path):
    monitor, module = StabilityMonitor(), Tunable()
    saver = cb.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer = L.Trainer(callbacks=[monitor, saver], **QUIET | {"enable_checkpointing": True})
    trainer.validate(module, shuffled(Points()), verbose=False)
    trainer.fit(module)
    history = pickle.dumps(monitor.history)
    trainer.test(module, shuffled(Points()), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    assert len(trainer.predict(module, shuffled(Points(), shuffle=False))) == 6
    assert pickle.dumps(monitor.history) == history


@pytest.mark.filterwarnings("error::torchstab.StabilityWarning")
@pytest.mark.parametrize("same_trainer", [True, False])
def test_a_second_fit_goes_on_with_the_same_shadows(same_trainer):
    def fit_twice(*callbacks, rows=range(24)):
        trainer = fit(*callbacks, rows=rows)
        module, trainer.fit_loop.max_epochs = trainer.lightning_module, 5
        trainer = trainer if same_trainer else L.Trainer(callbacks=list(callbacks), **QUIET)
        trainer.fit(module, shuffled(Points(rows)))
        return module

    monitor = StabilityMonitor(SWAP)
    assert_same_weights(fit_twice(monitor), fit_twice())
    assert_same_weights(monitor.shadows[0], fit_twice(rows=swapped_rows(SWAP)))
    assert len(monitor.history["stability/max_loss_change"]) == (5 if same_trainer else 3)


def test_a_second_fit_from_changed_weights_says_that_readings_start_again():
    monitor = StabilityMonitor(SWAP)
    module = fit(monitor).lightning_module
    module.net[0].reset_parameters()
    with pytest.warns(StabilityWarning, match="weights were changed"):
        L.Trainer(callbacks=[monitor], **QUIET).fit(module, shuffled(Points()))
    assert monitor.hits == [3]


@pytest.mark.filterwarnings("error::torchstab.StabilityWarning")
def test_a_refused_fit_does_not_get_an_earlier_fits_weights():
    stopping = StabilityEarlyStopping()
    fit(stopping)
    module = Net()
    before = copy.deepcopy(module)
    trainer = L.Trainer(callbacks=[StabilityMonitor(24), stopping], **QUIET)
    with pytest.raises(ValueError, match="probe"):
        trainer.fit(module, shuffled(Points()))
    assert_same_weights(module, before)


@pytest.mark.filterwarnings("error::torchstab.StabilityWarning")
def test_a_callback_can_be_used_again_on_a_new_model():
    monitor, fresh = StabilityMonitor(), StabilityMonitor()
    first = fit(monitor, module=Linear)
    fit(monitor, seed=1)
    fit(fresh, seed=1)
    assert monitor.history == fresh.history
    assert first.current_epoch == 3


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_lightning_cli_builds_both_callbacks_from_yaml(tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text("""
trainer:
  callbacks:
    - class_path: torchstab.callbacks.StabilityMonitor
      init_args: {swaps: 2, chaos_floor: true}
    - class_path: torchstab.callbacks.StabilityEarlyStopping
      init_args: {block: 0.25, patience: 2}
""")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    cli = LightningCLI(
        Tunable,
        args=["fit", "--config=run.yaml"],
        trainer_defaults=QUIET,
        seed_everything_default=False,
    )
    monitor, stopping = cli.trainer.callbacks[:2]
    assert monitor.hits == [3, 3]
    assert len(stopping.swaps[0].indices) == 6
    assert stopping.best_epoch is not None
