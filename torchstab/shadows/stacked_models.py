"""Copies of one model as stacked tensors, which one `vmap` call runs together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call, vmap


class StackedModels:
    """`count` copies of the trainable parameters and the buffers of `template`.

    Args:
        template: Its code runs for all the copies, and they share its frozen weights.
        count: The size of the dimension that each tensor gets in front.

    Attributes:
        parameters: The trainable ones, by name.
        buffers: By name.
    """

    def __init__(self, template: nn.Module, count: int) -> None:
        def repeated(tensor: Tensor) -> Tensor:
            return tensor.detach().expand(count, *tensor.shape).clone().contiguous()

        self._caller = _Caller(template)
        trainable = ((name, p) for name, p in template.named_parameters() if p.requires_grad)
        self.parameters = {name: repeated(p).requires_grad_() for name, p in trainable}
        self.buffers = {name: repeated(buffer) for name, buffer in template.named_buffers()}

    def map(
        self,
        function: Callable[[Any, Any], Any],
        batch: Any,
        batch_dim: int | None = 0,
        buffers: dict[str, Tensor] | None = None,
    ) -> Any:
        """Stack `function(model, batch)` over the models, with the same random draws.

        Args:
            function: Returns tensors.
            batch: Tensors in containers.
            batch_dim: 0 for a batch of each model's own, None for one that they share.
            buffers: To be used and changed in the place of the stack's own.
        """
        buffers = self.buffers if buffers is None else buffers

        def one(state: dict[str, Tensor], batch: Any) -> Any:
            used = dict(state)
            output = functional_call(self._caller, used, (function, batch))
            # A module may rebind a buffer, as in `self.mean = ...`, and not write into it.
            for name, buffer in state.items():
                if used[name] is not buffer:
                    buffer.copy_(used[name].detach())
            return output

        state = {f"model.{name}": value for name, value in (self.parameters | buffers).items()}
        return vmap(one, in_dims=(0, batch_dim), randomness="same")(state, batch)

    def copied_buffers(self) -> dict[str, Tensor]:
        """The buffers as they stand, for a pass that must leave no trace."""
        return {name: buffer.clone() for name, buffer in self.buffers.items()}

    def write(self, number: int, model: nn.Module) -> None:
        """Give `model` the values of the copy at `number`."""
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, stacked in (self.parameters | self.buffers).items():
            own[name].data = stacked.detach()[number].clone()


class _Caller(nn.Module):
    """Lets `functional_call`, which only calls `forward`, run any function of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        return function(self.model, batch)
