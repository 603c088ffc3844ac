"""The frozen part's outputs on the scored batches, kept from one check to the next."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchstab.isolation.randomness import RandomStreams
from torchstab.isolation.sharing import is_shared_weight
from torchstab.isolation.torch_internals import (
    as_plain_tensors,
    call_directly,
    storage_identity,
    without_modes,
)
from torchstab.isolation.weights import stored_values
from torchstab.shadows.frozen.calls import (
    Arguments,
    Result,
    TensorLayout,
    autocast_state,
    is_trained,
    recomputation,
)
from torchstab.shadows.frozen.independence import RowTrial, are_close
from torchstab.shadows.frozen.lazy import LazyTensor
from torchstab.shadows.frozen.module_state import ModuleState
from torchstab.shadows.frozen.rows import row_digests

MEMORY_LIMIT = 2**30
"""Bytes of outputs, in the host's memory. The batches that come after are computed each time."""


class _Function(NamedTuple):
    """What a module computed when its outputs were kept."""

    state: object
    row: Arguments
    row_output: list[Any]


class OutputCache:
    """Holds the outputs that the rest of the model reads, under a hash of the whole batch.

    Before it serves a copy of the model, it compares that copy's frozen weights and settings with
    those that made the outputs, and computes one row anew. Any difference empties it.

    Args:
        streams: The run's random streams.
    """

    def __init__(self, streams: RandomStreams) -> None:
        self._streams = streams
        self._results: dict[Hashable, Result] = {}
        self._functions: dict[str, _Function] = {}
        self._bytes = 0

    def clear(self) -> None:
        """Forget everything."""
        self._results, self._functions, self._bytes = {}, {}, 0

    def handler(self, paths: Collection[str]) -> Callable[..., Any]:
        """A handler of one copy's module calls, which serves the frozen modules at `paths`."""
        if not self._functions.keys() <= set(paths):
            self.clear()
        states: dict[str, ModuleState | None] = {}

        def handle(path: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
            if path in paths:
                with without_modes():  # Scoring watches each operation, which is slow.
                    arguments = Arguments.of(args, kwargs)
                    if arguments is not None and path not in states and arguments.row_count:
                        states[path] = self._verified_state(path, module, arguments)
                if arguments is not None and (state := states.get(path)) is not None:
                    return self._answer(path, module, state, arguments)
            return call_directly(module)(*args, **kwargs)

        return handle

    def _verified_state(
        self, path: str, module: nn.Module, arguments: Arguments
    ) -> ModuleState | None:
        state = None if is_trained(module) else ModuleState.of(module, autocast_state(arguments))
        if state is None:
            return None
        trial = RowTrial(module, self._streams)
        summary = state.settings, [*map(_fingerprint, state.tensors)]
        if (known := self._functions.get(path)) is not None:
            row, output = known.row, known.row_output
            if known.state == summary and are_close(trial.run(row), output, row):
                return state
            self.clear()
        row = arguments.mapped(_values).rows([0], arguments.row_count)
        if (row_output := trial.run(row)) is None:
            return None
        self._functions[path] = _Function(summary, row, row_output)
        return state

    def _answer(
        self, path: str, module: nn.Module, state: ModuleState, arguments: Arguments
    ) -> Any:
        with without_modes():
            key = path, str(arguments.structure), *arguments.mapped(_identity).leaves
            known = self._results.get(key)
            if known is not None and known.can_replay(arguments):
                compute = recomputation(module, state, arguments)
                return known.replay(arguments, compute, partial(self._keep, known))
        random = self._streams.capture()
        output, values, result = Result.observe(module, arguments.mapped(_values))
        if result is None or not (result.can_replay(arguments) and self._streams.is_at(random)):
            return output
        result = self._results.setdefault(key, result)
        return result.replay(arguments, values.copy, partial(self._keep, result))

    def _keep(self, result: Result, place: int, value: Tensor) -> None:
        if place not in result.kept and self._bytes + value.nbytes <= MEMORY_LIMIT:
            result.keep(place, value.to("cpu", copy=True))
            self._bytes += value.nbytes


def _values(tensor: Tensor) -> Tensor:
    return tensor.peek() if type(tensor) is LazyTensor else tensor


def _identity(tensor: Tensor) -> Hashable:
    if type(tensor) is LazyTensor:
        return tensor.origin
    return TensorLayout.of(tensor), tuple(row_digests(tensor))


def _fingerprint(weight: Tensor) -> Hashable:
    """Changes whenever the values of `weight` do."""
    with as_plain_tensors():
        if is_shared_weight(weight):  # A weight that is written to is never shared again.
            return storage_identity(weight.untyped_storage()), weight.storage_offset()
        return hash(tuple(row_digests(stored_values(weight.detach()))))
