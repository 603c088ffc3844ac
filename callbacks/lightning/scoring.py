"""A LightningModule's own loss, from a throw-away copy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from torchstab.callbacks.lightning.namespaces import both, overrides
from torchstab.callbacks.lightning.stand_ins import quietly, share_bulk, silent_view
from torchstab.callbacks.lightning.support import mentions, uses_datamodule
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.copying import Snapshotter
from torchstab.measures.losses import Scorer


def lightning_scorer(
    module: Any, trainer: Any, snapshotter: Snapshotter, nest: Callable[[Any], Any] | None
) -> Scorer:
    """Copy `module`, so that its step can log, update metrics and fill queues to no effect.

    Args:
        module: The user's module, or a shadow.
        trainer: The user's trainer.
        snapshotter: Knows what not to copy.
        nest: Puts one loader's batch into the structure that the step takes. None if the step
            takes batches of several loaders.
    """
    own = module._trainer
    view = snapshotter.substitute(own, silent_view(trainer))
    share_bulk(snapshotter, own)
    if uses_datamodule(own):
        view.datamodule = snapshotter(own.datamodule)
    copy, datamodule = snapshotter(module), view.datamodule
    if mentions([module], "optimizers", "lr_schedulers", "lr_scheduler_configs"):
        view.strategy.optimizers = snapshotter(own.optimizers)
        view.strategy.lr_scheduler_configs = snapshotter(own.lr_scheduler_configs)
    for part in copy.modules():
        if isinstance(part, both("LightningModule")):
            vars(part).update(log=_ignore, log_dict=_ignore)
    copy.eval()
    plugin, device = view.precision_plugin, view.strategy.root_device

    def hook(name: str) -> Any:
        in_datamodule = datamodule is not None and overrides(datamodule, name)
        return getattr(datamodule if in_datamodule else copy, name)

    def prepare(batch: Any) -> Any:
        if nest is None:  # The transfer hooks expect all the loaders' batches.
            return move_data_to_device(plugin.convert_input(batch), device)
        with quietly():
            batch = hook("on_before_batch_transfer")(plugin.convert_input(nest(batch)), 0)
            batch = hook("transfer_batch_to_device")(batch, device, 0)
            return hook("on_after_batch_transfer")(batch, 0)

    def loss(batch: Any) -> Any:
        with quietly(), plugin.train_step_context():
            if hasattr(copy, "per_example_loss"):
                return copy.per_example_loss(batch)
            if not copy.automatic_optimization:
                raise UnsupportedSetupError("under manual optimization, training_step also trains")
            if nest is None:
                raise UnsupportedSetupError("training_step takes batches of several loaders")
            takes_index = is_param_in_hook_signature(copy.training_step, "batch_idx", min_args=2)
            return copy.training_step(batch, 0) if takes_index else copy.training_step(batch)

    return Scorer(copy, prepare, loss, snapshotter.release)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
