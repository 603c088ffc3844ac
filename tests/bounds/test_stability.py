"""The shipped optimizers against the bounds, on two data sets that differ in their first row."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.optim import SGD

from torchstab import bounds
from torchstab.optim import NAG, SGLD, HeavyBall, ProximalPoint

seeds = st.integers(0, 2**16)
# Shares of the largest step size allowed.
schedules = st.one_of(
    st.lists(st.floats(0.02, 1), min_size=1, max_size=25),
    st.builds(lambda share, steps: [share] * steps, st.floats(0.02, 1), st.integers(1, 40)),
)
ROUNDING = 1 + 1e-9


def linear(x, rows):
    return rows @ x


def logistic(x, rows):
    """For rows of norm 1: 1-Lipschitz and 1/4-smooth."""
    return F.softplus(-rows @ x)


def quadratic(curvatures):
    """Any two examples' gradients differ by 2 at most, which is all that Lipschitz is used for."""
    return lambda x, rows: rows @ x + (curvatures * x**2).sum() / 2


def unit_rows(seed, count=4):
    generator = torch.Generator().manual_seed(seed)
    return F.normalize(torch.randn(count, 3, generator=generator, dtype=torch.float64))


def train(build, loss, rows, rates, batches=None):
    x = torch.zeros(rows.shape[1], dtype=torch.float64, requires_grad=True)
    optimizer, errors = build([x]), []
    for lr, batch in zip(rates, batches or [slice(None)] * len(rates), strict=True):

        def closure(batch=batch):
            optimizer.zero_grad()
            value = loss(x, rows[batch]).mean()
            value.backward()
            return value

        optimizer.param_groups[0]["lr"] = lr
        optimizer.step(closure)
        if isinstance(optimizer, ProximalPoint):
            errors.append(optimizer.last_solve.error)
    if isinstance(optimizer, ProximalPoint):
        with optimizer.solution():
            return x.detach().clone(), errors
    return x.detach(), errors


def neighbour(rows):
    return torch.cat([-rows[:1], rows[1:]])


def distance(build, loss, rows, rates, batches=None):
    first, second = (
        train(build, loss, each, rates, batches)[0] for each in (rows, neighbour(rows))
    )
    return float((first - second).norm())


def rotations(steps, count=4):
    """Orders of single examples, over which each example is equally likely at each step."""
    return [[[(step + shift) % count] for step in range(steps)] for shift in range(count)]


def mean_distance(build, loss, rows, rates):
    return sum(distance(build, loss, rows, rates, order) for order in rotations(len(rates))) / 4


@given(seeds, schedules, st.sampled_from([0, 1e-3, 0.1, 2]))
def test_gd_stays_below_its_bound(seed, shares, decay):
    rates = [share / (0.25 + decay) for share in shares]
    bound = bounds.gd_stability(
        rates, len(rates), examples=4, lipschitz=1, smoothness=0.25 + decay, strong_convexity=decay
    )
    found = distance(lambda p: SGD(p, weight_decay=decay), logistic, unit_rows(seed), rates)
    assert 0 < found <= bound.distance * ROUNDING


@given(seeds, schedules, st.sampled_from([0, 1e-3, 0.1, 2]), st.sampled_from([0, 0.1]))
def test_sgd_and_coupled_sgld_stay_below_their_bound_on_average(seed, shares, decay, temperature):
    rates = [share / (0.25 + decay) for share in shares]
    bound = bounds.sgd_stability(
        rates, len(rates), examples=4, lipschitz=1, smoothness=0.25 + decay, strong_convexity=decay
    )

    def build(p):
        return SGLD(p, 1, temperature, decay, seed=0) if temperature else SGD(p, weight_decay=decay)

    assert 0 < mean_distance(build, logistic, unit_rows(seed), rates) <= bound.distance * ROUNDING


def curvatures(seed):
    return unit_rows(seed + 1)[0].abs() ** 4


@given(seeds, schedules, st.booleans(), st.sampled_from([0.9, 1]))
def test_nag_stays_below_its_bound(seed, rates, is_quadratic, cap):
    loss = quadratic(curvatures(seed)) if is_quadratic else logistic
    bound = bounds.nag_stability(
        rates, len(rates), examples=4, lipschitz=1, smoothness=1, quadratic=is_quadratic
    )
    assert bound.status == ("proved" if is_quadratic else "conjectured")
    found = distance(lambda p: NAG(p, 1, max_momentum=cap), loss, unit_rows(seed), rates)
    assert 0 < found <= bound.distance


