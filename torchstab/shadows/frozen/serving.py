"""Answering a fold's calls of frozen modules with its rows of what the model computed."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchstab.isolation.randomness import RandomStreams
from torchstab.isolation.torch_internals import call_directly
from torchstab.shadows.frozen.calls import (
    Arguments,
    ModuleState,
    autocast_state,
    is_by_row,
    is_trained,
    recomputation,
    row_digests,
)
from torchstab.shadows.frozen.independence import RowTrial, are_close
from torchstab.shadows.frozen.lazy import LazyTensor, ValueSource
from torchstab.shadows.frozen.recording import Call, CallOutput

_SAMPLE = 256


class _Rows(NamedTuple):
    """The origin of a fold's lazy tensor: some rows of one of the model's."""

    output: CallOutput | None
    """None if the fold's is also cut shorter."""
    rows: tuple[int, ...]


class Serving:
    """A handler of one fold's module calls, for one turn.

    A call is answered from the model's only if the fold's module equals the model's, its arguments
    equal some rows of the model's, and the module is shown to treat each row alone. Any other call
    is computed.

    Args:
        calls: The model's, in the same turn.
        streams: The run's random streams.
        needed: For each shared path, the places of the outputs that folds read. It is added to.

    Attributes:
        shared: The paths of the calls that were answered.
    """

    def __init__(
        self, calls: Sequence[Call], streams: RandomStreams, needed: dict[str, set[int]]
    ) -> None:
        self._streams, self._needed = streams, needed
        self._calls: dict[str, deque[Call]] = defaultdict(deque)
        for call in calls:
            self._calls[call.path].append(call)
        self._latest_rows: tuple[int, ...] = ()
        self.shared: set[str] = set()

    def __call__(
        self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if (calls := self._calls.get(path)) and (arguments := Arguments.of(args, kwargs)):
            answer = self._answer(calls.popleft(), module, arguments)
            if answer is not None:
                self.shared.add(path)
                return answer
        return call_directly(module)(*args, **kwargs)

    def _answer(self, call: Call, module: nn.Module, arguments: Arguments) -> Any:
        if is_trained(module) or not call.result.can_replay(arguments):
            return None
        rows = _rows_in(call, arguments, self._latest_rows)
        if rows is None or call.autocast != autocast_state(arguments):
            return None
        self._latest_rows = rows
        if (state := ModuleState.of(module)) is None or not state.matches(call.state):
            return None
        trial, shapes = RowTrial(module, self._streams, call.is_random), None
        pairs = zip(call.arguments.leaves, arguments.leaves, strict=True)
        is_cut = any(isinstance(a, Tensor) and a.shape[1:] != b.shape[1:] for a, b in pairs)
        if is_cut and not (shapes := _shapes_with_less_padding(trial, call, arguments, rows[0])):
            return None
        if not _is_independent(trial, call, arguments, rows):
            return None
        needed = self._needed.setdefault(call.path, set())
        compute = recomputation(module, state, arguments)

        def shape(place: int, whole: tuple[int, ...]) -> tuple[int, ...]:
            own = whole if shapes is None else shapes[place]
            return (len(rows), *own[1:]) if is_by_row(whole, call.row_count) else own

        def fetch(place: int) -> Any:
            if (whole := call.output(place)) is None:
                return compute()[place]
            own = _select(whole, rows) if is_by_row(whole.shape, call.row_count) else whole.clone()
            return own if shapes is None else _corner(own, shape(place, whole.shape)).contiguous()

        def source(place: int) -> ValueSource:
            origin = _Rows(CallOutput(call.number, place) if shapes is None else None, rows)
            return ValueSource(origin, partial(fetch, place), lambda _: needed.add(place))

        return call.result.replay(arguments, source, shape)


def _rows_in(call: Call, arguments: Arguments, latest: tuple[int, ...]) -> tuple[int, ...] | None:
    """The rows of the model's call that `arguments` consist of. `latest` is a first guess."""
    if arguments.structure != call.arguments.structure:
        return None
    rows, batched = None, []
    for models, own in zip(call.arguments.leaves, arguments.leaves, strict=True):
        if type(models) is CallOutput:
            origin = own.source.origin if type(own) is LazyTensor else None
            if type(origin) is not _Rows or origin.output != models:
                return None
            if origin.rows != (rows := rows or origin.rows):
                return None
        elif not isinstance(models, Tensor) or not isinstance(own, Tensor):
            if type(models) is not type(own) or models != own:
                return None
        elif _is_count(models) and _is_count(own):
            continue
        elif (own.dtype, own.device, own.ndim) != (models.dtype, models.device, models.ndim):
            return None
        elif is_by_row(models.shape, call.row_count):
            batched.append((models, own))
        elif not torch.equal(_corner(models, own.shape), own):
            return None
    guesses = [rows] if rows else chain([latest if batched else ()], _guesses(call, batched))
    return next((guess for guess in guesses if guess and _are_rows(guess, batched)), None)


def _are_rows(rows: Sequence[int], batched: Sequence[tuple[Tensor, Tensor]]) -> bool:
    return all(
        len(own) == len(rows)
        and max(rows) < len(models)
        and torch.equal(_corner(_select(models, rows), own.shape), own)
        for models, own in batched
    )


def _guesses(call: Call, batched: Sequence[tuple[Tensor, Tensor]]) -> Iterator[tuple[int, ...]]:
    """A sample of each row nearly always tells the rows apart. If not, all of it does."""
    if len({len(own) for _, own in batched}) == 1 and all(own.numel() for _, own in batched):
        for most in (_SAMPLE, max(own[0].numel() for _, own in batched)):
            if (rows := _rows_by_digest(call, batched, most)) is None:
                return
            yield rows


def _rows_by_digest(
    call: Call, batched: Sequence[tuple[Tensor, Tensor]], most: int
) -> tuple[int, ...] | None:
    """Hash about `most` numbers of each row. Equal rows are taken in turn: dropout parts them."""

    def digests(tensors: Iterable[Tensor]) -> list[object]:
        rows = (tensor.reshape(len(tensor), -1) for tensor in tensors)
        samples = (each[:, :: each.shape[1] // (2 * most) * 2 + 1] for each in rows)
        return list(zip(*map(row_digests, samples), strict=True))

    key = most, *(own.shape[1:] for _, own in batched)
    if key not in call.digests:
        call.digests[key] = digests(_corner(m, (len(m), *own.shape[1:])) for m, own in batched)
    places: dict[object, deque[int]] = defaultdict(deque)
    for place, digest in enumerate(call.digests[key]):
        places[digest].append(place)
    rows = []
    for digest in digests(own for _, own in batched):
        if not places[digest]:
            return None
        rows.append(places[digest][0])
        places[digest].rotate(-1)
    return tuple(rows)


def _is_count(leaf: object) -> bool:
    """Hugging Face's Trainer passes the number of a batch's labels to every layer."""
    return isinstance(leaf, Tensor) and not leaf.ndim and leaf.item() % 1 == 0


def _is_independent(
    trial: RowTrial, call: Call, arguments: Arguments, rows: tuple[int, ...]
) -> bool:
    """Whether a row's output depends neither on the other rows, nor on a count that differs."""
    pairs = enumerate(zip(call.arguments.leaves, arguments.leaves, strict=True))
    counts = {at: own for at, (models, own) in pairs if _is_count(models) and models != own}
    if not counts and rows == tuple(range(call.row_count)):
        return True
    if (differing := tuple(counts)) not in call.verdicts:
        call.verdicts[differing] = call.pair is not None and trial.gives_alone(
            call.pair, counts, call.pair_output, call.is_tried_strictly
        )
    return call.verdicts[differing]


def _shapes_with_less_padding(
    trial: RowTrial, call: Call, arguments: Arguments, row: int
) -> list[tuple[int, ...]] | None:
    """The shapes of one row's outputs, if the model's extra padding does not change their values.

    A fold that leaves out the longest text of a batch gets a batch with less padding.
    """
    if any(type(leaf) is CallOutput for leaf in call.arguments.leaves):
        return None
    own = trial.run(arguments.rows([0], arguments.row_count))
    padded = trial.run(call.arguments.rows([row], call.row_count))
    if own is None or padded is None or len(own) != len(padded):
        return None
    shapes = [tuple(getattr(value, "shape", ())) for value in own]
    cut = [
        _corner(v, s) if isinstance(v, Tensor) else v for v, s in zip(padded, shapes, strict=True)
    ]
    return shapes if are_close(own, cut, arguments) else None


def _select(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """Some rows, in the same memory format."""
    index = torch.tensor(rows, device=tensor.device)
    return tensor.index_select(0, index) if tensor.is_contiguous() else tensor[index]


def _corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The corner of `tensor` that has `shape`."""
    if tensor.shape == shape:
        return tensor
    return tensor[tuple(slice(size) for size in shape[: tensor.ndim])]
