"""The plain loop gives the callbacks' numbers, and has the same guarantees."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.callbacks.projects import (
    SIZE,
    Augmented,
    Net,
    Project,
    assert_same_weights,
    next_draws,
    seed_all,
    shuffled,
    swapped_rows,
)
from tests.callbacks.training_setups import optimized, sgd
from tests.own_batches import own_batches
from torchstab import (
    Monitor,
    StabilityLoop,
    StabilityWarning,
    Stopping,
    Swap,
    UnsupportedSetupError,
)
from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor

pytestmark = pytest.mark.filterwarnings("error::torchstab.StabilityWarning")


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def train_step(model, optimizer, scheduler, batch):
    optimizer.zero_grad()
    value = loss(model, batch)
    value.backward()
    optimizer.step()
    return value


def decay(module, optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def build(rows=range(SIZE), **options):
    seed_all()
    model = Net()
    optimizer = sgd(model.parameters())
    return (model, optimizer, decay(model, optimizer)), shuffled(Augmented(rows), **options)


def plain(epochs, **options):
    objects, loader = build(**options)
    for _ in range(epochs):
        for batch in loader:
            train_step(*objects, batch)
        objects[2].step()
    return objects[0]


def train(run, loader, epochs):
    for _ in range(epochs):
        for batch in loader:
            run.step(train_step, batch)
        run.apply(lambda model, optimizer, scheduler: scheduler.step())
        if run.end_epoch():
            break


@pytest.mark.parametrize("workers", [0, 1])
def test_the_three_guarantees_hold(workers):
    expected, draws = plain(3, num_workers=workers), next_draws()
    objects, loader = build(num_workers=workers)
    monitor = Monitor([Swap(3, 3), Swap(17, 5)])
    with StabilityLoop(*objects, loader=loader, loss=loss, studies=monitor) as run:
        train(run, loader, 3)
    assert next_draws() == draws
    assert_same_weights(objects[0], expected)
    assert_same_weights(monitor.shadows[0], expected)
    separate = plain(3, rows=swapped_rows(Swap(17, 5)), num_workers=workers)
    assert_same_weights(monitor.shadows[1], separate)
    assert "_get_iterator" not in vars(loader)


@pytest.mark.parametrize(("patience", "epochs"), [(2, 30), (None, 3)])
def test_the_numbers_are_the_callbacks(patience, epochs):
    monitor = StabilityMonitor(2, chaos_floor=True)
    stopping = StabilityEarlyStopping(patience=patience)
    trainer = Project(optimized(sgd, decay), Augmented).fit(monitor, stopping, max_epochs=epochs)
    objects, loader = build()
    studies = [Monitor(2, chaos_floor=True), Stopping(patience=patience)]
    options = {"loss": loss, "studies": studies, "epochs": epochs, "log_every_n_steps": 2}
    with StabilityLoop(*objects, loader=loader, **options) as run:
        train(run, loader, epochs)
    assert run.history == monitor.history | stopping.history
    assert run.summary() == monitor.summary()
    assert_same_weights(objects[0], trainer.lightning_module)


def test_a_saved_loop_resumes():
    objects, loader = build()
    file = io.BytesIO()
    with StabilityLoop(
        *objects, loader=loader, loss=loss, studies=[Monitor(), Stopping()]
    ) as whole:
        train(whole, loader, 2)
        torch.save([item.state_dict() for item in (*objects, whole)], file)
        seed_all(1)
        train(whole, loader, 2)
    others, loader = build()
    resumed = StabilityLoop(*others, loader=loader, loss=loss, studies=[Monitor(), Stopping()])
    file.seek(0)
    for item, state in zip((*others, resumed), torch.load(file, weights_only=True), strict=True):
        item.load_state_dict(state)
    with resumed:
        seed_all(1)
        train(resumed, loader, 2)
    assert resumed.history == whole.history
    assert_same_weights(others[0], objects[0])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_loop_of_each_format_resumes_with_its_shadows(version, steady_dropout):
    """Each file holds two epochs, by the release of its format. Never make it again."""
    *own, state = torch.load(Path(__file__).with_name(f"format_{version}.pt"), weights_only=True)
    studies = [Monitor(Swap(17, 5)), Stopping(block=[0, 1, 2], patience=9, restore_best=False)]
    objects, loader = build()
    run = StabilityLoop(*objects, loader=loader, loss=loss, studies=studies)
    for item, saved in zip((*objects, run), (*own, copy.deepcopy(state)), strict=True):
        item.load_state_dict(saved)
    with run:
        seed_all(1)
        train(run, loader, 1)
    assert state["format_version"] == version
    for study, saved in zip(studies, state["studies"], strict=True):
        replica = saved["shadows"][0]["replica"]
        if isinstance(change := study.swaps[0], Swap):
            objects, loader = build(swapped_rows(change))
        else:
            objects, loader = build()
            loader = own_batches(loader, change, objects[0])
        for item, part in zip(objects, (replica["state_dict"], *replica["others"]), strict=True):
            item.load_state_dict(part)
        seed_all(1)
        for batch in loader:
            train_step(*objects, batch)
        assert_same_weights(study.shadows[0], objects[0])


def test_evaluating_between_epochs_is_harmless():
    objects, loader = build()
    monitor = Monitor(Swap(3, 3))
    with StabilityLoop(*objects, loader=loader, loss=loss, studies=monitor) as run:
        for _ in range(3):
            objects[0].train()
            train(run, loader, 1)
            with torch.no_grad():
                assert all(loss(objects[0].eval(), batch) > 0 for batch in loader)
    assert_same_weights(monitor.shadows[0], objects[0])


def test_a_step_may_use_outer_variables_and_each_shadow_has_its_own():
    def fit(studies, rows=range(SIZE)):
        (model, optimizer, scheduler), loader = build(rows)
        average, losses = torch.optim.swa_utils.AveragedModel(model), []

        def step(*own):
            losses.append(train_step(model, optimizer, scheduler, own[-1]).item())
            average.update_parameters(model)
            model.net[0].bias.data.lerp_(average.module.net[0].bias.data, 0.5)

        if studies:
            with StabilityLoop(model, optimizer, loader=loader, loss=loss, studies=studies) as run:
                for batch in loader:
                    run.step(step, batch)
        else:
            for batch in loader:
                step(batch)
        return model, average, losses

    monitor = Monitor(Swap(17, 5))
    (model, average, losses), expected = fit(monitor), fit(None)
    assert losses == expected[2]
    assert_same_weights(model, expected[0])
    assert_same_weights(average, expected[1])
    assert_same_weights(monitor.shadows[0], fit(None, swapped_rows(Swap(17, 5)))[0])


def test_clearing_gradients_outside_the_step_is_refused():
    objects, loader = build()

    def steps(run):
        for batch in loader:
            objects[1].zero_grad()
            run.step(lambda model, *rest: loss(model, rest[-1]).backward(), batch)

    run = StabilityLoop(*objects, loader=loader, loss=loss, studies=Stopping())
    with pytest.raises(UnsupportedSetupError, match=r"grad changed outside"), run:
        steps(run)


def test_parameters_outside_the_model_are_refused():
    (model, optimizer, _), loader = build()
    with pytest.raises(ValueError, match="ModuleDict"):
        StabilityLoop(model.net[0], model.net[4], optimizer, loader=loader)


def test_a_change_that_bypasses_the_shadows_ends_their_readings():
    objects, loader = build()
    with StabilityLoop(*objects, loader=loader, loss=loss, studies=Monitor(Swap(3, 3))) as run:
        train(run, loader, 1)
        objects[2].step()
        with pytest.warns(StabilityWarning, match=r"lr changed outside.*run\.apply"):
            train(run, loader, 1)
    assert {value for _, value in run.history["stability/parameter_distance"]} == {0.0}


def test_a_batch_that_was_changed_after_loading_is_refused():
    objects, loader = build()
    run = StabilityLoop(*objects, loader=loader, loss=loss)
    with pytest.raises(UnsupportedSetupError, match="collate_fn"), run:
        run.step(train_step, [part * 2 for part in next(iter(loader))])


def test_the_core_does_not_import_lightning():
    script = (
        "import sys, torchstab.loop, torchstab.optim, torchstab.stacked, torchstab.rules; "
        "assert not {'lightning', 'pytorch_lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
