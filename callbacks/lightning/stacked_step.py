"""One training batch of several shadows as one computation, without Lightning's loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstab.callbacks.lightning.dependence import TRANSFER_HOOKS, names_metrics
from torchstab.callbacks.lightning.internals import Internals, datamodule_of
from torchstab.callbacks.lightning.namespaces import overrides
from torchstab.callbacks.lightning.original import LightningRun
from torchstab.callbacks.lightning.scoring import ModuleCopy, stop_logging
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.callbacks.lightning.stand_ins import share_bulk, silence
from torchstab.isolation.torch_internals import has_hooks, tree_flatten, tree_unflatten
from torchstab.shadows.stack import ELEMENTWISE, NotStackableError, Stack, StackedOptimizer
from torchstab.shadows.stack_functions import StackFunctions
from torchstab.shadows.template import Hidden, Template

_CALLBACK_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)
_MODULE_STEP_HOOKS = (
    *_CALLBACK_STEP_HOOKS,
    *TRANSFER_HOOKS,
    "backward",
    "configure_gradient_clipping",
    "clip_gradients",
    "optimizer_step",
    "optimizer_zero_grad",
)
_PRECISIONS = ("Precision", "DoublePrecision", "HalfPrecision", "MixedPrecision")


class StackedStep:
    """Holds the shadows' weights, gradients and optimizer state from its making until `write`.

    Raises:
        NotStackableError: If a step of these trainers does more than a stack can.
    """

    def __init__(self, run: LightningRun, trainers: Sequence[ShadowTrainer]) -> None:
        self._trainers = trainers
        first = trainers[0]
        _require_plain_step(run, first)
        self.models = [trainer.model for trainer in trainers]
        self._snapshotter = snapshotter = run.snapshotter()
        # The first shadow's counters, which the model's have already left behind.
        view = snapshotter.substitute(first.trainer, silence(first.internals.view(), run.trainer))
        share_bulk(snapshotter, first.trainer, ())
        module = snapshotter(first.model)
        view.strategy.connect(module)
        Internals(view).hide_own_state(Hidden)
        stop_logging(module)
        self.copy = ModuleCopy(module, None)
        self._template = Template(module, self.models)
        self.stack = Stack(self.models, module)
        optimizers = [trainer.trainer.optimizers[0] for trainer in trainers]
        self._optimizer = StackedOptimizer(self.stack, self.models, optimizers)
        self._metric_arguments: list[Tensor] = []

    def forward(self, batches: Sequence[Any]) -> Tensor:
        """Each shadow's loss on its own batch. If it raises, it has changed nothing."""
        self._optimizer.require_same_settings()
        tensors, rebuild = _stack_batches(batches)
        index = self._trainers[0].internals.batches_begun_in_epoch
        calls = self._template.metric_calls
        calls.clear()

        def step(module: object, own: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            output = self.copy.step(rebuild(own), index)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise NotStackableError("the step returned no loss")
            return loss, [
                leaf.detach() for leaf in tree_flatten(calls)[0] if isinstance(leaf, Tensor)
            ]

        self._buffers = self.stack.copied_buffers()
        with torch.compiler.set_stance("force_eager"), StackFunctions():
            losses, self._metric_arguments = self.stack.map(
                step, self.copy.prepare(tensors), buffers=self._buffers
            )
        self._template.require_unchanged()
        assert isinstance(losses, Tensor)
        return losses

    def backward(self, losses: Tensor) -> Sequence[Tensor | None]:
        """The gradients of `forward`'s losses. This changes nothing either."""
        total = losses.sum() / self._trainers[0].trainer.accumulate_grad_batches
        parameters = list(self.stack.parameters.values())
        gradients = torch.autograd.grad(total, parameters, allow_unused=True)
        if any(g is not None and g.layout is not torch.strided for g in gradients):
            raise NotStackableError("their gradients are sparse")
        return gradients

    def update(self, gradients: Sequence[Tensor | None], steps: bool) -> None:
        """Take in the gradients and `forward`'s buffers, and with `steps` step the optimizer."""
        first = self._trainers[0]
        trainer, stack = first.trainer, self.stack
        starts_afresh = (
            first.internals.batches_begun_in_epoch % trainer.accumulate_grad_batches == 0
        )
        for parameter, gradient in zip(stack.parameters.values(), gradients, strict=True):
            if starts_afresh or parameter.grad is None:
                parameter.grad = None if gradient is None else gradient.contiguous()
            elif gradient is not None:
                parameter.grad = parameter.grad + gradient
        for name, buffer in self._buffers.items():
            stack.buffers[name].copy_(buffer)
        if steps:
            if trainer.gradient_clip_val:
                by_norm = (trainer.gradient_clip_algorithm or "norm") == "norm"
                stack.clip_gradients(trainer.gradient_clip_val, by_norm)
            self._optimizer.step()

    def finish(self, steps: bool, is_last: bool) -> None:
        """Do what else each shadow's loop would have: metrics, counters and schedulers."""
        if steps:
            self._optimizer.count_step()
        leaves, layout = tree_flatten(self._template.metric_calls)
        for number, trainer in enumerate(self._trainers):
            own = (tensor[number] for tensor in self._metric_arguments)
            calls = tree_unflatten(
                [next(own) if isinstance(v, Tensor) else v for v in leaves], layout
            )
            for path, args, kwargs in calls:
                trainer.model.get_submodule(path).update(*args, **kwargs)  # type: ignore[operator]
            trainer.internals.count_batch(steps, is_last)

    def write(self) -> None:
        """Give each shadow its own tensors back."""
        for number, model in enumerate(self.models):
            self.stack.write(number, model)
        self._optimizer.write()
        self.release()

    def release(self) -> None:
        """Free the template."""
        self._snapshotter.release()


def _require_plain_step(run: LightningRun, shadow: ShadowTrainer) -> None:
    trainer, module = shadow.trainer, shadow.model
    datamodule = datamodule_of(trainer)
    hooks = [hook for hook in _MODULE_STEP_HOOKS if overrides(module, hook)]
    hooks += [hook for hook in TRANSFER_HOOKS if datamodule and overrides(datamodule, hook)]
    hooks += [hook for hook in _CALLBACK_STEP_HOOKS for c in shadow.mirrored if overrides(c, hook)]
    plugin, optimizers = trainer.precision_plugin, trainer.optimizers
    logged = [name.partition(".")[2] for name in shadow.internals.logged_names if "_step." in name]
    monitors = [config.monitor or "" for config in trainer.lr_scheduler_configs]
    obstacles = {
        "there are several processes": run.processes.count > 1,
        "optimization is manual": not module.automatic_optimization or len(optimizers) != 1,
        f"{next(iter(hooks), '')} runs at every step": hooks,
        "each has its own gradient scaler": getattr(plugin, "scaler", None) is not None,
        f"of {type(plugin).__name__}": type(plugin).__name__ not in _PRECISIONS,
        "the optimizer mixes the entries of a parameter, or is not known not to": any(
            type(optimizer) not in ELEMENTWISE for optimizer in optimizers
        ),
        "the optimizer has hooks": any(map(has_hooks, optimizers)),
        "a parameter has hooks": any(map(has_hooks, module.parameters())),
        "training reads what the step logs": logged
        and (
            names_metrics([module, *shadow.mirrored])
            or any(monitor.startswith(tuple(logged)) for monitor in monitors)
        ),
    }
    if cause := next((cause for cause, applies in obstacles.items() if applies), None):
        raise NotStackableError(cause)


def _stack_batches(batches: Sequence[Any]) -> tuple[list[Tensor], Any]:
    """The batches' tensors, stacked; and a function that makes one batch of such tensors again."""
    flat = [tree_flatten(batch) for batch in batches]
    leaves, layout = flat[0]
    if any(other != layout for _, other in flat):
        raise NotStackableError("their batches differ in form")
    stacked = []
    for column in zip(*(own for own, _ in flat), strict=True):
        if not isinstance(column[0], Tensor):
            if not all(isinstance(v, int | float | str | None) and v == column[0] for v in column):
                raise NotStackableError("their batches differ in more than tensors")
        elif any(tensor.shape != column[0].shape for tensor in column):
            raise NotStackableError("their batches differ in shape")
        else:
            stacked.append(torch.stack(column))

    def rebuild(tensors: Sequence[Tensor]) -> Any:
        own = iter(tensors)
        return tree_unflatten([next(own) if isinstance(v, Tensor) else v for v in leaves], layout)

    return stacked, rebuild
