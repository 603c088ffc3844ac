"""The monitor's readings, against separate runs and closed forms."""

import csv
import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from tests.callbacks.projects import (
    SIZE,
    SPARE,
    Augmented,
    Linear,
    Net,
    Points,
    Project,
    X,
    Y,
    assert_same_weights,
    distance,
    fit,
    shuffled,
    swapped_rows,
)
from tests.callbacks.training_setups import Gan, Teacher
from torchstab import StabilityWarning, Swap
from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor

PROBE = range(200, 230)


def last(callback, tag):
    return callback.history[tag][-1][1]


def losses(module, rows, **options):
    with torch.no_grad():
        return F.cross_entropy(module.eval()(X[rows]), Y[rows], reduction="none", **options)


@pytest.mark.parametrize("module", [Net, Teacher])
def test_distances_are_those_between_separate_runs(module):
    swap = Swap(3, 7)
    monitor = StabilityMonitor(swap)
    main = fit(monitor, module=module).lightning_module
    other = fit(module=module, rows=swapped_rows(swap)).lightning_module
    norm = math.hypot(*(p.detach().norm() for m in (main, other) for p in m.parameters()))
    layer = math.hypot(*(p.detach().norm() for m in (main, other) for p in m.net[4].parameters()))
    apart = distance(main, other)
    assert last(monitor, "stability/parameter_distance") == pytest.approx(apart, rel=1e-5)
    assert last(monitor, "stability/normalized_distance") == pytest.approx(apart / norm, rel=1e-5)
    assert last(monitor, "stability_layers/net.4") == pytest.approx(
        distance(main.net[4], other.net[4]) / layer, rel=1e-5
    )


class WrittenOut(Net):
    def loss(self, batch):
        return -self(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean()


class Summed(Net):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="sum")


class SummedByHand(Net):
    def loss(self, batch):
        return -self(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).sum()


class Squeezes(Net):
    def loss(self, batch):
        return -self(batch[0]).squeeze().log_softmax(1).gather(1, batch[1][:, None]).mean()


class TakesGradients(Net):
    def loss(self, batch):
        x = batch[0].requires_grad_()
        loss = F.cross_entropy(self(x), batch[1])
        return loss + 0 * torch.autograd.grad(loss, x, retain_graph=True)[0].sum()


class OwnLoss(Net):
    def per_example_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="none")


@pytest.mark.parametrize(
    "module", [Net, WrittenOut, Summed, SummedByHand, Squeezes, TakesGradients, OwnLoss]
)
def test_loss_readings_are_each_examples_loss_in_eval_mode(module):
    monitor = StabilityMonitor(Swap(3, 7), probe=Points(PROBE))
    stopping = StabilityEarlyStopping(block=range(10), restore_best=False)
    main = fit(monitor, stopping, module=module).lightning_module
    changes = losses(monitor.shadows[0], PROBE) - losses(main, PROBE)
    own = losses(monitor.shadows[0], [3]) - losses(main, [3])
    assert last(monitor, "stability/max_loss_change") == pytest.approx(
        changes.abs().max().item(), rel=1e-3
    )
    assert last(monitor, "stability/swapped_example") == pytest.approx(own.item(), rel=1e-3)
    assert monitor.most_affected[0][0] == changes.abs().argmax()
    heldout = losses(stopping.shadows[0], range(10)).mean().item()
    assert last(stopping, "early_stopping/heldout_loss") == pytest.approx(heldout, rel=1e-4)


def test_class_weights_count_as_they_do_in_training():
    weight = torch.tensor([1.0, 5.0, 0.2])

    class Weighted(Net):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1], weight=weight)

    monitor = StabilityMonitor(probe=Points(PROBE))
    stopping = StabilityEarlyStopping(block=range(11), restore_best=False)
    main = fit(monitor, stopping, module=Weighted).lightning_module
    changes = losses(monitor.shadows[0], PROBE, weight=weight) - losses(main, PROBE, weight=weight)
    assert last(monitor, "stability/max_loss_change") == pytest.approx(
        changes.abs().max().item(), rel=1e-4
    )
    heldout = F.cross_entropy(stopping.shadows[0].eval()(X[:11]), Y[:11], weight=weight).item()
    assert last(stopping, "early_stopping/heldout_loss") == pytest.approx(heldout, rel=1e-5)


