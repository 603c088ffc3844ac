"""Guarantees A, B and C, bit for bit, against separate runs of a plain Trainer."""

import pytest

from tests.callbacks.huggingface.projects import (
    Project,
    assert_same_weights,
    next_draws,
    own_rows,
    sentence,
    tokenizer,
)
from tests.callbacks.huggingface.setups import CALLBACKS, MODELS, SETTINGS, with_unused_columns
from torchstab import Monitor, Stopping, Swap

pytestmark = [
    pytest.mark.filterwarnings("error::torchstab.StabilityWarning"),
    pytest.mark.filterwarnings("ignore:The held-out loss only tracks"),
]

SETUPS = MODELS | SETTINGS | CALLBACKS
# Between them they have every kind of model, and each usual setting.
QUICK = {
    *("token_classification", "masked", "sequence_to_sequence", "resnet", "own_compute_loss"),
    *("loaded_with_a_batch_of_one", "accumulation", "gradient_checkpointing", "usual_settings"),
    *("freezes", "uses_global_trainer"),
}


def assert_guarantees(project):
    plain = project.train()
    draws = next_draws()
    # The null shadow trains throughout, and the others fork when their example comes up.
    monitor = Monitor([Swap(3, 3), Swap(17, 6)], **project.options)
    stopping = Stopping(restore_best=False, patience=100, **project.options)
    watched = project.train(monitor, stopping)

    assert next_draws() == draws
    assert_same_weights(watched.model, plain.model)
    assert own_rows(watched) == own_rows(plain)

    assert all(monitor.hits)
    assert_same_weights(monitor.shadows[0], plain.model)
    assert monitor.history["stability/parameter_distance_min"][-1][1] == 0
    assert monitor.history["stability/parameter_distance_max"][-1][1] > 0
    assert "stability/max_loss_change" in monitor.history
    assert "early_stopping/heldout_loss" in stopping.history

    assert_same_weights(monitor.shadows[1], project.train(swap=monitor.swaps[1]).model)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in SETUPS]
)
def test_guarantees_hold(name):
    assert_guarantees(SETUPS[name])


@pytest.mark.slow
def test_guarantees_hold_for_a_compiled_model():
    assert_guarantees(Project(arguments={"torch_compile_backend": "aot_eager"}))


def test_a_probe_and_replacements_may_have_the_unused_columns_too():
    project = Project(dataset=with_unused_columns, parts=lambda: {"processing_class": tokenizer()})
    fresh = with_unused_columns([sentence(number) for number in range(40)])
    monitor = Monitor(Swap(17, 30, source=fresh), probe=fresh.select(range(32, 40)))
    project.train(monitor)
    assert_same_weights(monitor.shadows[0], project.train(swap=Swap(17, 30)).model)
    assert "stability/max_loss_change" in monitor.history
