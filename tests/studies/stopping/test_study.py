"""When the rules stop, which weights they keep, and what keeps a block from leaking."""

import copy
import math
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks as cb
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

from tests.callbacks.projects import (
    SIZE,
    Augmented,
    Linear,
    Net,
    Points,
    Project,
    Validated,
    X,
    Y,
    assert_same_weights,
    fit,
    swapped_rows,
    with_validation,
)
from tests.callbacks.training_setups import Gan, optimized, plateau, sgd
from torchstab import StabilityWarning, Swap, tags
from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor
from torchstab.rules import WithinNoiseRule

EXACT = {"metric": "loss", "smooth": False}
HELDOUT = "early_stopping/heldout_loss"


def values(stopping, tag=HELDOUT):
    return [value for _, value in stopping.history[tag]]


class Snapshots(L.Callback):
    def __init__(self):
        self.weights = []

    def on_train_epoch_end(self, trainer, module):
        self.weights.append(copy.deepcopy(module.state_dict()))


def plain_weights(epochs, **options):
    snapshots = Snapshots()
    fit(snapshots, max_epochs=epochs, **options)
    return snapshots.weights


def losses(weights, rows, module=Net):
    model = module().eval()
    model.load_state_dict(weights)
    return F.cross_entropy(model(X[rows]), Y[rows], reduction="none").detach()


def test_minimum_stops_where_a_separate_run_says_and_restores_that_epoch():
    stopping = StabilityEarlyStopping(block=8, patience=3, **EXACT)
    trainer = fit(stopping, module=Linear, max_epochs=50)
    (swap,) = stopping.swaps
    block, epochs = list(swap.indices), trainer.current_epoch
    heldout = [losses(w, block, Linear) for w in plain_weights(epochs, module=Linear, without=swap)]
    main = plain_weights(epochs, module=Linear)
    means = torch.stack(heldout).mean(1)
    best = int(means.argmin())

    assert values(stopping) == pytest.approx(means.tolist(), rel=1e-5)
    training = [float(losses(weights, block, Linear).mean()) for weights in main]
    assert values(stopping, "early_stopping/optimization_error") == pytest.approx(
        training, rel=1e-5
    )
    gaps = (means - torch.tensor(training)).tolist()
    assert values(stopping, "early_stopping/stability") == pytest.approx(gaps, abs=1e-5)
    errors = [float(each.std() / math.sqrt(8)) for each in heldout]
    assert values(stopping, f"{HELDOUT}_stderr") == pytest.approx(errors, rel=1e-4)
    assert (stopping.best_epoch, stopping.best_step) == (best, 6 * best + 5)
    assert stopping.stopped_epoch == best + 3 == epochs - 1
    assert_same_weights(trainer.lightning_module, main[best])
    assert f"Stopped at epoch {best + 3}" in stopping.reason


def test_the_default_rule_is_the_pure_rule_on_the_logged_readings():
    stopping, rule = StabilityEarlyStopping(), WithinNoiseRule()
    fit(stopping, max_epochs=60)
    scores, margins = (values(stopping, f"early_stopping/{x}") for x in ("score", "score_margin"))
    for pair in zip(scores, margins, strict=True):
        assert not rule.should_stop
        rule.update(*pair)
    assert rule.should_stop
    assert stopping.best_epoch == rule.best_check - 1


def test_crossing_stops_when_stability_reaches_optimization_error():
    probe = list(range(200, 240))
    stopping = StabilityEarlyStopping("crossing", loss_floor=0.1, probe=Points(probe))
    trainer = fit(stopping, module=Linear, max_epochs=50)
    epochs = trainer.current_epoch
    main = plain_weights(epochs, module=Linear)
    other = plain_weights(epochs, module=Linear, rows=swapped_rows(stopping.swaps[0]))
    errors = [float(losses(w, range(SIZE), Linear).mean()) - 0.1 for w in main]
    changes = [
        float((losses(a, probe, Linear) - losses(b, probe, Linear)).abs().max())
        for a, b in zip(main, other, strict=True)
    ]
    assert values(stopping, "early_stopping/optimization_error") == pytest.approx(errors, rel=1e-4)
    assert values(stopping, "early_stopping/stability") == pytest.approx(changes, rel=1e-4)
    crossed = [change >= error for change, error in zip(changes, errors, strict=True)]
    assert crossed == [False] * (epochs - 1) + [True]
    assert stopping.best_epoch == stopping.stopped_epoch == epochs - 1


