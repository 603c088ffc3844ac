"""A Lightning fit, as shadows are forked from it and as studies see its progress."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from torchstab.callbacks.lightning.internals import Internals, callbacks_of, datamodule_of, state_of
from torchstab.callbacks.lightning.namespaces import both, overrides
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.callbacks.lightning.watched import WatchedCallbacks
from torchstab.data.loaders import dataset_of
from torchstab.isolation.copying import Forker
from torchstab.isolation.patches import Patches
from torchstab.isolation.surroundings import Surroundings
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.processes import Processes
from torchstab.shadows.state import TrainingState
from torchstab.studies.run import Progress, Stage

if TYPE_CHECKING:
    from lightning.pytorch import Callback

_OTHER_ENDS = both("callbacks.EarlyStopping", "callbacks.Timer")


class LightningRun:
    """See `Original` and `Optimization`.

    Args:
        internals: Of the user's trainer.
        patches: The engine's patches, which a copy must not have.
        named: The callbacks that each shadow runs a copy of from the start.
        never_copied: torchstab's own objects.
    """

    surroundings: Surroundings
    watched: WatchedCallbacks

    def __init__(self, internals: Internals, patches: Patches, named: Sequence[Callback]) -> None:
        self.internals = internals
        self.trainer = trainer = internals.trainer
        self.model = trainer.lightning_module
        self._named = named
        self.processes = Processes(trainer.world_size, trainer.global_rank)
        self._patches = patches

    def start(self, lockstep: Lockstep) -> None:
        """Look for what training can touch. The model must be on its device by now."""
        trainer = self.trainer
        owners = (self.model, datamodule_of(trainer), self._named, self.optimizers)
        self.surroundings = Surroundings(*owners, devices=[trainer.strategy.root_device])
        self.watched = WatchedCallbacks(self.internals, lockstep, self._named, self._patches)

    @property
    def mirrored(self) -> Sequence[Callback]:
        """The callbacks that each shadow runs a copy of."""
        return self.watched.mirroring.mirrored if hasattr(self, "watched") else self._named

    @property
    def state(self) -> TrainingState:
        return state_of(self.trainer)

    @property
    def is_resumed(self) -> bool:
        # A Tuner also loads a checkpoint: the one that it saved before its trials.
        return self.trainer.ckpt_path is not None and self.internals.batches_done > 0

    def fork(self, forker: Forker) -> ShadowTrainer:
        self.leave_out(forker)
        return ShadowTrainer(self.internals, forker, self._patches, self.watched)

    def copy_model(self, forker: Forker) -> nn.Module:
        self.leave_out(forker)
        forker.substitute(self.trainer, None)
        return forker(self.model)

    def leave_out(self, forker: Forker) -> None:
        """Keep `forker` from copying the data sets and torchstab's patches."""
        for patched in self._patches.owners:
            forker.use_attributes(patched, self._patches.originals(patched))
        loaders = self.internals.loaders
        assert loaders is not None
        for item in map(dataset_of, loaders.flattened):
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
        if self.trainer.gradient_clip_val or overrides(self.model, "configure_gradient_clipping"):
            return "gradients are clipped"
        if self.mirrored or not self.model.automatic_optimization:
            return "a callback or manual optimization may change the updates"
        return None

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
        every, is_final = internals.log_every_n_steps, stage is Stage.TRAINING
        callbacks = callbacks_of(trainer)
        return Progress(
            step=step,
            epoch=trainer.current_epoch - is_final,
            batches=internals.batches_done,
            updates=trainer.global_step,
            stage=stage,
            is_logged=not is_final and every > 0 and (step + 1) % every == 0,
            epoch_fraction=1.0 if stage is Stage.EPOCH else done,
            planned_epochs=min(planned, default=None),
            is_endless=not planned and not any(isinstance(c, _OTHER_ENDS) for c in callbacks),
            may_stop=not is_final
            and trainer.current_epoch + (stage is Stage.EPOCH) >= (trainer.min_epochs or 0)
            and trainer.global_step >= (trainer.min_steps or 0),
        )
