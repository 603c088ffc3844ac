"""Models in, numbers out: distances, losses and their errors."""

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
    "MaxLossChange",
    "MeanWithError",
    "divergence",
    "growth_exponent",
    "late_growth",
    "normalized_distance",
    "parameter_distance",
]
