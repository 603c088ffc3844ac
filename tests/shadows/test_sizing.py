"""A shadow takes exactly the remaining rows, unless the step needs batches of one size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.callbacks.projects import SIZE, Linear, Project, X, Y, assert_same_weights, shuffled
from torchstab import LeaveOut, Monitor
from torchstab.callbacks.base import StudyCallback
from torchstab.shadows.shadow import Shadow

pytestmark = pytest.mark.filterwarnings("error::torchstab.StabilityWarning")

OUT = LeaveOut([1, 2, 9, 20])
REMAINING = [[0, 3, 4, 5, 6, 7], [8, 10, 11, 12, 13, 14, 15], [16, 17, 18, 19, 21, 22, 23]]
FILLED = [
    [0, 0, 3, 3, 4, 5, 6, 7],
    [8, 8, 10, 11, 12, 13, 14, 15],
    [16, 17, 18, 19, 16, 21, 22, 23],
]


class Leaving(Monitor):
    def plan(self, data):
        return [Shadow(OUT)]


class LeavingCallback(StudyCallback, study=Leaving):
    pass


class Scored(Linear):
    def per_example_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="none")


class Normalized(Linear):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(6), self.net)


class Summed(Linear):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="sum") / 8


class Reshapes(Linear):
    def loss(self, batch):
        return super().loss((batch[0].view(8, -1), batch[1]))


class Pairs(Scored):
    def loss(self, batch):
        return super().loss(batch) + torch.dist(*self(batch[0]).view(-1, 2, 3).unbind(1))


class SkipsShortBatches(Scored):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) if len(batch[0]) == 8 else None


class CarriesState(Scored):
    state = 0.0

    def loss(self, batch):
        self.state = 0.5 * self.state + batch[0]
        return super().loss((self.state, batch[1]))


class Compiled(Linear):
    def __init__(self):
        super().__init__()
        self.net = torch.compile(Normalized().net, backend="aot_eager")


def eights(data, **options):
    return shuffled(data, batch_size=8, shuffle=False, **options)


def by_hand(module, batches, **trainer):
    def loader(_):
        return torch.utils.data.DataLoader([[X[rows], Y[rows]] for rows in batches], None)

    return Project(module, loaders=loader).fit(**trainer).lightning_module


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1, "collate_fn": lambda b: torch.utils.data.default_collate(b)}]
)
@pytest.mark.parametrize(
    ("module", "batches"),
    [
        *((module, REMAINING) for module in (Normalized, Summed)),
        *((m, FILLED) for m in (Reshapes, Pairs, SkipsShortBatches, CarriesState, Compiled)),
    ],
)
def test_a_shadow_equals_a_run_on_its_own_batches(module, batches, options):
    torch.compiler.reset()
    study = LeavingCallback()
    trainer = Project(module, loaders=lambda data: eights(data, **options)).fit(study)
    assert_same_weights(study.shadows[0], by_hand(module, batches))
    whole = torch.arange(SIZE).view(3, 8).tolist()
    assert_same_weights(trainer.lightning_module, by_hand(module, whole))


def test_accumulated_batches_each_lack_their_own_rows():
    study = LeavingCallback()
    Project(Normalized, loaders=eights).fit(study, accumulate_grad_batches=2)
    assert_same_weights(study.shadows[0], by_hand(Normalized, REMAINING, accumulate_grad_batches=2))


def test_a_step_that_begins_to_skip_short_batches_gets_whole_ones_from_then_on():
    class SkipsLater(Scored):
        steps = 0

        def training_step(self, batch, batch_idx):
            if self.current_epoch > 1 and len(batch[0]) < 8:
                return None
            self.steps += 1
            return self.loss(batch)

    study = LeavingCallback()
    Project(SkipsLater, loaders=eights).fit(study, max_epochs=8)
    assert study.shadows[0].steps == 8 * 3 - 2  # One to notice it, and one that was built already.
    assert "because the step skips a shorter one" in study.summary()


@pytest.mark.parametrize(("module", "sizes"), [(Linear, {2, 3, 4}), (Normalized, {3, 4})])
def test_batch_norm_never_gets_two_rows(module, sizes):
    class Counts(module):
        sizes = frozenset()

        def on_train_batch_start(self, batch, batch_idx):
            self.sizes |= {len(batch[0])}

    study = LeavingCallback()
    Project(Counts, loaders=lambda data: shuffled(data, shuffle=False)).fit(study, max_epochs=1)
    assert study.shadows[0].sizes == sizes