def test_a_rule_that_never_fires_says_so():
    stopping = StabilityEarlyStopping("crossing", loss_floor=-100.0)
    assert_same_weights(fit(stopping).lightning_module, fit().lightning_module)
    assert stopping.stopped_epoch is None
    assert "never fired" in stopping.reason


def test_no_rule_fires_before_its_swap_is_met():
    stopping = StabilityEarlyStopping("crossing", loss_floor=100.0, every_n_steps=1, seed=1)
    project = Project(loaders=lambda data: torch.utils.data.DataLoader(data, 2))
    trainer = project.fit(stopping)
    assert trainer.global_step == stopping.swaps[0].indices[0] // 2 + 1 > 1


class Overwrites(L.Callback):
    def on_train_end(self, trainer, module):
        nn.init.zeros_(module.net[0].weight)

    on_fit_end = on_train_end


def test_the_best_weights_win_over_what_other_callbacks_do_at_the_end():
    stopping = StabilityEarlyStopping(patience=100, **EXACT)
    trainer = Project(callbacks=lambda: [Overwrites()]).fit(stopping, max_epochs=8)
    assert stopping.best_epoch < 7
    assert_same_weights(trainer.lightning_module, plain_weights(8)[stopping.best_epoch])


def test_the_modules_last_hook_works_on_the_best_weights_and_is_kept():
    class Calibrates(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("epochs", torch.zeros(0))

        def on_train_epoch_end(self):
            self.epochs = torch.cat([self.epochs, torch.ones(1)])

        def on_train_end(self):
            self.register_buffer("threshold", self.net[0].weight.detach().norm())

    stopping = StabilityEarlyStopping(patience=2)
    module = fit(stopping, Overwrites(), module=Calibrates, max_epochs=30).lightning_module
    best = plain_weights(stopping.best_epoch + 1)[-1]
    assert module.threshold == best["net.0.weight"].norm() == module.net[0].weight.norm()
    assert len(module.epochs) == stopping.best_epoch + 1


class Explodes(Net):
    def on_before_optimizer_step(self, optimizer):
        if self.current_epoch == 3:
            self.net[0].weight.grad.fill_(math.nan)


def test_a_run_that_goes_nan_stops_with_the_best_weights():
    stopping = StabilityEarlyStopping()
    trainer = fit(stopping, module=Explodes, max_epochs=20)
    assert stopping.stopped_epoch == 3
    assert "NaN" in stopping.reason
    assert_same_weights(trainer.lightning_module, plain_weights(3)[stopping.best_epoch])


def test_a_ruined_classifier_is_not_within_noise_of_the_best_on_a_small_block():
    class Unlearns(Linear):
        def on_train_batch_end(self, *args):
            if self.current_epoch >= 3:
                self.net.weight.data.zero_()
                self.net.bias.data.zero_()

    stopping = StabilityEarlyStopping(block=range(6), patience=50)
    fit(stopping, module=Unlearns, max_epochs=6)
    gain = math.log(3) - min(values(stopping, tags.SCORE))
    assert values(stopping, tags.SCORE_MARGIN)[-1] == pytest.approx(gain / 2, abs=0.01)
    assert stopping.best_epoch < 3


def test_losing_the_shadow_keeps_the_last_weights():
    class ShadowExplodes(Net):
        def loss(self, batch):
            is_poisoned = self.training and self.current_epoch == 3 and (batch[0] == X[100]).any()
            return super().loss(batch) * (math.nan if is_poisoned else 1)

    block = Swap([0, 1], [0, 1], source=Points([100, 101]))
    stopping = StabilityEarlyStopping(patience=100, block=block, **EXACT)
    with pytest.warns(StabilityWarning, match="NaN"):
        trainer = fit(stopping, module=ShadowExplodes, max_epochs=6)
    assert_same_weights(trainer.lightning_module, plain_weights(6)[-1])
    assert "could not judge" in stopping.reason


def test_min_epochs_delays_the_stop_and_later_checks_still_count():
    stopping = StabilityEarlyStopping(patience=1, **EXACT)
    trainer = fit(stopping, min_epochs=12, max_epochs=50)
    assert stopping.stopped_epoch == trainer.current_epoch - 1 >= 11
    assert stopping.best_epoch == torch.tensor(values(stopping)).argmin()


@pytest.mark.parametrize(
    ("trainer", "checkpoint", "every_n_steps"),
    [
        ({}, {}, None),
        ({"val_check_interval": 3}, {}, 3),
        ({"check_val_every_n_epoch": 2}, {}, 12),
        ({}, {"every_n_train_steps": 4}, 4),
    ],
)
def test_model_checkpoint_can_monitor_the_heldout_loss(
    tmp_path, trainer, checkpoint, every_n_steps
):
    class WithEpochEnd(Validated):
        def on_train_epoch_end(self):
            self.log("epochs", 1.0)

    saver = cb.ModelCheckpoint(tmp_path, monitor=HELDOUT, **checkpoint)
    stopping = StabilityEarlyStopping(patience=100, every_n_steps=every_n_steps, **EXACT)
    project = Project(WithEpochEnd, loaders=with_validation, trainer=trainer)
    fitted = project.fit(saver, stopping, enable_checkpointing=True, max_epochs=8)
    saved = torch.load(saver.best_model_path, weights_only=True)
    assert saved["global_step"] == stopping.best_step + 1
    assert_same_weights(fitted.lightning_module, saved["state_dict"])


@pytest.mark.slow
def test_a_default_stop_lets_a_schedule_finish():
    def cosine(module, optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)

    options = EXACT | {"block": range(12)}
    waiting, impatient = (
        StabilityEarlyStopping(**options, train_to_end=end) for end in (None, False)
    )
    for stopping in (waiting, impatient):
        fit(stopping, module=optimized(sgd, cosine), max_epochs=30)
    assert impatient.stopped_epoch < 29
    assert waiting.stopped_epoch is None
    assert "schedule" in waiting.reason
    # The rate of epoch 38 is the first below 1% of the peak.
    longer = StabilityEarlyStopping(**options)
    fit(longer, module=optimized(sgd, cosine), max_epochs=40)
    assert longer.stopped_epoch == 38


def test_a_plateau_scheduler_can_follow_the_heldout_loss():
    stopping, monitor = StabilityEarlyStopping(restore_best=False), StabilityMonitor(Swap(3, 3))
    trainer = fit(stopping, monitor, module=optimized(sgd, plateau, monitor=HELDOUT), max_epochs=8)
    assert trainer.optimizers[0].param_groups[0]["lr"] < 0.1
    assert_same_weights(monitor.shadows[0], trainer.lightning_module)


def test_train_to_end_restores_without_stopping():
    stopping = StabilityEarlyStopping(patience=1, train_to_end=True)
    trainer = fit(stopping, max_epochs=10)
    assert (trainer.current_epoch, stopping.stopped_epoch) == (10, None)
    assert_same_weights(trainer.lightning_module, plain_weights(10)[stopping.best_epoch])


def test_a_short_fine_tune_is_checked_inside_its_epochs():
    stopping = StabilityEarlyStopping(block=12)
    fit(stopping, max_epochs=3)
    assert [step for step, _ in stopping.history[HELDOUT]] == list(range(1, 18, 2))


def test_several_blocks_pool_like_cross_validation():
    stopping = StabilityEarlyStopping(blocks=3, block=8, restore_best=False)
    fit(stopping, module=Linear)
    assert sorted(i for swap in stopping.swaps for i in swap.indices) == list(range(SIZE))
    folds = [
        losses(plain_weights(3, module=Linear, without=swap)[-1], list(swap.indices), Linear)
        for swap in stopping.swaps
    ]
    assert values(stopping)[-1] == pytest.approx(torch.cat(folds).mean().item(), rel=1e-5)


def brier(logits, targets):
    return (logits.softmax(1) - F.one_hot(targets, 3)).square().sum(1).mean()


@pytest.mark.parametrize(
    ("options", "expected", "best"),
    [
        (
            {"metric": torchmetrics.Accuracy("multiclass", num_classes=3)},
            lambda logits, targets: (logits.argmax(1) == targets).float().mean(),
            max,
        ),
        ({"metric": brier, "mode": "min"}, brier, min),
    ],
)
def test_a_metric_takes_the_place_of_the_loss(options, expected, best):
    stopping = StabilityEarlyStopping(block=range(10), patience=100, smooth=False, **options)
    fit(stopping, max_epochs=8)
    scores = values(stopping, "early_stopping/heldout_metric")
    logits = stopping.shadows[0].eval()(X[:10]).detach()
    assert scores[-1] == pytest.approx(expected(logits, Y[:10]).item(), rel=1e-5)
    assert stopping.best_epoch == scores.index(best(scores))


def test_a_metric_gets_predictions_first_however_the_loss_is_written():
    class Regresses(Linear):
        def loss(self, batch):
            return F.mse_loss(batch[1].float(), self(batch[0])[:, 0])

    stopping = StabilityEarlyStopping(block=range(10), metric=torchmetrics.R2Score())
    fit(stopping, module=Regresses)
    expected = torchmetrics.functional.r2_score(stopping.shadows[0](X[:10])[:, 0], Y[:10]).item()
    assert values(stopping, "early_stopping/heldout_metric")[-1] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("size", [5, 21])
def test_a_metric_sees_the_whole_block_when_the_step_fails_on_one_example(size):
    class Squeezes(Linear):
        def loss(self, batch):
            return -self(batch[0]).squeeze().log_softmax(1).gather(1, batch[1][:, None]).mean()

    stopping = StabilityEarlyStopping(block=size, metric=lambda p, _: len(p), mode="max")
    fit(stopping, module=Squeezes, rows=range(48))
    assert set(values(stopping, "early_stopping/heldout_metric")) == {size}


def test_a_metric_serves_a_module_that_gives_no_loss():
    class Classifies(Gan):
        def forward(self, x):
            return self.critic(x)

    stopping = StabilityEarlyStopping(block=range(10), metric=lambda p, _: p.mean(), mode="max")
    fit(stopping, module=Classifies)
    expected = stopping.shadows[0].eval()(X[:10]).mean().item()
    assert values(stopping, "early_stopping/heldout_metric")[-1] == pytest.approx(
        expected, rel=1e-5
    )


def test_eval_dataset_scores_the_block_without_augmentation():
    stopping = StabilityEarlyStopping(block=range(10), eval_dataset=Points())
    Project(dataset=Augmented).fit(stopping)
    clean = losses(stopping.shadows[0].state_dict(), range(10)).mean().item()
    assert values(stopping)[-1] == pytest.approx(clean, rel=1e-5)


def test_duplicates_stay_on_one_side_even_under_augmentation():
    rows = list(range(20)) * 3
    stopping = StabilityEarlyStopping()
    Project(dataset=Augmented).fit(stopping, rows=rows, max_epochs=1)
    (swap,) = stopping.swaps
    seen = {row for index, row in enumerate(rows) if index not in swap.indices}
    assert seen.isdisjoint(rows[index] for index in swap.indices)


def test_a_leaking_block_is_reported_and_groups_mend_it():
    # Eight patients with random labels, each seen eight times: nothing generalizes.
    groups = torch.arange(8).repeat_interleave(8)
    data = TensorDataset(X[groups] + 0.01 * X[200:264], Y[groups + 50])
    project = Project(Linear, lambda _: data, trainer={"max_epochs": 8})
    leaking, grouped = (
        StabilityEarlyStopping(deduplicate=False),
        StabilityEarlyStopping(groups=groups),
    )
    with pytest.warns(StabilityWarning, match="leaks.*groups="):
        project.fit(leaking)
    project.fit(grouped)
    assert "groups=" in leaking.reason
    assert values(grouped)[-1] > 3 * values(leaking)[-1]


def test_a_swap_can_be_the_block():
    stopping = StabilityEarlyStopping(block=Swap([0, 1, 2], [5, 6, 7]), restore_best=False)
    fit(stopping)
    assert_same_weights(stopping.shadows[0], plain_weights(3, rows=[5, 6, 7, *range(3, SIZE)])[-1])


def test_numpy_arguments_leave_a_checkpoint_that_loads(tmp_path):
    numbers = {"patience": np.int64(3), "warmup": np.int32(1), "loss_floor": np.float32(0.1)}
    stopping = StabilityEarlyStopping(
        **numbers, block=np.int64(8), smooth=np.True_, seed=np.int8(1)
    )
    fit(stopping).save_checkpoint(tmp_path / "last.ckpt")
    state = torch.load(tmp_path / "last.ckpt", weights_only=True)["callbacks"][stopping.state_key]
    again = StabilityEarlyStopping()
    again.load_state_dict(state)
    results = [(s.best_step, s.best_score, s.temperature, s.reason) for s in (stopping, again)]
    assert results[0] == results[1]


def test_a_run_resumed_from_format_1_goes_on_by_its_plain_loss_and_its_swap(tmp_path):
    path = Path(__file__).parents[2] / "callbacks/format_1.ckpt"
    first, second = (StabilityEarlyStopping(patience=99, smooth=False) for _ in range(2))
    saver = cb.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(first, saver, ckpt_path=path, max_epochs=4, enable_checkpointing=True)
    fit(second, ckpt_path=tmp_path / "epoch=2.ckpt", max_epochs=12)
    assert first.swaps == second.swaps
    assert second.swaps[0].indices == (0, 1, 2)
    assert values(second, "early_stopping/score") == pytest.approx(values(second)[2:])
    assert second.best_epoch == np.argmin(values(second))
    assert second.best_score == pytest.approx(min(values(second)))


def test_the_results_of_format_2_are_there_without_training():
    path, stopping = Path(__file__).parents[2] / "callbacks/format_2.ckpt", StabilityEarlyStopping()
    state = torch.load(path, weights_only=True)["callbacks"][stopping.state_key]
    stopping.load_state_dict(state)
    for name in ("best_epoch", "best_step", "best_score", "temperature", "stopped_epoch"):
        assert getattr(stopping, name) == state["progress"]["outcome"][name]
    stopping.restore(module := Net())
    assert_same_weights(module, state["progress"]["kept"]["weights"])


def test_a_callback_may_prune_the_restored_model_at_the_end():
    class Prunes(L.Callback):
        def on_train_end(self, trainer, module):
            prune.remove(prune.l1_unstructured(module.net[0], "weight", 0.5), "weight")

    stopping = StabilityEarlyStopping(patience=100, **EXACT)
    weight = fit(stopping, Prunes(), max_epochs=8).lightning_module.net[0].weight
    kept = plain_weights(stopping.best_epoch + 1)[-1]["net.0.weight"]
    assert stopping.best_epoch < 7
    assert torch.equal(weight, kept * (kept.abs() > kept.abs().median()))


class Ramped(Linear):
    """A large frozen table, and a penalty whose weight follows the epoch."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50_000, 6).requires_grad_(False)

    def loss(self, batch):
        logits = self(batch[0] + 0.1 * self.table(batch[1]))
        penalty = min(self.current_epoch / 6, 1) * logits.square().mean()
        return F.cross_entropy(logits, batch[1]) + penalty


def test_a_changing_objective_is_judged_alike_across_a_resume_with_frozen_weights(tmp_path):
    project = Project(Ramped, loaders=lambda data: torch.utils.data.DataLoader(data, 8))
    whole, resumed = (StabilityEarlyStopping(metric="loss", patience=6) for _ in range(2))
    saver = cb.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    expected = project.fit(whole, saver, max_epochs=12, enable_checkpointing=True)
    found = project.fit(resumed, ckpt_path=tmp_path / "epoch=3.ckpt", max_epochs=12)
    assert (resumed.history, resumed.reason) == (whole.history, whole.reason)
    assert "objective changed" in whole.reason
    assert_same_weights(found.lightning_module, expected.lightning_module)
    assert (tmp_path / "epoch=3.ckpt").stat().st_size < 1.1 * 50_000 * 6 * 4


@pytest.mark.parametrize("is_permanent", [False, True])
def test_the_kept_model_is_as_sparse_as_the_last(is_permanent):
    def pruning():
        amount = lambda epoch: 0.3 if epoch in (2, 5) else None  # noqa: E731
        return [
            cb.ModelPruning(
                "l1_unstructured",
                parameter_names=["weight"],
                amount=amount,
                make_pruning_permanent=is_permanent,
            )
        ]

    project, stopping = (
        Project(Linear, callbacks=pruning),
        StabilityEarlyStopping(patience=100, **EXACT),
    )
    kept = project.fit(stopping, max_epochs=12).lightning_module
    assert 5 <= stopping.best_epoch < 11
    assert_same_weights(kept, project.fit(max_epochs=stopping.best_epoch + 1).lightning_module)
