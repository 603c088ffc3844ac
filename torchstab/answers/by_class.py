"""A classifier's recall and precision for each class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchstab.answers.estimates import Scores
from torchstab.answers.intervals import Measurement, Widening
from torchstab.answers.predictions import Predictions, class_name
from torchstab.answers.task import Task

if TYPE_CHECKING:
    import pandas as pd


def by_class(p: Predictions, widening: Widening, names: Sequence[str] | None) -> pd.DataFrame:
    """A row for each class, or each label of a multi-label model, that occurs or is predicted.

    Its columns are how many `examples` it has, how many were `predicted`, and its `recall` and
    `precision`, each with the `_low` and `_high` of its 95% interval.
    """
    import pandas as pd  # Slow to import.

    p = p.flat()
    labels, predicted = (each.reshape(len(p.rows), -1) for each in (p.labels, p.predicted))
    if p.task is Task.MULTI_LABEL:
        pairs = enumerate(zip(labels.T, predicted.T, strict=True))
        marks = ((number, own == 1, (said == 1) & (own >= 0)) for number, (own, said) in pairs)
    else:
        own, said = labels[:, 0], predicted[:, 0].where(labels[:, 0] >= 0, -1)
        marks = ((number, own == number, said == number) for number in range(p.classes))
    rows, units = {}, p.row_units
    for number, is_member, is_said in marks:
        if is_member.any() or is_said.any():
            recall = _share(is_said[is_member], units[is_member], widening)
            precision = _share(is_member[is_said], units[is_said], widening)
            counts = int(is_member.sum()), int(is_said.sum())
            rows[class_name(number, names)] = (*counts, *recall, *precision)
    ends = [name + end for name in ("recall", "precision") for end in ("", "_low", "_high")]
    index = pd.Index(rows, name="class")
    return pd.DataFrame(list(rows.values()), index, ["examples", "predicted", *ends])


def _share(hits: Tensor, units: Tensor, widening: Widening) -> tuple[float, float, float]:
    scores = Scores(hits.double(), torch.ones(len(hits)), units)
    found = Measurement.of_share(scores).estimate(widening)
    return found.value, found.low, found.high
