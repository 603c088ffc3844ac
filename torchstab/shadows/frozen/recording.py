"""The model's calls of frozen modules in one turn, as the folds will need them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchstab.isolation.surroundings import Surroundings
from torchstab.isolation.torch_internals import call_directly, has_call_hooks, version_of
from torchstab.shadows.frozen.calls import (
    Arguments,
    ModuleState,
    Result,
    autocast_state,
    is_by_row,
    is_trained,
)
from torchstab.shadows.frozen.lazy import LazyObject

_STRICT_EVERY = 16


class CallOutput(NamedTuple):
    """A tensor that an earlier call returned, and that has not changed since."""

    call: int
    place: int


@dataclass
class Call:
    """One call of a frozen module by the model.

    Attributes:
        number: Its place among the calls of the turn.
        path: Of the module in the model.
        arguments: A copy, with an `CallOutput` for each tensor that another call made.
        row_count: The size of the batch.
        autocast: The precision that was in force.
        result: The form of the output.
        state: Of the module afterwards. A fold's matches it only if the call changed nothing.
        is_random: Whether it drew from torch's random streams, as dropout does.
        kept: The outputs that folds may need, by their place, each with its version.
        pair: Two rows of the arguments, to try the module on. None if there is only one.
        pair_output: The flattened output, cut down to the second of those rows.
        is_tried_strictly: Whether the trial also looks for the faintest effect of other rows.
        verdicts: What that trial showed, by the arguments that it varied.
        digests: Hashes of the arguments' rows, by how they were cut and sampled.
    """

    number: int
    path: str
    arguments: Arguments
    row_count: int
    autocast: object
    result: Result
    state: ModuleState
    is_random: bool
    kept: dict[int, tuple[Tensor, int]]
    pair: Arguments | None
    pair_output: list[Any]
    is_tried_strictly: bool
    verdicts: dict[object, bool] = field(default_factory=dict)
    digests: dict[object, list[object]] = field(default_factory=dict)

    def output(self, place: int) -> Tensor | None:
        """The output at `place`, unless it was not kept, or the model has changed it."""
        tensor, version = self.kept.get(place, (None, 0))
        return tensor if tensor is not None and version_of(tensor) == version else None


class CallRecorder:
    """A handler of module calls that lets the model compute, and notes what is frozen.

    A call is frozen if no gradient can flow through it. Only the outermost such calls are noted.

    Args:
        surroundings: The run's random streams and global variables.
        skips: Whether to look inside the module at a path, and not at the module as a whole.
        needed: For each path that folds have shared before, the places of the outputs they read.
        turn: A count, by which the rows for the trial change.
    """

    def __init__(
        self,
        surroundings: Surroundings,
        skips: Callable[[str], bool],
        needed: dict[str, set[int]],
        turn: int,
    ) -> None:
        self._surroundings, self._skips = surroundings, skips
        self._needed, self._turn = needed, turn
        self._calls: list[Call] = []
        self._outputs: dict[int, tuple[weakref.ref[Tensor], int, CallOutput]] = {}
        self.tried: set[str] = set()

    @property
    def calls(self) -> list[Call]:
        """What folds may share. The dropout that follows the last frozen weights is their own."""
        end = max((call.number + 1 for call in self._calls if call.state.tensors), default=0)
        later = (call.number for call in self._calls[end:] if call.is_random)
        return self._calls[: next(later, len(self._calls))]

    def __call__(
        self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        given = None if self._skips(path) or is_trained(module) else Arguments.of(args, kwargs)
        has_weights = given is not None and next(module.parameters(), None) is not None
        is_frozen = given is not None and (has_weights or self._continues_chain(given))
        # Hooks would not run if the call were skipped.
        if given is None or not is_frozen or any(map(has_call_hooks, module.modules())):
            return call_directly(module)(*args, **kwargs)
        self.tried.add(path)
        arguments = given.mapped(lambda tensor: self._origin(tensor) or tensor.clone())
        count = given.row_count
        row = count - 1 - self._turn % max(1, count - 1)
        pair = given.rows([row - 1, row], count) if count > 1 else None
        streams = self._surroundings.streams
        random = streams.capture()
        with self._surroundings.record_side_effects() as effects:
            output, values, result = Result.observe(module, given)
        if result is None or effects.new_values or (state := ModuleState.of(module)) is None:
            return output
        call = Call(
            number=len(self._calls),
            path=path,
            arguments=arguments,
            row_count=count,
            autocast=autocast_state(given),
            result=result,
            state=state,
            is_random=not streams.is_at(random),
            kept=self._keep(path, values),
            pair=pair,
            pair_output=[_row_of(value, row, count) for value in values],
            is_tried_strictly=path not in self._needed or self._turn % _STRICT_EVERY == 0,
        )
        self._calls.append(call)
        return output

    def _keep(self, path: str, values: list[Any]) -> dict[int, tuple[Tensor, int]]:
        """Copy the outputs that folds are known to read. Until that is known, hold them all."""
        kept, needed = {}, self._needed.get(path)
        for place, value in enumerate(values):
            if isinstance(value, Tensor):
                origin = CallOutput(len(self._calls), place)
                self._outputs[id(value)] = weakref.ref(value), version_of(value), origin
                if needed is None or place in needed:
                    tensor = value.detach() if needed is None else value.clone()
                    kept[place] = tensor, version_of(tensor)
        return kept

    def _origin(self, tensor: Tensor) -> CallOutput | None:
        reference, version, origin = self._outputs.get(id(tensor), (None, 0, None))
        is_known = reference is not None and reference() is tensor
        return origin if is_known and version_of(tensor) == version else None

    def _continues_chain(self, arguments: Arguments) -> bool:
        return any(isinstance(leaf, Tensor) and self._origin(leaf) for leaf in arguments.leaves)


def _row_of(value: Any, row: int, count: int) -> Any:
    if isinstance(value, Tensor):
        return (value[row : row + 1] if is_by_row(value.shape, count) else value).clone()
    return None if LazyObject.can_replace(value) else value
