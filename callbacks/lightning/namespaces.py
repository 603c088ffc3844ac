"""Lightning ships twice, as `lightning.pytorch` and `pytorch_lightning`, with unrelated classes."""

from operator import attrgetter
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning

if TYPE_CHECKING:
    from lightning.pytorch import Callback as DualCallback
    from lightning.pytorch.callbacks import Checkpoint as DualCheckpoint
else:

    class DualCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that either package's Trainer and LightningCLI accept."""

    class DualCheckpoint(
        lightning.pytorch.callbacks.Checkpoint, pytorch_lightning.callbacks.Checkpoint
    ):
        """A callback that either package's Trainer calls when it calls `ModelCheckpoint`."""


__all__ = ["DualCallback", "DualCheckpoint", "both", "overridden_hooks", "overrides"]


def both(*paths: str) -> tuple[type[Any], ...]:
    """The classes at `paths`, such as `"callbacks.Timer"`, from both packages, for `isinstance`.

    A class that the installed version does not have yet is left out.
    """
    found = []
    for package in (lightning.pytorch, pytorch_lightning):
        for home, _, name in (path.rpartition(".") for path in paths):
            found.append(getattr(attrgetter(home)(package) if home else package, name, None))
    return tuple(filter(None, found))


_BASES = both("Callback", "LightningModule", "LightningDataModule")
_HOOKS = sorted(
    {name for base in _BASES for name in dir(base) if name.startswith("on_")} - {"on_gpu"}
)


def overrides(instance: object, hook: str) -> bool:
    """Whether a callback, module or data module replaces Lightning's default for `hook`."""
    own = getattr(type(instance), hook, None)
    inherited = any(own is getattr(base, hook, None) for base in _BASES)
    return hook in vars(instance) or not inherited


def overridden_hooks(instance: object, *prefixes: str) -> list[str]:
    """Those of Lightning's hooks that `instance` replaces, and whose names begin so."""
    return [hook for hook in _HOOKS if hook.startswith(prefixes) and overrides(instance, hook)]
