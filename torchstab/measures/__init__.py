"""Models in, numbers out: distances, losses and their errors."""

from torchstab.answers.estimates import Estimate
from torchstab.measures.distances import (
    Divergence,
    MaxLossChange,
    MeanWithError,
    divergence,
    growth_exponent,
    late_growth,
    normalized_distance,
    parameter_distance,
)

__all__ = [
    "Divergence",
    "Estimate",
    "MaxLossChange",
    "MeanWithError",
    "divergence",
    "growth_exponent",
    "late_growth",
    "normalized_distance",
    "parameter_distance",
]
