"""Every study gives its results in other libraries' quick-starts, and changes no weight."""

import functools
import math
import tempfile
from pathlib import Path

import pytest

from tests.callbacks.projects import assert_same_weights, seed_all
from tests.libraries import quick_starts
from tests.libraries.quick_starts import ON_LIGHTNING, ON_TRANSFORMERS
from torchstab import Audit, Monitor, Stopping, UnsupportedSetupError
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:.*(shadow|Shadow):torchstab.StabilityWarning"),
]
CALLBACKS = {Monitor: StabilityMonitor, Stopping: StabilityEarlyStopping, Audit: StabilityAudit}
CONTRASTIVE = (quick_starts.lightly, quick_starts.sentence_transformers)
"""A single example has no loss of its own."""
every_library = pytest.mark.parametrize("quick_start", ON_LIGHTNING + ON_TRANSFORMERS)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(quick_start, *studies):
    with tempfile.TemporaryDirectory() as folder:
        seed_all()
        return quick_start(list(studies), Path(folder)).state_dict()


@functools.cache
def plain_weights(quick_start):
    run(quick_start)  # Importing a library may draw random numbers.
    return run(quick_start)


def made(quick_start, kind, **options):
    return (CALLBACKS[kind] if quick_start in ON_LIGHTNING else kind)(**options)


def studied(quick_start, kind, **options):
    study = made(quick_start, kind, **options)
    expected = plain_weights(quick_start)
    assert_same_weights(run(quick_start, study), expected)
    assert study.summary()
    return study


@every_library
def test_monitor(quick_start):
    monitor = studied(quick_start, Monitor)
    assert 0 < monitor.history["stability/parameter_distance"][-1][1] < math.inf
    if quick_start not in CONTRASTIVE:
        assert 0 < monitor.history["stability/max_loss_change"][-1][1] < math.inf


@every_library
def test_stopping(quick_start):
    watching = studied(quick_start, Stopping, restore_best=False, train_to_end=True)
    restoring = made(quick_start, Stopping)
    run(quick_start, restoring)
    assert math.isfinite(restoring.best_score)
    assert restoring.best_score == watching.best_score


@every_library
def test_audit(quick_start):
    audit = studied(quick_start, Audit, folds=3)
    assert set(audit.examples()["fold"]) == {0, 1, 2}
    loss = audit.estimates()["loss"]
    assert loss.low <= loss.value <= loss.high


def test_one_whole_series_is_named_as_the_cause():
    one_series = functools.partial(quick_starts.neuralforecast, count=1)
    with pytest.raises(UnsupportedSetupError, match=r"only one example.*whole series"):
        run(one_series, StabilityEarlyStopping())
