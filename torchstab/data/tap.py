"""Tapping a loader: it yields its usual batches, and each shadow's version is held beside them."""

from __future__ import annotations

import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, get_worker_info

from torchstab.data.batches import BatchContents, Path, repack
from torchstab.data.edits import Demand
from torchstab.data.hooks import Hook
from torchstab.data.loaders import has_stages, is_untapped_copy, source_of
from torchstab.data.samplers import index_sampler, layers_of
from torchstab.data.threads import Gate
from torchstab.data.training import TrainingData
from torchstab.data.variants import Bundle, SwappingCollate, SwappingDataset, Variant
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation import torch_internals
from torchstab.isolation.patches import Patches
from torchstab.isolation.randomness import RandomStreams
from torchstab.swaps import DataChange


class _Built(NamedTuple):
    contents: BatchContents
    variants: dict[int, Variant]


@dataclass(eq=False)
class _Pass:
    """The batches that one iterator has built and no step has taken yet, in their order."""

    iterator: Callable[[], object]
    waiting: deque[_Built] = field(default_factory=deque)


class Tap:
    """Until `remove`, makes a loader also build each shadow's version, or variant, of a batch.

    The loader keeps its own iterator, sampler and workers. A new iterator only gets stand-ins for
    the data set and the collate function.

    Args:
        loader: A DataLoader of any subclass, or a wrapper around one.
        swaps: What to build variants for.
        data: The training set that the swaps were planned on.
        ahead: How many batches the trainer may fetch before their steps.
        demand: Whether a batch that lacks rows is filled. By default it is not.
    """

    def __init__(
        self,
        loader: Any,
        swaps: Sequence[DataChange],
        data: TrainingData,
        ahead: int = 8,
        demand: Demand | None = None,
    ) -> None:
        self.loader = loader
        self._source = source_of(loader)
        self._swaps, self._data, self._ahead = swaps, data, ahead
        self._demand = demand or Demand()
        self._passes: list[_Pass] = []  # The one that was used last comes first.
        self._taken: list[_Built] = []
        self._gate = Gate()
        self._hooks: list[Hook] = []
        self._taps_output = has_stages(loader)
        must_restart = not self._taps_output and _must_restart(self._source)
        if not self._taps_output:
            name = torch_internals.MAKES_LOADER_ITERATOR
            for cls in {type(self._source), DataLoader}:
                self._hooks.append(Hook(cls, name, self._is_source, self._tap_source))
        if type(loader).__iter__ is not DataLoader.__iter__:
            is_loader = partial(operator.is_, loader)
            self._hooks.append(Hook(type(loader), "__iter__", is_loader, self._tap_output))
        if must_restart:
            _restart(self._source)

    def variants(self, batch: object) -> dict[int, Variant]:
        """The variants that were built with `batch`, by the position of their swap.

        It is the next batch of a pass over the loader, unless some were skipped. It may have been
        moved, cast or repacked since, and then so are the variants.
        """
        given = BatchContents(batch)
        for by_value in (False, True):
            for own in self._passes:
                for skipped, built in enumerate(list(own.waiting)):
                    if (origins := built.contents.origins(given, by_value)) is not None:
                        self._take(own, skipped)
                        return _repacked(built, batch, given, origins)
        for built in self._taken:  # A loader may repeat a batch.
            if (origins := built.contents.origins(given, by_value=True)) is not None:
                return _repacked(built, batch, given, origins)
        name = type(self.loader).__name__
        if not self._passes:
            raise UnsupportedSetupError(
                f"This batch is not one that the {name} built since training began, so shadows "
                f"cannot get theirs. Start iterating that loader once training has begun."
            )
        raise UnsupportedSetupError(
            f"This batch is not one that the {name} built, so shadows cannot get theirs the same "
            f"way. Change batches in collate_fn or in the training step, not between the loader "
            f"and the step, and fetch at most {self._ahead} ahead."
        )

    def paused(self) -> AbstractContextManager[None]:
        """While this lasts, no other thread reads from the loader."""
        return self._gate.paused()

    def remove(self) -> None:
        """Stop the tapped workers that would last, and leave the loader as it was."""
        while self._hooks:
            self._hooks.pop().remove()
        self._gate.remove()
        self._ahead = 0
        for own in self._passes:
            own.waiting.clear()
        self._taken = []
        lasting = torch_internals.loader_iterator(self._source)
        if self._source.persistent_workers and _is_tapped(lasting):
            torch_internals.stop_loader_workers(self._source)

    def _take(self, own: _Pass, skipped: int) -> None:
        self._taken = [own.waiting.popleft() for _ in range(skipped + 1)][-1:]
        if own is not self._passes[0]:
            self._passes = [own, *(other for other in self._passes if other is not own)]

    def _new_pass(self, iterator: object) -> _Pass:
        # A batch outlives its iterator in `next(iter(loader))`, and when it is an epoch's last.
        older = [own for own in self._passes[1:] if own.iterator() is not None]
        self._passes = [_Pass(weakref.ref(iterator)), *self._passes[:1], *older]
        return self._passes[0]

    def _unbundle(self, own: _Pass, bundle: Bundle) -> Any:
        own.waiting.append(_Built(BatchContents(bundle.batch), bundle.variants))
        # Whoever iterates the loader to evaluate never asks for variants.
        while own.waiting and len(own.waiting) > self._ahead + self._gate.lead:
            own.waiting.popleft()
        return bundle.batch

    def _is_source(self, loader: DataLoader[Any]) -> bool:
        """Whether `loader` is the tapped one, or was made from it to skip an epoch's start."""
        source = self._source
        if loader.collate_fn is _unchanged or isinstance(loader.collate_fn, SwappingCollate):
            return False  # A subclass's method was tapped already, and calls its base's.
        if loader.dataset is not source.dataset or loader.collate_fn != source.collate_fn:
            return False
        if self._data.is_stream:  # No sampler tells a wrapper's copy from a validation loader.
            is_derived = loader is source or self.loader is not source
        else:
            is_derived = any(
                own is index_sampler(source) for own in layers_of(index_sampler(loader))
            )
        return is_derived and not is_untapped_copy(loader)

    def _tap_source(self, loader: DataLoader[Any], make_iterator: Callable[[], Any]) -> Any:
        iterator = iterator_of_bundles(loader, make_iterator, self._swaps, self._data, self._demand)
        read, own = self._gate.reader(), self._new_pass(iterator)
        return unbundling(iterator, lambda fetch: read(lambda: self._unbundle(own, fetch())))

    def _tap_output(self, loader: Any, make_iterator: Callable[[], Any]) -> Any:
        with self._gate.opened():
            iterator = make_iterator()
            if iterator is loader or _is_tapped(iterator):
                return iterator
            return self._gate.guarded(self._by_rows(iterator) if self._taps_output else iterator)

    def _by_rows(self, batches: Iterator[Any]) -> Iterator[Any]:
        # The last stage gives finished batches, as a stream does to a loader that does no more.
        loader = DataLoader(self._data.dataset, batch_size=None, collate_fn=_unchanged)
        bundle = SwappingCollate(loader, self._swaps, self._data, self._demand)
        own = self._new_pass(bundle)
        for batch in batches:
            yield self._unbundle(own, bundle(batch))


