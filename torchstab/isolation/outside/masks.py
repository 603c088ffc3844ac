"""Outside objects that cannot be put back after a turn, so that a copy must not get at them."""

from __future__ import annotations

import io
import itertools
import queue
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial, wraps
from types import MethodType
from typing import Any

import numpy as np

from torchstab.isolation.muting.diversions import DIVERTED, Diverted, state
from torchstab.isolation.outside.places import LARGE_BYTES, Contents, Place
from torchstab.isolation.stand_ins import StandIn, is_output
from torchstab.isolation.torch_internals import LoaderIterator
from torchstab.isolation.walk import Found, dictionary_of

CACHED = type(cache(len))

_USES_THE_MODEL = (
    "an outer variable that holds a part of the model's own run, so a shadow would train or read "
    "that in the place of its own. Use the objects that the function is handed, or `self`."
)
_USES_AN_ITERATOR = (
    "an iterator outside the module, which cannot be copied: a shadow would take the model's "
    "items. Create it in on_train_start, or pass the data behind it as a training loader."
)


def mask_for(found: Found, is_trained: bool, is_written: bool) -> object:
    """What a copy sees in the place of an outside object, or None if it may see the object."""
    item = found.value
    if is_trained:
        return StandIn(item, found.name, _USES_THE_MODEL, is_mask=True)
    if id(item) in DIVERTED and type(item) is not Diverted:  # It was stored before the fit.
        return DIVERTED[id(item)]
    if is_output(item) or found.is_a(queue.Queue, io.StringIO, io.BytesIO):
        return StandIn(item, found.name, is_mask=True)
    if type(item) is CACHED:
        return _sparing(item, found.name)
    is_opaque = hasattr(type(item), "__next__") and dictionary_of(item) is None
    if (is_opaque and type(item) is not itertools.count) or found.is_a(io.IOBase, LoaderIterator):
        return StandIn(item, found.name, _USES_AN_ITERATOR, is_mask=True)
    if found.is_a(np.ndarray) and item.flags.writeable and item.nbytes > LARGE_BYTES:
        if found.is_a(np.memmap):
            return StandIn(item, found.name, is_mask=True)
        if not is_written:
            view = item.view()
            view.flags.writeable = False
            return view
    return None


def _sparing(cached: Any, name: str) -> Callable[..., Any]:
    """Wrap a cached function, so that a copy that runs first does not fill the model's cache."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_early = state.muting is not None and not cached.cache_info().currsize
        result = (cached.__wrapped__ if is_early else cached)(*args, **kwargs)
        return StandIn(result, f"{name}()", is_mask=True) if is_output(result) else result

    return wraps(cached)(call)


def replacing(replacements: Mapping[int, Any]) -> Callable[[Any], Any]:
    """A function that replaces objects by their ids, also inside tuples, methods and partials."""

    def replace(item: Any) -> Any:
        if id(item) in replacements:
            return replacements[id(item)]
        if type(item) is MethodType and id(item.__self__) in replacements:
            return getattr(replacements[id(item.__self__)], item.__name__)
        if type(item) is tuple:
            parts = tuple(map(replace, item))
            return item if all(new is old for new, old in zip(parts, item, strict=True)) else parts
        if type(item) is partial:
            old = (item.func, item.args, tuple(item.keywords.values()))
            if (new := replace(old)) is not old:
                return partial(new[0], *new[1], **dict(zip(item.keywords, new[2], strict=True)))
        return item

    return replace


def holders(places: Iterable[Place], ids: Iterable[int]) -> list[Place]:
    """The places that refer to one of the objects with these ids."""
    if not (anything := dict.fromkeys(ids, StandIn())):
        return []
    replace = replacing(anything)
    return [p for p in places if any(replace(item) is not item for item in p.objects(p.saved))]


def replaced(contents: Contents, places: list[Place], replace: Callable[[Any], Any]) -> Contents:
    """`contents`, with `replace` applied in `places`. One that it lacks has its present content."""
    return contents | {p: p.mapped(contents.get(p, p.saved), replace) for p in places}
