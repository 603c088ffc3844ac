"""All that an audit knows, which is all that it stores. Its size does not grow with the checks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from torchstab.data.splitter import Split
from torchstab.studies.audit.evidence import Evidence
from torchstab.studies.audit.snapshot import Snapshot
from torchstab.swaps import Key


@dataclass
class Record:
    """It holds no example's contents, since checkpoints get shared.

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

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, for a checkpoint."""
        return vars(self) | {
            "latest": self.latest and self.latest.state_dict(),
            "kept": self.kept and self.kept.state_dict(),
            "evidence": asdict(self.evidence),  # A copy, since checks add to it in place.
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Record:
        """The record that gave `state`, on the CPU."""
        state = apply_to_collection(state, Tensor, Tensor.cpu)
        parts: dict[str, Any] = {
            "latest": state["latest"] and Snapshot.from_state_dict(state["latest"]),
            "kept": state["kept"] and Snapshot.from_state_dict(state["kept"]),
            "evidence": Evidence(**deepcopy(state["evidence"])),
        }
        return cls(**{**state, **parts})
