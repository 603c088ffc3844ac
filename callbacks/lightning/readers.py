"""Lightning's callbacks that act on readings: `ModelCheckpoint` and `EarlyStopping`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from torchstab import tags
from torchstab.callbacks.lightning import internals
from torchstab.callbacks.lightning.internals import callbacks_of
from torchstab.callbacks.lightning.namespaces import both, overridden_hooks
from torchstab.isolation.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer

_CHECKPOINTS = both("callbacks.Checkpoint")
_SAVERS = both("callbacks.ModelCheckpoint")
_STOPPERS = both("callbacks.EarlyStopping")


def serve_readers(
    trainer: Trainer,
    take_due: Callable[[], None],
    has_fresh: Callable[[str], bool],
    patches: Patches,
) -> None:
    """See that no callback saves or stops before this step's readings, or on an older one.

    Args:
        trainer: The user's trainer.
        take_due: Takes the readings that are due.
        has_fresh: Reads a tag now if need be, and says whether it is of the present weights.
        patches: Gets the patches.
    """

    def after_readings(hook: Callable[..., None], *args: object, **kwargs: object) -> None:
        take_due()
        hook(*args, **kwargs)

    for callback in callbacks_of(trainer):
        if isinstance(callback, _CHECKPOINTS):
            patches.wrap(callback, "on_train_batch_end", after_readings)
        if isinstance(callback, _CHECKPOINTS + _STOPPERS):
            patches.wrap(callback, "on_train_epoch_end", after_readings)
        if isinstance(callback, _SAVERS) and tags.is_ours(callback.monitor):
            internals.guard_saving(callback, partial(has_fresh, callback.monitor), patches)
        if isinstance(callback, _STOPPERS) and tags.is_ours(callback.monitor):
            internals.guard_stopping(callback, partial(has_fresh, callback.monitor), patches)


def check_waits_for_epoch_end(trainer: Trainer, mirrored: Sequence[Callback]) -> bool:
    """Whether an epoch's check comes after its end hooks, and not right after its last step.

    It waits only if those hooks could change the weights, and nothing reads it before them.
    """
    late_hooks = ("on_train_batch_end", "on_train_epoch_end", "on_validation_")
    if not mirrored and not overridden_hooks(trainer.lightning_module, *late_hooks):
        return False
    savers = [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, _SAVERS)]
    if not all(internals.saves_only_at_epoch_ends(saver, trainer) for saver in savers):
        return False
    return not any(tags.is_ours(config.monitor) for config in trainer.lr_scheduler_configs)
