"""Stopping's stored state of format 1, in today's form."""

from collections.abc import Mapping
from typing import Any

from torchstab.studies.stopping.outcome import Verdict, Wait


def migrated(progress: Mapping[str, Any]) -> dict[str, Any]:
    """The run keeps its criterion: the plain loss or the metric, judged by `MinimumRule`."""
    old, weights = progress["outcome"], progress["best_weights"]
    verdicts = {
        Verdict.DIVERGED: old["diverged"],
        Verdict.LOST: old["lost"] is not None,
        Verdict.UNJUDGED: old["best_step"] is None,
        Verdict.FIRED: old["waited"],
        Verdict.IMPROVING: True,
    }
    same = ("best_epoch", "best_step", "stopped_epoch", "last_epoch", "last_position")
    outcome = {name: old[name] for name in same} | {
        "verdict": next(verdict for verdict, holds in verdicts.items() if holds).value,
        "wait": (Wait.SCHEDULE if old["annealing"] else Wait.ASKED).value,
        "lowest_epoch": old["best_epoch"],
        "lowest_step": old["best_step"],
        "has_learnt": True,
        "failure": old["lost"],
    }
    return {
        "began_in_format_1": True,
        "rule": progress["rule"],
        "outcome": outcome,
        "rates": {"latest": [old["rate"]], "peaks": [old["peak_rate"]]},
        "kept": None if weights is None else {"weights": weights},
    }