@pytest.mark.parametrize("time_major", [True, False])
def test_a_language_models_losses_are_split_by_sequence(time_major):
    tokens = torch.randint(2000, (32, 13), generator=torch.Generator().manual_seed(0))

    class Predicts(Net):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Embedding(2000, 4), nn.Linear(4, 2000))

        def loss(self, batch):
            inputs, targets = (
                t.T if time_major else t for t in (batch[0][:, :-1], batch[0][:, 1:])
            )
            return F.cross_entropy(self(inputs % 2).flatten(0, 1), targets.flatten())

    monitor = StabilityMonitor(Swap(17, 5), probe=TensorDataset(tokens[16:]))
    main = Project(Predicts, lambda _: TensorDataset(tokens[:24])).fit(monitor).lightning_module
    changes = [main.loss([row]) - monitor.shadows[0].loss([row]) for row in tokens[16:].split(1)]
    expected = torch.stack(changes).abs().max().item()
    assert last(monitor, "stability/max_loss_change") == pytest.approx(expected, rel=1e-3)


def test_an_augmented_probe_still_takes_one_batched_pass():
    sizes = []

    class Records(Net):
        def loss(self, batch):
            sizes.extend([len(batch[0])] if not self.training and self.global_step else [])
            return super().loss(batch)

    Project(Records, Augmented).fit(
        StabilityMonitor(probe=Augmented(range(200, 208))), max_epochs=1
    )
    assert sizes == [8, 1, 8, 1]  # The probe and the swapped example, for each model.


def test_a_random_loss_gets_the_same_draws_in_both_models():
    class Noisy(Net):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0] + torch.randn_like(batch[0])), batch[1])

    monitor = StabilityMonitor(Swap(3, 3))
    fit(monitor, module=Noisy)
    for tag in ("parameter_distance", "max_loss_change", "swapped_example"):
        assert {value for _, value in monitor.history[f"stability/{tag}"]} == {0.0}


@pytest.mark.parametrize(
    ("reduction", "tag"), [("mean", "distance_bound"), ("sum", "convex_reference")]
)
def test_only_a_mean_of_convex_losses_gets_a_bound(reduction, tag):
    class Convex(Linear):
        def loss(self, batch):
            noisy = batch[0] + 0.01 * torch.randn_like(batch[0])
            return F.cross_entropy(self(noisy), batch[1], reduction=reduction)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    monitor = StabilityMonitor(lipschitz="estimate")
    fit(monitor, module=Convex)
    bounds = {"stability/distance_bound", "stability/convex_reference"} & monitor.history.keys()
    assert bounds == {f"stability/{tag}"}


def test_several_shadows_give_mean_min_and_max():
    monitor = StabilityMonitor(3, replacements=Points(SPARE))
    main = fit(monitor).lightning_module
    each = [distance(main, fit(rows=swapped_rows(s)).lightning_module) for s in monitor.swaps]
    found = [last(monitor, f"stability/parameter_distance{end}") for end in ("", "_min", "_max")]
    assert found == pytest.approx([sum(each) / 3, min(each), max(each)], rel=1e-5)


def from_zero():
    module = Linear()
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


@pytest.mark.parametrize("module", [Linear, from_zero])
def test_chaos_floor_of_a_convex_problem_stays_at_rounding_size(module):
    monitor = StabilityMonitor(chaos_floor=True)
    fit(monitor, module=module)
    assert 0 < last(monitor, "stability/chaos_floor") < 1e-5
    assert len(monitor.shadows) == len(monitor.swaps) == 1
    assert "above the chaos floor" in monitor.summary()


@pytest.mark.parametrize("module", [Net, Gan])
@pytest.mark.filterwarnings("ignore::torchstab.StabilityWarning")
def test_readings_share_the_step_axis_of_the_users_metrics(tmp_path, module):
    logger = CSVLogger(tmp_path)
    monitor = StabilityMonitor(Swap(range(12), range(12, 24)), probe=Points(PROBE))
    fit(monitor, module=module, logger=logger)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    users = [
        int(row["step"]) for row in rows if row.get("train_loss_step") or row.get("critic_loss")
    ]
    tag = "stability/parameter_distance"
    logged = [(int(row["step"]), float(row[tag])) for row in rows if row[tag]]
    assert logged == monitor.history[tag]
    assert [step for step, _ in logged] == users


def test_every_n_steps_sets_the_checks_and_the_last_step_has_one():
    monitor = StabilityMonitor(Swap(range(12), range(12, 24)), every_n_steps=4, probe=Points(PROBE))
    fit(monitor)
    assert [step for step, _ in monitor.history["stability/max_loss_change"]] == [3, 7, 11, 15, 17]


