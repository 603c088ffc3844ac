"""Upper bounds on the change in any example's loss when one training example is replaced.

In the formulas, n is `examples`, T is `steps`, L is `lipschitz` (the largest gradient norm of one
example's loss), beta is `smoothness` and alpha is `strong_convexity`. Training minimizes a mean of
example losses. `lr` is one number or a value for each step, of which the first `steps` count.
Theorem numbers are those of Chen, Jin and Yu.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from torchstab.bounds.bound import (
    Bound,
    Schedule,
    Status,
    constant_step,
    per_step,
    require_counts,
    require_curvature,
    require_heavy_ball_step,
    require_positive,
    step_sizes,
)


def gd_stability(
    lr: Schedule,
    steps: int,
    *,
    examples: int,
    lipschitz: float,
    smoothness: float,
    strong_convexity: float = 0,
) -> Bound:
    """Full-batch gradient descent with lr <= 1/beta. Proved (theorems 10 and 13).

    Convex losses give `2 L^2 sum(lr)/n`, which linear losses attain. Strongly convex ones give
    `(4 L^2/(alpha n)) (1 - prod(1 - lr alpha beta/(alpha + beta)))`, which levels off.

    Example:
        >>> gd_stability(0.5, 100, examples=400, lipschitz=2, smoothness=1).value
        1.0
    """
    require_curvature(smoothness, strong_convexity)
    rates = step_sizes(lr, steps, smoothness)
    if strong_convexity:
        pull = strong_convexity * smoothness / (strong_convexity + smoothness)
        growth = 4 * _settled_share(rates * pull) / strong_convexity
    else:
        growth = 2 * rates.sum()
    assumptions = f"{_losses(strong_convexity)}; full batches; lr <= 1/smoothness"
    return _stability(growth, examples, lipschitz, "proved", assumptions)


def sgd_stability(
    lr: Schedule,
    steps: int,
    *,
    examples: int,
    lipschitz: float,
    smoothness: float,
    strong_convexity: float = 0,
) -> Bound:
    """SGD with any batch size and lr <= 1/beta. Proved, in expectation over the batches.

    Convex losses give `2 L^2 sum(lr)/n`, and strongly convex ones
    `(2 L^2/(alpha n)) (1 - prod(1 - lr alpha))`. The paper's equation 11 has `lr alpha/2` there,
    which a nearly linear loss exceeds. This also bounds two SGLD runs that share their noise.
    """
    require_curvature(smoothness, strong_convexity)
    rates = step_sizes(lr, steps, smoothness)
    if strong_convexity:
        growth = 2 * _settled_share(rates * strong_convexity) / strong_convexity
    else:
        growth = 2 * rates.sum()
    assumptions = (
        f"{_losses(strong_convexity)}; lr <= 1/smoothness; in expectation over uniformly drawn "
        f"batches"
    )
    return _stability(growth, examples, lipschitz, "proved", assumptions)


def nag_stability(
    lr: Schedule,
    steps: int,
    *,
    examples: int,
    lipschitz: float,
    smoothness: float,
    strong_convexity: float = 0,
    quadratic: bool = False,
) -> Bound:
    """Full-batch NAG with lr <= 1/beta. Proved for quadratic losses, else conjectured.

    Convex losses and a constant lr give `4 lr L^2 T^2/n` (theorem 11). On a schedule, step t adds
    `4 lr_t L^2 (2 (T - t) + 1)/n`, times the square root of every later rise of lr.

    Strongly convex losses give `(4 L^2/(alpha n)) (1 - (1 - sqrt(alpha/beta))^T)` (theorem 14),
    for a constant lr and the momentum `(sqrt(beta) - sqrt(alpha))/(sqrt(beta) + sqrt(alpha))`.
    """
    require_curvature(smoothness, strong_convexity)
    rates = step_sizes(lr, steps, smoothness)
    assumptions = f"{_losses(strong_convexity, quadratic)}; full batches; lr <= 1/smoothness"
    if strong_convexity:
        constant_step(rates, "NAG's strongly convex bound")
        settled = 1 - (1 - math.sqrt(strong_convexity / smoothness)) ** steps
        growth = 4 * settled / strong_convexity
        assumptions += ", constant; the momentum that suits the condition number"
    else:
        growth = 4 * float(_raised_by_later_rises(rates) @ (2 * np.arange(steps)[::-1] + 1.0))
    status: Status = "proved" if quadratic else "conjectured"
    return _stability(growth, examples, lipschitz, status, assumptions)


def heavy_ball_stability(
    lr: Schedule,
    steps: int,
    *,
    momentum: float,
    examples: int,
    lipschitz: float,
    smoothness: float,
    quadratic: bool = False,
) -> Bound:
    """Full-batch heavy ball with lr < (1 - momentum)/beta. Proved for quadratics, else conjectured.

    Convex losses give `4 L^2 sum(lr)/((1 - sqrt(momentum)) n)` (theorem 12). On a schedule, each lr
    is multiplied by the square root of every later rise.
    """
    rates = per_step("lr", lr, steps)
    require_heavy_ball_step(rates.max(), momentum, smoothness)
    growth = 4 * _raised_by_later_rises(rates).sum() / (1 - math.sqrt(momentum))
    assumptions = (
        f"{_losses(0, quadratic)}; full batches; constant momentum; lr < (1 - momentum)/smoothness"
    )
    status: Status = "proved" if quadratic else "conjectured"
    return _stability(growth, examples, lipschitz, status, assumptions)


def sgld_stability(
    lr: Schedule, steps: int, *, temperature: float, examples: int, lipschitz: float
) -> Bound:
    """SGLD, as an order only: `(L/n) (k0 + L sqrt(sum of lr_t/temperature over t > k0))`.

    k0 is the first step with `lr_t L^2 < temperature`, or T if there is none. This compares the
    distributions of the two runs, so its `distance` is None: see `sgd_stability` for that.
    """
    require_positive(temperature=temperature, lipschitz=lipschitz)
    require_counts(examples=examples)
    rates = per_step("lr", lr, steps)
    masked = rates * lipschitz**2 < temperature
    k0 = int(masked.argmax()) + 1 if masked.any() else steps
    value = lipschitz / examples * (k0 + lipschitz * math.sqrt(rates[k0:].sum() / temperature))
    return Bound(value, "order", f"{_losses(0)}; in expectation over the batches and the noise")


def proximal_stability(
    lr: Schedule,
    steps: int,
    *,
    examples: int,
    lipschitz: float,
    inner_error: Schedule = 0,
    averaging: Literal["uniform", "linear"] | None = None,
    batch_size: int | None = None,
    seen_at: Sequence[int] | None = None,
) -> Bound:
    """The proximal point method, with any lr. Proved; derived here, and attained by linear losses.

    The distance grows by at most `2 L lr_t/batch_size` at a step that sees the replaced example,
    and by `2 sqrt(2 inner_error_t lr_t)` at every step. An average weights each term by the share
    of the average that comes from that step on.

    Args:
        lr: The step size, or one for each step.
        steps: The number of steps.
        examples: The size of the training set.
        lipschitz: The largest gradient norm of one example's loss.
        inner_error: How far above its minimum each inner problem may end, in both runs.
        averaging: The optimizer's `averaging`. None bounds the last iterate.
        batch_size: The examples in a batch. Needed with `seen_at`.
        seen_at: The steps, counted from 1, whose batch holds the replaced example. By default the
            bound is in expectation over uniformly drawn batches, with or without replacement.
    """
    require_counts(examples=examples)
    require_positive(lipschitz=lipschitz)
    rates, errors = per_step("lr", lr, steps), per_step("inner_error", inner_error, steps)
    assumptions = "convex, Lipschitz losses"
    if seen_at is None:
        share = np.full(steps, 1 / examples)
        assumptions += "; in expectation over uniformly drawn batches"
    elif batch_size is None or not 1 <= batch_size <= examples:
        raise ValueError(f"seen_at needs a batch_size from 1 to {examples}; got {batch_size!r}.")
    elif any(step not in range(1, steps + 1) for step in seen_at):
        raise ValueError(f"seen_at must hold steps from 1 to {steps}; got {list(seen_at)}.")
    else:
        share = np.bincount(np.asarray(seen_at, dtype=int) - 1, minlength=steps) / batch_size
    increments = 2 * lipschitz * rates * share + 2 * np.sqrt(2 * errors * rates)
    distance = float(increments @ _weight_from_each_step_on(averaging, steps))
    return Bound(lipschitz * distance, "proved", assumptions, distance)


def _stability(
    growth: float, examples: int, lipschitz: float, status: Status, assumptions: str
) -> Bound:
    require_counts(examples=examples)
    require_positive(lipschitz=lipschitz)
    distance = float(growth * lipschitz / examples)
    return Bound(lipschitz * distance, status, assumptions, distance)


def _losses(strong_convexity: float, quadratic: bool = False) -> str:
    shape = "strongly convex" if strong_convexity else "convex"
    return f"{shape}, Lipschitz, smooth{', quadratic' if quadratic else ''} losses"


def _settled_share(pulls: NDArray[np.float64]) -> float:
    """`1 - prod(1 - pulls)`, without losing the digits of tiny pulls."""
    with np.errstate(divide="ignore"):
        return float(-np.expm1(np.log1p(-pulls.clip(max=1)).sum()))


def _raised_by_later_rises(rates: NDArray[np.float64]) -> NDArray[np.float64]:
    """A rising lr pumps energy into a momentum method, as a child does into a swing."""
    before, after = rates[:-1], rates[1:]
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        rises = np.sqrt(np.where(after > before, after / before, 1))
        later = np.append(np.cumprod(rises[::-1])[::-1], 1)
        return np.where(rates > 0, rates * later, 0)


def _weight_from_each_step_on(averaging: str | None, steps: int) -> NDArray[np.float64]:
    if averaging is None:
        return np.ones(steps)
    if averaging not in ("uniform", "linear"):
        raise ValueError(f"averaging must be 'uniform', 'linear' or None; got {averaging!r}.")
    weights = np.ones(steps) if averaging == "uniform" else np.arange(1.0, steps + 1)
    return np.asarray(np.cumsum(weights[::-1])[::-1] / weights.sum())
