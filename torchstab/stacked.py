"""Train a small model and many shadows as one batched computation, with `torch.func`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from torchstab.optim import SGLD, ProximalPoint
from torchstab.shadows.stack import ELEMENTWISE
from torchstab.swaps import Swap

__all__ = ["StackedRun"]

BatchFunction = Callable[[Any, tuple[Tensor, ...]], Tensor]
"""Takes the model and a batch, which has one tensor for each of the dataset's."""

# ProximalPoint's line search mixes the models, but their summed problem has each one's solution.
_SEPARABLE = (*ELEMENTWISE, ProximalPoint)


class StackedRun:
    """A model and a shadow for each swap, stepped together as one stack.

    A small model spends its time in Python, not in arithmetic, so fifty shadows cost little more
    than a few. They share their start, batch order, dropout masks and SGLD noise, and match
    separate runs up to rounding (with ProximalPoint, up to its `tol`). Memory grows with the
    number of shadows, for activations too: use `StabilityMonitor` for large models.

    Args:
        model: The model at its starting weights. It is copied, and stays as it is.
        loss: `loss(model, batch)` gives the batch's mean loss, in operations that `vmap` supports.
        dataset: The training set, on the model's device.
        swaps: One for each shadow. A `source` must be a `TensorDataset` like `dataset`.
        optimizer: Builds the optimizer from a list of the trainable parameters, in the model's
            order: one of torchstab's, or one of torch's that treats each entry alone.

    Attributes:
        optimizer: That optimizer, to attach a scheduler to.

    Example:
        >>> data = TensorDataset(torch.tensor([[1.0], [-1.0]]))
        >>> run = StackedRun(
        ...     nn.Linear(1, 1),
        ...     lambda model, batch: model(batch[0]).mean(),
        ...     data,
        ...     [Swap(0, 1), Swap(0, 0)],
        ...     lambda parameters: torch.optim.SGD(parameters, lr=0.5),
        ... )
        >>> losses = run.step()
        >>> run.distances()
        tensor([0.5000, 0.0000])
    """

    def __init__(
        self,
        model: nn.Module,
        loss: BatchFunction,
        dataset: TensorDataset,
        swaps: Sequence[Swap],
        optimizer: Callable[[list[Tensor]], Optimizer],
    ) -> None:
        self.swaps = list(swaps)
        self._columns, self._rows = _pooled(dataset, self.swaps)
        self._hits = torch.zeros(len(self.swaps), dtype=torch.int64)
        self._loss = loss
        # Its code runs for all the models, and they share its frozen weights.
        self._template = template = _Caller(copy.deepcopy(model))
        template.zero_grad()

        def stacked(tensor: Tensor) -> Tensor:
            return tensor.detach().expand(len(self._rows), *tensor.shape).clone().contiguous()

        trainable = ((name, p) for name, p in template.named_parameters() if p.requires_grad)
        self._parameters = {name: stacked(p).requires_grad_() for name, p in trainable}
        self._buffers = {name: stacked(buffer) for name, buffer in template.named_buffers()}
        with torch.random.fork_rng(devices=[]):  # SGLD draws a seed, and is built again below.
            self.optimizer = optimizer(list(self._parameters.values()))
        stepped = {p for group in self.optimizer.param_groups for p in group["params"]}
        if not stepped <= set(self._parameters.values()):
            raise ValueError(
                "optimizer= must use the parameters that it is given, not the model's own: "
                "lambda parameters: SGD(parameters, lr=0.1)."
            )
        self._unswapped: dict[Tensor, Tensor] = {}
        if type(self.optimizer) is SGLD:
            self._unswapped = {stack.detach()[0]: stack for stack in self._parameters.values()}
            self.optimizer = optimizer(list(self._unswapped))
        elif type(self.optimizer) not in _SEPARABLE:
            raise ValueError(
                f"StackedRun cannot tell that {type(self.optimizer).__name__} keeps the models "
                f"apart. Use SGLD, {', '.join(kind.__name__ for kind in _SEPARABLE)}, or measure "
                f"with StabilityMonitor, which takes any optimizer."
            )

    @property
    def hits(self) -> Tensor:
        """For each swap, how many times a batch has held one of its examples."""
        return self._hits.clone()

    def step(self, indices: Sequence[int] | Tensor | None = None) -> Tensor:
        """Take one optimizer step on these examples, by default all of them.

        Returns:
            The model's loss, then each shadow's, on the batch before the step.
        """
        if indices is None:
            batch, hits = self._full_batch
        else:
            listed = indices.tolist() if hasattr(indices, "tolist") else indices
            batch, hits = self._batch(_checked(listed, self._rows.shape[1], "A batch"))
        self._hits += hits
        losses: list[Tensor] = []
        before = _cloned(self._buffers)

        @torch.enable_grad()
        def closure() -> Any:
            for parameter in self._parameters.values():
                parameter.grad = None
            # ProximalPoint calls this many times, and only the first may advance the buffers.
            each = self._map(self._loss, batch, 0, _cloned(before) if losses else self._buffers)
            if each.ndim != 1:
                raise ValueError("loss must return one number, the mean over the batch.")
            losses.append(each.detach())
            total = each.sum()
            total.backward()
            return total

        if self._unswapped:
            closure()
            self._step_with_shared_noise()
        else:
            self.optimizer.step(closure)
        return losses[0]

    @torch.no_grad()
    def distances(self) -> Tensor:
        """Each shadow's parameter distance from the model; NaN until its swap has been met."""
        flat = torch.cat([p.reshape(len(p), -1) for p in self._parameters.values()], dim=1)
        distances: Tensor = torch.linalg.vector_norm(flat[1:] - flat[0], dim=1)
        return distances.masked_fill(self.hits.to(distances.device) == 0, torch.nan)

    @torch.no_grad()
    def evaluate(self, function: BatchFunction, batch: Sequence[Tensor]) -> Tensor:
        """Stack `function(model, batch)` over model and shadows, in eval mode."""
        modes = {module: module.training for module in self._template.modules()}
        self._template.model.eval()
        try:
            return self._map(function, tuple(batch), None, _cloned(self._buffers))
        finally:
            for module, mode in modes.items():
                module.training = mode

    @torch.no_grad()
    def model(self, lane: int = 0) -> nn.Module:
        """A copy of one of the stack: 0 is the model, and 1 the first swap's shadow."""
        caller = copy.deepcopy(self._template)
        own = dict(caller.named_parameters()) | dict(caller.named_buffers())
        for name, stack in (self._parameters | self._buffers).items():
            own[name].data = stack[lane].clone()
        return caller.model

    def _batch(self, indices: Tensor | slice) -> tuple[tuple[Tensor, ...], Tensor]:
        """Each model's version of these examples, and how many of them each swap replaces."""
        rows = self._rows[:, indices]
        return tuple(column[rows] for column in self._columns), (rows[1:] != rows[0]).sum(dim=1)

    @cached_property
    def _full_batch(self) -> tuple[tuple[Tensor, ...], Tensor]:
        return self._batch(slice(None))

    def _map(
        self, function: BatchFunction, batch: Any, batch_dim: int | None, buffers: dict[str, Tensor]
    ) -> Tensor:
        """Stack `function(model, batch)` over the models, with the same random draws.

        `batch_dim` is 0 for a batch of each model's own, and None for one that they share.
        """

        def one(state: dict[str, Tensor], batch: Any) -> Any:
            used = dict(state)
            output = functional_call(self._template, used, (function, batch))
            # A module may rebind a buffer, as in `self.mean = ...`, and not write into it.
            for name, buffer in state.items():
                if used[name] is not buffer:
                    buffer.copy_(used[name].detach())
            return output

        for_all = vmap(one, in_dims=(0, batch_dim), randomness="same")
        return cast(Tensor, for_all(self._parameters | buffers, batch))

    @torch.no_grad()
    def _step_with_shared_noise(self) -> None:
        """SGLD steps the model. The noise cancels in a shadow's offset, which follows SGD."""
        offsets = {}
        for group in self.optimizer.param_groups:
            for main in group["params"]:
                stack = self._unswapped[main]
                main.grad = None if stack.grad is None else stack.grad[0]
                if stack.grad is not None:
                    lr = group["lr"]
                    pull = (stack.grad[1:] - main.grad) * (-lr if group["maximize"] else lr)
                    offsets[main] = (stack[1:] - main) * (1 - lr * group["weight_decay"]) - pull
        self.optimizer.step()
        for main, offset in offsets.items():
            self._unswapped[main][1:] = main + offset


