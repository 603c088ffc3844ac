"""Whose code a function is, and what it names."""

import dis
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partialmethod
from itertools import pairwise
from types import CodeType, FrameType, FunctionType

_CORE = ("builtins", "lightning", "numpy", "pytorch_lightning", "torch", "torchmetrics")
FRAMEWORKS = frozenset(
    {
        *_CORE,
        *("accelerate", "datasets", "diffusers", "lightning_fabric", "peft", "timm"),
        *("huggingface_hub", "safetensors", "tokenizers"),
        *("torchaudio", "torchstab", "torchvision", "transformers", "trl"),
    }
)
"""Packages that are never the user's project, wherever they are installed."""

_GROWING = frozenset({"add", "append", "appendleft", "extend", "insert"})
_WRITING = _GROWING | {"clear", "fill", "pop", "put", "setdefault", "update"}


def package_of(module: object) -> str:
    """The top-level package in a module's name. A class can give anything as its `__module__`."""
    return module.partition(".")[0] if isinstance(module, str) else ""


@cache
def is_library(package: str) -> bool:
    """Whether `package` comes with Python or was installed, unlike the user's own files."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    is_known = package in FRAMEWORKS or package in sys.stdlib_module_names
    return package != "__main__" and (is_installed or is_known)


def is_users_frame(frame: FrameType) -> bool:
    """Whether a frame runs code from the user's own files."""
    package = package_of(frame.f_globals.get("__name__"))
    return bool(package) and not is_library(package)  # Generated code has no package.


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, from the inside out."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_framework(module: object) -> bool:
    """Whether a module's name is torch's, Lightning's or the like, whose code needs no reading."""
    return package_of(module) in FRAMEWORKS


def functions_of(member: object) -> list[FunctionType]:
    """The functions behind a member of a class: a method of any kind, or a property."""
    behind = [member]
    if type(member) is property:
        behind = [member.fget, member.fset]
    elif type(member) is staticmethod or type(member) is classmethod:
        behind = [member.__func__]
    elif type(member) is cached_property or type(member) is partialmethod:
        behind = [member.func]
    # Python 3.14 keeps a class's annotations in a function that names each annotated attribute.
    return [f for f in behind if type(f) is FunctionType and f.__name__ != "__annotate__"]


def own_methods(cls: type) -> Iterator[FunctionType]:
    """The methods of `cls` that do not come from torch, Lightning or the like."""
    for base in cls.__mro__:
        if package_of(base.__module__) not in _CORE:
            for member in list(vars(base).values()):
                yield from functions_of(member)


@dataclass(frozen=True)
class Names:
    """What a piece of code, and the functions nested in it, name.

    Attributes:
        used: All its names and strings.
        globals: The global variables among them.
        assigned: The attributes that it assigns.
        written: The names in what it assigns or changes in place, as in `a[i].b += 1`.
            A method's plain `self.b = 1` does not count.
        grown: The containers that it adds to, as in `a.append(1)`.
    """

    used: frozenset[str]
    globals: tuple[str, ...]
    assigned: frozenset[str]
    written: frozenset[str]
    grown: frozenset[str]


def names_in(code: CodeType) -> frozenset[str]:
    """The names and strings that `code` and the functions nested in it use."""
    return names_of(code).used


@lru_cache(maxsize=8192)
def names_of(code: CodeType) -> Names:
    """Read `code`."""
    steps = list(dis.get_instructions(code))
    nested = [names_of(each) for each in code.co_consts if isinstance(each, CodeType)]
    strings = [each for each in code.co_consts if isinstance(each, str)]
    variables = [step.argval for step in steps if step.opname.endswith("_GLOBAL")]
    assigned = [step.argval for step in steps if step.opname == "STORE_ATTR"]
    grown = [before.argval for before, step in pairwise(steps) if _grows(step)]
    return Names(
        frozenset([*code.co_names, *strings]).union(*(each.used for each in nested)),
        tuple(dict.fromkeys([*variables, *(name for each in nested for name in each.globals)])),
        frozenset(assigned).union(*(each.assigned for each in nested)),
        frozenset(_written(steps)).union(*(each.written for each in nested)),
        frozenset(map(str, grown)).union(*(each.grown for each in nested)),
    )


def _written(steps: list[dis.Instruction]) -> Iterator[str]:
    """An instruction that writes spans the source of its target, whose names come just before."""
    for index, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            yield step.argval
        if not _writes(step) or (span := step.positions) is None:
            continue
        # `rows.append(x)` leaves the items of `rows` as they are.
        names = [step.argval] if step.opname == "STORE_ATTR" else []
        for before in reversed(steps[: index - _grows(step)]):
            inner = before.positions
            if inner is None or inner.lineno != span.lineno:
                break
            if (inner.col_offset or 0) < (span.col_offset or 0):
                break
            is_inside = (inner.end_col_offset or 0) <= (span.end_col_offset or 0)
            if is_inside and isinstance(before.argval, str):
                is_local = "FAST" in before.opname and before.argval != "self"
                names += [] if is_local else [before.argval]
        if step.opname != "STORE_ATTR" or set(names) != {step.argval, "self"}:
            yield from names


def _grows(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _GROWING


def _writes(step: dis.Instruction) -> bool:
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        name: str = step.argval
        return name in _WRITING or (name.endswith("_") and not name.endswith("__"))
    return step.opname in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR")
