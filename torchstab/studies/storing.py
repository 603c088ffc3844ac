"""Dataclasses as the tensors and plain values that a checkpoint can hold, and back again.

The names of their fields are stored, so a change to one needs a new format version.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum, EnumType
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from torch import Tensor

T = TypeVar("T")


def to_state(instance: Any, **given: Any) -> dict[str, Any]:
    """The fields of a dataclass. Tensors are not copied. `given` overrides fields."""
    names = (field.name for field in fields(instance) if field.name not in given)
    return {name: _stored(getattr(instance, name)) for name in names} | given


def from_state(kind: type[T], state: Mapping[str, Any], **given: Any) -> T:
    """The dataclass that gave `state`, with fields that are tensors moved to the CPU.

    Fields that `state` lacks take their defaults.
    """
    hints = get_type_hints(kind)
    names = (state.keys() & hints.keys()) - given.keys()
    return kind(**{name: _loaded(hints[name], state[name]) for name in names}, **given)


def _stored(value: Any) -> Any:
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if is_dataclass(value):
        return to_state(value)
    if isinstance(value, Mapping):
        return {key: _stored(item) for key, item in value.items()}
    if isinstance(value, Enum):
        return value.value
    return list(value) if type(value) is list else value


def _loaded(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, UnionType):  # Something, or None.
        kind = get_args(kind)[0]
    if hasattr(kind, "from_state_dict"):
        return kind.from_state_dict(value)
    if isinstance(kind, type) and is_dataclass(kind):
        return from_state(kind, value)
    if get_origin(kind) is list and is_dataclass(item_kind := get_args(kind)[0]):
        return [_loaded(item_kind, item) for item in value]
    if get_origin(kind) in (dict, Mapping):
        return {key: _loaded(get_args(kind)[1], item) for key, item in value.items()}
    if isinstance(kind, EnumType):
        return kind(value)
    if isinstance(value, Tensor):
        return value.cpu()
    return list(value) if type(value) is list else value
