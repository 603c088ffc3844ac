"""An audited DDP run, a resumed one, and a plain one for a fold. Each rank saves what it found."""

import sys

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.callbacks.projects import Project, swapped_rows
from torchstab.callbacks import StabilityAudit

if __name__ == "__main__":
    folder, project = sys.argv[1], Project(trainer={"strategy": "ddp", "devices": 2})
    audit, resumed = StabilityAudit(2), StabilityAudit(2)
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = project.fit(audit, saver, enable_checkpointing=True)
    again = project.fit(resumed, ckpt_path=f"{folder}/epoch=0.ckpt")
    found = {
        "table": audit.examples(),
        "resumed": resumed.examples(),
        "resumed model": again.lightning_module.state_dict(),
        "resumed steps": [step for step, _ in resumed.history["audit/gap"]],
        "model": trainer.lightning_module.state_dict(),
        "plain": project.fit().lightning_module.state_dict(),
        "fold": project.fit(rows=swapped_rows(audit.swaps[0])).lightning_module.state_dict(),
    }
    torch.save(found, f"{folder}/rank{trainer.global_rank}.pt")
