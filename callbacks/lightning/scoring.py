"""Throw-away copies of a LightningModule, and its own loss from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from torch.optim.swa_utils import update_bn

from torchstab.callbacks.lightning.internals import LiveTrainer, Method, average_in, do_nothing
from torchstab.callbacks.lightning.mirroring import AVERAGING, SWA
from torchstab.callbacks.lightning.namespaces import MODULES, both, overridden_hooks
from torchstab.callbacks.lightning.original import LightningRun
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.callbacks.lightning.stacking import call_training_step
from torchstab.callbacks.lightning.stand_ins import off_rank_zero, share_bulk, silence
from torchstab.callbacks.solution import UseSolution, hold_solutions
from torchstab.data.batches import BatchContents
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.copying import ScoringForker, copy_batch
from torchstab.isolation.equality import are_equal
from torchstab.isolation.randomness import RandomStreams
from torchstab.measures.losses import Scorer
from torchstab.shadows.mirroring import keeps_weights
from torchstab.shadows.shadow import Shadow

_LAST_HOOKS = ("on_train_end", "on_fit_end")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


def last_hooks(holder: object, model: nn.Module) -> list[str]:
    """The hooks in which a module or a callback may put in other weights that it holds."""
    hooks = overridden_hooks(holder, *_LAST_HOOKS)
    return hooks if hooks and keeps_weights(holder, model, both("Trainer")) else []


class LightningScoring:
    """See `Scoring`."""

    loss_advice = "Define per_example_loss(batch) on the LightningModule, returning one loss each."

    def __init__(self, run: LightningRun) -> None:
        self._run = run

    def averagers(self, shadow: Shadow | None) -> list[Callback]:
        run = self._run if shadow is None else ShadowTrainer.of(shadow)
        return [c for c in run.mirrored if isinstance(c, AVERAGING) or last_hooks(c, run.model)]

    @contextmanager
    def copy(
        self, shadow: Shadow | None, forker: ScoringForker, for_loss: bool
    ) -> Iterator[Scorer]:
        """Only a copy `for_loss` runs the module's last hooks: kept weights get them later."""
        run = self._run
        source = run if shadow is None else ShadowTrainer.of(shadow)
        trainer, is_single = source.trainer, len(run.internals.loaders.flattened) == 1
        run.leave_out(forker)
        with off_rank_zero():
            view = forker.substitute(trainer, silence(run.internals.view(), run.trainer))
            share_bulk(forker, trainer)
            view.datamodule = forker(trainer.datamodule)
            view.strategy.connect(module := forker(trainer.lightning_module))
            view.strategy.optimizers = forker(trainer.optimizers)
            view.strategy.lr_scheduler_configs = forker(trainer.lr_scheduler_configs)
            copy = ModuleCopy(module, view, run.internals.join_batch if is_single else None)
            for callback in self.averagers(shadow):
                self._finish(copy, callback, forker, shadow)
            for hook in last_hooks(source.model, source.model) if for_loss else ():
                with suppress(Exception):  # It may count on what only the end of training brings.
                    getattr(module, hook)()
            _stop_logging(module)
            yield Scorer(module, copy.prepare, copy.loss)

    def _finish(
        self, copy: ModuleCopy, callback: Callback, forker: ScoringForker, shadow: Shadow | None
    ) -> None:
        module, trainer = copy.module, copy.trainer
        if isinstance(callback, UseSolution):
            hold_solutions(trainer)
        elif not isinstance(callback, SWA):
            for hook in _LAST_HOOKS:
                getattr(forker(callback), hook)(trainer, module)
        elif (average := average_in(callback)) is not None:
            # Its own hook acts only in the last epoch, after one that is for BatchNorm alone.
            callback.transfer_weights(average, module)
            loader = self._run.internals.loaders.flattened[0]
            batches = self._run.lockstep.loader_for(shadow, loader)
            _stop_logging(module)
            with torch.no_grad():
                update_bn(([batch] for batch in batches), _Stepping(copy))


