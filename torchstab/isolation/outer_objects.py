"""What a plain loop's step can reach without being handed it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.fingerprint import Fingerprint, changes, fingerprint, outline
from torchstab.isolation.walk import reachable


class OuterObjects:
    """The modules, optimizers and schedulers in a function's globals and closure."""

    def __init__(self, function: Callable[..., Any]) -> None:
        kinds = (nn.Module, Optimizer, LRScheduler)
        found = [item for item in reachable(function) if isinstance(item, kinds)]
        parts = {id(c) for item in found if isinstance(item, nn.Module) for c in item.children()}
        self._objects = [item for item in found if id(item) not in parts]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise if the body, which trains shadows, changes any of them."""
        before = list(map(_state, self._objects))
        yield
        for item, state in zip(self._objects, before, strict=True):
            if changes(state, _state(item)):
                raise UnsupportedSetupError(
                    f"The function changed an outer {type(item).__name__} while it trained a "
                    f"shadow. Pass that to StabilityLoop after the model, and use the objects "
                    f"that the function is handed, not outer variables."
                )


def _state(item: Any) -> Fingerprint:
    if isinstance(item, nn.Module):
        return fingerprint(item, gradients=True, metrics=True)
    return {"state": outline(vars(item))}
