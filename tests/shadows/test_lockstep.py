"""The runner alone, with a model that is one number and no trainer."""

from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from torchstab import StabilityWarning, Swap, UnsupportedSetupError
from torchstab.data.training import TrainingData
from torchstab.data.variants import Variant
from torchstab.isolation.surroundings import Surroundings
from torchstab.shadows.lockstep import TRIAL_STEPS, Lockstep
from torchstab.shadows.processes import Processes
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.state import TrainingState


@dataclass
class Run:
    model: nn.Module = field(default_factory=lambda: nn.ParameterList([torch.zeros(())]))
    surroundings: Surroundings = field(default_factory=Surroundings)
    processes: Processes = field(default_factory=Processes)

    @property
    def state(self):
        return TrainingState(self.model, [])

    def fork(self, forker):
        return Run(forker(self.model))

    def copy_model(self, forker):
        return forker(self.model)

    def release(self):
        pass


def add_with_noise(model, batch):
    model[0].data += batch.mul_(2) + torch.rand(())


def started(*swaps, **options):
    run, shadows = Run(**options), list(map(Shadow, swaps))
    lockstep = Lockstep(run, "The test")
    lockstep.enlist(shadows, data=TrainingData(DataLoader(range(8)), None))
    for shadow in shadows:
        shadow.follow(run)
    lockstep.start(measures_noise=False)
    return lockstep, shadows


def step(lockstep, variants=(), work=add_with_noise):
    batch = torch.ones(())
    versions = lockstep.meet(batch, dict(variants), None)
    start = lockstep.mark()
    add_with_noise(lockstep.original.model, batch)
    lockstep.follow(start, lambda shadow: work(shadow.model, versions.take(shadow)))
    lockstep.end()
    lockstep.count_step()


def test_a_shadow_sleeps_until_its_swap_is_met_and_then_differs_by_the_swap_alone():
    lockstep, (met, unmet) = started(Swap(0, 1), Swap(2, 3))
    torch.manual_seed(0)
    draws = torch.rand(7)
    torch.manual_seed(0)
    for number in range(6):
        assert met.is_awake == (number < TRIAL_STEPS or number > 4)
        step(lockstep, {0: Variant(1, torch.tensor(6.0))} if number == 4 else {})
    model = lockstep.original.model
    assert (met.hits, unmet.hits, lockstep.awake) == (1, 0, [met])
    assert model[0].item() == pytest.approx(12 + draws[:6].sum().item())
    assert met.model[0].item() == pytest.approx(model[0].item() + 10)
    assert torch.rand(()) == draws[6]


def test_a_control_that_differs_refuses_the_run():
    lockstep, _ = started(Swap(0, 1))
    with pytest.raises(UnsupportedSetupError, match=r"The test cannot.*differs from the model"):
        step(lockstep, work=lambda model, batch: None)


def test_after_the_trial_a_fault_ends_only_its_shadow():
    lockstep, (broken, sound) = started(Swap(0, 1), Swap(2, 3))
    for _ in range(TRIAL_STEPS):
        step(lockstep)
    with pytest.warns(StabilityWarning, match="cannot be read or collated"):
        step(lockstep, {0: Variant(1, fault="KeyError"), 1: Variant(1, torch.zeros(()))})
    assert (broken.has_ended, lockstep.awake) == (True, [sound])


class Counted(Processes):
    calls = 0

    def gather(self, value):
        Counted.calls += 1
        return [value, value]


def test_several_processes_exchange_nothing_until_they_are_asked_to_agree():
    lockstep, (shadow,) = started(Swap(0, 1), processes=Counted(2))
    for _ in range(5):
        lockstep.meet(torch.ones(()), {0: Variant(1, torch.ones(()))}, None)
    assert (Counted.calls, shadow.hits) == (0, 0)
    lockstep.agree()
    assert (Counted.calls, shadow.hits) == (1, 10)
