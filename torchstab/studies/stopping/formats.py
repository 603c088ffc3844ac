"""Stopping's stored state of earlier formats, in today's form."""

import math
from collections.abc import Mapping
from typing import Any

from torchstab import tags
from torchstab.studies.stopping.judging import ASKED_TO_GO_ON, SCHEDULE_IS_UNFINISHED


def migrated(state: Mapping[str, Any]) -> dict[str, Any]:
    """Its "progress". A run of format 1 goes on under today's rule, as with `metric="loss"`."""
    progress = state["progress"]
    if state["format_version"] == 1:
        progress = _in_format_2(progress)
    last_step = max((points[-1][0] for points in state["history"].values()), default=0)
    old, rule, lowest = progress["outcome"], progress["rule"], progress.get("lowest") or {}
    judged = old.get("judged", "held-out loss").removeprefix("smoothed ")
    score = old.get("best_score")
    if "best_value" in rule:
        score = rule["best_value"] if score is None else score
        counts = {"checks": rule["checks"], "best_check": rule["best_check"]}
        rule = counts | {"lowest_check": rule["best_check"], "lowest_score": rule["best_value"]}

    def check(name: str, **fields: Any) -> dict[str, Any] | None:
        epoch, step = old[f"{name}_epoch"], old.get(f"{name}_step", last_step)
        return None if epoch is None else {"epoch": epoch, "step": step, **fields}

    last = check(
        "last",
        position=old["last_position"],
        left_out=old.get("left_out", 0),
        scored=old.get("scored", 0),
        diverged=old["verdict"] == "diverged",
        failure=old["failure"] if old["verdict"] == "lost" else None,
    )
    losses = zip(
        (tags.HELDOUT_LOSS, tags.OPTIMIZATION_ERROR), old.get("lowest_losses") or (), strict=False
    )
    judge = {
        "rule": rule,
        "last": last,
        "kept": check(
            "best",
            score=math.nan if score is None else score,
            margin=old.get("margin") or 0.0,
            temperature=old.get("temperature", 1.0),
        ),
        "lowest": check("lowest", readings=dict(losses)),
        "stopped": check("stopped"),
        "objective": {"checks_since_change": old.get("checks_since_change")},
        "schedule": progress["rates"],
        "memorizing_checks": old.get("spent_checks", 0),
        "idle_checks": old.get("idle_checks", 0),
        **{name: old.get(name) for name in ("has_learnt", "altered_epoch", "failure", "wait")},
    }
    best = {"model": progress["kept"], "signature": progress.get("form"), **lowest}
    return {"judge": judge, "best": best, "judged": judged, "blocks": progress.get("blocks")}


def _in_format_2(progress: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 judged by the plain loss or the metric, and held only the best weights."""
    old, weights = progress["outcome"], progress["best_weights"]
    outcome = old | {
        "verdict": "diverged" if old["diverged"] else "lost" if old["lost"] else None,
        "wait": SCHEDULE_IS_UNFINISHED if old["annealing"] else ASKED_TO_GO_ON,
        "lowest_epoch": old["best_epoch"],
        "lowest_step": old["best_step"],
        "has_learnt": True,
        "failure": old["lost"],
    }
    return {
        "rule": progress["rule"],
        "outcome": outcome,
        "rates": {"latest": [old["rate"]], "peaks": [old["peak_rate"]]},
        "kept": None if weights is None else {"weights": weights},
    }
