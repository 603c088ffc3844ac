"""Which shadows train, and when."""

import torch
from torch.utils.data import DataLoader

from tests.callbacks.projects import (
    SIZE,
    Linear,
    Project,
    Validated,
    last,
    shared_by_all,
    shuffled,
)
from torchstab import Swap
from torchstab.callbacks import StabilityMonitor
from torchstab.callbacks.lightning.internals import Internals


def test_kernel_noise_is_shown_as_a_floor_and_does_not_fail_the_run(monkeypatch):
    monkeypatch.setattr("torchstab.shadows.control.kernels_may_vary", lambda *_: True)

    class Unrepeatable(Linear):
        def loss(self, batch):
            return super().loss(batch) * (1 + 1e-5 * (self.trainer.is_global_zero))

    monitor = StabilityMonitor(Swap(SIZE - 1, 0))
    Project(Unrepeatable, loaders=lambda d: shuffled(d, shuffle=False)).fit(monitor)
    assert 0 < last(monitor, "stability/noise_floor") < 1e-4
    assert last(monitor, "stability/parameter_distance") > 1e-2


def test_a_shadow_does_not_validate_when_training_cannot_depend_on_it(monkeypatch):
    validations = []
    monkeypatch.setattr(Internals, "validate_batch", lambda *_: validations.append(None))
    project = Project(Validated, loaders=lambda data: (shuffled(data), DataLoader(data, SIZE)))
    project.fit(StabilityMonitor(), max_epochs=5)
    assert len(validations) == 1


def test_a_shadow_sleeps_until_its_example_comes_up():
    class Counted(Linear):
        def on_before_optimizer_step(self, optimizer):
            torch.shared_by_all.append(self.global_step)

    project = Project(Counted, loaders=lambda data: shuffled(data, shuffle=False, batch_size=2))
    with shared_by_all([]) as steps:
        project.fit(StabilityMonitor(Swap(20, 0)), max_epochs=1)
    assert [step for step in range(12) if steps.count(step) > 1] == [0, 1, 2, 10, 11]
