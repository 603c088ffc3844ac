"""The inner solver: orthant-wise L-BFGS, which is plain L-BFGS where there is no L1 term.

Within an orthant the L1 term is linear. So each iteration takes a quasi-Newton step in the
coordinates that are free to move, and those that would change sign stop at exactly 0.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_HISTORY = 10
_MAX_BACKTRACKS = 20
_SUFFICIENT_DECREASE = 1e-4
_REDUCTION = 1e-10
_MAX_STALLS = 2
_LONG_SEARCH = 4
_SLIGHT_GAIN = 1e-4


@dataclass(frozen=True)
class Evaluation:
    """The batch loss and its gradient at `x`, which is the point asked for after rounding."""

    x: Tensor
    loss: float
    gradient: Tensor


@dataclass(frozen=True)
class Point:
    """The inner objective at `x`, the gradient of its smooth part, and its least subgradient."""

    x: Tensor
    value: float
    gradient: Tensor
    subgradient: Tensor


@dataclass(frozen=True)
class InnerProblem:
    """`loss(x) + l1 |x| + weight_decay |x|^2 / 2 + |x - start|^2 / (2 lr)`.

    Each coefficient is one number for all coordinates, or one for each. `rounding` is the error
    to expect in a computed loss.
    """

    evaluate: Callable[[Tensor], Evaluation]
    start: Evaluation
    lr: Tensor
    weight_decay: Tensor | None
    l1: Tensor | None
    rounding: float

    def point(self, evaluation: Evaluation) -> Point:
        """Add the penalties to a loss. They count from the start, so small changes keep digits."""
        x, origin = evaluation.x, self.start.x
        move = x - origin
        pull = move / self.lr
        value = evaluation.loss + _dot(move, pull) / 2
        gradient = pull.add_(evaluation.gradient)
        if self.weight_decay is not None:
            value += _dot(self.weight_decay * move, x + origin) / 2
            gradient.addcmul_(self.weight_decay, x)
        if self.l1 is None:
            return Point(x, value, gradient, gradient)
        value += float((self.l1 * (x.abs() - origin.abs())).sum())
        at_zero = gradient - gradient.clamp(-self.l1, self.l1)
        return Point(x, value, gradient, at_zero.where(x == 0, gradient + self.l1 * x.sign()))

    def error(self, point: Point) -> float:
        """`lr |s|^2 / 2`: for a convex loss, a bound on how far `point` is above the minimum."""
        return _dot(self.lr * point.subgradient, point.subgradient) / 2

    def default_tolerance(self, epsilon: float) -> float:
        """A tiny share of the error at the start, but no less than rounding `x` would cause."""
        rounding_step = self.start.x * (epsilon / 2)
        floor = _dot(rounding_step / self.lr, rounding_step) / 2
        return max(min(epsilon, _REDUCTION) * self.error(self.point(self.start)), floor)


def solve(problem: InnerProblem, tolerance: float, max_iter: int) -> tuple[Point, int]:
    """Descend until the error is within `tolerance`; return the point and the iterations made.

    It always tries one iteration: a loose tolerance must not stop training altogether.
    """
    point = problem.point(problem.start)
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=_HISTORY)
    iterations = stalls = 0
    while iterations < max_iter and stalls < _MAX_STALLS:
        found, trials = _line_search(problem, point, _direction(problem, point, history))
        if found is None and history and problem.l1 is not None:
            # Curvature from other orthants can mislead, and the subgradient cannot.
            history.clear()
            continue
        if found is None:
            break
        history.append((found.x - point.x, found.gradient - point.gradient))
        # At a ReLU's kink, or in a 16-bit loss's noise, long searches gain next to nothing.
        slight = point.value - found.value < _SLIGHT_GAIN * (problem.start.loss - found.value)
        stalls = stalls + 1 if slight and trials >= _LONG_SEARCH else 0
        point = found
        iterations += 1
        if problem.error(point) <= tolerance:
            break
    return point, iterations


def _direction(
    problem: InnerProblem, point: Point, history: deque[tuple[Tensor, Tensor]]
) -> Tensor:
    """The two-loop recursion. With no history it is the gradient step, exact for a linear loss."""
    pairs = list(history)
    if problem.l1 is not None:
        free = ((point.x != 0) | (point.subgradient != 0)).to(point.x.dtype)
        pairs = [(move * free, change * free) for move, change in pairs]
    direction = -point.subgradient
    used = []
    for move, change in reversed(pairs):
        curvature = _dot(move, change)
        if curvature > 0:
            weight = _dot(move, direction) / curvature
            direction.sub_(change, alpha=weight)
            used.append((move, change, curvature, weight))
    direction.mul_(problem.lr)
    if used:
        _, change, curvature, _ = used[0]
        direction.div_(_dot(problem.lr * change, change) / curvature)
    for move, change, curvature, weight in reversed(used):
        direction.add_(move, alpha=weight - _dot(change, direction) / curvature)
    if problem.l1 is not None:
        uphill_from_zero = (point.x == 0) & (direction * point.subgradient > 0)
        direction.masked_fill_(uphill_from_zero & (problem.l1 > 0), 0)
    return direction


def _line_search(
    problem: InnerProblem, point: Point, direction: Tensor
) -> tuple[Point | None, int]:
    """Backtrack to a sufficient decrease; return the point, if any, and the evaluations made."""
    length, trials = 1.0, 0
    for _ in range(_MAX_BACKTRACKS):
        x = point.x.add(direction, alpha=length)
        if problem.l1 is not None:
            x.masked_fill_((x.sign() * point.x.sign() < 0) & (problem.l1 > 0), 0)
        if torch.equal(x, point.x):
            break
        if not _dot(point.subgradient, x - point.x) < 0:
            length /= 2
            continue
        trial = problem.point(problem.evaluate(x))
        trials += 1
        move = trial.x - point.x
        slope = _dot(point.subgradient, move)
        if slope == 0:
            break
        rise = trial.value - point.value
        bend = _dot(trial.gradient - point.gradient, move)
        if not math.isfinite(rise + bend):
            length /= 10
            continue
        # Near the minimum the change drowns in the loss's rounding. The gradients still give it.
        if abs(rise) <= problem.rounding and trial.value <= problem.start.loss + problem.rounding:
            rise = slope + bend / 2
        if slope < 0 and rise <= _SUFFICIENT_DECREASE * slope:
            return trial, trials
        parabola_minimum = slope / (2 * (slope - rise)) if rise > slope else 0.5
        length *= min(max(parabola_minimum, 0.1), 0.5)
    return None, trials


def _dot(first: Tensor, second: Tensor) -> float:
    return float(torch.dot(first, second))
