"""Guarantees A, B, C and F, bit for bit, against separate runs of a plain Trainer."""

import dataclasses
from functools import partial

import pytest
import torch.nn.functional as F

from tests.callbacks.huggingface.projects import (
    Project,
    assert_same_weights,
    bert,
    next_draws,
    own_rows,
    sentence,
    tokenizer,
)
from tests.callbacks.huggingface.setups import CALLBACKS, MODELS, SETTINGS, with_unused_columns
from tests.leaks import FOLD, assert_at_chance, memorizer, random_labels, two_folds
from torchstab import Audit, Monitor, Stopping, Swap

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
# On fewer rows the first draws less noise, and the second settles on another batch size.
WITHOUT_SEPARATE_RUN = {"label_smoothing_and_neftune", "auto_find_batch_size"}
QUICK_FOLDS = {"token_classification", "accumulation"}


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


def assert_guarantees_of_folds(project, has_separate_run=True):
    def audited(project, stack=True):
        audit = Audit(**two_folds(project.size), stack=stack, **project.options)
        return audit, project.train(audit)

    def other_example(number):
        return project.example(number + 200 * (number in FOLD))

    plain = project.train()
    draws = next_draws()
    audit, trainer = audited(project)
    assert next_draws() == draws
    assert_same_weights(trainer.model, plain.model)
    assert own_rows(trainer) == own_rows(plain)
    if has_separate_run and not any(shadow.filling for shadow in audit.group):
        # A fold that shares a frozen part gets the model's draws of dropout in it.
        is_frozen = not all(each.requires_grad for each in plain.model.parameters())
        alone = audited(project, stack=False)[0] if is_frozen else audit
        assert_same_weights(alone.shadows[0], project.train(swap=audit.swaps[0]).model)

    changed, _ = audited(dataclasses.replace(project, example=other_example))
    assert_same_weights(changed.shadows[0], audit.shadows[0])
    with pytest.raises(AssertionError):
        assert_same_weights(changed.shadows[1], audit.shadows[1])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK_FOLDS else pytest.mark.slow) for n in SETUPS]
)
def test_guarantees_hold_for_folds(name, steady_dropout):
    assert_guarantees_of_folds(SETUPS[name], name not in WITHOUT_SEPARATE_RUN)


def test_random_labels_give_chance():
    class Memorizes(type(memorizer())):
        def forward(self, x, labels):
            logits = super().forward(x)
            return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    data, audit = random_labels(), Audit(2)
    project = Project(
        lambda: Memorizes(*memorizer()),
        lambda number: dict(zip(("x", "labels"), data[number], strict=True)),
        arguments={"per_device_train_batch_size": 50, "lr_scheduler_type": "constant"},
        size=len(data),
    )
    model = project.train(audit, num_train_epochs=8).model
    assert_at_chance(audit, lambda x: model(x, data.tensors[1])["logits"])


@pytest.mark.slow
def test_guarantees_hold_for_a_compiled_model():
    project = Project(arguments={"torch_compile_backend": "aot_eager"})
    assert_guarantees(project)
    # With dropout, a fold draws fewer numbers than the model, and so equals no separate run.
    steady = partial(bert, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    assert_guarantees_of_folds(dataclasses.replace(project, model=steady))


def test_a_probe_and_replacements_may_have_the_unused_columns_too():
    project = Project(dataset=with_unused_columns, parts=lambda: {"processing_class": tokenizer()})
    fresh = with_unused_columns([sentence(number) for number in range(40)])
    monitor = Monitor(Swap(17, 30, source=fresh), probe=fresh.select(range(32, 40)))
    project.train(monitor)
    assert_same_weights(monitor.shadows[0], project.train(swap=Swap(17, 30)).model)
    assert "stability/max_loss_change" in monitor.history
