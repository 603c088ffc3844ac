"""The weights that a run would leave if it ended now, under any trainer.

They are not always the ones that train: an optimizer may have a second iterate, and a callback an
average. Studies score and keep these, and a restore must reach all that holds them.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.copying import ScoringForker
from torchstab.isolation.equality import are_equal
from torchstab.isolation.patches import Patches
from torchstab.isolation.walk import reachable
from torchstab.isolation.weights import load_weights
from torchstab.measures.losses import Scorer
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.shadow import Shadow
from torchstab.studies.run import Scoring
from torchstab.studies.study import Study
from torchstab.swaps import LeaveOut


class FinalWeights:
    """Makes muted, throw-away copies of the user's model or a shadow's, and restores the user's."""

    def __init__(self, lockstep: Lockstep, scoring: Scoring) -> None:
        self._lockstep, self._original, self._scoring = lockstep, lockstep.original, scoring
        self._averages: list[nn.Module] | None = None

    @property
    def are_other(self) -> bool:
        """Whether the final weights may differ from the weights that train."""
        return bool(
            self._scoring.averagers(None) or _with_second_iterate(self._original.state.optimizers)
        )

    @contextmanager
    def finished(self, model: nn.Module) -> Iterator[nn.Module]:
        """`model`, to read only, with its final weights."""
        if self.are_other:
            with self._copy(model, for_loss=False) as scorer:
                yield scorer.model
        else:
            with self._original.surroundings.scratch():
                yield model

    @contextmanager
    def scorer(self, model: nn.Module, seed: int) -> Iterator[Scorer]:
        """A copy of the `finished` model in eval mode, and the way to its loss."""
        with self._copy(model, for_loss=True) as scorer:
            scorer.model.eval()
            self._original.surroundings.streams.seed(seed)
            with self._lockstep.frozen.cached(scorer.model):
                yield scorer

    def restore(self, keeper: Study) -> None:
        """Load the weights that `keeper` holds into the user's model, and into its averages."""
        for optimizer in _with_second_iterate(self._original.state.optimizers):
            optimizer.eval()  # type: ignore[attr-defined]
        keeper.restore(self._original.model)
        self.overwrite_averages()

    def overwrite_averages(self) -> None:
        """Give the model's weights to its averages, which are swapped in to validate and save."""
        for held, part in self._held_copies(self._original.model):
            if self._averages is None or held in self._averages:
                load_weights(held, part.state_dict())

    @contextmanager
    def _copy(self, model: nn.Module, for_loss: bool) -> Iterator[Scorer]:
        shadow = None if model is self._original.model else self._lockstep.shadow_of(model)
        optimizers = (self._original if shadow is None else shadow.replica).state.optimizers
        surroundings, averagers = self._original.surroundings, self._scoring.averagers(shadow)
        forker = ScoringForker(surroundings.streams.generators)
        with surroundings.scratch(like=None if shadow is None else shadow.sandbox):
            try:
                two_point = _with_second_iterate(optimizers)
                for optimizer in () if two_point or averagers else optimizers:
                    forker.substitute(optimizer.state, type(optimizer.state)())
                for optimizer in forker(two_point):
                    optimizer.eval()  # type: ignore[attr-defined]
                with self._scoring.copy(shadow, forker, for_loss) as scorer:
                    self._require_own_weights(shadow, scorer.model)
                    if shadow is None and averagers:
                        self._averages = self._sources_of(scorer.model)
                    yield scorer
            finally:
                forker.release()

    def _require_own_weights(self, shadow: Shadow | None, copy: nn.Module) -> None:
        """Raise if a hook that ends training has loaded the model's weights into a fold's copy."""
        if shadow is not None and isinstance(shadow.swap, LeaveOut):
            trained = {name: p for name, p in copy.named_parameters() if p.requires_grad}
            if cause := self._lockstep.leaks.find_trained_weights(trained):
                raise UnsupportedSetupError(cause)

    def _sources_of(self, finished: nn.Module) -> list[nn.Module]:
        """The held modules whose weights `finished` has: the averages, unlike a teacher."""
        return [
            held
            for held, part in self._held_copies(finished)
            if are_equal([*held.parameters()], [*part.parameters()])
        ]

    def _held_copies(self, model: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
        """Each module that an averager holds, with the part of `model` that is built like it."""
        parts = {_layout(part): part for part in (*model.children(), model)}
        own = set(self._original.model.modules())
        skip = (Tensor, Optimizer, Study, Lockstep, Patches, *weakref.ProxyTypes)
        return [
            (held, parts[_layout(held)])
            for held in reachable(self._scoring.averagers(None), skip=skip)
            if isinstance(held, nn.Module) and held not in own and _layout(held) in parts
        ]


def _layout(module: nn.Module) -> tuple[object, ...]:
    return type(module), *((name, p.shape) for name, p in module.named_parameters())


def _with_second_iterate(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Those that follow schedule-free's convention: `train()` to step, `eval()` to be used."""
    return [
        optimizer
        for optimizer in optimizers
        if all(callable(getattr(type(optimizer), mode, None)) for mode in ("train", "eval"))
    ]
