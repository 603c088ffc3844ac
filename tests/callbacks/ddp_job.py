"""One monitored and three plain DDP runs. `test_ddp.py` launches it, and reads what ranks save."""

import os
import sys

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.callbacks.projects import Augmented, Project, swapped_rows, with_validation
from tests.callbacks.training_setups import ScoredGan, WithMetrics, optimized, plateau, sgd
from tests.shadows.uneven_ranks import assert_lightning_trains_on_the_remaining_examples
from torchstab import Swap
from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor

SWAP = Swap(17, 5)


def callbacks():
    return StabilityMonitor([SWAP, Swap(3, 3)]), StabilityEarlyStopping(
        block=Swap(range(8), range(8, 16)), patience=2, metric="loss", smooth=False
    )


def results(project, folder):
    monitor, stopping = callbacks()
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = project.fit(monitor, stopping, saver, max_epochs=20, enable_checkpointing=True)
    epochs = trainer.current_epoch
    kept = torch.load(saver.best_model_path)["state_dict"]

    def plain(**options):
        return project.fit(**{"max_epochs": epochs} | options).lightning_module.state_dict()

    resumed, _ = again = callbacks()
    project.fit(*again, ckpt_path=f"{folder}/epoch=0.ckpt", max_epochs=2)
    return {
        "history": monitor.history | stopping.history,
        "decision": (stopping.reason, stopping.stopped_epoch, epochs),
        "hits": monitor.hits,
        "resumed_null": resumed.history["stability/parameter_distance_min"][-1][1],
        "resumed_hits": resumed.hits,
        "pairs": [
            (trainer.lightning_module.state_dict(), plain(max_epochs=stopping.best_epoch + 1)),
            (kept, trainer.lightning_module.state_dict()),
            (monitor.shadows[1].state_dict(), plain()),
            (monitor.shadows[0].state_dict(), plain(rows=swapped_rows(SWAP))),
            (stopping.shadows[0].state_dict(), plain(without=stopping.swaps[0])),
        ],
    }


class Synced(WithMetrics):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)


if __name__ == "__main__":
    folder, nodes = sys.argv[1], int(sys.argv[2])
    layout = {"devices": 2 // nodes, "num_nodes": nodes}
    projects = {
        "automatic": Project(
            optimized(sgd, plateau, Synced, monitor="val_loss"),
            Augmented,
            with_validation,
            trainer=layout | {"strategy": "ddp", "accumulate_grad_batches": 2},
        ),
        "manual": Project(
            ScoredGan, trainer=layout | {"strategy": "ddp_find_unused_parameters_true"}
        ),
    }
    found = {name: results(project, f"{folder}/{name}") for name, project in projects.items()}
    if nodes == 1:
        assert_lightning_trains_on_the_remaining_examples(strategy="ddp", **layout)
    torch.save(found, f"{folder}/rank{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can abort the interpreter's own shutdown.
