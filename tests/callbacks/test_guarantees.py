"""Guarantees A, B and C, bit for bit, against separate runs of plain Lightning."""

import dataclasses

import pytest
import torch

from tests.callbacks.data_setups import DATA, loader_with
from tests.callbacks.projects import (
    SPARE,
    Augmented,
    Project,
    assert_same_weights,
    next_draws,
    swapped_rows,
)
from tests.callbacks.training_setups import CALLBACKS, MODULES, OPTIMIZATION
from torchstab import Swap
from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor

pytestmark = [
    pytest.mark.filterwarnings("error::torchstab.StabilityWarning"),
    pytest.mark.filterwarnings("ignore:The held-out loss only tracks"),
]

SETUPS = DATA | OPTIMIZATION | MODULES | CALLBACKS
ON_CUDA = {"accelerator": "cuda", "devices": 1, "deterministic": True}
CUDA = {
    "random_state": Project(dataset=Augmented, trainer=ON_CUDA),
    "pinned_memory": Project(loaders=loader_with(pin_memory=True, num_workers=2), trainer=ON_CUDA),
    "fp16": Project(trainer=ON_CUDA | {"precision": "16-mixed"}),
    "transfer_hook": dataclasses.replace(DATA["module_transfer_hook"], trainer=ON_CUDA),
}


def assert_guarantees(project):
    plain = project.fit()
    draws = next_draws()
    source = project.dataset(SPARE) if project.has_source else None
    # The null shadow trains throughout, and the others fork when their example comes up.
    swaps = [Swap(3, 3), Swap(17, 5, source), Swap([2, 9], [11, 4])]
    monitor = StabilityMonitor(swaps, **project.options)
    stopping = StabilityEarlyStopping(restore_best=False, train_to_end=True, **project.options)
    monitored = project.fit(monitor, stopping)

    assert next_draws() == draws
    assert_same_weights(monitored.lightning_module, plain.lightning_module)
    for name, value in plain.callback_metrics.items():
        assert monitored.callback_metrics[name] == value

    assert all(monitor.hits)
    assert_same_weights(monitor.shadows[0], plain.lightning_module)
    assert monitor.history["stability/parameter_distance_min"][-1][1] == 0
    assert monitor.history["stability/parameter_distance_max"][-1][1] > 0
    assert "stability/max_loss_change" in monitor.history
    assert "early_stopping/heldout_loss" in stopping.history

    pairs = zip([*swaps, *stopping.swaps], [*monitor.shadows, *stopping.shadows], strict=True)
    for swap, shadow in list(pairs)[1:]:
        assert_same_weights(shadow, project.fit(rows=swapped_rows(swap)).lightning_module)


@pytest.mark.parametrize("name", SETUPS)
def test_guarantees_hold(name):
    torch.compiler.reset()
    assert_guarantees(SETUPS[name])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CUDA)
def test_guarantees_hold_on_cuda(name):
    try:
        assert_guarantees(CUDA[name])
    finally:
        torch.use_deterministic_algorithms(False)


def test_spawned_workers_give_what_forked_ones_give():
    # Starting an interpreter takes seconds, so the expected runs use the same workers, forked.
    forked = DATA["persistent_workers"]
    options = {"num_workers": 1, "persistent_workers": True}
    spawned = dataclasses.replace(
        forked, loaders=loader_with(multiprocessing_context="spawn", **options)
    )
    forked = dataclasses.replace(forked, loaders=loader_with(**options))
    monitor = StabilityMonitor(Swap(17, 5, Augmented(SPARE)))
    assert_same_weights(spawned.fit(monitor).lightning_module, forked.fit().lightning_module)
    separate = forked.fit(rows=swapped_rows(monitor.swaps[0]))
    assert_same_weights(monitor.shadows[0], separate.lightning_module)
