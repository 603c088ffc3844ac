"""Saying so when weights of unknown origin already fit the examples before the first step."""

from __future__ import annotations

from torchstab.answers.skill import Skill
from torchstab.data.samples import Sample
from torchstab.measures.metrics import predictions_in
from torchstab.measures.table import Detail
from torchstab.studies.run import Run

_EXAMPLES = 256
_LEAST_SKILL = 0.2
# A new head can point the right way by chance, but its logits then hardly vary.
_LEAST_SPREAD = 0.5


def head_start(run: Run) -> list[str]:
    """A caveat if the untrained run already fits its examples. It may be mere pretraining."""
    sample = Sample(run.data, run.data.scored, run.data.spread(_EXAMPLES))
    (table,) = run.meter.tables(run.model, sample, detail=Detail.CLASSES)
    found = predictions_in(table)
    if found is None or len(sample) < 2 or not found.outputs.isfinite().all():
        return []
    if found.task.is_classifier and found.outputs.std(0).mean() < _LEAST_SPREAD:
        return []
    if not (skill := Skill.of(found)).heldout.low > _LEAST_SKILL:
        return []
    return [
        f"Before its first step, the model already had {skill.heldout.value:.0%} less "
        f"{skill.measure} on these examples than a constant guess. If its weights were trained on "
        f"any of them, the estimates are too good."
    ]
