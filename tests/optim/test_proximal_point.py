"""ProximalPoint's mathematics, against closed forms and scikit-learn."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Lasso, LogisticRegression
from torch import nn
from torch.testing import assert_close

from tests.optim.harness import closure_of, network, regression, solution, train, weights
from torchstab.optim import ProximalPoint

RATES = [1e-2, 1e-1, 1, 1e1, 1e2, 1e3]


class LeastSquares:
    def __init__(self, rows=40, columns=8, seed=0):
        generator = torch.Generator().manual_seed(seed)
        draws = torch.randn(rows + 1, columns + 1, generator=generator, dtype=torch.float64)
        self.inputs = draws[1:, 1:]
        self.targets = self.inputs[:, 0] - self.inputs[:, 1] + draws[1:, 0]
        self.start = draws[0, 1:]
        self.x = self.start.clone().requires_grad_()

    def loss(self):
        return (self.inputs @ self.x - self.targets).square().mean() / 2

    def step(self, optimizer):
        optimizer.step(closure_of(optimizer, self.loss))
        return optimizer.last_solve

    def ridge_step(self, lr, decay=0):
        rows, columns = self.inputs.shape
        identity = torch.eye(columns, dtype=torch.float64)
        hessian = self.inputs.T @ self.inputs / rows + (decay + 1 / lr) * identity
        return torch.linalg.solve(hessian, self.inputs.T @ self.targets / rows + self.start / lr)


class Logistic(LeastSquares):
    def loss(self):
        return -nn.functional.logsigmoid(self.targets.sign() * (self.inputs @ self.x)).mean()


@given(
    st.sampled_from(RATES), st.sampled_from([0, 0.1]), st.sampled_from([5, 40]), st.integers(0, 99)
)
def test_a_step_is_the_closed_form_ridge_step(lr, decay, rows, seed):
    problem = LeastSquares(rows, seed=seed)
    report = problem.step(ProximalPoint([problem.x], lr, decay, tol=1e-13 / lr, max_iter=200))
    assert_close(problem.x.detach(), problem.ridge_step(lr, decay), rtol=0, atol=1e-6)
    assert report.converged


@pytest.mark.parametrize("lr", RATES)
@pytest.mark.parametrize(("rows", "columns"), [(40, 8), (15, 20)])
def test_a_step_with_l1_is_scikit_learns_lasso_with_its_zeros(lr, rows, columns):
    problem = LeastSquares(rows, columns)
    problem.step(ProximalPoint([problem.x], lr, l1=0.3, max_iter=200))
    # The proximal term is `columns` more rows of data.
    weight = (rows / lr) ** 0.5
    lasso = Lasso(0.3 * rows / (rows + columns), fit_intercept=False, tol=1e-14, max_iter=10**5)
    lasso.fit(
        np.vstack([problem.inputs, weight * np.eye(columns)]),
        np.concatenate([problem.targets, weight * problem.start]),
    )
    expected = torch.from_numpy(lasso.coef_)
    assert_close(problem.x.detach(), expected, rtol=0, atol=1e-6)
    assert torch.equal(problem.x == 0, expected == 0)
    assert lr <= 1 or (expected == 0).any()


def test_default_settings_reach_the_lasso_with_an_unpenalized_intercept():
    problem = LeastSquares()
    bias = torch.ones((), dtype=torch.float64, requires_grad=True)
    optimizer = ProximalPoint([{"params": [problem.x], "l1": 0.2}, {"params": [bias]}], 100)

    def loss():
        return (problem.inputs @ problem.x + bias - problem.targets + 2).square().mean() / 2

    for _ in range(6):
        optimizer.step(closure_of(optimizer, loss))
    lasso = Lasso(0.2, tol=1e-14).fit(problem.inputs.numpy(), problem.targets.numpy() - 2)
    assert_close(problem.x.detach(), torch.from_numpy(lasso.coef_), rtol=0, atol=1e-6)
    assert bias.item() == pytest.approx(lasso.intercept_, abs=1e-6)


@pytest.mark.parametrize("kind", [LeastSquares, Logistic])
def test_defaults_converge_at_every_rate_and_sgd_does_not(kind):
    def excess(method, lr):
        problem = kind(columns=3)
        problem.inputs = problem.inputs * (2 if kind is LeastSquares else 10)
        data = problem.inputs.numpy(), problem.targets.numpy()
        if kind is LeastSquares:
            best = np.linalg.lstsq(*data)[0]
        else:
            reference = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-12)
            best = reference.fit(data[0], data[1] > 0).coef_[0]
        optimizer = method([problem.x], lr)
        for _ in range(10 + int(4 / lr)):
            optimizer.step(closure_of(optimizer, problem.loss))
        reached, problem.x = problem.loss(), torch.from_numpy(best)
        return (reached - problem.loss()).item()

    assert [excess(ProximalPoint, lr) for lr in RATES] == pytest.approx([0] * 6, abs=1e-4)
    assert not any(excess(torch.optim.SGD, lr) < 1e-1 for lr in RATES[2:])


@given(st.sampled_from(RATES), st.integers(1, 5), st.integers(0, 99))
def test_the_reported_error_bounds_the_true_one(lr, max_iter, seed):
    problem = LeastSquares(seed=seed)

    def objective():
        return (problem.loss() + (problem.x - problem.start).square().sum() / (2 * lr)).item()

    report = problem.step(ProximalPoint([problem.x], lr, max_iter=max_iter))
    reached, problem.x = objective(), problem.ridge_step(lr)
    assert reached - objective() <= report.error + 1e-13
    assert 1 <= report.iterations <= max_iter


@given(
    st.sampled_from([1e-3, 1, 1e4]),
    st.sampled_from([0, 0.05]),
    st.sampled_from([1, 6]),
    st.sampled_from([torch.float64, torch.float32, torch.bfloat16]),
    st.integers(0, 99),
)
def test_the_inner_objective_never_rises_on_a_relu_network(lr, l1, max_iter, dtype, seed):
    model = network(dtype, seed)
    model[1] = nn.ReLU()
    inputs, targets = regression(dtype=dtype)
    start = weights(model).double()

    def objective():
        x = weights(model).double()
        loss = nn.functional.mse_loss(model(inputs), targets).item()
        return loss + l1 * x.abs().sum() + (x - start).square().sum() / (2 * lr)

    before = objective()
    train(model, ProximalPoint(model.parameters(), lr, l1=l1, max_iter=max_iter), 1)
    assert objective() <= before * (1 + 2 * torch.finfo(dtype).eps)


def test_a_step_too_small_to_show_in_the_loss_is_still_taken():
    x = torch.zeros(3, requires_grad=True)
    optimizer = ProximalPoint([x], 1e-6)
    optimizer.step(closure_of(optimizer, lambda: 1000 + x.sum()))
    assert_close(x.detach(), torch.full((3,), -1e-6), rtol=1e-5, atol=0)


def test_it_backs_away_from_points_where_the_loss_is_undefined():
    x = torch.tensor([3.0], dtype=torch.float64, requires_grad=True)
    optimizer = ProximalPoint([x], 100)
    optimizer.step(closure_of(optimizer, lambda: (x - x.log()).sum()))
    assert x.item() == pytest.approx(max(np.roots([1, 97, -100])), abs=1e-7)


def test_a_batch_with_no_finite_loss_leaves_the_weights_and_is_reported():
    problem = LeastSquares()
    problem.targets[0] = torch.nan
    assert not problem.step(ProximalPoint([problem.x], 1)).converged
    assert torch.equal(problem.x, problem.start)


@pytest.mark.parametrize("tol", [[1e-1, 1e-5, 1e-9], lambda t: 10.0 ** (3 - 4 * min(t, 3))])
def test_a_schedule_of_tolerances_is_followed_across_a_copy(tol):
    problem = LeastSquares()
    optimizer = ProximalPoint([problem.x], 1, tol=tol)
    assert optimizer.last_solve is None
    reports = [problem.step(optimizer)]
    problem, optimizer = copy.deepcopy((problem, optimizer))
    reports += [problem.step(optimizer) for _ in range(3)]
    assert [report.tolerance for report in reports] == pytest.approx([1e-1, 1e-5, 1e-9, 1e-9])
    assert all(report.converged for report in reports)
    assert reports[0].iterations < reports[1].iterations < reports[2].iterations


@pytest.mark.parametrize("averaging", [None, "uniform", "linear"])
def test_the_solution_is_the_stated_average(averaging):
    model = network(torch.float64)
    optimizer = ProximalPoint(model.parameters(), 1, max_iter=2, averaging=averaging)
    iterates = []
    for _ in range(4):
        train(model, optimizer, 1)
        iterates.append(weights(model))
    shares = {None: [0, 0, 0, 1], "uniform": [1] * 4, "linear": [1, 2, 3, 4]}[averaging]
    expected = np.average(torch.stack(iterates), axis=0, weights=shares)
    assert_close(solution(model, optimizer), torch.from_numpy(expected))


def test_two_phases_equal_two_runs_with_the_second_started_from_the_first_ones_average():
    def build(model, **options):
        return ProximalPoint(model.parameters(), 1, max_iter=2, averaging="linear", **options)

    joint, apart = network(), network()
    optimizer = build(joint, restart_after=3)
    train(joint, optimizer, 5)
    first, second = build(apart), build(apart)
    train(apart, first, 3)
    first.hold_solution()
    train(apart, second, 2)
    assert torch.equal(solution(joint, optimizer), solution(apart, second))


def test_solver_options_cannot_differ_between_groups():
    with pytest.raises(ValueError, match="max_iter cannot be set for one group"):
        ProximalPoint([{"params": network().parameters(), "max_iter": 3}], 1)
