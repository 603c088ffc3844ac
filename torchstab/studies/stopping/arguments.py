"""Checks of `Stopping`'s arguments."""

from collections.abc import Mapping
from typing import Any

from torchstab.data.samples import Sample
from torchstab.errors import Problems, describe
from torchstab.measures.metrics import Score, metric_scores
from torchstab.measures.table import Detail
from torchstab.studies.probes import require_losses
from torchstab.studies.run import Run

_TRIAL_EXAMPLES = 256


def require_rule(
    rule: str, loss_floor: float | None, probe: Any, of_blocks: Mapping[str, object]
) -> None:
    """Raise unless `rule` has what it needs, and would ignore nothing that was given."""
    if rule not in ("minimum", "crossing"):
        raise ValueError(f'Unknown rule {rule!r}. Use rule="minimum" or rule="crossing".')
    if rule == "minimum" and probe is not None:
        raise ValueError(
            'rule="minimum" scores its block and would ignore probe=. Leave it out, or use '
            'rule="crossing".'
        )
    if rule == "crossing" and loss_floor is None:
        raise ValueError(
            'rule="crossing" needs loss_floor=, the lowest training loss that can be reached. '
            "Pass 0 for a network that can fit its data, or the loss of a converged run; or use "
            'rule="minimum", which needs none.'
        )
    given = [name for name, value in of_blocks.items() if value is not None]
    if rule == "crossing" and given:
        raise ValueError(
            f'rule="crossing" swaps one example and would ignore {given[0]}=. Leave it out, or '
            f'use rule="minimum".'
        )


def require_scorable(name: str, run: Run, dataset: Any, metric: Score | None) -> None:
    """Raise unless the training examples in `dataset` give a loss, or the metric, to judge by."""
    sample = Sample(run.data, dataset, run.data.spread(_TRIAL_EXAMPLES))
    with Problems() as problems:
        if run.meter.problem is not None and metric is None:
            why = run.meter.explain(run.loss_advice)
            problems.refuse(f"{name} needs a loss, and cannot take it: {why}")
        with problems.collected():
            if dataset is not run.data.examples:
                require_losses("eval_dataset", sample, run)
            if metric is not None:
                _try_metric(run, sample, metric)


def _try_metric(run: Run, sample: Sample, metric: Score) -> None:
    try:
        metric_scores(run.meter.tables(run.model, sample, detail=Detail.OUTPUTS)[0], metric)
    except Exception as error:
        raise ValueError(
            f"metric= cannot be computed ({describe(error)}). It must give one number from "
            f"predictions and targets: those of the step's one torch loss function, or else "
            f"model(inputs) and targets of an (inputs, targets) batch."
        ) from error