def test_a_swap_that_is_never_met_has_no_readings():
    project = Project(loaders=lambda d: DataLoader(d, 4, sampler=SubsetRandomSampler(range(8))))
    monitor = StabilityMonitor(Swap(20, 21))
    with pytest.warns(StabilityWarning, match=r"never met Swap\(20, 21\)"):
        trainer = project.fit(monitor)
    assert monitor.history == {}
    assert monitor.hits == [0]
    assert "never met" in monitor.summary()
    assert_same_weights(monitor.shadows[0], trainer.lightning_module)


def test_drawn_swaps_are_among_those_that_training_meets():
    monitor = StabilityMonitor(3)
    Project(loaders=lambda d: shuffled(d, shuffle=False)).fit(monitor, limit_train_batches=2)
    assert monitor.hits == [3, 3, 3]


def test_callbacks_give_the_same_numbers_alone_and_in_any_order():
    def histories(*order):
        callbacks = [kind() for kind in order]
        fit(*callbacks)
        return {type(callback): callback.history for callback in callbacks}

    alone = histories(StabilityMonitor) | histories(StabilityEarlyStopping)
    assert histories(StabilityMonitor, StabilityEarlyStopping) == alone
    assert histories(StabilityEarlyStopping, StabilityMonitor) == alone


class Contrastive(Net):
    def loss(self, batch):
        embedded = self(batch[0])
        return F.cross_entropy(embedded @ self(batch[0].flip(1)).T, torch.arange(len(embedded)))


class Detector(Net):
    def loss(self, batch):
        output = {"box": Net.loss(self, batch)} if self.training else [{"boxes": batch[0]}]
        return sum(output.values())


class MeanAsPerExample(Net):
    def per_example_loss(self, batch):
        return self(batch[0])


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Contrastive, "contrastive"),
        (Detector, "eval mode"),
        (Gan, "manual optimization"),
        (MeanAsPerExample, "shape"),
    ],
)
def test_without_a_loss_the_monitor_logs_distances_and_stopping_refuses(module, cause):
    monitor = StabilityMonitor()
    with pytest.warns(StabilityWarning, match=f"{cause}.*per_example_loss"):
        fit(monitor, module=module)
    assert last(monitor, "stability/parameter_distance") > 0
    assert "stability/max_loss_change" not in monitor.history
    with pytest.raises(ValueError, match=f"{cause}.*per_example_loss"):
        fit(StabilityEarlyStopping(), module=module)


def test_hundreds_of_layers_give_few_tags():
    class Deep(Net):
        def __init__(self):
            super().__init__()
            self.body = nn.ModuleList(nn.Linear(6, 6) for _ in range(200))

        def forward(self, x):
            return self.net(x + 0.01 * sum(layer(x) for layer in self.body))

    monitor = StabilityMonitor()
    fit(monitor, module=Deep, max_epochs=1)
    layers = [tag for tag in monitor.history if tag.startswith("stability_layers/")]
    assert 12 < len(layers) <= 24
    assert "stability_layers/net.4" in layers


def test_the_progress_bar_shows_the_distance():
    monitor = StabilityMonitor()
    trainer = fit(monitor)
    assert trainer.progress_bar_metrics["distance"] == last(monitor, "stability/parameter_distance")


def test_kernel_noise_is_shown_as_a_floor_and_does_not_fail_the_run(monkeypatch):
    monkeypatch.setattr("torchstab.shadows.agreement._may_be_noise", lambda *_: True)

    class Unrepeatable(Linear):
        def loss(self, batch):
            return super().loss(batch) * (1 + 1e-5 * (self.trainer.is_global_zero))

    monitor = StabilityMonitor(Swap(SIZE - 1, 0))
    Project(Unrepeatable, loaders=lambda d: shuffled(d, shuffle=False)).fit(monitor)
    assert 0 < last(monitor, "stability/noise_floor") < 1e-4
    assert last(monitor, "stability/parameter_distance") > 1e-2


def test_a_shadow_does_not_validate_when_training_cannot_depend_on_it():
    class Counts(Net):
        calls = 0

        def validation_step(self, batch, batch_idx):
            Counts.calls += 1

    project = Project(Counts, loaders=lambda data: (shuffled(data), DataLoader(data, SIZE)))
    project.fit(StabilityMonitor(), max_epochs=5, num_sanity_val_steps=0)
    assert Counts.calls == 5 + 1


def test_a_shadow_sleeps_until_its_example_comes_up():
    steps = []

    class Counted(Linear):
        def on_before_optimizer_step(self, optimizer):
            steps.append(self.global_step)

    project = Project(Counted, loaders=lambda data: shuffled(data, shuffle=False, batch_size=2))
    project.fit(StabilityMonitor(Swap(20, 0)), max_epochs=1)
    assert [step for step in range(12) if steps.count(step) == 2] == [0, 1, 2, 10, 11]
