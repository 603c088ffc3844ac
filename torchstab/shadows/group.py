"""The shadows of one study, and the state that they store together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from torchstab.shadows.checksum import Checksum
from torchstab.shadows.original import Original, State
from torchstab.shadows.shadow import Shadow
from torchstab.swaps import DataChange

STORED = ("swaps", "shadows", "checksum")
"""The keys of a group's `state_dict`."""


class ShadowGroup:
    """Iterating gives every shadow. `swaps`, `models` and `hits` leave out the chaos floor's."""

    def __init__(self, shadows: Iterable[Shadow] = ()) -> None:
        self._shadows = list(shadows)
        self._original: Original | None = None
        self._final_checksum: Checksum | None = None
        self._has_begun = False

    def __iter__(self) -> Iterator[Shadow]:
        return iter(self._shadows)

    def __len__(self) -> int:
        return len(self._shadows)

    @property
    def swaps(self) -> list[DataChange]:
        """The swaps."""
        return [shadow.swap for shadow in self if shadow.swap is not None]

    @property
    def models(self) -> list[nn.Module]:
        """The shadows' models, in the order of the swaps."""
        return [shadow.model for shadow in self if shadow.swap is not None]

    @property
    def hits(self) -> list[int]:
        """How many times training has met each swap."""
        return [shadow.hits for shadow in self if shadow.swap is not None]

    @property
    def is_readable(self) -> bool:
        """Whether every shadow trains, and has met its swap."""
        return all(shadow.is_readable for shadow in self)

    @property
    def failure(self) -> str | None:
        """Why the first shadow that failed did so."""
        return next((shadow.failure for shadow in self if shadow.failure), None)

    @property
    def notes(self) -> list[str]:
        """Sentences on the shadows that have no readings, and on how folds were trained."""
        if not self._has_begun:  # As when a run is resumed with no step left.
            return []
        notes = []
        for shadow in self:
            if shadow.failure is not None:
                notes.append(shadow.failure)
            elif shadow.swap is not None and not shadow.hits:
                notes.append(f"Training never met {shadow.swap}, so it has no readings.")
        if any(shadow.has_shared_frozen for shadow in self):
            notes.append(
                "The model's frozen part was seen to treat each example alone, so it was computed "
                "once and shared. stack=False turns that off."
            )
        if len(folds := [shadow for shadow in self if shadow.may_stack]) > 1:
            notes.append(f"The {len(folds)} folds trained {_way_of_training(folds)}.")
        return notes

    @property
    def observations(self) -> list[str]:
        """A sentence on why the shadows' batches keep the size of the model's, if they do."""
        return [
            f"Batches must keep their size, because {cause}. A shadow fills the places of the rows "
            f"that it leaves out by repeating its other rows."
            for cause in {shadow.filling for shadow in self} - {None}
        ]

    def follow(self, original: Original, saved: Mapping[str, Any]) -> str | None:
        """Start beside `original`, from the `saved` shadows. Return why not, if they don't fit."""
        self._original, self._final_checksum, self._has_begun = original, None, True
        for shadow in self:
            shadow.follow(original)
        obstacle = self._obstacle(saved, original)
        if obstacle is None:
            for shadow, state in zip(self, saved["shadows"], strict=True):
                shadow.load_state_dict(state)
        return obstacle

    def note_last_step(self) -> None:
        """Remember the weights that the shadows are in step with, before any are restored."""
        assert self._original is not None
        self._final_checksum = Checksum.of(self._original.model)

    def state_dict(self, in_step: bool = True) -> State:
        """The shadows' state. Unless they are `in_step` with the model, it will not resume."""
        assert self._original is not None
        checksum = self._final_checksum or Checksum.of(self._original.model)
        shadows = [shadow.state_dict() for shadow in self]
        return {
            "swaps": self._swap_records(),
            "shadows": shadows,
            "checksum": tuple(checksum) if in_step else None,
        }

    def close(self, in_step: bool) -> State:
        """End the shadows, and return their last state, off the device."""
        state: State = apply_to_collection(self.state_dict(in_step), Tensor, Tensor.cpu)
        self.end()
        self._original = None
        return state

    def end(self) -> None:
        """Let every shadow rest."""
        for shadow in self:
            shadow.end()

    def _swap_records(self) -> list[list[object] | None]:
        return [
            None
            if (swap := shadow.swap) is None
            else [list(swap.indices), list(swap.replacements), swap.source is not None]
            for shadow in self
        ]

    def _obstacle(self, saved: Mapping[str, Any], original: Original) -> str | None:
        if not saved:
            is_resumed = original.is_resumed
            return "the checkpoint holds no shadows" if is_resumed else "an earlier fit came first"
        if saved["swaps"] != self._swap_records():
            return "the saved shadows were trained with other swaps"
        if saved["checksum"] is None:
            return "the shadows were out of step with the model when they were saved"
        if not Checksum(*saved["checksum"]).fits(original.model):
            return "the model's weights were changed or restored since its shadows last trained"
        return None


def _way_of_training(folds: list[Shadow]) -> str:
    obstacle = next(filter(None, (fold.stack_obstacle for fold in folds)), None)
    if not any(fold.has_stacked for fold in folds):
        return f"one by one, because {obstacle}" if obstacle else "one by one"
    return (
        f"partly as one stack, and partly one by one, because {obstacle}"
        if obstacle
        else "as one stack"
    )
