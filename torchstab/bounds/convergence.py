"""Upper bounds on the optimization error: the training loss above its minimum.

R is `diameter`: that of the domain, or any bound on the distance from the start to a minimum.
"""

from __future__ import annotations

import math

import numpy as np

from torchstab.bounds.bound import (
    Bound,
    Schedule,
    constant_step,
    require_counts,
    require_curvature,
    require_heavy_ball_step,
    require_positive,
    step_sizes,
)


def gd_optimization_error(
    lr: Schedule, steps: int, *, diameter: float, smoothness: float, strong_convexity: float = 0
) -> Bound:
    """Full-batch gradient descent with lr <= 1/beta. Proved.

    Convex losses give `2 R^2/sum(lr)`, and strongly convex ones
    `(beta R^2/2) prod(1 - lr alpha)^2`.

    Example:
        >>> gd_optimization_error(0.5, 100, diameter=5, smoothness=1).value
        1.0
    """
    require_positive(diameter=diameter)
    require_curvature(smoothness, strong_convexity)
    rates = step_sizes(lr, steps, smoothness)
    if strong_convexity:
        value = smoothness * (diameter * np.prod(1 - rates * strong_convexity)) ** 2 / 2
    else:
        value = 2 * diameter**2 / rates.sum() if rates.any() else math.inf
    shape = "strongly convex" if strong_convexity else "convex"
    return Bound(float(value), "proved", f"{shape}, smooth loss; full batches; lr <= 1/smoothness")


def nag_optimization_error(
    lr: float, steps: int, *, diameter: float, smoothness: float, strong_convexity: float = 0
) -> Bound:
    """The iterate of full-batch NAG, with a constant lr <= 1/beta. Proved.

    Convex losses and Nesterov's uncapped schedule give `2 R^2/(lr T^2)`. Strongly convex losses
    give `((alpha + beta) R^2/2) (1 - sqrt(alpha/beta))^T`, for lr = 1/beta and the momentum that
    suits the condition number.
    """
    require_positive(diameter=diameter)
    require_curvature(smoothness, strong_convexity)
    lr = constant_step(step_sizes(lr, steps, smoothness), "NAG's optimization error")
    if not strong_convexity:
        return Bound(
            2 * diameter**2 / (lr * steps**2),
            "proved",
            "convex, smooth loss; full batches; max_momentum=1; constant lr <= 1/smoothness",
        )
    if not math.isclose(lr * smoothness, 1):
        raise ValueError(
            f"NAG's strongly convex rate needs lr = 1/smoothness. For lr = {lr:g}, pass "
            f"smoothness={1 / lr:g}, and take the momentum from that."
        )
    decay = (1 - math.sqrt(strong_convexity / smoothness)) ** steps
    return Bound(
        (strong_convexity + smoothness) * diameter**2 / 2 * decay,
        "proved",
        "strongly convex, smooth loss; full batches; lr = 1/smoothness; the momentum that suits "
        "the condition number",
    )


def heavy_ball_optimization_error(
    lr: float, steps: int, *, momentum: float, diameter: float, smoothness: float
) -> Bound:
    """Full-batch heavy ball with lr < (1 - momentum)/beta, as an order only: `R^2/(lr T)`."""
    require_positive(lr=lr, diameter=diameter)
    require_counts(steps=steps)
    require_heavy_ball_step(lr, momentum, smoothness)
    return Bound(
        diameter**2 / (lr * steps),
        "order",
        "convex, smooth loss; full batches; constant lr < (1 - momentum)/smoothness",
    )


def proximal_excess_risk(steps: int, *, batch_size: int, quadratic_growth: float) -> Bound:
    """One pass of the proximal point method, as an order only (Yuan and Li, theorem 1).

    The excess risk, not only the optimization error, is `1/T^2 + 1/(lambda batch_size T)`, where
    lambda is `quadratic_growth`. The second term's constant shrinks with the noise.
    """
    require_counts(steps=steps, batch_size=batch_size)
    require_positive(quadratic_growth=quadratic_growth)
    return Bound(
        1 / steps**2 + 1 / (quadratic_growth * batch_size * steps),
        "order",
        "convex, smooth losses; a risk with quadratic growth; fresh batches; 1/lr growing linearly "
        "with the step; averaging='linear'",
    )
