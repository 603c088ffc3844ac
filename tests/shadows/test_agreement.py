"""One step's difference between a model and its control: rounding, or a fault?"""

import copy

import pytest
import torch

from tests.callbacks.projects import Net, X, Y, seed_all
from torchstab.shadows.agreement import Agreement
from torchstab.shadows.state import TrainingState


def stepped(optimizer, *disturbances):
    """Equal networks after one step, each with its gradients disturbed in its own way."""
    seed_all()
    first, states = Net().train(), []
    for seed, disturb in enumerate(disturbances):
        model = copy.deepcopy(first)
        seed_all()
        model.loss((X[:16], Y[:16])).backward()
        seed_all(seed)
        for parameter in model.parameters():
            disturb(parameter.grad)
        states.append(TrainingState(model, [optimizer(model.parameters(), lr=0.01)]))
        states[-1].optimizers[0].step()
    return states


def exact(gradient):
    pass


def noise(size):
    return lambda gradient: gradient.add_(size * torch.randn_like(gradient))


def test_rounding_is_noise_even_where_adam_makes_a_whole_step_of_it():
    # The bias before BatchNorm has no gradient but rounding error.
    agreement = Agreement(may_vary=True)
    assert agreement.fault(*stepped(torch.optim.Adam, exact, noise(1e-8))) is None
    assert agreement.noise > 0.005


def test_rounding_that_only_the_model_met_is_noise_under_a_large_rate_too():
    def large_steps(parameters, lr):
        return torch.optim.SGD(parameters, 1.0)

    states = stepped(large_steps, lambda gradient: gradient.mul_(1 + 5e-4), exact, exact)
    assert Agreement(may_vary=True).fault(*states) is None


def test_noise_of_any_size_is_allowed_once_two_copies_show_it():
    states = stepped(torch.optim.SGD, *[noise(0.05)] * 3)
    assert Agreement(may_vary=True).fault(*states[:2]) is not None
    assert Agreement(may_vary=True).fault(*states) is None


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_another_gradient_is_a_fault_beside_noise(optimizer):
    states = stepped(optimizer, lambda gradient: gradient.add_(0.1), *[noise(1e-12)] * 2)
    assert Agreement(may_vary=True).fault(*states) is not None


def test_a_change_of_the_weights_or_the_rate_alone_is_a_fault_beside_noise():
    model, *copies = stepped(torch.optim.SGD, *[noise(1e-5)] * 3)
    model.optimizers[0].param_groups[0]["lr"] *= 0.999
    assert Agreement(may_vary=True).fault(model, *copies) == "optimizers[0].param_groups[0].lr"
    model.optimizers[0].param_groups[0]["lr"] = 0.01
    model.modules.net[4].weight.data.mul_(0.99)
    assert Agreement(may_vary=True).fault(model, *copies) == "net.4.weight"


def test_kernels_that_repeat_allow_no_difference():
    agreement = Agreement(may_vary=False)
    assert agreement.fault(*stepped(torch.optim.Adam, exact, noise(1e-8))) is not None
    assert agreement.fault(*stepped(torch.optim.Adam, exact, exact)) is None
