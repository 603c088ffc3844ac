"""When folds train as one stack, and when they go on one by one.

Each fold stays a whole `ShadowTrainer`, which runs every hook outside the training batches. A stack
takes over only the batches, after it has given what ordinary shadows give, and only until a step
does something that it cannot follow. That step is then taken one by one, as are all after it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from torchstab.callbacks.lightning.original import LightningRun
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.callbacks.lightning.stacked_step import StackedStep
from torchstab.errors import describe
from torchstab.isolation.copying import copy_batch
from torchstab.isolation.surroundings import Mark, Sandbox
from torchstab.shadows.control import Pair, differ_by_rounding
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.stack import NotStackableError
from torchstab.shadows.versions import Versions

TRIAL_STEPS = 2
# In weights and activations of one fold. A stack saves Python's time and adds none of the CPU's,
# which past this size is nearly all. The limit is not a timing, so that a seed repeats its run.
_LARGEST_ON_CPU = 2**20
_LARGEST_ON_ACCELERATOR = 2**24


class _Way(Enum):
    TRIAL = auto()
    STACKED = auto()
    ONE_BY_ONE = auto()


class Stacking:
    """Takes the training batches of the shadows that may be stacked, where it can."""

    def __init__(self, run: LightningRun, lockstep: Lockstep) -> None:
        self._run = run
        self._lockstep = lockstep
        self._folds = [shadow for shadow in lockstep.shadows if shadow.may_stack]
        self._way = _Way.TRIAL if len(self._folds) > 1 else _Way.ONE_BY_ONE
        self._agreed_steps = 0
        self._step: StackedStep | None = None
        self._sandbox: Sandbox | None = None

    @contextmanager
    def batch(self, start: Mark | None, versions: Versions) -> Iterator[Sequence[Shadow]]:
        """The model has done a batch. Yield the shadows that must still take it one by one."""
        awake = self._lockstep.awake
        folds = [fold for fold in self._folds if not fold.has_ended]
        is_ready = len(folds) > 1 and all(fold.is_awake for fold in folds)
        if self._way is _Way.ONE_BY_ONE or start is None or not is_ready:
            yield awake
            return
        step = self._attempt(folds, start, [versions.peek(fold) for fold in folds])
        if step is None:
            yield awake
        elif self._way is _Way.STACKED:
            yield [shadow for shadow in awake if shadow not in folds]
        else:
            yield awake
            self._judge(step, folds)

    def _attempt(self, folds: list[Shadow], start: Mark, batches: list[Any]) -> StackedStep | None:
        """Take the batch as a stack. On trial, that leaves the folds as they are."""
        surroundings = self._run.surroundings
        sandbox = self._sandbox = self._sandbox or surroundings.sandbox()
        with surroundings.aside() as left:
            try:
                with sandbox.turn(start):
                    step = self._step or self._stack(folds, batches[0])
                    gradients = step.backward(step.forward(batches))
                    if self._way is _Way.TRIAL:
                        step.update(gradients, not self._run.internals.is_accumulating)
                if not surroundings.streams.is_at(left.random):
                    raise NotStackableError("a stack draws other random numbers than the model")
                if sandbox.has_own_state:
                    raise NotStackableError("the step changes state outside the module")
            except NotStackableError as error:
                cause = str(error)
            except Exception as error:  # `vmap` has many ways to say that it cannot.
                cause = f"the step cannot be stacked ({describe(error)})"
            else:
                if self._way is _Way.STACKED:
                    with sandbox.turn(left):
                        self._commit(step, gradients)
                return step
        self._give_up(cause)
        return None

    def _commit(self, step: StackedStep, gradients: Sequence[Tensor | None]) -> None:
        internals = self._run.internals
        try:
            step.update(gradients, not internals.is_accumulating)
            step.finish(not internals.is_accumulating, internals.is_last_batch)
        except Exception as error:  # Half a step cannot be taken again.
            self._lockstep.report_trouble(f"A step of the stacked folds raised {describe(error)}.")

    def _stack(self, folds: list[Shadow], batch: Any) -> StackedStep:
        if any(fold.sandbox is None or fold.sandbox.has_own_state for fold in folds):
            raise NotStackableError("each has its own state outside the module")
        trainers = [ShadowTrainer.of(fold) for fold in folds]
        if self._way is _Way.TRIAL and not self._agreed_steps:
            self._require_small(trainers[0], batch)
        for trainer in trainers:
            trainer.internals.take_decisions(self._run.internals)
        step = StackedStep(self._run, trainers)
        if self._way is _Way.STACKED:
            self._step = step
            step.stack.lend(step.models)
            for trainer in trainers:
                trainer.before_use = self._hand_back
        return step

    def _require_small(self, trainer: ShadowTrainer, batch: Any) -> None:
        on_cpu = self._run.trainer.strategy.root_device.type == "cpu"
        room = _LARGEST_ON_CPU if on_cpu else _LARGEST_ON_ACCELERATOR
        room -= sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
        if room > 0:
            alone = StackedStep(self._run, [trainer])
            copy = alone.copy
            with self._run.surroundings.scratch(), torch.compiler.set_stance("force_eager"):
                room -= _activations(
                    copy.module, lambda: copy.step(copy.prepare(copy_batch(batch)))
                )
            alone.release()
        if room < 0:
            raise NotStackableError("that is as fast for a model of this size")

    def _judge(self, step: StackedStep, folds: list[Shadow]) -> None:
        """Compare the stack's trial with what the folds have just done one by one."""
        is_coarse = self._run.trainer.precision not in ("32-true", "64-true")
        stack = step.stack
        step.release()
        for number, (fold, model) in enumerate(zip(folds, step.models, strict=True)):
            own = dict(model.named_parameters()) | dict(model.named_buffers())
            weights, buffers = (
                [Pair.of(name, own[name], stacked, number) for name, stacked in tensors.items()]
                for tensors in (stack.parameters, stack.buffers)
            )
            agrees = differ_by_rounding(weights, is_coarse) and differ_by_rounding(
                buffers, is_coarse
            )
            if not (fold.is_awake and agrees):
                self._give_up("a stack did not give what they gave")
                return
        self._agreed_steps += not self._run.internals.is_accumulating
        if self._agreed_steps == TRIAL_STEPS:
            self._way = _Way.STACKED
            for fold in self._folds:
                fold.stacking, fold.was_stacked = "as one stack", True

    def _hand_back(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.write()

    def _give_up(self, cause: str) -> None:
        self._hand_back()
        if self._sandbox is not None:
            self._sandbox.close()
        step = self._run.internals.logged_steps
        before = f"as one stack up to step {step}, then " if self._way is _Way.STACKED else ""
        self._way = _Way.ONE_BY_ONE
        for fold in self._folds:
            fold.stacking, fold.was_stacked = f"{before}one by one, because {cause}", False


def _activations(module: nn.Module, run: Callable[[], object]) -> int:
    """How many numbers the innermost modules give out while `run` runs."""
    sizes: list[int] = []

    def count(part: nn.Module, inputs: object, output: object) -> None:
        outputs = output if isinstance(output, tuple) else [output]
        sizes.extend(each.numel() for each in outputs if isinstance(each, Tensor))

    for part in module.modules():
        if next(part.children(), None) is None:
            part.register_forward_hook(count)
    run()
    return sum(sizes)
