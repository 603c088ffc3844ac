"""Whether a shadow has learnt anything yet. Until it has, there is nothing to stop for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from torchstab.measures import classes
from torchstab.measures.estimates import Scores
from torchstab.measures.table import LossTable, Task

LEAST_EXAMPLES = 20
"""A smaller block cannot tell a plateau from slow learning, and is given the benefit of doubt."""
CLEAR_ERRORS = 1.5
CLEAR_SHARE = 0.1
"""A gain is clear if it is that many standard errors, or this share of the loss."""


def has_learnt(table: LossTable, untrained: Callable[[], LossTable]) -> bool:
    """Whether `table` is clearly better than a model that knows nothing of the inputs.

    Where each example has its outputs, that is the same model with their average for every
    example: matching the classes' shares or the targets' mean is not learning. Elsewhere it is
    what `untrained` scores.
    """
    if int((~table.left_out).sum()) < LEAST_EXAMPLES:
        return True
    if table.outputs is None or table.task in (Task.TOKENS, Task.OTHER):
        own, baseline = table.scores(), untrained().scores()
    else:
        average = table.outputs[~table.left_out].float().nanmean(0).expand_as(table.outputs)
        own, baseline = _fit(table), _fit(replace(table, outputs=average))
    gain = baseline.minus(own)
    # A NaN says that the baseline is of no use, and must not hold the stop back.
    return not (
        gain.value <= CLEAR_ERRORS * gain.error and gain.value <= CLEAR_SHARE * abs(baseline.mean)
    )


def untrain(model: nn.Module) -> None:
    """Initialise the trainable weights of a throw-away copy again, or else zero them."""
    for module in model.modules():
        own = [p for p in module.parameters(recurse=False) if p.requires_grad]
        if own and callable(reset := getattr(module, "reset_parameters", None)):
            reset()
        else:
            for parameter in own:
                parameter.data = torch.zeros_like(parameter)


def _fit(table: LossTable) -> Scores:
    if table.task.is_classifier:
        return classes.tempered(table, classes.best_temperature(table))
    assert table.outputs is not None
    assert table.targets is not None
    errors = (table.outputs - table.targets).double().square().reshape(len(table), -1).nanmean(1)
    return Scores(errors, table.weights * errors.isfinite(), table.units)
