"""Taking a check in a running study, alike on every process, and never at the cost of the run."""

from __future__ import annotations

import math
from statistics import fmean

from torchstab import tags
from torchstab.errors import describe, warn
from torchstab.isolation.weights import is_finite
from torchstab.measures.distances import parameter_distance
from torchstab.shadows.group import ShadowGroup
from torchstab.studies.run import Progress, Run
from torchstab.studies.stopping.form import Form
from torchstab.studies.stopping.judging import Check
from torchstab.studies.stopping.keeping import Held
from torchstab.studies.stopping.outcome import Outcome
from torchstab.studies.stopping.scoring import Scorer
from torchstab.studies.stopping.snapshot import Snapshot

SHORT_RUN_CHECKS = 8
"""A run of fewer epochs than this is also checked inside its epochs."""


def checks_per_epoch(progress: Progress) -> int:
    """How many it takes to give the planned run `SHORT_RUN_CHECKS`."""
    return math.ceil(SHORT_RUN_CHECKS / (progress.planned_epochs or SHORT_RUN_CHECKS))


class Checker:
    """Scores a group of shadows, and holds on to the checks that the rule chooses.

    Args:
        owns_group: Whether the shadows may be ended. An audit's are not.
    """

    def __init__(self, run: Run, scorer: Scorer, group: ShadowGroup, owns_group: bool) -> None:
        self._run = run
        self._scorer = scorer
        self._group = group
        self._owns_group = owns_group

    def take(self, progress: Progress, held: Held, outcome: Outcome) -> Check:
        """The first process's check, or that of one that failed."""
        failure = outcome.failure or self._group.failure
        held.predictions.pop("latest", None)
        if failure is not None or not self._group.is_readable:
            own = Check(diverged=not is_finite(self._run.model), failure=failure)
        else:
            own = self._score(progress, held, outcome.has_learnt)
        checks = self._run.original.processes.gather(own)
        check = next((each for each in checks if each.failure), checks[0])
        if check.failure is not None and failure is None:
            check.failure = self._lose(check.failure)
        return check

    def keep(self, held: Held, with_weights: bool) -> None:
        """The check just taken is the one to keep."""
        held.form = Form.of(self._run.model)
        if "latest" in held.predictions:
            held.predictions["kept"] = held.predictions["latest"]
        if with_weights:
            with self._run.finished(self._run.model) as finished:
                held.kept = Snapshot.of(finished)

    def compare_with(self, held: Held) -> None:
        """The check just taken is the one that later ones must match."""
        held.lowest = self._scorer.as_lowest(self._group.models)

    def _score(self, progress: Progress, held: Held, has_learnt: bool) -> Check:
        model, shadows = self._run.model, self._group.models
        distance = fmean(parameter_distance(model, shadow) for shadow in shadows)
        readings = {tags.STOPPING_DISTANCE: distance}
        if not math.isfinite(distance):
            if not is_finite(model):
                return Check(readings, diverged=True)
            return Check(readings, failure=f"went NaN or infinite by step {progress.step}.")
        try:
            is_altered = held.would_undo(model, shadows[0])
            lowest = None if is_altered else held.lowest
            check = self._scorer.check(shadows, progress, lowest, has_learnt)
        except Exception as error:  # A reading is not worth the user's run.
            cause = describe(error)
            return Check(failure=f"could not be scored at step {progress.step} ({cause}).")
        if self._owns_group and self._scorer.predictions is not None:
            held.predictions["latest"] = self._scorer.predictions
        check.readings |= readings
        check.is_altered = is_altered
        return check

    def _lose(self, cause: str) -> str:
        """End the shadows, since scores of fewer blocks could not be compared. Return why."""
        group = self._group
        culprit = next((each for each in group if not is_finite(each.model)), next(iter(group)))
        if self._owns_group:
            culprit.fail(cause)
            group.end()
        else:
            warn(f"Early stopping ends here: {culprit} {cause}")
        return f"{culprit} {cause}"
