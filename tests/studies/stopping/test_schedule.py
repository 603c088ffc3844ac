from itertools import pairwise

import pytest
import torch
from torch.optim import lr_scheduler as lr

from tests.studies.stopping.runs import mlp, train
from torchstab import Stopping
from torchstab.studies.stopping.schedule import can_reduce, next_fall


def warm_up(optimizer):
    return lr.LinearLR(optimizer, 0.1, total_iters=3)


class Counting:
    calls = 0

    def __call__(self, step):
        self.calls += 1
        return 1.0 if self.calls < 20 else 0.5


SCHEDULES = {
    "callable with state": lambda o: lr.LambdaLR(o, Counting()),
    "warm-up": warm_up,
    "lambda warm-up": lambda o: lr.LambdaLR(o, lambda k: min(1, (k + 1) / 5)),
    "cosine": lambda o: lr.CosineAnnealingLR(o, 40),
    "milestone": lambda o: lr.MultiStepLR(o, [20]),
    "milestone after the end": lambda o: lr.MultiStepLR(o, [40]),
    "one cycle": lambda o: lr.OneCycleLR(o, 1.0, 41),
    "sequence": lambda o: lr.SequentialLR(o, [warm_up(o), lr.PolynomialLR(o, 5)], [15]),
    "chain": lambda o: lr.ChainedScheduler([warm_up(o), lr.MultiStepLR(o, [20])]),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_looking_ahead_agrees_with_the_real_run_and_does_not_change_it(name):
    def run(look):
        optimizer = torch.optim.SGD([torch.zeros(1)], 1.0, momentum=0.9)
        scheduler, rates, answers = SCHEDULES[name](optimizer), [], []
        for step in range(40):
            rates.append(optimizer.param_groups[0]["lr"])
            answers.append(look and step and next_fall(scheduler, 40 / step - 1) > 0)
            optimizer.step()
            scheduler.step()
        return rates, answers

    rates, answers = run(look=True)
    assert rates == run(look=False)[0]
    falls = [later < earlier for earlier, later in pairwise(rates)]
    assert answers[1:] == [any(falls[step:]) for step in range(1, 40)]


def test_a_plateau_scheduler_has_work_until_its_floor():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = lr.ReduceLROnPlateau(optimizer, patience=0, factor=0.5, min_lr=0.3)
    for _ in range(5):
        assert can_reduce(scheduler) == (optimizer.param_groups[0]["lr"] > 0.3)
        scheduler.step(1.0)


def test_the_stop_waits_for_a_milestone_but_not_for_a_finished_warm_up():
    stops = []
    for schedule in (warm_up, lambda optimizer: lr.MultiStepLR(optimizer, [30], 0.5)):
        stopping = Stopping(metric="loss")
        train(stopping, mlp(), epochs=50, schedule=schedule)
        stops.append(stopping.stopped_epoch)
    assert stops[0] < 25
    assert stops[1] == 35  # The lower rate gets five checks.
