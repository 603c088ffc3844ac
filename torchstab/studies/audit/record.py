"""All that an audit knows and stores, and the table of examples that is made from it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchstab.answers.predictions import Predictions
from torchstab.answers.task import Task
from torchstab.data.splitter import Split
from torchstab.studies.audit.flags import Evidence, Flags
from torchstab.studies.audit.snapshot import Snapshot
from torchstab.studies.storing import from_state, to_state
from torchstab.swaps import Key

if TYPE_CHECKING:
    import pandas as pd

_UNKNOWN = {"f": math.nan, "i": -1, "b": False, "O": ()}
"""What an example that no fold scores has in a column of each kind."""


@dataclass
class Record:
    """All that an audit has found, which is what it stores.

    It does not grow with the checks, and holds no example's contents: checkpoints get shared.

    Attributes:
        latest: The last check.
        kept: The check whose weights a stopping rule holds.
        keys: Of all the training examples, in the dataset's order.
        fold_of: For each of them, the fold that scores it, or -1.
        related: For each, a number that it shares with those that it was kept together with.
        conflicts: Each set of copies whose labels disagree.
        observations: Sentences on what was seen as the folds were drawn.
        caveats: Sentences that must stand beside the estimates.
        started_late: Whether the shadows began from weights that had seen every example.
        failure: Why the checks ended before training did.
        stacked: Whether the folds trained as one stack to the end.
    """

    latest: Snapshot | None = None
    kept: Snapshot | None = None
    evidence: Evidence = field(default_factory=Evidence)
    keys: list[Key] = field(default_factory=list)
    fold_of: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    related: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    conflicts: list[list[Key]] = field(default_factory=list)
    observations: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    class_names: list[str] | None = None
    started_late: bool = False
    failure: str | None = None
    stacked: bool | None = None

    def note_split(self, split: Split) -> Tensor:
        """Take the folds that were drawn. Return what sorts their examples, listed fold by fold."""
        place_of = {key: place for place, key in enumerate(split.keys)}
        places = torch.tensor([place_of[key] for block in split.blocks for key in block.scored])
        sizes = torch.tensor([len(block.scored) for block in split.blocks])
        self.fold_of = torch.full((len(split.keys),), -1)
        self.fold_of[places] = torch.repeat_interleave(sizes)
        self.keys, self.related = split.keys, torch.tensor(split.related)
        self.conflicts, self.observations = split.conflicts, split.observations
        self.caveats = split.caveats
        return places.argsort()

    def add_caveats(self, sentences: Sequence[str]) -> None:
        """Have `sentences` stand beside the estimates, each once."""
        self.caveats = list(dict.fromkeys([*self.caveats, *sentences]))

    def describing(self, kept_step: int | None) -> Snapshot | None:
        """The check of the weights restored from `kept_step`, or with None of the last."""
        if self.started_late:
            return None
        if kept_step is None:
            return self.latest
        return self.kept if self.kept and self.kept.step == kept_step else None

    def tabulate(self, snapshot: Snapshot, flags: Flags) -> pd.DataFrame:
        """A row for each example, with what the snapshot and its flags say of it."""
        import pandas as pd  # Slow to import.

        heldout, trained = snapshot.heldout, snapshot.trained
        known = 1.0 if snapshot.has_own_losses else math.nan
        columns: dict[str, Any] = {
            "fold": snapshot.fold_of,
            "train_loss": known * trained.values,
            "heldout_loss": known * heldout.values,
            "memorization": known * (heldout.values - trained.values),
        }
        if len(heldout.weights[heldout.weights > 0].unique()) > 1:
            columns["weight"] = heldout.weights
        columns["label_score"] = flags.scores
        if flags.is_wrong is not None:
            columns["is_label_issue"] = flags.is_wrong
        if snapshot.predictions is not None:
            columns |= _labels_and_predictions(snapshot.predictions, flags.worst)
        scored, everything = (self.fold_of >= 0).nonzero()[:, 0].numpy(), range(len(self.keys))
        table = pd.DataFrame(index=everything)
        for name, values in columns.items():
            column = pd.Series(values.numpy() if isinstance(values, Tensor) else values, scored)
            table[name] = column.reindex(everything, fill_value=_UNKNOWN[column.dtype.kind])  # type: ignore[arg-type]
        table["related"] = self.related.numpy()
        return table.set_axis(pd.Index(self.keys, name="example")).copy()

    def for_all_examples(self, values: Tensor) -> NDArray[np.floating]:
        """A copy of `values`, with a row of NaN for each example that no fold scores."""
        found = values.new_full((len(self.keys), *values.shape[1:]), math.nan)
        found[self.fold_of >= 0] = values
        return found.numpy()

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, for a checkpoint."""
        return to_state(self, evidence=asdict(self.evidence))  # Checks add to that in place.

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Record:
        """The record that gave `state`, on the CPU."""
        record = from_state(cls, state)
        return replace(record, evidence=deepcopy(record.evidence))


def _labels_and_predictions(p: Predictions, worst: Tensor | None) -> dict[str, Any]:
    if p.task is Task.REGRESSION:
        return _of_values(p) if len(p.rows) == len(p.units) else {}
    if p.task is Task.MULTI_LABEL:
        columns = {"label": _present(p.labels > 0), "predicted": _present(p.predicted > 0)}
        if worst is None:
            return columns
        return columns | {"worst_part": (worst % p.outputs[0].numel()).where(worst >= 0, -1)}
    if p.task is not Task.TOKENS:
        return {"label": p.labels.flatten(), "predicted": p.predicted.flatten()}
    p = p.flat()
    if worst is None or p.places is None:
        return {}
    of_parts = {"label": p.labels, "predicted": p.predicted, "worst_part": p.places}
    return {name: values[worst].where(worst >= 0, -1) for name, values in of_parts.items()}


def _of_values(p: Predictions) -> dict[str, Any]:
    targets = p.targets.double().where(p.counted, math.nan).reshape(len(p.rows), -1)
    outputs = p.outputs.double().reshape(targets.shape)
    if targets.shape[1] == 1:
        return {"label": targets[:, 0], "predicted": outputs[:, 0]}
    errors = (outputs - targets).abs()
    worst = (errors / errors.nanmedian(0).values).nan_to_num(-1).max(1)
    return {
        "label": list(map(tuple, targets.tolist())),
        "predicted": list(map(tuple, outputs.tolist())),
        "worst_part": torch.where(worst.values >= 0, worst.indices, -1),
    }


def _present(marks: Tensor) -> list[tuple[int, ...]]:
    return [tuple(row.nonzero()[0].tolist()) for row in marks.flatten(1).numpy()]
