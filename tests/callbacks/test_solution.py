import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.optim.harness import OPTIMIZERS, network, solution, weights
from tests.optim.lightning_harness import QUIET, RegressionSteps, Regressor, fit, loader
from torchstab import Swap
from torchstab.callbacks import StabilityMonitor, UseSolution


@pytest.fixture(params=["NAG", "ProximalPoint"])
def build(request):
    return OPTIMIZERS[request.param]


class Recorder(Regressor):
    """Notes the weights after each step, the solution there, and the weights that it validates."""

    def __init__(self, build):
        super().__init__(build)
        self.path, self.solutions, self.validated = {}, {}, {}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.path[self.global_step] = weights(self).tolist()
        self.solutions[self.global_step] = solution(self, self.trainer.optimizers[0]).tolist()

    def validation_step(self, batch, batch_idx):
        self.validated[self.global_step] = weights(self).tolist()

    def val_dataloader(self):
        return loader(batch_size=32)


def plain_run(build):
    module = Recorder(build)
    fit(module, max_epochs=2)
    assert module.solutions[4] != module.path[4]
    return module


def saved_weights(path):
    return weights(Regressor.load_from_checkpoint(path, weights_only=True)).tolist()


def test_validation_and_the_fitted_model_use_the_solution_on_an_unchanged_path(build):
    plain, module = plain_run(build), Recorder(build)
    trainer = fit(module, max_epochs=2, val_check_interval=2, callbacks=[UseSolution()])
    assert module.path == plain.path
    for step in (2, 4, 6, 8):
        assert module.validated[step] == plain.solutions[step]
    trainer.validate(module, verbose=False)
    assert module.validated[8] == weights(module).tolist() == plain.solutions[8]
    assert "optimizer_state" not in vars(trainer.strategy)


@pytest.mark.parametrize("weights_only", [False, True])
def test_checkpoints_hold_the_solution(build, weights_only, tmp_path):
    plain = plain_run(build)
    saver = ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1, save_weights_only=weights_only
    )
    callbacks = [saver, UseSolution()]
    trainer = fit(Recorder(build), max_epochs=2, enable_checkpointing=True, callbacks=callbacks)
    trainer.save_checkpoint(tmp_path / "step=8.ckpt", weights_only)
    for step in (3, 6, 8):
        assert saved_weights(tmp_path / f"step={step}.ckpt") == plain.solutions[step]


@pytest.mark.parametrize("saved", ["during", "after"])
@pytest.mark.parametrize("with_callback", [True, False])
def test_a_resume_is_exact(build, saved, with_callback, tmp_path):
    plain, resumed = plain_run(build), Recorder(build)
    callbacks = [ModelCheckpoint(tmp_path, "during"), UseSolution()]
    trainer = fit(Recorder(build), enable_checkpointing=True, callbacks=callbacks)
    trainer.save_checkpoint(tmp_path / "after.ckpt", weights_only=False)
    path = tmp_path / f"{saved}.ckpt"
    fit(resumed, ckpt_path=path, max_epochs=2, callbacks=[UseSolution()] * with_callback)
    assert resumed.path == {step: plain.path[step] for step in (5, 6, 7, 8)}


def test_a_fit_that_fails_in_validation_saves_the_solution_and_cleans_up(build, tmp_path):
    class Fails(Recorder):
        def on_validation_epoch_end(self):
            if not self.trainer.sanity_checking:
                raise KeyError

    plain, module = plain_run(build), Fails(build)
    callbacks = [UseSolution(), ModelCheckpoint(tmp_path, "last", save_on_exception=True)]
    trainer = pl.Trainer(
        **QUIET | {"enable_checkpointing": True}, max_epochs=1, callbacks=callbacks
    )
    with pytest.raises(KeyError):
        trainer.fit(module)
    assert weights(module).tolist() == plain.path[4]
    assert saved_weights(tmp_path / "last.ckpt") == plain.solutions[4]
    assert not {"optimizer_state", "on_exception"} & set(vars(trainer.strategy))


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_reused_optimizer_goes_on_from_its_training_point_or_from_loaded_weights(build, reloaded):
    module = Recorder(None)
    optimizer = build(module.parameters())
    module.build = lambda parameters: optimizer
    fit(module, callbacks=[UseSolution()])
    expected = module.path[4]
    if reloaded:
        module.network.load_state_dict(network(seed=5).state_dict())
        expected = weights(module).tolist()
    starts = []
    optimizer.register_step_pre_hook(lambda *_: starts.append(weights(module).tolist()))
    fit(module, callbacks=[UseSolution()])
    assert starts[0] == expected


def test_the_pytorch_lightning_trainer_accepts_it(build):
    class Module(RegressionSteps, pytorch_lightning.LightningModule):
        def configure_optimizers(self):
            return build(self.parameters())

    module = Module()
    module.network = network()
    pytorch_lightning.Trainer(**QUIET, max_epochs=1, callbacks=[UseSolution()]).fit(module)
    assert weights(module).tolist() == plain_run(build).solutions[4]


def test_a_null_shadow_stays_at_zero_and_changes_nothing(build, tmp_path):
    plain, module, monitor = plain_run(build), Recorder(build), StabilityMonitor([Swap(3, 3)])
    callbacks = [UseSolution(), monitor, ModelCheckpoint(tmp_path, "last")]
    fit(module, max_epochs=2, enable_checkpointing=True, callbacks=callbacks)
    assert module.path == plain.path
    assert {value for _, value in monitor.history["stability/parameter_distance"]} == {0}
    assert saved_weights(tmp_path / "last.ckpt") == weights(module).tolist() == plain.solutions[8]


@pytest.mark.parametrize("saved", ["last", "after"])
def test_readings_are_those_without_it_across_a_resume(build, saved, tmp_path):
    plain, first, second = (StabilityMonitor([Swap(3, 7)]) for _ in range(3))
    fit(Recorder(build), max_epochs=2, callbacks=[plain])
    callbacks = [first, UseSolution(), ModelCheckpoint(tmp_path, "last")]
    trainer = fit(Recorder(build), enable_checkpointing=True, callbacks=callbacks)
    trainer.save_checkpoint(tmp_path / "after.ckpt", weights_only=False)
    path = tmp_path / f"{saved}.ckpt"
    fit(Recorder(build), ckpt_path=path, max_epochs=2, callbacks=[second, UseSolution()])
    tag = "stability/parameter_distance"
    assert second.history[tag] == plain.history[tag]
    assert plain.history[tag][-1][1] > 0


def test_an_optimizer_without_a_solution_is_refused():
    with pytest.raises(ValueError, match="this fit has Adam"):
        fit(Regressor(torch.optim.Adam), callbacks=[UseSolution()])
