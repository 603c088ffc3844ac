"""Saving and replaying random state, so that a shadow gets the draws that the model got."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.walk import reachable

RandomState = list[Any]
GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class RandomStreams:
    """The global streams of torch, NumPy and Python, and the generators that some objects own.

    Args:
        owners: Objects to search for generators of their own: a model, a dataset, a function.
        devices: Accelerators whose streams to include, beside the current CUDA device.
    """

    def __init__(self, *owners: object, devices: Iterable[torch.device] = ()) -> None:
        self.generators: list[Any] = []
        accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
        if torch.cuda.is_initialized():
            accelerators.add(torch.device("cuda", torch.cuda.current_device()))
        self._accelerators = [_Accelerator(device) for device in accelerators]
        self._streams: list[_Stream] = [
            _stream_of(torch.default_generator),
            _stream_of(random),
            _GlobalNumpy(),
            *self._accelerators,
        ]
        self.include(*owners)

    def include(self, *owners: object) -> None:
        """Add the generators of more objects. States captured before leave those alone."""
        for found in reachable(*owners):
            if not issubclass(type(found), GENERATOR_TYPES):
                continue
            is_known = any(found is known for known in self.generators)
            if not (is_known or isinstance(found, random.SystemRandom)):
                self.generators.append(found)
                self._streams.append(_stream_of(found))

    def allow_for(self, recurrent: Iterable[nn.RNNBase]) -> None:
        """Make cuDNN's dropout between the layers of these modules the same in every turn.

        It has one hidden stream for each device, which cannot be saved. Setting the device's random
        state seeds it anew, so the masks are as good as a plain run's, but not the same.

        Raises:
            UnsupportedSetupError: If the run asks for deterministic algorithms.
        """
        for module in filter(_uses_cudnn_dropout, recurrent):
            if torch.are_deterministic_algorithms_enabled():
                raise UnsupportedSetupError(
                    f"cuDNN draws the dropout of {module} from a stream that cannot be rewound, so "
                    f"shadows would change this deterministic run. Stack single layers with "
                    f"nn.Dropout between them, or set torch.backends.cudnn.enabled = False."
                )
            for accelerator in self._accelerators:
                accelerator.is_always_set = True

    def begin_turn(self) -> None:
        """The model's turn begins, and must start as each shadow's will."""
        for accelerator in self._accelerators:
            if accelerator.is_always_set:
                accelerator.set(accelerator.get())

    def capture(self) -> RandomState:
        """The state of every stream."""
        return [stream.get() for stream in self._streams]

    def restore(self, state: RandomState) -> None:
        """Put every stream back to a state from `capture`."""
        for stream, saved in zip(self._streams, state, strict=False):
            stream.set(saved)

    def is_at(self, state: RandomState) -> bool:
        """Whether torch's streams, which dropout draws from, are where they were in `state`."""
        pairs = zip(self.capture(), state, strict=False)
        return all(torch.equal(now, then) for now, then in pairs if isinstance(now, torch.Tensor))

    def seed(self, seed: int) -> None:
        """Seed every stream. Use it inside `preserved`."""
        for offset, stream in enumerate(self._streams):
            stream.seed((seed + offset) % 2**32)

    @contextmanager
    def preserved(self, seed: int | None = None) -> Iterator[None]:
        """Undo whatever the body draws. With `seed`, the body always gets the same draws."""
        state = self.capture()
        try:
            if seed is not None:
                self.seed(seed)
            yield
        finally:
            self.restore(state)


def _uses_cudnn_dropout(module: nn.RNNBase) -> bool:
    has_dropout = module.dropout > 0 and module.num_layers > 1
    return has_dropout and next(module.parameters()).is_cuda and torch.backends.cudnn.enabled


class _Stream(Protocol):
    def get(self) -> Any: ...
    def set(self, state: Any) -> None: ...
    def seed(self, seed: int) -> Any: ...


def _stream_of(rng: Any) -> _Stream:
    """The stream of a generator of any kind, or of the module `random`."""
    if isinstance(rng, torch.Generator):
        return SimpleNamespace(get=rng.get_state, set=rng.set_state, seed=rng.manual_seed)
    if isinstance(rng, np.random.RandomState):
        get = partial(rng.get_state, legacy=False)
        return SimpleNamespace(get=get, set=rng.set_state, seed=rng.seed)
    if isinstance(rng, np.random.Generator):
        return _Numpy(rng)
    return SimpleNamespace(get=rng.getstate, set=rng.setstate, seed=rng.seed)


class _Numpy:
    def __init__(self, generator: np.random.Generator) -> None:
        self._bits: Any = generator.bit_generator

    def get(self) -> Any:
        return self._bits.state

    def set(self, state: Any) -> None:
        self._bits.state = state

    def seed(self, seed: int) -> None:
        self.set(type(self._bits)(seed).state)


class _Accelerator:
    def __init__(self, device: torch.device) -> None:
        self.is_always_set = False
        self._device = device
        self._backend = torch.get_device_module(device)

    def get(self) -> Any:
        return self._backend.get_rng_state(self._device)

    def set(self, state: Any) -> None:
        if self.is_always_set or not torch.equal(state, self.get()):
            self._backend.set_rng_state(state, self._device)

    def seed(self, seed: int) -> None:
        self.set(torch.Generator(self._device).manual_seed(seed).get_state())


class _GlobalNumpy:
    """NumPy takes 0.1 ms to read or write its state, so do neither while nothing draws from it."""

    _TWISTER_BYTES = 624 * 4 + 4

    def __init__(self) -> None:
        self._last: tuple[bytes | None, Any] = (None, None)

    def get(self) -> Any:
        if not self._is_current(self._last):
            self._last = (self._raw(), np.random.get_state(legacy=False))
        return self._last

    def set(self, state: Any) -> None:
        if not (state is self._last and self._is_current(state)):
            np.random.set_state(state[1])
            self._last = state

    def seed(self, seed: int) -> None:
        np.random.seed(seed)

    def _is_current(self, state: tuple[bytes | None, Any]) -> bool:
        raw, full = state
        # A spare normal deviate is used up without moving the bit generator.
        return raw is not None and not full["has_gauss"] and raw == self._raw()

    def _raw(self) -> bytes | None:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(bits) is not np.random.MT19937:
            return None
        return ctypes.string_at(bits.ctypes.state_address, self._TWISTER_BYTES)
