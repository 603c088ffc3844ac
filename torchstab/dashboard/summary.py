"""The findings in plain words."""

import math
from collections.abc import Iterator

from torchstab.dashboard.report import Report
from torchstab.measures.distances import late_growth

CLEAR_OF_FLOOR = 3.0
"""A distance must be this many times a floor to count as more than noise."""


def summary_text(report: Report) -> str:
    """The findings in plain words."""
    return "\n".join(sentences(report))


def as_dict(report: Report) -> dict[str, object]:
    """The findings as plain JSON values."""
    return {"summary": summary_text(report)}


def sentences(report: Report) -> list[str]:
    """One short paragraph for each finding."""
    reason = report.reason if report.stop is None else report.stop.reason
    found = [*([reason] if reason else []), *_findings(report), *report.notes]
    return found or ["There are no readings yet."]


def _findings(report: Report) -> Iterator[str]:
    heldout = dict(report.history.get("early_stopping/heldout_loss", []))
    if report.best_step in heldout:
        error = dict(report.history["early_stopping/heldout_loss_stderr"])[report.best_step]
        yield (
            f"The held-out loss there was {heldout[report.best_step]:.3g} (standard error "
            f"{error:.2g}). It chose the stop, so it is no test loss."
        )
    distance = report.last("stability/parameter_distance")
    if distance is None:
        return
    slope = late_growth(report.history["stability/parameter_distance"])
    growth = f" It grows like step^{slope:.2f}." if math.isfinite(slope) else ""
    yield (
        f"The swap moved the parameters by {distance:.3g}, which is "
        f"{report.last('stability/normalized_distance'):.2%} of their norm.{growth}"
    )
    yield _against_floors(report, distance)
    if (change := report.last("stability/max_loss_change")) is not None:
        yield f"No probe example's loss changed by more than {change:.3g}."
    layers = sorted(((points[-1][1], name) for name, points in report.layers.items()), reverse=True)
    if len(layers) > 1 and layers[0][0] > 0:
        moving = ", ".join(f"{name} ({share:.2%})" for share, name in layers[:3] if share > 0)
        yield f"The layers that moved most: {moving}."


def _against_floors(report: Report, distance: float) -> str:
    floor = report.last("stability/chaos_floor")
    if floor is None:
        noise = report.last("stability/noise_floor")
        kernels = "" if noise is None else f"Kernel noise alone moved them by {noise:.3g}. "
        return f"{kernels}To learn whether that is more than noise, pass chaos_floor=True."
    if distance > CLEAR_OF_FLOOR * floor:
        return f"That is above the chaos floor ({floor:.3g}): the example itself made the change."
    return (
        f"That may be only noise: a rounding error at the start moved them by {floor:.3g} (the "
        f"chaos floor), so the distance says little about the example."
    )
