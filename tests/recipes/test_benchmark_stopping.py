import dataclasses
import gzip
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

from torchstab.callbacks import StabilityEarlyStopping
from torchstab.recipes.benchmarks.data import Examples, Folders, Images, Series, Table, Text
from torchstab.recipes.benchmarks.stopping import command, stopping
from torchstab.recipes.benchmarks.stopping.baselines import (
    best_temperature,
    early_stopping,
    fifth_rise,
    gradient_disparity,
    smoothed,
    split,
    within_noise,
)
from torchstab.recipes.benchmarks.stopping.summary import mean
from torchstab.recipes.benchmarks.stopping.tasks import DEVELOPMENT, EVALUATION, Task
from torchstab.recipes.benchmarks.stopping.training import Learner, example_losses, fit
from torchstab.recipes.benchmarks.stopping.trial import run_trial

TINY = Task("tiny", Table("vehicle"), 90, 45, 26, "Adam", 0.04)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "QUICK", (TINY,))
        stopping(logdir, quick=True)
    return logdir / "benchmark-stopping" / "quick"


def saved_trials(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("trials-*/*.json"))]


def test_the_command_writes_tables_and_a_plot(finished):
    trials = saved_trials(finished)
    excess = np.mean([t["results"]["default"]["loss"] / t["best_loss"] - 1 for t in trials])
    accuracy = np.mean([t["results"]["default"]["accuracy"] for t in trials])
    row = f"| default | {100 * accuracy:.1f} | {100 * excess:.1f} |"
    assert row in (finished / "results.md").read_text()
    assert (finished / "results.png").read_bytes().startswith(b"\x89PNG")


def scores(learner, draw, temperature=1.0):
    with torch.no_grad():
        logits = learner.eval().network(draw.test.inputs)
    accuracy = (logits.argmax(1) == draw.test.targets).float().mean().item()
    return pytest.approx(
        (F.cross_entropy(logits / temperature, draw.test.targets).item(), accuracy)
    )


@pytest.mark.slow
def test_a_resumed_run_repeats_only_the_missing_trial(finished, monkeypatch):
    before, ran = saved_trials(finished), []
    next(finished.glob("trials-*/tiny-1.json")).unlink()
    monkeypatch.setattr(
        command, "run_trial", lambda *a, **k: ran.append(a[1]) or run_trial(*a, **k)
    )
    assert command.run_trials([TINY], range(2), Folders(), finished, jobs=1) == before
    assert ran == [1]


@pytest.mark.parametrize(("method", "options"), [("default", {}), ("blocks=3", {"blocks": 3})])
def test_the_shared_fit_reports_what_a_fit_with_that_callback_alone_gives(
    finished, method, options
):
    draw, stopper = TINY.draw(0, Folders()), StabilityEarlyStopping(**options)
    learner = fit(TINY, draw.train, draw.outputs, 0, [stopper])
    result = saved_trials(finished)[0]["results"][method]
    assert stopper.stopped_epoch < TINY.epochs - 1
    assert (result["loss"], result["accuracy"]) == scores(learner, draw, stopper.temperature)


def test_never_stopping_is_a_plain_fit(finished):
    draw, result = TINY.draw(0, Folders()), saved_trials(finished)[0]["results"]["never stop"]
    learner = fit(TINY, draw.train, draw.outputs, 0, [])
    assert (result["loss"], result["accuracy"]) == scores(learner, draw)
    assert result["compute"] == 1


def test_the_split_stops_where_lightnings_own_callback_does():
    losses = [3, 1] + [2] * 9 + [0.5] + [0.5] * 15

    class Replay(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.log("loss", float(losses[trainer.current_epoch]))

    draw, theirs = TINY.draw(0, Folders()), L.pytorch.callbacks.EarlyStopping("loss", patience=10)
    fit(TINY, draw.train, draw.outputs, 0, [Replay(), theirs])
    assert early_stopping(losses) == (11, theirs.stopped_epoch)


def test_the_splits_rule_is_the_default_rule():
    draw, stopper, losses = TINY.draw(0, Folders()), StabilityEarlyStopping(), []

    class Scores(L.Callback):
        @torch.no_grad()
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                self.on_fit_end(trainer, module)

        @torch.no_grad()
        def on_fit_end(self, trainer, module):
            inputs, targets = draw.train.take(torch.tensor(stopper.swaps[0].indices))
            logits = stopper.shadows[0].network(inputs)
            losses.append(example_losses(logits / best_temperature(logits, targets), targets))

    fit(TINY, draw.train, draw.outputs, 0, [stopper, Scores()])
    assert within_noise(losses, None, to_end=False) == (stopper.best_epoch, stopper.stopped_epoch)


def test_noisy_test_loss_is_the_mean_over_redrawn_labels():
    logits, labels = (
        torch.randn(5, 4, generator=torch.Generator().manual_seed(0)),
        torch.arange(5) % 4,
    )
    each = [example_losses(logits, torch.full((5,), label)) for label in range(4)]
    expected = 0.7 * example_losses(logits, labels) + 0.3 * sum(each) / 4
    torch.testing.assert_close(example_losses(logits, labels, noise=0.3), expected)


@pytest.mark.parametrize("options", [{"seeds": 1}, {"jobs": 0}])
def test_bad_counts_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match="must be at least"):
        stopping(tmp_path, **options)


