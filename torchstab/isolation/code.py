"""Whose code a function is, and what it names."""

import dis
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partialmethod
from itertools import pairwise
from types import CodeType, FrameType, FunctionType

FRAMEWORKS = frozenset(
    {
        *("builtins", "lightning", "numpy", "pytorch_lightning", "torch", "torchmetrics"),
        *("accelerate", "datasets", "diffusers", "lightning_fabric", "peft", "timm"),
        *("huggingface_hub", "safetensors", "tokenizers"),
        *("torchaudio", "torchstab", "torchvision", "transformers", "trl"),
    }
)
"""Packages that are never the user's project, wherever they are installed."""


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


@dataclass(frozen=True)
class Names:
    """What a piece of code, and the functions nested in it, refer to.

    Attributes:
        used: All its names and strings.
        globals: The global variables among them.
        assigned: The attributes that it assigns.
        written: What it assigns, or changes inside: `a` and `b` in `a[i].b = 1`, or `a` in
            `a[i].method()`. A method's plain `self.b = 1` does not count.
        called: What it calls a method of, only for the effect: `a` in the statement `a.method()`.
    """

    used: frozenset[str]
    globals: tuple[str, ...]
    assigned: frozenset[str]
    written: frozenset[str]
    called: frozenset[str]


@lru_cache(maxsize=8192)
def names_of(code: CodeType) -> Names:
    """Read the instructions of `code`."""
    steps = list(dis.get_instructions(code))
    nested = [names_of(each) for each in code.co_consts if isinstance(each, CodeType)]
    strings = [each for each in code.co_consts if isinstance(each, str)]
    variables = [step.argval for step in steps if step.opname.endswith("_GLOBAL")]
    assigned = [step.argval for step in steps if step.opname == "STORE_ATTR"]
    written, called = _targets(steps)
    return Names(
        frozenset([*code.co_names, *strings]).union(*(each.used for each in nested)),
        tuple(dict.fromkeys([*variables, *(name for each in nested for name in each.globals)])),
        frozenset(assigned).union(*(each.assigned for each in nested)),
        frozenset(written).union(*(each.written for each in nested)),
        frozenset(called).union(*(each.called for each in nested)),
    )


def _targets(steps: list[dis.Instruction]) -> tuple[set[str], set[str]]:
    """`Names.written` and `Names.called`. All the steps of `a.b[i].c` begin where `a` does."""
    written: set[str] = set()
    called: set[str] = set()
    chains: dict[object, list[dis.Instruction]] = defaultdict(list)
    for step, following in pairwise(steps):
        chain = chains[step.positions and (step.positions.lineno, step.positions.col_offset)]
        chain.append(step)
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            written.add(step.argval)
        elif step.opname in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR"):
            names = _names_along(chain)
            is_own_attribute = step.opname == "STORE_ATTR" and set(names) == {"self", step.argval}
            written.update(() if is_own_attribute else names)
        elif step.opname.startswith("CALL") and following.opname == "POP_TOP":
            is_inside = any(each.opname in ("BINARY_SUBSCR", "BINARY_OP") for each in chain)
            (written if is_inside else called).update(_names_along(chain)[:-1])
    return written, called


def _names_along(chain: list[dis.Instruction]) -> list[str]:
    """Its variables and attributes, but for local variables, which may stand for anything."""
    named = (step for step in chain if isinstance(step.argval, str))
    return [step.argval for step in named if "FAST" not in step.opname or step.argval == "self"]
