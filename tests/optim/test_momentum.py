"""HeavyBall and NAG against their textbook recursions and rates."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.optim.harness import network, train, weights
from torchstab.optim import NAG, HeavyBall

RATES = st.sampled_from([0, 1e-30, 1e-6]) | st.floats(0.01, 0.3)
MOMENTA = st.just(0.0) | st.floats(0.01, 0.95)
START = torch.linspace(-1, 2, 37, dtype=torch.float64)


def step(optimizer, gradient, **options):
    group = optimizer.param_groups[0]
    group.update(options)
    group["params"][0].grad = gradient(group["params"][0].detach())
    optimizer.step()


@given(st.lists(st.tuples(RATES, MOMENTA), min_size=1, max_size=20), st.sampled_from([0, 0.3]))
def test_heavy_ball_is_polyaks_while_rate_and_momentum_change(schedule, decay):
    parameter = START.clone().requires_grad_()
    optimizer = HeavyBall([parameter], 1, weight_decay=decay)
    x = previous = START
    for lr, momentum in schedule:
        step(optimizer, torch.sin, lr=lr, momentum=momentum)
        x, previous = x - lr * (x.sin() + decay * x) + momentum * (x - previous), x
        assert_close(parameter.detach(), x, rtol=0, atol=1e-12)


@given(
    st.lists(st.tuples(RATES, st.none() | MOMENTA), min_size=1, max_size=20),
    st.sampled_from([0, 0.3]),
    st.sampled_from([0.5, 1]),
)
def test_nag_is_nesterovs_while_rate_and_momentum_change(schedule, decay, cap):
    parameter = START.clone().requires_grad_()
    optimizer = NAG([parameter], 1, weight_decay=decay, max_momentum=cap)
    x, ahead, term = START, START, 1
    for lr, fixed in schedule:
        step(optimizer, torch.sin, lr=lr, momentum=fixed)
        following = (1 + math.sqrt(1 + 4 * term**2)) / 2
        momentum = min((term - 1) / following, cap) if fixed is None else fixed
        x, previous, term = ahead - lr * (ahead.sin() + decay * ahead), x, following
        ahead = x + momentum * (x - previous)
        assert_close(parameter.detach(), ahead, rtol=0, atol=1e-12)
        with optimizer.solution():
            assert_close(parameter.detach(), x, rtol=0, atol=1e-12)


@pytest.mark.parametrize("method", [HeavyBall, NAG])
def test_constant_settings_equal_torchs_sgd_with_one_buffer(method):
    ours, theirs = network(), network()
    optimizer = method(ours.parameters(), 0.05, 0.8, 0.01)
    train(ours, optimizer, 20)
    sgd = torch.optim.SGD(theirs.parameters(), 0.05, 0.8, 0, 0.01, nesterov=method is NAG)
    train(theirs, sgd, 20)
    assert_close(weights(ours), weights(theirs))
    for state in optimizer.state.values():
        assert sum(map(torch.is_tensor, state.values())) == 1


@pytest.mark.parametrize("method", [HeavyBall, NAG])
@pytest.mark.parametrize("layout", ["transposed gradient", "gaps", "channels last"])
def test_fused_and_plain_paths_agree_in_any_memory_layout(method, layout, monkeypatch):
    kernel, calls = torch._fused_sgd_, []
    monkeypatch.setattr(
        "torchstab.optim.momentum.fused_sgd_", lambda *a, **k: calls.append(kernel(*a, **k))
    )
    values = torch.randn(2, 3, 5, 5, generator=torch.Generator().manual_seed(0))

    def run(parameter, gradient):
        calls.clear()
        optimizer = method([parameter.requires_grad_()], 0.1, weight_decay=0.1)
        for t in range(1, 11):
            step(optimizer, gradient, lr=0.1 / t)
        return parameter, len(calls)

    expected, fused_steps = run(values.clone(), torch.sin)
    assert fused_steps >= 8
    if layout == "transposed gradient":
        found, fused_steps = run(values.clone(), lambda x: x.sin().mT.contiguous().mT)
    elif layout == "gaps":
        found, fused_steps = run(values.repeat_interleave(2, 3)[..., ::2], torch.sin)
    else:
        found, fused_steps = run(values.contiguous(memory_format=torch.channels_last), torch.sin)
    assert_close(found, expected)
    assert (fused_steps > 0) == (layout == "channels last")


def test_a_rate_that_falls_faster_than_the_velocity_does_not_overflow_the_buffer():
    parameter = torch.zeros(1, requires_grad=True)
    optimizer = HeavyBall([parameter], 1, 0.9)
    for t in range(200):
        step(optimizer, torch.ones_like, lr=0.1**t)
    assert parameter.item() == pytest.approx(-1 / (1 - 0.1) / (1 - 0.9), rel=1e-5)


def test_autograd_notices_a_step_between_forward_and_backward():
    parameter = torch.ones(3, requires_grad=True)
    optimizer = HeavyBall([parameter], 0.1)
    step(optimizer, torch.sin)
    loss = parameter.square().sum()
    step(optimizer, torch.sin)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("steps", [20, 80, 320])
def test_nag_has_the_optimal_rate_on_nesterovs_worst_quadratic(steps):
    size = 2 * steps + 1
    ones = torch.ones(size, dtype=torch.float64)
    hessian = (2 * ones.diag() - ones[1:].diag(1) - ones[1:].diag(-1)) / 4
    linear = torch.eye(size, dtype=torch.float64)[0] / 4
    best = torch.linalg.solve(hessian, linear)

    def scaled_error(**options):
        x = torch.zeros_like(best, requires_grad=True)
        optimizer = NAG([x], 1, **options)
        for _ in range(steps):
            step(optimizer, lambda x: hessian @ x - linear)
        with optimizer.solution():
            return (x - best) @ hessian @ (x - best) / 2 * (steps + 1) ** 2 / best.square().sum()

    assert 3 / 32 <= scaled_error(max_momentum=1) <= 2
    assert scaled_error(momentum=0) > scaled_error(max_momentum=1) * math.sqrt(steps) / 3


def test_condition_number_gives_the_accelerated_linear_rate():
    curvatures = torch.linspace(0.01, 1, 37, dtype=torch.float64)
    x = START.clone().requires_grad_()
    optimizer = NAG([x], 1, condition_number=100)
    assert optimizer.param_groups[0]["momentum"] == pytest.approx(9 / 11)
    for _ in range(150):
        step(optimizer, lambda x: curvatures * x)
    with optimizer.solution():
        assert curvatures @ x**2 <= 0.9**150 * ((curvatures + 0.01) @ START**2)
    optimizer.add_param_group({"params": [torch.ones(1)], "condition_number": 9})
    assert optimizer.param_groups[1]["momentum"] == 0.5
