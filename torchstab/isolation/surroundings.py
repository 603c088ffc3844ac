"""All that training can touch outside the copied objects, and each shadow's own share of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from torchstab.isolation.muting import LoaderChoice, muted
from torchstab.isolation.randomness import RandomState, RandomStreams
from torchstab.isolation.walk import reachable


@dataclass(frozen=True)
class Mark:
    """The surroundings at one point of the model's run."""

    random: RandomState
    attributes: list[dict[str, Any]]


class Surroundings:
    """Random streams, globals, data sets, files and trackers.

    Args:
        owners: What shadows will copy or call: modules, optimizers, callbacks, functions.
        devices: The devices that they train on.
    """

    def __init__(self, *owners: object, devices: Iterable[torch.device] = ()) -> None:
        self.streams = RandomStreams(*owners, devices=devices)
        self._dictionaries: list[dict[str, Any]] = []

    def include(self, *owners: object) -> None:
        """Add more code that shadows will run. Call it before `mark`."""
        self.streams.include(*owners)

    def include_data(self, *owners: object) -> None:
        """Add the training data set, its sampler and its generator. Call it before `mark`."""
        self.streams.include(*owners)
        self._dictionaries += [
            vars(found)
            for found in reachable(*owners, skip=(nn.Module,))
            if (isinstance(found, Dataset) or callable(found) or found is owners[0])
            and not isinstance(found, FunctionType | MethodType)
            and type(getattr(found, "__dict__", None)) is dict
        ]

    def mark(self) -> Mark:
        """The state just before the model's turn, from which each shadow's turn will start."""
        return Mark(self.streams.capture(), [dict(found) for found in self._dictionaries])

    @contextmanager
    def aside(self) -> Iterator[Mark]:
        """Yield the state that the model's turn left, and put it back after the shadows' turns."""
        left = self.mark()
        try:
            yield left
        finally:
            self._restore(left)

    def sandbox(self) -> Sandbox:
        """The surroundings of a new shadow. Make it between turns."""
        return Sandbox(self)

    @contextmanager
    def scratch(self, seed: int | None = None, like: Sandbox | None = None) -> Iterator[None]:
        """Run a throw-away copy, muted, and undo all that it does.

        Args:
            seed: With it, the body always gets the same draws.
            like: The shadow whose surroundings the body sees. By default, the model's.
        """
        with self.aside(), muted():
            if seed is not None:
                self.streams.seed(seed)
            yield

    def close(self) -> None:
        """End every sandbox."""

    def _restore(self, mark: Mark) -> None:
        self.streams.restore(mark.random)
        for attributes, before in zip(self._dictionaries, mark.attributes, strict=True):
            attributes.update(before)
            for name in attributes.keys() - before.keys():
                del attributes[name]


class Sandbox:
    """One shadow's own surroundings."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings

    @contextmanager
    def turn(self, start: Mark, choose_loader: LoaderChoice | None = None) -> Iterator[None]:
        """Run the shadow's code from `start`, muted. Use it inside `Surroundings.aside`.

        Args:
            start: What `mark` gave before the model did the same work.
            choose_loader: Gives the loader to iterate in the place of one that the code asks for.

        Raises:
            UnsupportedSetupError: If the code tries what cannot be made harmless.
        """
        self._surroundings._restore(start)
        with muted(choose_loader):
            yield

    @property
    def has_own_state(self) -> bool:
        """Whether the shadow has changed outside state, or sees other values than the model."""
        return False

    def state_dict(self) -> dict[str, object]:
        """The shadow's own outside state, as far as it is plain values and tensors."""
        return {}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Go on from a `state_dict`."""

    def close(self) -> None:
        """Drop the shadow's own state and files."""
