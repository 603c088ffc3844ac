import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.callbacks.projects import (
    SIZE,
    Linear,
    Project,
    X,
    Y,
    assert_same_weights,
    fit,
)
from tests.callbacks.test_ddp import run_together
from torchstab import Calibration, compare
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping


@torch.no_grad()
def losses(module):
    if isinstance(module, dict):
        weights, module = module, Linear()
        module.load_state_dict(weights)
    return F.cross_entropy(module.eval()(X[:SIZE]), Y[:SIZE], reduction="none").numpy()


def assert_folds_are_separate_runs(audit, **options):
    table = audit.examples()
    for fold, swap in enumerate(audit.swaps):
        separate = losses(fit(without=swap, module=Linear, **options).lightning_module)
        own = table["fold"] == fold
        np.testing.assert_allclose(table["heldout_loss"][own], separate[own], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stack", [True, False])
def test_the_fit_is_untouched_and_the_folds_are_separate_runs(stack):
    audit = StabilityAudit(3, stack=stack)
    trainer = fit(audit, module=Linear)
    assert_same_weights(trainer.lightning_module, fit(module=Linear).lightning_module)
    assert_folds_are_separate_runs(audit)
    assert trainer.callback_metrics["audit/gap"] == pytest.approx(audit.estimates()["gap"].value)


def test_a_stop_is_judged_by_the_folds_and_they_describe_the_kept_model():
    audit, stopping = (
        StabilityAudit(3, stack=False),
        StabilityEarlyStopping(patience=2, metric="loss", smooth=False),
    )
    trainer = fit(stopping, audit, module=Linear, max_epochs=30)
    assert stopping.best_epoch < stopping.stopped_epoch
    assert stopping.shadows == []
    trained = losses(trainer.lightning_module)
    np.testing.assert_allclose(audit.examples()["train_loss"], trained, atol=1e-5)
    assert_folds_are_separate_runs(audit, max_epochs=stopping.best_epoch + 1)


def test_a_checkpoint_gives_the_results_without_training(tmp_path):
    audit, loaded, saver = StabilityAudit(3), StabilityAudit(3), ModelCheckpoint(tmp_path)
    fit(audit, saver, enable_checkpointing=True)
    checkpoint = torch.load(saver.best_model_path, weights_only=True)
    loaded.load_state_dict(checkpoint["callbacks"][loaded.state_key])
    pd.testing.assert_frame_equal(loaded.examples(), audit.examples())
    assert loaded.estimates() == audit.estimates()
    assert compare({"run": audit, "loaded": loaded})["difference"].tolist() == [0, 0]


def test_tensorboard_gets_the_bands_the_spread_and_the_suspects(tmp_path):
    audit, logger = StabilityAudit(3), TensorBoardLogger(tmp_path)
    fit(audit, logger=logger, max_epochs=8)
    events = EventAccumulator(logger.log_dir).Reload()
    for name, found in audit.estimates().items():
        last = [events.Scalars(f"audit/{name}{end}")[-1].value for end in ("_low", "", "_high")]
        assert last == pytest.approx([found.low, found.value, found.high], abs=1e-6)
    assert "stability/memorization" in events.Tags()["images"]
    text = events.Tensors("stability/summary/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert f";{audit.examples()['memorization'].idxmax()} |" in text


def test_under_ddp_the_ranks_agree_with_each_other_and_with_separate_runs(tmp_path):
    run_together([["-m", "tests.studies.audit.ddp_job", str(tmp_path)]])
    first, second = (torch.load(tmp_path / f"rank{rank}.pt", weights_only=False) for rank in (0, 1))
    table = first["table"]
    for name, model in (("table", "model"), ("resumed", "resumed model")):
        pd.testing.assert_frame_equal(second[name], first[name])
        np.testing.assert_allclose(first[name]["train_loss"], losses(first[model]), atol=1e-5)
    shared = first["shared"]
    np.testing.assert_allclose(shared["reported"], shared["own"], atol=1e-5)
    assert not torch.allclose(shared["own"], second["shared"]["own"], atol=1e-3)
    assert shared["scored"] == second["shared"]["scored"] == SIZE  # Half of two passes.
    assert first["resumed steps"] == [2, 5, 8]
    assert_same_weights(first["model"], first["plain"])
    own = table["fold"] == 0
    np.testing.assert_allclose(table["heldout_loss"][own], losses(first["fold"])[own], atol=1e-5)


@pytest.mark.slow
def test_ddp_spawn_brings_the_table_back():
    with patch.dict(os.environ):
        trainer = Project().fit(audit := StabilityAudit(2), strategy="ddp_spawn", devices=2)
    trained = losses(trainer.lightning_module)
    np.testing.assert_allclose(audit.examples()["train_loss"], trained, atol=1e-5)
    assert audit.probabilities().shape == (SIZE, 3)


def test_the_calibration_lies_beside_the_kept_checkpoint(tmp_path):
    stopping = StabilityEarlyStopping(patience=2, metric="loss", smooth=False)
    trainer = fit(stopping, ModelCheckpoint(tmp_path), enable_checkpointing=True, max_epochs=30)
    found = Calibration.load(Path(stopping.best_model_path).with_name("calibration.json"))
    model = trainer.lightning_module.eval()
    expected = stopping.calibration().probabilities(model(X))
    found.fold_into(model.net[-1])
    torch.testing.assert_close(model(X).softmax(1), expected)
