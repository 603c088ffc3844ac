"""The stopping rules, to apply to numbers of your own."""

from torchstab.studies.stopping.rules import CrossingRule, MinimumRule, Rule

__all__ = ["CrossingRule", "MinimumRule", "Rule"]