def test_missing_images_are_named_before_any_trial(tmp_path):
    with pytest.raises(ValueError, match="does not hold Fashion-MNIST"):
        stopping(tmp_path, data=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("subfolder", [".", "FashionMNIST/raw"])
def test_the_suites_take_different_halves_of_the_images_in_either_layout(tmp_path, subfolder):
    folder = tmp_path / subfolder
    folder.mkdir(parents=True, exist_ok=True)
    labels = np.repeat(np.uint8([0, 1]), 10)
    for prefix in ("train", "t10k"):
        images = gzip.compress(bytes(16 + 20 * 28 * 28))
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(images)
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(bytes(8) + labels.data)
        )
    for half in (0, 1):
        draw = Images(half).draw(6, torch.Generator(), Folders(tmp_path))
        assert draw.train.inputs.shape == (6, 1, 14, 14)
        assert torch.cat([part.targets for part in draw[:3]]).unique().tolist() == [half]


def test_the_suites_share_no_source():
    def sources(tasks):
        return {next(iter(vars(task.source).values())) for task in tasks}

    assert not sources(DEVELOPMENT) & sources(EVALUATION)


@pytest.mark.parametrize(
    "task",
    [task for task in DEVELOPMENT + EVALUATION if isinstance(task.source, Table | Series | Text)],
    ids=lambda task: task.name,
)
def test_each_embedded_task_gives_its_network_a_finite_loss(tmp_path, task):
    draw = task.draw(0, Folders())
    assert len(draw.train.inputs) == task.size
    assert len(draw.test.inputs) >= 300
    assert 0 < Learner(task, draw.train.inputs, draw.outputs).training_step(draw.test) < 5


def test_no_test_window_overlaps_a_training_window(tmp_path, monkeypatch):
    module = "torchstab.recipes.benchmarks.data"
    monkeypatch.setattr(f"{module}.load_sequence", lambda name: torch.arange(400))
    draw = Text("positions").draw(30, torch.Generator().manual_seed(0), tmp_path)
    train, test, spare = (set(torch.cat(part).flatten().tolist()) for part in draw[:3])
    assert not train & (test | spare)
    assert Series("any", past=5, future=2).gap == 6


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
    values = [3, 1] + [2] * 15 + [0]
    assert smoothed(values, [0] * 18, to_end=False) == (1, 11)
    assert smoothed(values, [0] * 18, to_end=True) == (17, 17)
    assert fifth_rise([0, 1] * 8) == (9, 9)
    assert fifth_rise([3, 2, 1]) == (2, 2)


def test_gradient_disparity_matches_finite_differences():
    task = Task("line", TINY.source, 0, 0, 0, "SGD", 0, network=lambda *_: nn.Linear(1, 1, False))
    torch.manual_seed(0)
    batches = [Examples(*torch.randn(2, 8, 1, dtype=torch.float64)) for _ in range(3)]
    learner = Learner(task, batches[0].inputs, 1).double()
    weight = learner.network.weight.item()

    def scaled_loss(w, batch):
        losses = (w * batch.inputs.numpy() - batch.targets.numpy()) ** 2
        return losses.mean() / losses.std(ddof=1)

    slopes = [
        (scaled_loss(weight + 1e-6, b) - scaled_loss(weight - 1e-6, b)) / 2e-6 for b in batches
    ]
    expected = np.mean([abs(a - b) for a, b in combinations(slopes, 2)])
    assert gradient_disparity(learner, batches) == pytest.approx(expected, rel=1e-5)


def test_intervals_leave_out_the_spread_between_tasks_and_every_task_counts_the_same():
    noise = np.random.default_rng(0).normal(size=(12, 10))
    values = pd.Series((noise + 100 * np.arange(12)[:, None]).ravel(), np.arange(12).repeat(10))
    error = np.sqrt(noise.var(1, ddof=1).mean() / noise.size)
    found = mean(values)
    assert found.high - found.low == pytest.approx(2 * 1.96 * error, rel=0.03)
    assert mean(pd.Series([0.0, 0.0, 0.0, 4.0], list("aaab"))).value == 2


@pytest.mark.slow
@pytest.mark.parametrize("task", [task for task in DEVELOPMENT if task.schedule == "linear"])
def test_a_pretrained_top_learns_from_its_frozen_part(task):
    draw, task = task.draw(0, Folders()), dataclasses.replace(task, epochs=2)
    untrained = Learner(task, draw.train.inputs, draw.outputs).eval().training_step(draw.test)
    assert fit(task, draw.train, draw.outputs, 0, []).eval().training_step(draw.test) < untrained


@pytest.mark.parametrize(("gap", "most"), [(None, 30), (12, 45)])
def test_the_default_block_is_a_third_and_leaves_room_for_its_gaps(tmp_path, gap, most):
    draw, stopper = TINY.draw(0, Folders()), StabilityEarlyStopping(gap=gap)
    fit(TINY, draw.train, draw.outputs, 0, [stopper])
    assert 30 <= len(stopper.swaps[0].indices) <= most
