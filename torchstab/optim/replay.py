"""Calling a closure many times in one step, with the side effects of calling it once."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstab.isolation.randomness import RandomStreams
from torchstab.isolation.torch_internals import own_buffers
from torchstab.optim.base import Closure


class BuffersAndStreams:
    """The random streams and the modules' buffers, at one time."""

    def __init__(self, modules: Iterable[nn.Module], streams: RandomStreams) -> None:
        self._streams = streams
        self._random_state = streams.capture()
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in modules
            for name, buffer in own_buffers(module).items()
            if buffer is not None and not is_lazy(buffer) and buffer.layout is torch.strided
        ]

    def restore(self) -> None:
        """Go back to that time."""
        self._streams.restore(self._random_state)
        self.restore_buffers()

    def restore_buffers(self) -> None:
        """Put back the buffers alone."""
        for module, name, buffer, value in self._buffers:
            own_buffers(module)[name] = buffer
            if buffer.shape != value.shape:
                buffer.data = value.clone()
            # Constant buffers may be expanded views, which cannot be written to.
            elif not torch.equal(buffer, value):
                buffer.detach().copy_(value)


@contextmanager
def unreported(closure: Closure, modules: Iterable[nn.Module]) -> Iterator[None]:
    """Keep further calls of `closure` out of metrics and logs.

    They see weights already fitted to the batch, so their losses and accuracies would flatter
    the model. Lightning's and torchmetrics' objects are known by their attributes, since
    importing the optimizers must import neither.
    """
    with ExitStack() as stack:
        for module in modules:
            attributes = vars(module)
            if "_update_count" in attributes and "_defaults" in attributes:
                names = [*attributes["_defaults"], "_update_count", "_forward_cache", "_computed"]
                saved = {name: attributes[name] for name in names}
                stack.callback(attributes.update, saved)
                attributes.update({name: _copied(value) for name, value in saved.items()})
            if "_current_fx_name" in attributes:
                if "log" in attributes:
                    stack.callback(attributes.update, log=attributes["log"])
                else:
                    stack.callback(attributes.pop, "log")
                attributes["log"] = _ignore
        # Lightning's closure keeps its last output, for `on_train_batch_end`.
        for argument in getattr(closure, "args", ()):
            if hasattr(argument, "consume_result"):
                stack.callback(setattr, argument, "_result", argument._result)
        yield


def _copied(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else copy(value)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
