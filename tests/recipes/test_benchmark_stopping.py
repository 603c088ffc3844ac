import json
from itertools import combinations

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.callbacks.projects import Net, Points, shuffled
from tests.recipes.running import run
from torchstab import Stopping
from torchstab.recipes.benchmarks import suites
from torchstab.recipes.benchmarks.quality import stopping
from torchstab.recipes.benchmarks.sources import Examples, Folders, Table
from torchstab.recipes.benchmarks.stopping.baselines import (
    best_temperature,
    early_stopping,
    example_losses,
    fifth_rise,
    gradient_disparity,
    split,
    within_noise,
)
from torchstab.recipes.benchmarks.stopping.report import mean_and_interval
from torchstab.recipes.benchmarks.tasks import Task, fit, predict

TINY = Task("tiny", Table("dna"), 90, 45, 26, "Adam", 0.01)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(suites.STOPPING, "quick", (TINY,))
        stopping(logdir, quick=True)
    return logdir / "benchmark-stopping" / "quick"


def saved_trials(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("trials-*/*.json"))]


def test_the_command_writes_tables_and_a_plot(finished):
    own = pd.DataFrame([trial["default"] for trial in saved_trials(finished)]).mean()
    row = f"| default | {own['accuracy %']:.1f} | {own['excess %']:.1f} |"
    assert row in (finished / "results.md").read_text()
    assert (finished / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("method", "options"), [("default", {}), ("blocks=3", {"blocks": 3})])
def test_the_shared_fit_reports_what_a_fit_with_that_rule_alone_gives(finished, method, options):
    draw, rule, plain_losses = TINY.draw(0, Folders()), Stopping(**options), []
    inputs, targets = draw.test

    def note_loss(model, step, steps_in_epoch):
        plain_losses.append(F.cross_entropy(predict(model, inputs), targets).item())

    last = predict(fit(TINY, draw.train, draw.outputs, 0, after_step=note_loss), inputs)
    kept = predict(fit(TINY, draw.train, draw.outputs, 0, [rule]), inputs) / rule.temperature
    assert rule.stopped_epoch < TINY.epochs - 1
    figures = saved_trials(finished)[0]
    for name, logits in {method: kept, "never stop": last}.items():
        excess = F.cross_entropy(logits, targets).item() / min(plain_losses[1::2]) - 1
        accuracy = (logits.argmax(1) == targets).float().mean().item()
        found = figures[name]["excess %"], figures[name]["accuracy %"]
        assert found == pytest.approx((100 * excess, 100 * accuracy), rel=1e-4)
    assert figures["never stop"]["compute"] == 1


def test_the_split_stops_where_lightnings_own_callback_does(tmp_path):
    losses = [3, 1] + [2] * 9 + [0.5] + [0.5] * 15

    class Replay(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.log("replayed", float(losses[trainer.current_epoch]))

    theirs = L.pytorch.callbacks.EarlyStopping("replayed", patience=10)
    trainer = L.Trainer(max_epochs=26, callbacks=[Replay(), theirs], default_root_dir=tmp_path)
    trainer.fit(Net(), shuffled(Points(range(4)), batch_size=4))
    assert early_stopping(losses) == (11, theirs.stopped_epoch)


def test_the_splits_rule_is_the_default_rule():
    draw, rule, losses = TINY.draw(0, Folders()), Stopping(), []

    def score_the_block(model, step, steps_in_epoch):
        if (step + 1) % steps_in_epoch == 0:
            inputs, targets = draw.train.take(torch.tensor(rule.swaps[0].indices))
            logits = rule.shadows[0](inputs).detach()
            losses.append(example_losses(logits / best_temperature(logits, targets), targets))

    fit(TINY, draw.train, draw.outputs, 0, [rule], after_step=score_the_block)
    assert within_noise(losses, None, to_end=False) == (rule.best_epoch, rule.stopped_epoch)


def test_noisy_test_loss_is_the_mean_over_redrawn_labels():
    logits, labels = (
        torch.randn(5, 4, generator=torch.Generator().manual_seed(0)),
        torch.arange(5) % 4,
    )
    each = [example_losses(logits, torch.full((5,), label)) for label in range(4)]
    expected = 0.7 * example_losses(logits, labels) + 0.3 * sum(each) / 4
    torch.testing.assert_close(example_losses(logits, labels, noise=0.3), expected)


@pytest.mark.parametrize("option", [("--seeds", 1), ("--jobs", 0)])
def test_bad_counts_are_refused(option, capsys):
    assert run("benchmark", "stopping", *option) == 2
    assert option[0] in capsys.readouterr().err


def test_missing_images_are_named_before_any_trial(tmp_path):
    with pytest.raises(ValueError, match="does not hold Fashion-MNIST"):
        stopping(tmp_path, data=tmp_path)
    assert not list(tmp_path.iterdir())


@given(st.integers(0, 1000), st.sampled_from([0.1, 0.2]))
def test_a_split_keeps_the_share_of_a_rare_class(seed, share):
    generator = torch.Generator().manual_seed(seed)
    targets = (torch.randperm(200, generator=generator) < 20).long()
    kept, heldout = split(targets, share, None, generator)
    assert sorted([*kept.tolist(), *heldout.tolist()]) == list(range(200))
    assert (len(heldout), targets[heldout].sum()) == (200 * share, 20 * share)


@given(st.integers(0, 1000), st.integers(0, 10))
def test_a_split_of_windows_leaves_a_gap(seed, gap):
    kept, heldout = split(torch.zeros(100), 0.2, gap, torch.Generator().manual_seed(seed))
    assert (kept[:, None] - heldout).abs().min() == gap + 1


def test_baselines_stop_where_their_definitions_say():
    assert fifth_rise([0, 1] * 8) == (9, 9)
    assert fifth_rise([3, 2, 1]) == (2, 2)


def test_gradient_disparity_matches_finite_differences():
    torch.manual_seed(0)
    batches = [Examples(*torch.randn(2, 8, 1, dtype=torch.float64)) for _ in range(3)]
    model = nn.Linear(1, 1, False).double()
    weight = model.weight.item()

    def scaled_loss(w, batch):
        losses = (w * batch.inputs.numpy() - batch.targets.numpy()) ** 2
        return losses.mean() / losses.std(ddof=1)

    slopes = [
        (scaled_loss(weight + 1e-6, b) - scaled_loss(weight - 1e-6, b)) / 2e-6 for b in batches
    ]
    expected = np.mean([abs(a - b) for a, b in combinations(slopes, 2)])
    assert gradient_disparity(model, batches) == pytest.approx(expected, rel=1e-5)


def test_intervals_leave_out_the_spread_between_tasks_and_every_task_counts_the_same():
    noise = np.random.default_rng(0).normal(size=(12, 10))
    values = pd.Series((noise + 100 * np.arange(12)[:, None]).ravel(), np.arange(12).repeat(10))
    error = np.sqrt(noise.var(1, ddof=1).mean() / noise.size)
    _, low, high = mean_and_interval(values)
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.03)
    assert mean_and_interval(pd.Series([0.0, 0.0, 0.0, 4.0], list("aaab")))[0] == 2


@pytest.mark.parametrize(("gap", "most"), [(None, 30), (12, 45)])
def test_the_default_block_is_a_third_and_leaves_room_for_its_gaps(tmp_path, gap, most):
    draw, stopper = TINY.draw(0, Folders()), Stopping(gap=gap)
    fit(TINY, draw.train, draw.outputs, 0, [stopper])
    assert 30 <= len(stopper.swaps[0].indices) <= most
