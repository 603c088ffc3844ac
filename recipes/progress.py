"""How far a command's training has got."""

import sys
import time

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar


def progress_display() -> ProgressBar:
    """A bar in a terminal. Elsewhere that bar would show nothing until the end."""
    return RichProgressBar() if sys.stdout.isatty() else _EpochLines()


class _EpochLines(ProgressBar):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        readings = (f", {name} {value:.3g}" for name, value in trainer.progress_bar_metrics.items())
        seconds = time.monotonic() - self._started
        print(f"Epoch {trainer.current_epoch}: {seconds:.0f} s{''.join(readings)}", flush=True)

    def disable(self) -> None:
        """Lightning calls this in all but the first process, and the commands have only one."""
