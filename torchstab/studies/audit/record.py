"""All that an audit knows, which is all that it stores. Its size does not grow with the checks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor

from torchstab.studies.audit.labels import Evidence
from torchstab.studies.audit.snapshot import Snapshot
from torchstab.swaps import Key


@dataclass
class Record:
    """It holds no example's contents, since checkpoints get shared.

    Attributes:
        latest: The last check.
        kept: The check whose weights a stopping rule holds.
        keys: Of the rows.
        data_digest: With `folds_digest`, equal for audits that can be paired.
        started_late: Whether the shadows began from weights that had seen every example.
        failure: Why the checks ended before training did.
        stacked: Whether the folds trained as one stack to the end.
    """

    latest: Snapshot | None = None
    kept: Snapshot | None = None
    evidence: Evidence = field(default_factory=Evidence)
    keys: list[Key] = field(default_factory=list)
    data_digest: str = ""
    folds_digest: str = ""
    class_names: list[str] | None = None
    started_late: bool = False
    failure: str | None = None
    stacked: bool | None = None

    def describing(self, kept_step: int | None) -> Snapshot | None:
        """The check of the weights restored from `kept_step`, or with None of the last."""
        if kept_step is None:
            return self.latest
        return self.kept if self.kept and self.kept.step == kept_step else None

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, for a checkpoint."""
        return vars(self) | {
            "latest": self.latest and self.latest.state_dict(),
            "kept": self.kept and self.kept.state_dict(),
            "evidence": dict(vars(self.evidence)),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Record:
        """The record that gave `state`, on the CPU."""
        latest, kept, evidence = (
            apply_to_collection(state[name], Tensor, Tensor.cpu)
            for name in ("latest", "kept", "evidence")
        )
        parts: dict[str, Any] = {
            "latest": latest and Snapshot.from_state_dict(latest),
            "kept": kept and Snapshot.from_state_dict(kept),
            "evidence": Evidence(**evidence),
        }
        return cls(**{**state, **parts})
