"""The stopping rules, to apply to numbers of your own."""

from torchstab.studies.stopping.rules import (
    NOISE_ERRORS,
    CrossingRule,
    MinimumRule,
    Rule,
    WithinNoiseRule,
)

__all__ = ["NOISE_ERRORS", "CrossingRule", "MinimumRule", "Rule", "WithinNoiseRule"]
