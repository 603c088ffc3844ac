"""Two DDP processes, of which one gets SIGTERM. It exits with 0 if both end as Lightning's do."""

import os
import signal
import sys
from datetime import timedelta

import lightning as L
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.callbacks.projects import Project
from torchstab.callbacks import StabilityMonitor


class Terminated(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 4 and trainer.global_rank == int(sys.argv[2]):
            signal.raise_signal(signal.SIGTERM)


def ends_by_sigterm(rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1], WORLD_SIZE="2")
    os.environ.update(NODE_RANK="0", LOCAL_RANK=str(rank), RANK=str(rank))
    strategy = DDPStrategy(timeout=timedelta(seconds=60))
    try:
        Project().fit(StabilityMonitor(2), Terminated(), strategy=strategy, devices=2, max_epochs=4)
    except SIGTERMException:
        return True
    return False


if __name__ == "__main__":
    if not (child := os.fork()):
        os._exit(not ends_by_sigterm(1))
    has_ended = ends_by_sigterm(0)
    os._exit(not has_ended or os.waitpid(child, 0)[1] != 0)
