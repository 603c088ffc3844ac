"""One step's difference between a model and its control: rounding, or a fault?"""

import copy

import pytest
import torch

from tests.callbacks.projects import Net, X, Y, seed_all
from torchstab.shadows import control
from torchstab.shadows.control import Agreement


def stepped(optimizer, disturb):
    """Two equal networks after one step, with the second's gradients disturbed."""
    seed_all()
    models = [model := Net().train(), copy.deepcopy(model)]
    for model in models:
        seed_all()
        model.loss((X[:16], Y[:16])).backward()
        for parameter in model.parameters() if model is models[1] else ():
            disturb(parameter.grad)
        optimizer(model.parameters(), lr=0.01).step()
    return models


def rounding(gradient):
    gradient.add_(1e-8 * torch.randn_like(gradient))


@pytest.fixture
def varying_kernels(monkeypatch):
    monkeypatch.setattr(control, "_kernels_may_vary", lambda model: True)


@pytest.mark.usefixtures("varying_kernels")
def test_rounding_is_noise_even_where_adam_makes_a_whole_step_of_it():
    # The bias before BatchNorm has no gradient but rounding error.
    noise, fault = Agreement().check(*stepped(torch.optim.Adam, rounding))
    assert (noise > 0.005, fault) == (True, None)


@pytest.mark.usefixtures("varying_kernels")
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_another_gradient_is_a_fault_even_where_kernels_vary(optimizer):
    _, fault = Agreement().check(*stepped(optimizer, lambda gradient: gradient.add_(0.01)))
    assert "differs from the model" in fault


@pytest.mark.usefixtures("varying_kernels")
def test_a_change_of_the_weights_alone_is_a_fault_beside_noise():
    model, other = stepped(torch.optim.Adam, rounding)
    other.net[4].weight.data.mul_(0.99)
    assert Agreement().check(model, other)[1] is not None


def test_kernels_that_repeat_allow_no_difference():
    assert Agreement().check(*stepped(torch.optim.Adam, rounding))[1] is not None
    assert Agreement().check(*stepped(torch.optim.Adam, lambda _: None)) == (0, None)
