"""Bringing results to the callback that the user holds, when a copy of it did the training.

`ddp_spawn` pickles the callbacks into other processes, and some libraries deep-copy them.
"""

from __future__ import annotations

import copy
import os
import tempfile
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from lightning.pytorch import Trainer

from torchstab.callbacks.lightning.internals import spawns_afresh
from torchstab.shadows.group import ShadowGroup
from torchstab.shadows.original import State
from torchstab.studies.study import Study

_lineages: weakref.WeakValueDictionary[str, Lineage] = weakref.WeakValueDictionary()
_Results = tuple[tuple[str, ...], State, ShadowGroup]


@dataclass(eq=False)
class Lineage:
    """Where a callback's study can be found in this process, and those that it is a copy of."""

    study: Study
    ancestors: tuple[str, ...] = ()
    """The nearest first."""
    has_own_results: bool = False
    address: str = field(init=False, default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        _lineages[self.address] = self

    def __reduce__(self) -> tuple[object, ...]:
        return Lineage, (self.study, (self.address, *self.ancestors))


def share_results(trainer: Trainer, lineages: Sequence[Lineage]) -> None:
    """A fit is over. Pass its results on to the callbacks that these were copied from."""
    for lineage in lineages:
        lineage.has_own_results = True
    launcher = trainer.strategy.launcher
    if launcher is None or not hasattr(launcher, "get_extra_results"):
        copies = [one for one in lineages if one.ancestors]
        _deliver([(one.ancestors, one.study.state_dict(), one.study.group) for one in copies])
        return
    collect: Callable[[Trainer], dict[str, object]] = launcher.get_extra_results
    parcel = _Parcel(lineages, spawns_afresh(launcher))
    launcher.get_extra_results = lambda trainer: collect(trainer) | {"torchstab": parcel}


class _Parcel:
    """Unpickling this delivers it. No hook runs in the parent, so nothing else could."""

    def __init__(self, lineages: Sequence[Lineage], is_spawned: bool) -> None:
        self.lineages, self.is_spawned = lineages, is_spawned

    def __reduce__(self) -> tuple[object, ...]:
        results: list[_Results] = []
        for lineage in self.lineages:
            addresses, group = lineage.ancestors, lineage.study.group
            if not self.is_spawned:  # A forked child can hold models that cannot be pickled.
                addresses = (lineage.address, *addresses)
                group = ShadowGroup(shadow.without_model() for shadow in group)
            results.append((addresses, lineage.study.state_dict(), group))
        # The launcher's pipe is read only after this process ends, so it must carry little.
        with tempfile.NamedTemporaryFile(suffix=".pt", delete=False) as file:
            torch.save(results, file)
        return _receive, (file.name,)


def _receive(path: str) -> None:
    results: list[_Results] = torch.load(path, map_location="cpu", weights_only=False)
    os.remove(path)
    # A callback that `configure_callbacks` built in the child has no address in this process.
    nearest = [address for addresses, *_ in results for address in addresses[:1]]
    senders = [_lineages[address] for address in nearest if address in _lineages]
    for lineage in senders:
        lineage.has_own_results = False
    _deliver(results)
    for lineage in senders:
        lineage.has_own_results = True


def _deliver(results: Sequence[_Results]) -> None:
    companions: list[Study] = []
    for addresses, state, group in results:
        found = filter(None, map(_lineages.get, addresses))
        # One that has been fitted itself keeps its results: its copy is another run.
        studies = [lineage.study for lineage in found if state and not lineage.has_own_results]
        for study in studies:
            study.load_state_dict(state)
            study.group, study.companions = copy.copy(group), companions
        companions += studies[:1]
