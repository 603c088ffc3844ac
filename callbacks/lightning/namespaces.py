"""Lightning ships twice, as `lightning.pytorch` and `pytorch_lightning`, with unrelated classes."""

from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning

if TYPE_CHECKING:
    from lightning.pytorch import Callback as DualCallback
else:

    class DualCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that either package's Trainer and LightningCLI accept."""


def both(*paths: str) -> tuple[type[Any], ...]:
    """The classes at `paths`, such as `"callbacks.Timer"`, from both packages, for `isinstance`.

    A class that the installed version does not have yet is left out.
    """
    found = []
    for package in (lightning.pytorch, pytorch_lightning):
        for home, _, name in (path.rpartition(".") for path in paths):
            found.append(getattr(attrgetter(home)(package) if home else package, name, None))
    return tuple(filter(None, found))


CHECKPOINTS = both("callbacks.Checkpoint")
SAVERS = both("callbacks.ModelCheckpoint")
STOPPERS = both("callbacks.EarlyStopping")
MODULES = both("LightningModule")
_BASES = frozenset(both("Callback", "LightningModule", "LightningDataModule"))


def overridden_hooks(instance: object, *prefixes: str) -> list[str]:
    """The hooks that a callback, module or data module overrides, of those with these `prefixes`.

    None, as for a fit without a data module, has no hooks.
    """
    cls, own = type(instance), getattr(instance, "__dict__", ())
    defaults = _default_hooks(tuple(filter(_BASES.__contains__, cls.__mro__)), prefixes)
    return [hook for hook, base in defaults if getattr(cls, hook) is not base or hook in own]


@cache
def _default_hooks(bases: tuple[type, ...], prefixes: tuple[str, ...]) -> list[tuple[str, object]]:
    owners = {hook: base for base in reversed(bases) for hook in dir(base)}
    hooks = [hook for prefix in prefixes for hook in owners if hook.startswith(prefix)]
    return [(hook, getattr(owners[hook], hook)) for hook in hooks]