class _Caller(nn.Module):
    """Lets `functional_call`, which only calls `forward`, run any function of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: BatchFunction, batch: Any) -> Tensor:
        return function(self.model, batch)


def _pooled(dataset: TensorDataset, swaps: Sequence[Swap]) -> tuple[list[Tensor], Tensor]:
    """The training set followed by the replacements, and the row each model reads for an index."""
    if not swaps:
        raise ValueError("StackedRun needs at least one Swap. draw_swaps() makes them.")
    _require_tensors(dataset, "dataset")
    rows = torch.arange(len(dataset)).repeat(len(swaps) + 1, 1)
    parts, end = [dataset.tensors], len(dataset)
    for lane, swap in enumerate(swaps, start=1):
        source = dataset if swap.source is None else swap.source
        _require_tensors(source, "a Swap's source")
        if _layout(source) != _layout(dataset):
            raise ValueError(
                f"The source of {swap} holds {_layout(source)}, but the dataset holds "
                f"{_layout(dataset)}. Give both the same shapes and dtypes."
            )
        taken = _checked(swap.indices, len(dataset), f"{swap}")
        parts.append(source[_checked(swap.replacements, len(source), f"{swap}")])
        rows[lane, taken] = torch.arange(end, end + len(taken))
        end += len(taken)
    return [torch.cat(column) for column in zip(*parts, strict=True)], rows


def _cloned(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _require_tensors(dataset: object, role: str) -> None:
    if type(dataset) is not TensorDataset:
        raise ValueError(
            f"StackedRun needs a TensorDataset as {role}; got {type(dataset).__name__}. Load the "
            f"examples into tensors, or measure with StabilityMonitor, which takes any Dataset."
        )


def _layout(dataset: TensorDataset) -> list[tuple[tuple[int, ...], torch.dtype]]:
    return [(tuple(column.shape[1:]), column.dtype) for column in dataset.tensors]


def _checked(indices: Sequence[Any], size: int, owner: str) -> Tensor:
    wrong = [index for index in indices if type(index) is not int or not 0 <= index < size]
    if wrong or not indices:
        raise ValueError(f"{owner} needs integer indices from 0 to {size - 1}; got {wrong[:5]}.")
    return torch.tensor(indices)
