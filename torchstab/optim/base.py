"""What the four optimizers share: checked groups, versioned state and `solution()`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from torchstab.errors import require_number

Group = dict[str, Any]
Closure = Callable[[], Any]

FORMAT_VERSION = 1


class SolutionOptimizer(Optimizer):
    """An optimizer whose output may differ from the point that its parameters hold in training."""

    _algorithm: str

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        # Counters and seeds are plain numbers in the groups, which every copy and save keeps.
        defaults = {**defaults, "format": f"{self._algorithm}/{FORMAT_VERSION}"}
        self._check_group(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, after checking its options as the constructor's are checked."""
        options = {**self.defaults, **param_group}
        self._check_group(options)
        super().add_param_group(options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state. One saved inside `solution()` also puts back the training parameters."""
        for group in state_dict["param_groups"]:
            if group.get("format") != self.defaults["format"]:
                raise ValueError(
                    f"This optimizer loads states of format {self.defaults['format']!r}, and this "
                    f"one has format {group.get('format')!r}. Resume with the optimizer that "
                    "saved it, or load only the model's weights."
                )
        super().load_state_dict(state_dict)
        self.release_solution()

    @contextmanager
    def solution(self) -> Iterator[None]:
        """Put the algorithm's output in the parameters, and restore them exactly on leaving.

        The output is NAG's iterate, or ProximalPoint's average. For the other methods it is the
        parameters as they stand.
        """
        nested = self.holds_solution
        self.hold_solution()
        try:
            yield
        finally:
            if not nested:
                self.release_solution()

    @property
    def holds_solution(self) -> bool:
        """Whether the parameters have been set aside for the algorithm's output."""
        return any("training_value" in state for state in self.state.values())

    @torch.no_grad()
    def hold_solution(self) -> None:
        """Enter `solution()`, for hooks that cannot use a `with` block."""
        if self.holds_solution:
            return
        for parameter, state in self.state.items():
            output = self._output(parameter, state)
            if output is not None:
                state["training_value"] = parameter.clone()
                parameter.copy_(output)

    @torch.no_grad()
    def release_solution(self, *, keep_edits: bool = False) -> None:
        """Undo `hold_solution()`.

        Args:
            keep_edits: Leave as they are the parameters that were given other values meanwhile.
        """
        for parameter, state in self.state.items():
            value = state.pop("training_value", None)
            if value is None:
                continue
            output = self._output(value, state) if keep_edits else None
            if output is None or torch.equal(parameter, output.to(parameter)):
                parameter.copy_(value)

    def _check_can_step(self) -> None:
        if self.holds_solution:
            raise RuntimeError(
                f"{type(self).__name__} cannot step while its parameters hold the solution. "
                "Leave the `with optimizer.solution():` block, or call release_solution()."
            )

    def _output(self, parameter: Tensor, state: dict[str, Any]) -> Tensor | None:
        """The algorithm's output for one parameter, where it is not the parameter itself."""
        return None

    def _check_group(self, group: Group) -> None:
        """Refuse bad options, and make the good ones plain numbers that load with weights_only."""
        for name in ("lr", "weight_decay"):
            group[name] = require_number(name, group[name], least=0)


class ExplicitOptimizer(SolutionOptimizer):
    """An optimizer that needs one gradient per step."""

    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the loss of `closure`, if one is given."""
        self._check_can_step()
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for index, group in enumerate(self.param_groups):
                self._update(index, group)
        return loss

    def _update(self, index: int, group: Group) -> None:
        """Move one group's parameters along the gradients that they hold."""
        raise NotImplementedError


def dense_gradient(parameter: Tensor) -> Tensor:
    """A parameter's gradient. Momentum, noise and decay reach every row, so none stays sparse."""
    gradient = parameter.grad
    if gradient is None:
        return torch.zeros_like(parameter)
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def check_real_and_whole(parameter: Tensor, optimizer: Optimizer) -> None:
    """Refuse parameters that cannot be read as one vector of real numbers."""
    if parameter.is_complex():
        raise ValueError(
            f"{type(optimizer).__name__} does not support complex parameters. Store them as "
            "real pairs, and use torch.view_as_complex in the model."
        )
    if hasattr(parameter, "device_mesh"):
        raise ValueError(
            f"{type(optimizer).__name__} does not support sharded (DTensor) parameters. Use DDP."
        )


def spans_ranks(group: Group) -> bool:
    """Whether this group's parameters are replicas, to be kept equal over several processes."""
    distributed = torch.distributed
    return bool(
        group["sync_ranks"]
        and distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )
