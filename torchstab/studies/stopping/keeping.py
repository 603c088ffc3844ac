"""What is held from earlier checks: the model to restore, and the shadows to compare with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from torch import nn

from torchstab.studies.stopping.calibrating import BlockPredictions
from torchstab.studies.stopping.form import Form
from torchstab.studies.stopping.scoring import Lowest
from torchstab.studies.stopping.snapshot import Snapshot


@dataclass
class Held:
    """Each is None until there is one.

    Attributes:
        kept: The model of the kept check, as a run that ended there would have left it.
        form: Its form.
        lowest: The check with the lowest score.
        predictions: What its own blocks predicted at the "latest" check, and at the "kept" one.
    """

    kept: Snapshot | None = None
    form: Form | None = None
    lowest: Lowest | None = None
    predictions: dict[str, BlockPredictions] = field(default_factory=dict)

    def would_undo(self, model: nn.Module, shadow: nn.Module | None = None) -> bool:
        """Whether `model` has been changed on purpose since the kept check."""
        return self.form is not None and Form.of(model).departs_from(self.form, shadow)

    def snapshots(self) -> Iterator[Snapshot]:
        """Every snapshot that is held."""
        yield from filter(None, [self.kept, *(self.lowest.shadows if self.lowest else ())])

    def state_dict(self, model: nn.Module | None) -> dict[str, Any]:
        """Plain values and tensors. `model` is the user's, while it trains."""
        return {
            "kept": self.kept and self.kept.state_dict(model),
            "form": self.form and asdict(self.form),
            "lowest": self.lowest and self.lowest.state_dict(model),
            "predictions": {name: each.state_dict() for name, each in self.predictions.items()},
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """What gave `state`, less what its snapshots take from the model when training starts."""
        kept, form, lowest = (state.get(name) for name in ("kept", "form", "lowest"))
        return cls(
            Snapshot.from_state_dict(kept) if kept else None,
            Form(**form) if form else None,
            Lowest.from_state_dict(lowest) if lowest else None,
            {
                k: BlockPredictions.from_state_dict(v)
                for k, v in state.get("predictions", {}).items()
            },
        )
