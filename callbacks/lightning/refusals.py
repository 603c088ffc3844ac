"""The set-ups that shadows cannot follow."""

from __future__ import annotations

import inspect

from lightning.pytorch import Trainer

from torchstab.callbacks.lightning.namespaces import both
from torchstab.errors import Problems

_SUPPORTED_STRATEGIES = both("strategies.SingleDeviceStrategy", "strategies.DDPStrategy")
_SHARDED_STRATEGIES = both(
    "strategies.DeepSpeedStrategy", "strategies.SingleDeviceXLAStrategy", "strategies.XLAStrategy"
)


def check_trainer(trainer: Trainer, who: str, problems: Problems) -> None:
    """Refuse what is known at `setup`."""
    strategy = trainer.strategy
    if not isinstance(strategy, _SUPPORTED_STRATEGIES) or isinstance(strategy, _SHARDED_STRATEGIES):
        problems.refuse(
            f"{who} does not support {type(strategy).__name__}: a shadow is a whole copy of the "
            f'model, on CPU or GPU. Train on one device, or with strategy="ddp".'
        )
    for hook in ("training_step", "validation_step"):
        arguments = inspect.signature(getattr(trainer.lightning_module, hook)).parameters
        if "dataloader_iter" in arguments:
            problems.refuse(
                f"{who} cannot follow {hook}(dataloader_iter), which fetches its own batches. "
                f"Write it as {hook}(batch, batch_idx)."
            )
    if trainer.train_dataloader is not None:
        problems.refuse(
            f"{who} came too late to swap examples: the training loader was started before any "
            f"callback, as trainer.estimated_stepping_batches does in a DataModule's setup. Read "
            f"that in configure_optimizers."
        )


def check_optimizers(trainer: Trainer, who: str, problems: Problems) -> None:
    """Refuse optimizers whose state is spread over processes."""
    for optimizer in trainer.optimizers:
        if type(optimizer).__module__.startswith("torch.distributed"):
            problems.refuse(
                f"{who} does not support {type(optimizer).__name__}, whose state is spread over "
                f"processes. Use the optimizer that it wraps."
            )