@given(seeds, st.floats(0.01, 1), st.integers(1, 60), st.floats(1, 200))
def test_strongly_convex_nag_stays_below_its_bound(seed, lr, steps, kappa):
    loss = quadratic(torch.tensor([1 / kappa, kappa**-0.5, 1], dtype=torch.float64))
    bound = bounds.nag_stability(
        lr, steps, examples=4, lipschitz=1, smoothness=1, strong_convexity=1 / kappa
    )
    found = distance(
        lambda p: NAG(p, 1, condition_number=kappa), loss, unit_rows(seed), [lr] * steps
    )
    assert 0 < found <= bound.distance


@given(seeds, schedules, st.booleans(), st.floats(0, 0.99))
def test_heavy_ball_stays_below_its_bound(seed, shares, is_quadratic, momentum):
    rates = [0.999 * (1 - momentum) * share for share in shares]
    loss = quadratic(curvatures(seed)) if is_quadratic else logistic
    bound = bounds.heavy_ball_stability(
        rates, len(rates), momentum=momentum, examples=4, lipschitz=1, smoothness=1
    )
    found = distance(lambda p: HeavyBall(p, 1, momentum), loss, unit_rows(seed), rates)
    assert 0 < found <= bound.distance


def test_a_resonant_schedule_breaks_the_plain_sum_of_steps_but_not_our_bound():
    # The step size switches at twice the frequency at which the ball swings.
    rates = [0.0099 if step // 22 % 2 else 0.0001 for step in range(1200)]
    loss = quadratic(torch.ones(3, dtype=torch.float64))
    found = distance(lambda p: HeavyBall(p, 1, 0.99), loss, unit_rows(0), rates)
    bound = bounds.heavy_ball_stability(
        rates, len(rates), momentum=0.99, examples=4, lipschitz=1, smoothness=1
    )
    assert 4 * sum(rates) / (1 - math.sqrt(0.99)) / 4 < found <= bound.distance


averages = st.sampled_from([None, "uniform", "linear"])


@given(seeds, st.lists(st.floats(0.01, 100), min_size=1, max_size=4), averages, st.booleans())
def test_proximal_point_stays_below_its_bound(seed, rates, averaging, exact):
    def build(p):
        return ProximalPoint(p, 1, l1=0.01, averaging=averaging, max_iter=50 if exact else 1)

    rows, batches = unit_rows(seed), [[0, 1], [2, 3], [3, 0], [1, 2]][: len(rates)]
    first, errors = train(build, logistic, rows, rates, batches)
    second, other_errors = train(build, logistic, neighbour(rows), rates, batches)
    bound = bounds.proximal_stability(
        rates,
        len(rates),
        examples=4,
        lipschitz=1,
        inner_error=list(map(max, errors, other_errors)),
        averaging=averaging,
        batch_size=2,
        seen_at=[step for step, batch in enumerate(batches, 1) if 0 in batch],
    )
    assert (first - second).norm() <= bound.distance * ROUNDING


@given(schedules)
def test_linear_losses_attain_the_bounds_of_gd_and_sgd(rates):
    rows, constants = 3 * unit_rows(0), {"examples": 4, "lipschitz": 3, "smoothness": 1}
    gd = bounds.gd_stability(rates, len(rates), **constants)
    assert distance(SGD, linear, rows, rates) == pytest.approx(gd.distance)
    first, second = (train(SGD, linear, each, rates)[0] for each in (rows, neighbour(rows)))
    assert float(linear(second - first, rows[0])) == pytest.approx(gd.value)
    sgd = bounds.sgd_stability(rates, len(rates), **constants)
    assert mean_distance(SGD, linear, rows, rates) == pytest.approx(sgd.distance)


@pytest.mark.parametrize("steps", [1, 30])
def test_strongly_convex_sgd_attains_our_bound_and_exceeds_equation_11(steps):
    found = mean_distance(lambda p: SGD(p, weight_decay=0.1), linear, unit_rows(0), [0.5] * steps)
    bound = bounds.sgd_stability(
        0.5, steps, examples=4, lipschitz=1, smoothness=0.1, strong_convexity=0.1
    )
    assert found == pytest.approx(bound.distance)
    assert found > 2 / (0.1 * 4) * (1 - (1 - 0.5 * 0.1 / 2) ** steps)


@pytest.mark.parametrize("averaging", [None, "uniform", "linear"])
def test_linear_losses_attain_the_proximal_bound(averaging):
    def build(p):
        return ProximalPoint(p, 1, averaging=averaging)

    rates, rows = [3, 2, 0.5, 1], unit_rows(0)
    constants = {"examples": 4, "lipschitz": 1, "averaging": averaging}
    on_average = bounds.proximal_stability(rates, 4, **constants)
    assert mean_distance(build, linear, rows, rates) == pytest.approx(on_average.distance)
    at_step_two = bounds.proximal_stability(rates, 4, **constants, batch_size=2, seen_at=[2])
    batches = [[1, 2], [0, 3], [1, 2], [2, 3]]
    assert distance(build, linear, rows, rates, batches) == pytest.approx(at_step_two.distance)


CONSTANTS = {"examples": 50, "lipschitz": 3, "smoothness": 2}


@pytest.mark.parametrize(
    ("bound", "expected"),
    [
        (
            bounds.gd_stability(0.1, 20, **CONSTANTS, strong_convexity=0.5),
            4 * 9 / (0.5 * 50) * (1 - (1 - 0.1 * 2 / (1 + 4)) ** 20),
        ),
        (bounds.nag_stability(0.1, 20, **CONSTANTS), 4 * 0.1 * 9 * 20**2 / 50),
        (
            bounds.nag_stability(0.1, 3, **CONSTANTS, strong_convexity=0.5),
            4 * 9 / (0.5 * 50) * (1 - 0.5**3),
        ),
        (
            bounds.heavy_ball_stability(0.1, 20, momentum=0.64, **CONSTANTS),
            4 * 0.1 * 9 * 20 / (0.2 * 50),
        ),
        (
            bounds.sgld_stability(
                [1, 0.5, 0.1, 0.08, 0.01], 5, temperature=1, examples=50, lipschitz=3
            ),
            3 / 50 * (3 + 3 * 0.3),
        ),
        (bounds.sgld_stability(1, 5, temperature=1, examples=50, lipschitz=3), 3 / 50 * 5),
        (bounds.proximal_stability(2, 1, examples=4, lipschitz=1, inner_error=4), 1 + 8),
    ],
)
def test_the_papers_closed_forms(bound, expected):
    assert float(bound) == pytest.approx(expected)


def test_sgld_bounds_no_distance():
    bound = bounds.sgld_stability(0.1, 5, temperature=1, examples=50, lipschitz=1)
    assert (bound.status, bound.distance) == ("order", None)


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (bounds.gd_stability, {"lr": 0.51}, "1/smoothness"),
        (bounds.sgd_stability, {"lr": [0.1, 0.1, 0.6]}, "1/smoothness"),
        (bounds.nag_stability, {"lr": 0.51}, "1/smoothness"),
        (bounds.nag_stability, {"lr": [0.3, 0.2, 0.1], "strong_convexity": 1}, "constant"),
        (bounds.heavy_ball_stability, {"momentum": 0.5, "lr": 0.25}, "1 - momentum"),
        (bounds.heavy_ball_stability, {"momentum": 1}, "below 1"),
        (bounds.gd_stability, {"strong_convexity": 3}, "between 0 and 2"),
        (bounds.gd_stability, {"lr": [0.1, 0.1]}, "each of the 3 steps"),
        (bounds.gd_stability, {"lr": math.nan}, "finite"),
        (bounds.gd_stability, {"lr": -0.1}, "0 or more"),
        (bounds.gd_stability, {"steps": 2.5}, "must be an integer"),
        (bounds.gd_stability, {"steps": 10**9}, "at most"),
        (bounds.gd_stability, {"examples": 0}, "examples"),
        (bounds.gd_stability, {"lipschitz": math.inf}, "lipschitz"),
    ],
)
def test_arguments_outside_the_assumptions_are_refused(function, change, message):
    with pytest.raises(ValueError, match=message):
        function(**{"lr": 0.1, "steps": 3} | CONSTANTS | change)


@pytest.mark.parametrize(
    "change", [{"seen_at": [1]}, {"seen_at": [0], "batch_size": 1}, {"averaging": "mean"}]
)
def test_the_proximal_bound_refuses_what_it_cannot_place(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        bounds.proximal_stability(1, 3, examples=4, lipschitz=1, **change)
