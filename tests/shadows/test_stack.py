"""Which optimizers may step together."""

import pytest
import torch

from torchstab.shadows.stack import optimizer_obstacle


@pytest.mark.parametrize(
    ("settings", "obstacle"),
    [
        ({"betas": (0.9, 0.999)}, None),
        ({"lr": torch.tensor(0.1)}, "a setting of the optimizer is a tensor"),
        (
            {"betas": (torch.tensor(0.9), torch.tensor(0.99996))},
            "a setting of the optimizer is a tensor",
        ),
    ],
)
def test_an_optimizer_with_a_tensor_among_its_settings_steps_by_itself(settings, obstacle):
    optimizer = torch.optim.Adam(torch.nn.Linear(1, 1).parameters(), **settings)
    assert optimizer_obstacle(optimizer) == obstacle