def iterator_of_bundles(
    loader: DataLoader[Any],
    make_iterator: Callable[[], Any],
    changes: Sequence[DataChange],
    data: TrainingData,
    demand: Demand,
) -> Any:
    """A new iterator of `loader`, which yields a `Bundle` in the place of each batch."""
    patches, wanted = Patches(), (changes, data, demand)
    if loader.num_workers:
        demand.share_with_workers()
    if data.is_stream:
        patches.set(loader, "collate_fn", SwappingCollate(loader, *wanted))
    else:
        patches.set(loader, "dataset", SwappingDataset(loader, *wanted))
        patches.set(loader, "collate_fn", _unchanged)
        patches.set(loader, "worker_init_fn", partial(start_worker, loader.worker_init_fn))
    try:
        return make_iterator()
    finally:
        patches.undo()


def unbundling(iterator: Any, next_batch: Callable[[Callable[[], Bundle]], Any]) -> Any:
    """Change `iterator` to yield `next_batch(read)`, where `read()` gives its next `Bundle`."""
    cls: Any = type(iterator)
    iterator.__class__ = _tapped_class(cls)
    iterator.tap = next_batch
    return iterator


def _repacked(
    built: _Built, batch: object, given: BatchContents, origins: dict[Path, Path]
) -> dict[int, Variant]:
    if not built.variants or built.contents.is_unmodified(given, origins):
        return built.variants
    follow = partial(repack, built=built.contents, batch=batch, given=given, origins=origins)
    return {position: _followed(variant, follow) for position, variant in built.variants.items()}


def _followed(variant: Variant, follow: Callable[[Any], Any]) -> Variant:
    if variant.batch is None:  # It failed, or takes its rows from the batch as it now is.
        return variant
    try:
        filled = variant.filled and _followed(variant.filled, follow)
        return variant._replace(batch=follow(variant.batch), filled=filled)
    except Exception as error:
        return Variant(variant.hits, fault=describe(error))


@cache
def _tapped_class(cls: Any) -> type:
    """A subclass of a loader's iterator, which hands its `Bundle`s to the tap."""

    class Tapped(cls):  # type: ignore[misc]
        tap: Callable[[Callable[[], Bundle]], Any]

        def __next__(self) -> Any:
            return self.tap(super().__next__)

    return Tapped


def _is_tapped(iterator: object) -> bool:
    return "tap" in getattr(iterator, "__dict__", ())


def _must_restart(source: DataLoader[Any]) -> bool:
    """Whether the loader's next pass would come from an iterator that is running already."""
    iterator = torch_internals.loader_iterator(source)
    if iterator is None:
        return False
    if torch_internals.holds_unused_iterator(source):
        # Workers have drawn the order already, which only a sampler with a state can draw again.
        if not source.num_workers or torch_internals.has_stateful_sampler(iterator):
            return True
    elif not source.persistent_workers:
        return False
    raise UnsupportedSetupError(
        "torchstab cannot reach this loader's persistent workers, which started before training "
        "did. Train from a new DataLoader that has not been iterated or asked for its state."
    )


def _restart(source: Any) -> None:
    """Replace the iterator that a stateful loader made when it was asked for its state."""
    with RandomStreams(source.generator, index_sampler(source)).preserved():
        source.load_state_dict(source.state_dict())
        source.state_dict()


def _unchanged(bundle: Any) -> Any:
    return bundle


def start_worker(user_init: Callable[[int], None] | None, worker_id: int) -> None:
    """Put the user's dataset, not its wrapper, in `get_worker_info()`, then run their function."""
    worker: Any = get_worker_info()
    object.__setattr__(worker, "dataset", worker.dataset.dataset)
    if user_init is not None:
        user_init(worker_id)
