"""Guarantees A, B, C and F, bit for bit, against separate runs of plain Lightning."""

import dataclasses

import pytest
import torch

from tests.callbacks.data_setups import DATA, loader_with
from tests.callbacks.projects import (
    SIZE,
    SPARE,
    Augmented,
    Net,
    Project,
    assert_same_weights,
    next_draws,
    swapped_rows,
)
from tests.callbacks.training_setups import CALLBACKS, MODULES, OPTIMIZATION
from tests.leaks import FOLD, assert_at_chance, memorizer, random_labels, two_folds
from torchstab import Swap
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor

pytestmark = [
    pytest.mark.filterwarnings("error::torchstab.StabilityWarning"),
    pytest.mark.filterwarnings("ignore:The held-out loss only tracks"),
]

SETUPS = DATA | OPTIMIZATION | MODULES | CALLBACKS
QUICK_FOLDS = {
    *("in_order", "persistent_workers", "mixing_collate", "one_dataset_in_two_loaders"),
    *("accumulation_and_clipping", "hook_that_reads_the_training_set"),
}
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

    for swap, shadow in zip(swaps[1:], monitor.shadows[1:], strict=True):
        assert_same_weights(shadow, project.fit(rows=swapped_rows(swap)).lightning_module)


def assert_guarantees_of_folds(project, has_steady_draws=True):
    def audited(stack=True, **options):
        audit = StabilityAudit(**two_folds(SIZE), stack=stack, **project.options)
        return audit, project.fit(audit, **options).lightning_module

    plain = project.fit().lightning_module
    draws = next_draws()
    audit, model = audited()
    assert next_draws() == draws
    assert_same_weights(model, plain)
    assert any(shadow.filling for shadow in audit.study.group) == project.keeps_size
    if has_steady_draws:
        # A stack equals separate runs only up to rounding.
        alone = audited(stack=False)[0] if any(s.has_stacked for s in audit.study.group) else audit
        assert_same_weights(alone.shadows[0], project.fit(without=audit.swaps[0]).lightning_module)

    changed, _ = audited(rows=[SPARE[row] if row in FOLD else row for row in range(SIZE)])
    assert_same_weights(changed.shadows[0], audit.shadows[0])
    with pytest.raises(AssertionError):
        assert_same_weights(changed.shadows[1], audit.shadows[1])


@pytest.mark.parametrize("name", SETUPS)
def test_guarantees_hold(name):
    torch.compiler.reset()
    assert_guarantees(SETUPS[name])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK_FOLDS else pytest.mark.slow) for n in SETUPS]
)
def test_guarantees_hold_for_folds(name, steady_dropout):
    torch.compiler.reset()
    assert_guarantees_of_folds(SETUPS[name])


def test_random_labels_give_chance():
    class Memorizes(Net):
        def __init__(self):
            super().__init__()
            self.net = memorizer()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    audit = StabilityAudit(2)
    project = Project(Memorizes, lambda _: random_labels(), loader_with(batch_size=50))
    assert_at_chance(audit, project.fit(audit, max_epochs=8).lightning_module)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CUDA)
def test_guarantees_hold_on_cuda(name):
    try:
        assert_guarantees(CUDA[name])
        assert_guarantees_of_folds(CUDA[name], has_steady_draws=False)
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