@dataclass
class ModuleCopy:
    """A copy of a module on a silent trainer, whose step can log and count to no effect.

    Attributes:
        join: Puts one loader's batch into the structure that the step takes. None if the step
            takes batches of several loaders.
    """

    module: LightningModule
    trainer: LiveTrainer
    join: Callable[[Sequence[Any]], Any] | None

    def prepare(self, batch: Any) -> Any:
        """Take a batch from the loader to the step, without augmentation that is for training only.

        Transfer hooks tell by `trainer.training` whether to augment. So random ones are run as for
        validation too, and that result is taken if it has the form that the step gets in training.
        """
        if (streams := self._streams_of_hooks) is None:
            return self.transfer(batch)
        trainer, before = self.trainer, streams.capture()
        state, trainer.state = trainer.state, replace(trainer.state)  # The user's trainer has it.
        try:
            trainer.training = True
            augmented = self.transfer(copy_batch(batch))
            if are_equal(streams.capture(), before):
                return augmented
            trainer.validating = True
            with suppress(Exception):  # Validation's batches may have other parts.
                if _form(plain := self.transfer(batch)) == _form(augmented):
                    return plain
            return augmented
        finally:
            trainer.state = state

    def transfer(self, batch: Any) -> Any:
        """Take a batch from the loader to where the step expects it."""
        device = self.trainer.strategy.root_device
        batch = self.trainer.precision_plugin.convert_input(batch)
        if self.join is None:  # The transfer hooks expect all the loaders' batches.
            return move_data_to_device(batch, device)
        batch = self._hook("on_before_batch_transfer")(self.join([batch]), 0)
        batch = self._hook("transfer_batch_to_device")(batch, device, 0)
        return self._hook("on_after_batch_transfer")(batch, 0)

    def loss(self, batch: Any) -> Any:
        """A prepared batch's loss, or each of its examples'."""
        module = self.module
        if callable(own := getattr(module, "per_example_loss", None)):
            with module.trainer.precision_plugin.train_step_context():
                return own(batch)
        if not module.automatic_optimization:
            raise UnsupportedSetupError("under manual optimization, training_step also trains")
        if self.join is None:
            raise UnsupportedSetupError("training_step takes batches of several loaders")
        return call_training_step(module, batch)

    @cached_property
    def _streams_of_hooks(self) -> RandomStreams | None:
        """What the user's transfer hooks can draw from. None if there are no such hooks."""
        owners, device = (self.module, self.trainer.datamodule), self.trainer.strategy.root_device
        holders = [owner for owner in owners if overridden_hooks(owner, *_TRANSFER_HOOKS)]
        return RandomStreams(*holders, devices=[device]) if holders else None

    def _hook(self, name: str) -> Method:
        datamodule = self.trainer.datamodule
        owner = datamodule if overridden_hooks(datamodule, name) else self.module
        return cast(Method, getattr(owner, name))


class _Stepping(nn.Module):
    """Lets `update_bn`, which calls `forward`, run the module's step."""

    def __init__(self, copy: ModuleCopy) -> None:
        super().__init__()
        self.copy, self.module = copy, copy.module

    def train(self, mode: bool = True) -> _Stepping:
        return self  # The module is in the mode that training has it in.

    def forward(self, batch: Any) -> None:
        call_training_step(self.module, self.copy.transfer(batch))


def _stop_logging(copy: nn.Module) -> None:
    """Make `self.log` do nothing in a copy that no trainer's loop is running."""
    for part in copy.modules():
        if isinstance(part, MODULES):
            vars(part).update(log=do_nothing, log_dict=do_nothing)


def _form(batch: Any) -> dict[Any, object]:
    """The shape and the type of each part of a batch."""
    return {
        path: (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else type(leaf)
        for path, leaf in BatchContents(batch).leaves.items()
    }
