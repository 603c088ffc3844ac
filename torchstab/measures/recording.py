"""Running the step while recording its tensors, or with one of them replaced."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from functools import reduce, wraps
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchstab.data.batches import BatchContents
from torchstab.isolation.patches import Patches
from torchstab.isolation.torch_internals import tree_flatten, tree_leaves, tree_unflatten
from torchstab.measures.flow import DataFlow, PythonValues
from torchstab.measures.loss_capture import LossCapture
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


class Recording:
    """Runs the step on a batch, unless it has no loss, and holds its result and its tensors.

    Args:
        step: The step.
        rows: The examples, of the step's sample.
        places: What to record besides the loss function's arguments. Of a module, every output.
        seed: As for `Step.batch`.
        flow: If given, it follows every run, with each recorded tensor marked by its place.
        can_replay: Whether to note the random state, which `replayed` needs.

    Attributes:
        result: None if there is no loss, or the step skipped the batch.
        call: The step's main call of a loss function, if any.
        tensors: What was recorded, in the order in which it was computed.
    """

    def __init__(
        self,
        step: Step,
        rows: Sequence[int],
        places: Collection[TensorPlace] = (),
        seed: int | None = None,
        flow: DataFlow | None = None,
        can_replay: bool = False,
    ) -> None:
        self.step, self.rows, self.flow, self._seed = step, rows, flow, seed
        self._draws = step.streams.capture() if can_replay else None
        batch, outputs = self._batch(), dict[TensorPlace, Tensor]()
        self.tensors = fields_of(batch) if places else {}
        for place in places:
            if place.origin in (Origin.PREDICT, Origin.FORWARD):
                self.call_outside_step(place, self._batch())

        def note(place: TensorPlace, output: Tensor) -> Tensor:
            if flow is not None:
                flow.mark(output, place)
            outputs[place] = output.detach().clone()  # The step may go on to change it in place.
            if len(outputs) > _LATEST_OUTPUTS:
                del outputs[next(iter(outputs))]
            return output

        modules = {place.name for place in places if place.origin is Origin.MODULE}
        with flow or nullcontext(), _intercepting(step.scorer.model, modules, note):
            self.result = step.run(batch) if step.method.has_loss else None
        self.call = call = step.method.main_call(self.result) if self.result else None
        if call is not None:
            self.tensors |= {INPUT: call.arguments["input"], TARGET: call.arguments["target"]}
        self.tensors |= outputs

    def sources(self, of: TensorPlace | Tensor) -> frozenset[Hashable]:
        """The marks of all that a tensor was computed from."""
        assert self.flow is not None
        return self.flow.sources(of if isinstance(of, Tensor) else self.tensors[of])

    def inputs(self, of: TensorPlace | Tensor) -> set[TensorPlace]:
        """The tensors of the batch that one was computed from."""
        places = (source for source in self.sources(of) if isinstance(source, TensorPlace))
        return {place for place in places if place.origin is Origin.BATCH}

    def python_values(self, of: TensorPlace) -> set[PythonValues]:
        """The lists, numbers and arrays that a tensor was computed from."""
        return {source for source in self.sources(of) if isinstance(source, PythonValues)}

    @contextmanager
    def replayed(self) -> Iterator[Any]:
        """Yield the batch once more. Inside, the random draws are those of the recorded run."""
        assert self._draws is not None
        with self.step.streams.preserved():
            self.step.streams.restore(self._draws)
            yield self._batch()

    def call_outside_step(self, place: TensorPlace, batch: Any) -> Tensor:
        """Record the first tensor that `predict=`, or the model itself, returns for `batch`."""
        model, predict = self.step.scorer.model, self.step.sample.data.description.predict
        with torch.no_grad(), self.flow or nullcontext():
            if place.origin is Origin.FORWARD:
                output = model(BatchContents(batch).leaves[place.name])
            else:
                assert predict is not None
                output = predict(model, batch)
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        if not tensors:
            raise TypeError(f"it returned {type(output).__name__}, not a tensor")
        # A model of transformers returns its loss first.
        self.tensors[place] = next((tensor for tensor in tensors if tensor.ndim), tensors[0])
        return self.tensors[place]

    def gradient_at(
        self, place: TensorPlace, values: Tensor, capture: LossCapture | None
    ) -> Tensor:
        """The gradient of the loss with respect to a module's output, if that were `values`."""
        leaf = values.detach().clone().requires_grad_()

        def replace(found: TensorPlace, output: Tensor) -> Tensor:
            if found != place:
                return output
            torch.set_grad_enabled(True)
            return leaf.clone()

        with self.replayed() as batch, self.flow or nullcontext():
            with _intercepting(self.step.scorer.model, [place.name], replace):
                loss = self.step.loss(batch, capture)
            if loss is None or not loss.requires_grad:
                return torch.zeros_like(leaf)
            seed = torch.ones_like(loss)
            return torch.autograd.grad(loss, leaf, seed, materialize_grads=True)[0]

    def _batch(self) -> Any:
        batch = self.step.batch(self.rows, self._seed)
        if self.flow is not None:
            for place, tensor in fields_of(batch).items():
                self.flow.mark(tensor, place)
        return batch


def fields_of(batch: Any) -> dict[TensorPlace, Tensor]:
    """The tensors of a prepared batch."""
    leaves = BatchContents(batch).leaves.items()
    return {
        TensorPlace(Origin.BATCH, path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)
    }


def module_at(model: nn.Module, name: str) -> nn.Module:
    """As `get_submodule`, which a scripted module lacks."""
    return reduce(getattr, filter(None, name.split(".")), model)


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
