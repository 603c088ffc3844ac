"""Running the step while recording its tensors, or with one of them replaced."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce, wraps
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchstab.data.batches import BatchContents
from torchstab.isolation.patches import Patches
from torchstab.isolation.torch_internals import tree_flatten, tree_leaves, tree_unflatten
from torchstab.measures.flow import DataFlow
from torchstab.measures.loss_capture import LossCall, LossCapture, StepResult
from torchstab.measures.step import Step

_LATEST_OUTPUTS = 32
"""A prediction is among the last things that a model computes, so only these are held."""


class Origin(Enum):
    """Where a tensor comes from, and so what the `name` of its `TensorPlace` is."""

    BATCH = auto()
    """The prepared batch. The name is the path of keys to it."""
    MODULE = auto()
    """What a module returned inside the step. The name is as in `named_modules`."""
    LOSS = auto()
    """An argument of the step's main loss function: "input" or "target"."""
    PREDICT = auto()
    """The user's `predict=`."""
    FORWARD = auto()
    """The model, called outside the step on the tensor of the batch that has this path."""


class TensorPlace(NamedTuple):
    """Where to find a tensor. `call` counts a module's runs, and `output` its outputs."""

    origin: Origin
    name: Any = None
    call: int = 0
    output: int = 0

    @property
    def is_outside_step(self) -> bool:
        """Whether it takes a call of its own: see `call_outside_step`."""
        return self.origin in (Origin.PREDICT, Origin.FORWARD)

    def __str__(self) -> str:
        if self.origin is Origin.MODULE:
            return f"the output of `{self.name}`" if self.name else "the model's output"
        if self.origin is Origin.LOSS:
            return f"the loss function's {self.name}"
        if self.origin is Origin.PREDICT:
            return "what predict= returns"
        field = "batch" + "".join(f"[{key!r}]" for key in self.name)
        return field if self.origin is Origin.BATCH else f"model({field})"


INPUT, TARGET = TensorPlace(Origin.LOSS, "input"), TensorPlace(Origin.LOSS, "target")


@dataclass
class Recording:
    """One run of the step: its result, its main call of a loss function, and its tensors."""

    result: StepResult | None
    call: LossCall | None
    tensors: dict[TensorPlace, Tensor]


def fields_of(batch: Any) -> dict[TensorPlace, Tensor]:
    """The tensors of a prepared batch."""
    leaves = BatchContents(batch).leaves.items()
    return {
        TensorPlace(Origin.BATCH, path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)
    }


def module_at(model: nn.Module, name: str) -> nn.Module:
    """As `get_submodule`, which a scripted module lacks."""
    return reduce(getattr, filter(None, name.split(".")), model)


def record(
    step: Step,
    rows: Sequence[int],
    places: Collection[TensorPlace] = (),
    seed: int | None = None,
    flow: DataFlow | None = None,
) -> Recording:
    """Run the step on a batch.

    Args:
        step: It is not run itself if it has no loss.
        rows: The examples.
        places: What to record besides the loss function's arguments. Of a module, every output.
        seed: As for `Step.batch`.
        flow: If given, it follows the step, with each recorded tensor marked by its place.
    """
    batch, outputs = step.batch(rows, seed), dict[TensorPlace, Tensor]()
    tensors = fields_of(batch) if places else {}
    for place in places:
        if place.is_outside_step:
            tensors[place] = call_outside_step(step, step.batch(rows, seed), place, flow)
    following = _following(flow, batch)
    if not step.method.has_loss:
        return Recording(None, None, tensors)

    def note(place: TensorPlace, output: Tensor) -> Tensor:
        if flow is not None:
            flow.mark(output, place)
        outputs[place] = output.detach().clone()  # The step may go on to change it in place.
        if len(outputs) > _LATEST_OUTPUTS:
            del outputs[next(iter(outputs))]
        return output

    modules = {place.name for place in places if place.origin is Origin.MODULE}
    with following, _intercepting(step.scorer.model, modules, note):
        result = step.run(batch)
    if call := step.method.main_call(result) if result else None:
        tensors[INPUT], tensors[TARGET] = call.arguments["input"], call.arguments["target"]
    return Recording(result, call, tensors | outputs)


def call_outside_step(
    step: Step, batch: Any, place: TensorPlace, flow: DataFlow | None = None
) -> Tensor:
    """The first tensor that `predict=`, or the model itself, returns for a prepared batch."""
    model, predict = step.scorer.model, step.sample.data.description.predict
    with torch.no_grad(), _following(flow, batch):
        if place.origin is Origin.FORWARD:
            output = model(BatchContents(batch).leaves[place.name])
        else:
            assert predict is not None
            output = predict(model, batch)
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    if not tensors:
        raise TypeError(f"it returned {type(output).__name__}, not a tensor")
    # A model of transformers returns its loss first.
    return next((tensor for tensor in tensors if tensor.ndim), tensors[0])


def gradient_at(
    step: Step,
    batch: Any,
    place: TensorPlace,
    values: Tensor,
    capture: LossCapture | None = None,
    flow: DataFlow | None = None,
) -> Tensor:
    """The gradient of the step's loss with respect to a module's output, if that were `values`."""
    leaf = values.detach().clone().requires_grad_()

    def replace(found: TensorPlace, output: Tensor) -> Tensor:
        if found != place:
            return output
        torch.set_grad_enabled(True)
        return leaf.clone()

    with _following(flow, batch):
        with _intercepting(step.scorer.model, [place.name], replace):
            loss = step.loss(batch, capture)
        if loss is None or not loss.requires_grad:
            return torch.zeros_like(leaf)
        seed = torch.ones_like(loss)
        return torch.autograd.grad(loss, leaf, seed, materialize_grads=True)[0]


def _following(flow: DataFlow | None, batch: Any) -> AbstractContextManager[object]:
    if flow is None:
        return nullcontext()
    for place, tensor in fields_of(batch).items():
        flow.mark(tensor, place)
    return flow


@contextmanager
def _intercepting(
    model: nn.Module, names: Collection[str], change: Callable[[TensorPlace, Tensor], Tensor]
) -> Iterator[None]:
    """Pass the modules' outputs through `change`. A hook would miss a direct call of `forward`."""

    def intercepted(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        calls = count()

        @wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            output, number = forward(*args, **kwargs), next(calls)
            leaves, structure = tree_flatten(output)
            changed = [
                change(TensorPlace(Origin.MODULE, name, number, index), leaf)
                if isinstance(leaf, Tensor) and leaf.is_floating_point()
                else leaf
                for index, leaf in enumerate(leaves)
            ]
            is_same = all(new is old for new, old in zip(changed, leaves, strict=True))
            return output if is_same else tree_unflatten(changed, structure)

        return call

    patches = Patches()
    try:
        for name in names:
            module = module_at(model, name)
            if callable(forward := getattr(module, "forward", None)):
                patches.set(module, "forward", intercepted(name, forward))
        yield
    finally:
        patches.undo()
