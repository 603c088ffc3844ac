"""Why no method is both fast and stable, and when to stop one (Chen, Jin and Yu)."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from torchstab.bounds.bound import Bound, Status, require_counts, require_positive, step_sizes

_CONVEX_CONSTANT = 256 * math.sqrt(6)
_WORST_CASE = "in the worst case over smooth, {} losses and over data distributions"


class Rates(NamedTuple):
    """A row of table 1: stability grows as `T^exponent/n`, so error falls as `T^-exponent` at best.

    Attributes:
        exponent: That power of the number of steps.
        attained: Whether the method is known to converge that fast.
        status: The status of the stability bound that the row rests on.
    """

    exponent: float
    attained: bool
    status: Status


class ExponentialRates(NamedTuple):
    """A row of table 2: stability grows as `(1 - exp(-T/time_scale))/n`.

    The error then falls as `exp(-T/time_scale)` at best, less a constant offset.

    Attributes:
        time_scale: That number of steps, up to a constant factor.
        attained: Whether the method is known to converge that fast.
        status: The status of the stability bound that the row rests on.
    """

    time_scale: float
    attained: bool
    status: Status


def tradeoff_lower_bound(
    *, examples: int, diameter: float, smoothness: float, strongly_convex: bool = False
) -> Bound:
    """The least stability plus optimization error that any method can promise, at any step.

    Strongly convex losses give `R^2 beta/(192 n)` (theorem 9, proved). Convex ones give
    `R^2 beta/(256 sqrt(6 n))` (theorem 7). That counts as an order only, because the loss from
    which the paper takes the constant is neither convex nor smooth.
    """
    require_counts(examples=examples)
    require_positive(diameter=diameter, smoothness=smoothness)
    scale = diameter**2 * smoothness
    if strongly_convex:
        return Bound(scale / (192 * examples), "proved", _WORST_CASE.format("strongly convex"))
    value = scale / (_CONVEX_CONSTANT * math.sqrt(examples))
    return Bound(value, "order", _WORST_CASE.format("convex"))


def forced_optimization_error(
    stability: float,
    *,
    examples: int,
    diameter: float,
    smoothness: float,
    strongly_convex: bool = False,
) -> Bound:
    """The optimization error that a method this stable must have on some problem.

    For convex losses, a stability of `s/n` at every n forces `(R^2 beta)^2/(4 C^2 s)`, with C the
    constant of `tradeoff_lower_bound` (corollary 8; an order only). For strongly convex ones it is
    that lower bound less the stability, or 0 where nothing is left (equations 13 and 14).

    Args:
        stability: The method's worst-case stability, on the scale of the loss.
        examples: The size of the training set at which it has that stability.
        diameter: The diameter R of the domain.
        smoothness: The greatest curvature beta of an example's loss.
        strongly_convex: Whether the losses are strongly convex.
    """
    require_positive(stability=stability)
    total = tradeoff_lower_bound(
        examples=examples, diameter=diameter, smoothness=smoothness, strongly_convex=strongly_convex
    )
    if strongly_convex:
        return Bound(max(total.value - stability, 0), total.status, total.assumptions)
    assumptions = f"{total.assumptions}; stability proportional to 1/n; enough steps"
    return Bound(total.value**2 / (4 * stability), "order", assumptions)


def convex_rates(
    method: Literal["gd", "sgd", "nag", "heavy_ball", "sgld"], decay: float = 0
) -> Rates:
    """Table 1: how fast stability grows, and so how fast the error can fall, on convex losses.

    Args:
        method: The optimizer.
        decay: The power a in `lr_t = lr t^-a`, from 0 up to but not including 1. SGLD's 1/4 in the
            paper is that of a = 1/2; with a = 1 its stability grows as `sqrt(log T)`.

    Example:
        >>> convex_rates("nag")
        Rates(exponent=2.0, attained=True, status='conjectured')
    """
    if not 0 <= decay < 1:
        raise ValueError(f"decay must be at least 0 and below 1; got {decay!r}.")
    rows = {
        "gd": Rates(1.0 - decay, True, "proved"),
        "sgd": Rates(1.0 - decay, decay >= 0.5, "proved"),
        "nag": Rates(2.0, True, "conjectured"),
        "heavy_ball": Rates(1.0, True, "conjectured"),
        "sgld": Rates((1 - decay) / 2, False, "order"),
    }
    if method not in rows:
        raise ValueError(f"method must be one of {', '.join(rows)}; got {method!r}.")
    if decay and method in ("nag", "heavy_ball"):
        raise ValueError(f"The rates of {method} are known only for a constant lr. Pass decay=0.")
    return rows[method]


def strongly_convex_rates(
    method: Literal["gd", "sgd", "nag"], condition_number: float
) -> ExponentialRates:
    """Table 2: the steps over which stability levels off and the error falls, with lr = 1/beta."""
    if not 1 <= condition_number < math.inf:
        raise ValueError(f"condition_number must be finite, 1 or more; got {condition_number!r}.")
    rows = {
        "gd": ExponentialRates(condition_number, True, "proved"),
        "sgd": ExponentialRates(condition_number, False, "proved"),
        "nag": ExponentialRates(math.sqrt(condition_number), True, "conjectured"),
    }
    if method not in rows:
        raise ValueError(f"method must be one of {', '.join(rows)}; got {method!r}.")
    return rows[method]


def stopping_time(
    method: Literal["gd", "nag"],
    lr: float,
    *,
    examples: int,
    lipschitz: float,
    diameter: float,
    smoothness: float,
) -> Bound:
    """The step at which the convex bounds on stability and on optimization error are equal.

    With `T0 = R sqrt(n)/(lr L)`, that is `T0` for GD and `sqrt(T0/sqrt(2))` for NAG. Section 6.1 of
    the paper has R in the denominator by mistake. The `value` is a number of steps, and the status
    is that of the two bounds. A given problem's best step may be far from it.

    Example:
        >>> stopping_time("gd", 0.5, examples=100, lipschitz=1, diameter=2, smoothness=1).value
        40.0
    """
    require_counts(examples=examples)
    require_positive(lr=lr, lipschitz=lipschitz, diameter=diameter)
    step_sizes(lr, 1, smoothness)
    steps = diameter * math.sqrt(examples) / (lr * lipschitz)
    assumptions = "convex, Lipschitz, smooth losses; full batches; constant lr <= 1/smoothness"
    if method == "gd":
        return Bound(steps, "proved", assumptions)
    if method == "nag":
        return Bound(math.sqrt(steps / math.sqrt(2)), "conjectured", assumptions)
    raise ValueError(f"method must be 'gd' or 'nag'; got {method!r}.")
