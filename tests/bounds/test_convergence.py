import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchstab import bounds
from torchstab.optim import NAG

shares, step_counts = st.floats(0.01, 1), st.integers(1, 60)
least_curvatures = st.one_of(st.just(0), st.floats(1e-3, 1))


def error(build, steps, least_curvature):
    """On the worst of many 1-smooth parabolas, each started at distance 1 from its minimum."""
    curvatures = torch.logspace(-4, 0, 60, dtype=torch.float64).clamp(min=least_curvature)
    x = torch.ones_like(curvatures, requires_grad=True)
    optimizer = build([x])
    for _ in range(steps):
        x.grad = curvatures * x.detach()
        optimizer.step()
    if isinstance(optimizer, NAG):
        with optimizer.solution():
            x = x.clone()
    return float((curvatures * x.detach() ** 2).max() / 2)


@given(shares, step_counts, least_curvatures)
def test_gd_converges_at_least_as_fast_as_its_bound(lr, steps, alpha):
    bound = bounds.gd_optimization_error(
        lr, steps, diameter=1, smoothness=1, strong_convexity=alpha
    )
    assert error(lambda p: torch.optim.SGD(p, lr), steps, alpha) <= bound.value * (1 + 1e-9) + 1e-30


@given(shares, step_counts)
def test_nag_converges_as_fast_as_its_bound_and_not_much_faster(lr, steps):
    bound = bounds.nag_optimization_error(lr, steps, diameter=1, smoothness=1)
    found = error(lambda p: NAG(p, lr, max_momentum=1), steps, 0)
    assert bound.value * lr / 30 < found <= bound.value


@given(step_counts, st.floats(1.1, 1000))
def test_strongly_convex_nag_converges_at_least_as_fast_as_its_bound(steps, kappa):
    bound = bounds.nag_optimization_error(
        1, steps, diameter=1, smoothness=1, strong_convexity=1 / kappa
    )
    assert error(lambda p: NAG(p, 1, condition_number=kappa), steps, 1 / kappa) <= bound.value


@pytest.mark.parametrize(
    ("method", "stability", "optimization"),
    [
        ("gd", bounds.gd_stability, bounds.gd_optimization_error),
        ("nag", bounds.nag_stability, bounds.nag_optimization_error),
    ],
)
def test_the_two_bounds_cross_at_the_stopping_time(method, stability, optimization):
    data, domain = {"examples": 5000, "lipschitz": 2}, {"diameter": 7, "smoothness": 3}
    time = bounds.stopping_time(method, 0.1, **data, **domain).value
    before, after = (
        stability(0.1, steps, **data, smoothness=3).value - optimization(0.1, steps, **domain).value
        for steps in (math.floor(time), math.ceil(time))
    )
    assert before < 0 < after


def test_the_forced_error_is_the_most_that_any_sample_size_forces():
    domain, growth = {"diameter": 30, "smoothness": 2}, 40
    gaps = [
        bounds.tradeoff_lower_bound(examples=n, **domain).value - growth / n for n in range(1, 3000)
    ]
    forced = bounds.forced_optimization_error(growth / 7, examples=7, **domain)
    assert forced.value == pytest.approx(max(gaps), rel=1e-4)
    assert forced.status == "order"


def test_the_papers_lower_bounds():
    problem = {"examples": 6, "diameter": 2, "smoothness": 3}
    assert bounds.tradeoff_lower_bound(**problem).value == pytest.approx(12 / (256 * 6))
    problem["strongly_convex"] = True
    assert bounds.tradeoff_lower_bound(**problem).value == pytest.approx(1 / 96)
    assert bounds.forced_optimization_error(1 / 192, **problem).value == pytest.approx(1 / 192)
    assert bounds.forced_optimization_error(1, **problem).value == 0


@pytest.mark.parametrize(
    ("method", "decay", "function", "options"),
    [
        ("gd", 0, bounds.gd_stability, {"smoothness": 1}),
        ("sgd", 0.3, bounds.sgd_stability, {"smoothness": 1}),
        ("nag", 0, bounds.nag_stability, {"smoothness": 1}),
        ("heavy_ball", 0, bounds.heavy_ball_stability, {"smoothness": 1, "momentum": 0.5}),
        ("sgld", 0.5, bounds.sgld_stability, {"temperature": 0.2}),
    ],
)
def test_table_one_gives_the_growth_of_each_bound(method, decay, function, options):
    rates = 0.1 * np.arange(1, 10**5 + 1) ** -float(decay)
    early, late = (function(rates, T, examples=9, lipschitz=1, **options) for T in (10**4, 10**5))
    row = bounds.convex_rates(method, decay)
    assert math.log10(late.value / early.value) == pytest.approx(row.exponent, abs=0.03)
    assert row.status == late.status


@pytest.mark.parametrize("method", ["gd", "sgd", "nag"])
def test_table_two_gives_the_time_in_which_each_bound_levels_off(method):
    steps = round(bounds.strongly_convex_rates(method, 400).time_scale)
    function = getattr(bounds, f"{method}_stability")
    early, late = (
        function(1, T, examples=9, lipschitz=1, smoothness=1, strong_convexity=1 / 400).value
        for T in (steps, 100 * steps)
    )
    assert early / late == pytest.approx(1 - 1 / math.e, abs=0.02)


def test_orders_say_that_they_are_orders():
    ball = bounds.heavy_ball_optimization_error(0.1, 40, momentum=0.5, diameter=2, smoothness=1)
    assert (ball.value, ball.status) == (1, "order")
    proximal = bounds.proximal_excess_risk(2, batch_size=4, quadratic_growth=0.5)
    assert (proximal.value, proximal.status) == (0.5, "order")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.gd_optimization_error(2, 5, diameter=1, smoothness=1), "1/smoothness"),
        (
            lambda: bounds.nag_optimization_error(
                0.5, 5, diameter=1, smoothness=1, strong_convexity=0.1
            ),
            "smoothness=2",
        ),
        (lambda: bounds.convex_rates("adam"), "one of"),
        (lambda: bounds.convex_rates("nag", 0.5), "constant"),
        (lambda: bounds.convex_rates("sgd", 1), "below 1"),
        (lambda: bounds.strongly_convex_rates("gd", 0.5), "1 or more"),
        (
            lambda: bounds.stopping_time(
                "gd", 2, examples=9, lipschitz=1, diameter=1, smoothness=1
            ),
            "1/smoothness",
        ),
    ],
)
def test_arguments_outside_the_assumptions_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
