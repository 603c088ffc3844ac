"""The theory as small functions: stability, optimization error, and the trade-off between them.

Each returns a `Bound`, which holds the number, its status and its assumptions, and raises
`ValueError` for arguments outside those assumptions.
"""

from torchstab.bounds.bound import Bound
from torchstab.bounds.constants import LossConstants, estimate_constants
from torchstab.bounds.convergence import (
    gd_optimization_error,
    heavy_ball_optimization_error,
    nag_optimization_error,
    proximal_excess_risk,
)
from torchstab.bounds.live import LiveBound
from torchstab.bounds.stability import (
    gd_stability,
    heavy_ball_stability,
    nag_stability,
    proximal_stability,
    sgd_stability,
    sgld_stability,
)
from torchstab.bounds.tradeoff import (
    ExponentialRates,
    Rates,
    convex_rates,
    forced_optimization_error,
    stopping_time,
    strongly_convex_rates,
    tradeoff_lower_bound,
)

__all__ = [
    "Bound",
    "ExponentialRates",
    "LiveBound",
    "LossConstants",
    "Rates",
    "convex_rates",
    "estimate_constants",
    "forced_optimization_error",
    "gd_optimization_error",
    "gd_stability",
    "heavy_ball_optimization_error",
    "heavy_ball_stability",
    "nag_optimization_error",
    "nag_stability",
    "proximal_excess_risk",
    "proximal_stability",
    "sgd_stability",
    "sgld_stability",
    "stopping_time",
    "strongly_convex_rates",
    "tradeoff_lower_bound",
]
