"""A Lightning fit, as shadows are forked from it and as studies see its progress."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback
from torch import nn
from torch.optim import Optimizer

from torchstab import tags
from torchstab.callbacks.lightning.checkpoints import savers_of
from torchstab.callbacks.lightning.internals import Internals, saves_only_at_epoch_ends
from torchstab.callbacks.lightning.mirroring import WatchedCallbacks
from torchstab.callbacks.lightning.namespaces import both, overridden_hooks
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.data.loaders import dataset_of
from torchstab.isolation.copying import Forker
from torchstab.isolation.patches import Patches
from torchstab.isolation.surroundings import Surroundings
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.processes import Processes
from torchstab.shadows.state import TrainingState
from torchstab.studies.run import Progress, Stage

_OTHER_ENDS = both("callbacks.EarlyStopping", "callbacks.Timer")


class LightningRun:
    """See `Original` and `Optimization`.

    Args:
        internals: Of the user's trainer.
        patches: The engine's patches, which a copy must not have.
        named: The callbacks that each shadow runs a copy of from the start.
    """

    lockstep: Lockstep
    surroundings: Surroundings
    watched: WatchedCallbacks

    def __init__(self, internals: Internals, patches: Patches, named: Sequence[Callback]) -> None:
        self.internals = internals
        self.trainer = trainer = internals.trainer
        self.model = trainer.lightning_module
        self._named = named
        self.processes = Processes(trainer.world_size, trainer.global_rank)
        self.patches = patches

    def start(self, lockstep: Lockstep) -> None:
        """Look for what training can touch. The model must be on its device by now."""
        trainer, self.lockstep = self.trainer, lockstep
        owners = (self.model, trainer.datamodule, self._named, self.optimizers)
        self.surroundings = Surroundings(*owners, devices=[trainer.strategy.root_device])
        self.watched = WatchedCallbacks(self.internals, lockstep, self._named, self.patches)

    @property
    def mirrored(self) -> Sequence[Callback]:
        """The callbacks that each shadow runs a copy of."""
        return self.watched.mirroring.mirrored if hasattr(self, "watched") else self._named

    @property
    def state(self) -> TrainingState:
        return self.internals.state

    @property
    def is_resumed(self) -> bool:
        # A Tuner also loads a checkpoint: the one that it saved before its trials.
        return self.trainer.ckpt_path is not None and self.internals.batches_done > 0

    @property
    def may_be_alone(self) -> bool:
        """After an exception the other processes may be gone, and waiting for them would hang."""
        return self.trainer.interrupted and self.processes.count > 1

    def fork(self, forker: Forker) -> ShadowTrainer:
        self.leave_out(forker)
        return ShadowTrainer(self.internals, forker, self.patches, self.watched)

    def copy_model(self, forker: Forker) -> nn.Module:
        self.leave_out(forker)
        forker.substitute(self.trainer, None)
        return forker(self.model)

    def leave_out(self, forker: Forker) -> None:
        """Keep `forker` from copying the data sets and torchstab's patches."""
        for patched in self.patches.owners:
            forker.use_attributes(patched, self.patches.originals(patched))
        for item in map(dataset_of, self.internals.loaders.flattened):
            forker.substitute(item, item)

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return list(self.trainer.optimizers)

    @property
    def schedulers(self) -> Sequence[Any]:
        return [config.scheduler for config in self.trainer.lr_scheduler_configs]

    @property
    def batches_per_update(self) -> int:
        return self.trainer.accumulate_grad_batches * self.processes.count

    @property
    def bound_obstacle(self) -> str | None:
        has_own_clipping = overridden_hooks(self.model, "configure_gradient_clipping")
        if self.trainer.gradient_clip_val or has_own_clipping:
            return "gradients are clipped"
        if self.mirrored or not self.model.automatic_optimization:
            return "a callback or manual optimization may change the updates"
        return None

    def check_waits_for_epoch_end(self) -> bool:
        """Whether an epoch's check comes after its end hooks, and not right after its last step.

        It waits only if those hooks could change the weights, and nothing reads it before them.
        """
        trainer = self.trainer
        late_hooks = ("on_train_batch_end", "on_train_epoch_end", "on_validation_")
        return (
            bool(self.mirrored or overridden_hooks(self.model, *late_hooks))
            and all(saves_only_at_epoch_ends(saver, trainer) for saver in savers_of(trainer))
            and not any(tags.is_ours(config.monitor) for config in trainer.lr_scheduler_configs)
        )

    def progress(self, stage: Stage, is_counted: bool) -> Progress:
        """Where training stands. `is_counted` says whether Lightning has counted the last step."""
        trainer, internals = self.trainer, self.internals
        step = max(internals.logged_steps - is_counted, 0)
        length = trainer.num_training_batches
        done = internals.batches_begun_in_epoch / length if length else 0.0
        planned = [float(trainer.max_epochs)] if trainer.max_epochs not in (None, -1) else []
        if trainer.max_steps > 0 and math.isfinite(length) and length:
            # `max_steps` counts the step of each optimizer.
            per_batch = trainer.global_step / (step + 1) or len(trainer.optimizers) or 1
            per_epoch = per_batch * math.ceil(length / trainer.accumulate_grad_batches)
            planned.append(trainer.max_steps / per_epoch)
        elif trainer.max_steps > 0:  # A stream counts as one epoch, which `max_steps` ends.
            planned.append(1)
            done = trainer.global_step / trainer.max_steps
        every, is_final = trainer.log_every_n_steps, stage is Stage.TRAINING
        has_other_end = any(isinstance(callback, _OTHER_ENDS) for callback in trainer.callbacks)
        return Progress(
            step=step,
            epoch=trainer.current_epoch - is_final,
            batches=internals.batches_done,
            updates=trainer.global_step,
            stage=stage,
            is_logged=not is_final and every > 0 and (step + 1) % every == 0,
            epoch_fraction=1.0 if stage is Stage.EPOCH else done,
            planned_epochs=min(planned, default=None),
            is_endless=not planned and not has_other_end,
            may_stop=not is_final
            and trainer.current_epoch + (stage is Stage.EPOCH) >= (trainer.min_epochs or 0)
            and trainer.global_step >= (trainer.min_steps or 0),
        )
