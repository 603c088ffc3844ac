import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.optim.harness import OPTIMIZERS, network, solution, weights
from tests.optim.lightning_harness import QUIET, RegressionSteps, Regressor, fit, loader
from torchstab.callbacks.solution import UseSolution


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
    assert "save_checkpoint" not in vars(trainer)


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


def test_an_interrupted_fit_leaves_the_solution_and_no_wrapper(build):
    class Fails(Recorder):
        def on_train_epoch_end(self):
            raise KeyError

    module, trainer = Fails(build), pl.Trainer(**QUIET, max_epochs=1, callbacks=[UseSolution()])
    with pytest.raises(KeyError):
        trainer.fit(module)
    assert weights(module).tolist() == plain_run(build).solutions[4]
    assert "save_checkpoint" not in vars(trainer)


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


def test_an_optimizer_without_a_solution_is_refused():
    with pytest.raises(ValueError, match="this fit has Adam"):
        fit(Regressor(torch.optim.Adam), callbacks=[UseSolution()])
