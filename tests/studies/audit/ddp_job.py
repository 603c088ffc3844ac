"""An audited DDP run, a resumed one, and a plain one for a fold. Each rank saves what it found."""

import os
import sys
from unittest.mock import patch

import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.model_selection import PredefinedSplit
from torch.utils.data import DataLoader, DistributedSampler

from tests.callbacks.projects import SIZE, Linear, Project, X, Y
from torchstab.callbacks import StabilityAudit
from torchstab.measures.losses import LossMeter

DDP = {"strategy": "ddp", "devices": 2}
# Each rank leaves out half of each batch, so a plain run's mean over ranks is that over examples.
FOLDS = PredefinedSplit([row // 2 % 2 for row in range(SIZE)])


def in_order(data):
    return DataLoader(
        data,
        4,
        sampler=DistributedSampler(data, 2, int(os.environ.get("LOCAL_RANK", 0)), shuffle=False),
    )


class Normalised(Linear):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.BatchNorm1d(X.shape[1]), self.net)


def shared_scoring():
    """Audit a model whose statistics differ by rank, and count what this rank scores."""
    audit, tables, sizes = StabilityAudit(2), LossMeter.tables, []

    def counted(meter, model, *samples, among=0, **options):
        sizes.extend(len(sample) for sample in samples if among)
        return tables(meter, model, *samples, among=among, **options)

    with patch.object(LossMeter, "tables", counted):
        module = Project(Normalised, trainer=DDP).fit(audit, max_epochs=1).lightning_module
    with torch.no_grad():
        losses = F.cross_entropy(module.eval()(X[:SIZE]), Y[:SIZE], reduction="none")
    return {"reported": audit.examples()["train_loss"], "own": losses, "scored": sum(sizes)}


if __name__ == "__main__":
    folder, project = sys.argv[1], Project(Linear, loaders=in_order, trainer=DDP)
    audit, resumed = StabilityAudit(FOLDS), StabilityAudit(FOLDS)
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = project.fit(audit, saver, enable_checkpointing=True)
    again = project.fit(resumed, ckpt_path=f"{folder}/epoch=0.ckpt")
    found = {
        "table": audit.examples(),
        "resumed": resumed.examples(),
        "resumed model": again.lightning_module.state_dict(),
        "resumed steps": [step for step, _ in resumed.history["audit/gap"]],
        "shared": shared_scoring(),
        "model": trainer.lightning_module.state_dict(),
        "plain": project.fit().lightning_module.state_dict(),
        "fold": project.fit(without=audit.swaps[0]).lightning_module.state_dict(),
    }
    torch.save(found, f"{folder}/rank{trainer.global_rank}.pt")
