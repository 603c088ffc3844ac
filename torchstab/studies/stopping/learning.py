"""Whether a shadow has learnt anything yet. Until it has, there is nothing to stop for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchstab.answers.estimates import Scores
from torchstab.data.samples import Sample
from torchstab.isolation.randomness import RandomStreams
from torchstab.measures import classes
from torchstab.measures.table import Detail, LossTable, Task
from torchstab.studies.heldout import HeldOut

LEAST_EXAMPLES = 20
"""A smaller block cannot tell a plateau from slow learning, and is given the benefit of doubt."""
MISMATCHED_EXAMPLES = 512
CLEAR_ERRORS = 1.5
CLEAR_SHARE = 0.04
"""A gain is clear if it is that many standard errors, or this share of the loss."""
DOUBTFUL_SHARE = 0.3
"""A smaller gain over a random start may only mean that the outputs have become constant."""


def has_learnt(table: LossTable, heldout: HeldOut, shadows: Sequence[nn.Module]) -> bool:
    """Whether the shadows, which gave `table`, clearly beat a model that knows nothing.

    Matching the classes' shares or the targets' mean is not learning. So where each example has its
    outputs, they must beat their own average. Elsewhere they must beat a copy that is initialised
    again, and if not by much, also do worse when inputs are given other examples' targets.
    """
    if int((~table.left_out).sum()) < LEAST_EXAMPLES:
        return True
    if table.task is Task.REGRESSION and table.outputs is None:
        table = heldout.score(shadows, detail=Detail.OUTPUTS)
    if table.outputs is not None and table.task not in (Task.TOKENS, Task.OTHER):
        average = table.outputs[~table.left_out].float().nanmean(0).expand_as(table.outputs)
        return _is_clear(_fit(table), _fit(replace(table, outputs=average)))
    untrained = heldout.score(shadows, lambda _, model: _untrain(model), Detail.NONE)
    baseline = untrained.scores()
    if not _is_clear(table.scores(), baseline):
        return False
    is_beyond_doubt = not baseline.mean - table.mean < DOUBTFUL_SHARE * abs(baseline.mean)
    return is_beyond_doubt or _needs_its_inputs(heldout, shadows[0])


class _Mismatched(Sample):
    """In a batch of `(inputs, targets, ...)`, gives each input its neighbour's target."""

    def batch(self, places: Sequence[int], unmixing: Any = None) -> Any:
        batch = super().batch(places, unmixing)
        if type(batch) in (list, tuple) and len(batch) > 1 and isinstance(batch[1], Tensor):
            return type(batch)([batch[0], batch[1].roll(1, 0), *batch[2:]])
        return batch


def _needs_its_inputs(heldout: HeldOut, shadow: nn.Module) -> bool:
    data, keys = heldout.data, heldout.blocks[0].scored
    # Neighbours in a dataset often share their target.
    places = np.random.default_rng(0).permutation(len(keys))[:MISMATCHED_EXAMPLES]
    arguments = data, data.scored, [keys[place] for place in places]
    try:
        own, mismatched = heldout.meter.tables(shadow, Sample(*arguments), _Mismatched(*arguments))
    except Exception:  # Inputs and targets have sizes that must agree.
        return True
    has_no_target = math.isclose(own.mean, mismatched.mean, rel_tol=1e-5)
    return has_no_target or _is_clear(own.scores(), mismatched.scores())


def _is_clear(own: Scores, baseline: Scores) -> bool:
    gain = baseline.minus(own)
    # A NaN says that the baseline is of no use, and must not hold the stop back.
    return not (
        gain.value <= CLEAR_ERRORS * gain.error and gain.value <= CLEAR_SHARE * abs(baseline.mean)
    )


def _untrain(model: nn.Module) -> None:
    """Initialise the trainable weights of a throw-away copy again, or else zero them."""
    with RandomStreams().preserved():  # It must be scored with the draws that the shadow had.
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
