"""The monitor's readings, against separate runs and closed forms."""

import csv
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler

from tests.callbacks.projects import (
    SPARE,
    Linear,
    Net,
    Points,
    Project,
    assert_same_weights,
    distance,
    fit,
    last,
    losses,
    shuffled,
    swapped_rows,
)
from tests.callbacks.training_setups import Gan, Teacher
from torchstab import StabilityWarning, Swap
from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor

PROBE = range(200, 230)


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
        fit(*callbacks, max_epochs=8)
        return {type(callback): callback.history for callback in callbacks}

    alone = histories(StabilityMonitor) | histories(StabilityEarlyStopping)
    assert histories(StabilityMonitor, StabilityEarlyStopping) == alone
    assert histories(StabilityEarlyStopping, StabilityMonitor) == alone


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


class Brisk(Linear):
    rate = 0.5

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate)


def test_after_a_stop_every_figure_is_that_of_a_run_which_ends_at_the_kept_step():
    monitor = StabilityMonitor(Swap(3, 7), probe=Points(PROBE))
    stopping = StabilityEarlyStopping(patience=3, every_n_steps=5, metric="loss", smooth=False)
    fit(monitor, stopping, module=Brisk, max_epochs=40)
    steps = stopping.best_step + 1
    assert steps < monitor.history["stability/parameter_distance"][-1][0]

    until_then = {"module": Brisk, "max_epochs": -1, "max_steps": steps}
    main = fit(**until_then).lightning_module
    other = fit(rows=swapped_rows(Swap(3, 7)), **until_then).lightning_module
    changes = (losses(main, PROBE) - losses(other, PROBE)).abs()
    found = monitor.to_dict()["monitor"]
    assert found["distance"] == pytest.approx(distance(main, other), rel=1e-4)
    assert found["max_loss_change"] == pytest.approx(changes.max().item(), rel=1e-4)
    assert [key for key, _ in monitor.most_affected] == changes.topk(6).indices.tolist()
    rise = (losses(other, [3]) - losses(main, [3])).item()
    assert found["swapped"] == [
        {"key": 3, "loss_change": pytest.approx(rise, 1e-4), "noise": found["max_loss_change"]}
    ]
    norms = [math.hypot(*(p.detach().norm() for p in m.parameters())) for m in (main, other)]
    assert min(norms) < found["distance"] / found["share_of_norm"] < max(norms)


@pytest.mark.parametrize(
    ("rate", "verdict"), [(1e-7, "did not learn"), (1e3, "exploded"), (1e39, "went NaN")]
)
@pytest.mark.filterwarnings("ignore::torchstab.StabilityWarning")
def test_a_broken_run_is_not_called_stable(rate, verdict):
    class Late(Brisk):
        def on_train_epoch_start(self):
            is_late = self.current_epoch or rate < 1
            self.optimizers().param_groups[0]["lr"] = min(rate, 3e38) if is_late else 0.1

    monitor = StabilityMonitor()
    fit(monitor, module=Late)
    assert monitor.to_dict()["verdict"] == verdict


def test_a_swapped_outlier_stands_out_and_is_shown_by_name_after_pickling():
    class Named(Points):
        def __init__(self, rows):
            super().__init__(rows)
            self.paths = [f"row_{row}.csv" for row in self.rows]

        def example(self, row):
            x, y = super().example(row)
            return torch.cat([x[:5], torch.tensor([10.0 * (row == 3)])]), (y + (row == 3)) % 3

    monitor = StabilityMonitor(Swap(3, 7), chaos_floor=True)
    Project(from_zero, Named).fit(monitor)
    copy = pickle.loads(pickle.dumps(monitor.report().monitor.gallery))
    assert "leans on row_3.csv" in monitor.summary()
    assert copy[3].name == "row_3.csv"
    assert monitor.to_dict()["monitor"]["most_affected"]


def test_a_null_swap_is_no_finding():
    monitor = StabilityMonitor(Swap(3, 3), chaos_floor=True)
    fit(monitor, module=Brisk)
    assert "leans on" not in monitor.summary()
    assert monitor.to_dict()["monitor"]["most_affected"] == []
