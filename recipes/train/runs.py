"""A run's folder: a new one for each result, and finding the one to resume."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from torchstab.recipes.output import new_version, versions, write_whole
from torchstab.recipes.train.classifier import ImageClassifier
from torchstab.recipes.train.command import Options
from torchstab.recipes.train.images import ImageSet

_RECORD = "run.json"


@dataclass(frozen=True)
class RunFolder:
    """Where one run writes, and the checkpoint that it goes on from, if any."""

    folder: Path
    resumes: Path | None = None

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.ckpt"

    @property
    def model(self) -> Path:
        """Written last, so a run that has it has finished."""
        return self.folder / "model.pt"

    def record(self) -> Any:
        """The settings, data and network that it was started with."""
        return json.loads((self.folder / _RECORD).read_text(encoding="utf-8"))


class EpochCheckpoint(Checkpoint):
    """Saves after each epoch. `ModelCheckpoint` can leave half a file when it is killed."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        write_whole(self._path, lambda path: trainer.save_checkpoint(path, weights_only=False))


def start_run(options: Options, data: ImageSet, classifier: ImageClassifier) -> RunFolder:
    """Claim a folder that no run has used."""
    run = RunFolder(new_version(options.logdir / "train"))
    settings = vars(options.settings)
    record = {"settings": settings, "data": data.digest, "network": classifier.describe()}
    write_whole(run.folder / _RECORD, lambda path: path.write_text(json.dumps(record, indent=2)))
    return run


def resume_run(options: Options, data: ImageSet) -> tuple[RunFolder, ImageClassifier]:
    """Go on with the newest run of these settings and data: in a new folder, if it has finished."""
    runs = [RunFolder(folder) for folder in reversed(versions(options.logdir / "train").values())]
    runs = [run for run in runs if run.checkpoint.exists()]
    if not runs:
        raise ValueError(
            f"No run in {options.logdir} has finished an epoch, so there is nothing to resume. "
            f"Pass the run's --logdir, or start again without --resume."
        )
    earlier = next((run for run in runs if not _differences(run, options, data)), None)
    if earlier is None:
        raise ValueError(
            f"Cannot resume {runs[0].folder}: {'; '.join(_differences(runs[0], options, data))}. "
            f"Repeat its command on the same images, or start again without --resume."
        )
    done = torch.load(earlier.checkpoint, "cpu", weights_only=True, mmap=True)["epoch"] + 1
    if options.epochs < done + earlier.model.exists():
        raise ValueError(
            f"{earlier.folder} has already trained for {done} epoch(s). To go on, pass more "
            f"--epochs than that."
        )
    classifier = ImageClassifier.from_description(earlier.record()["network"])
    run = start_run(options, data, classifier) if earlier.model.exists() else earlier
    return RunFolder(run.folder, resumes=earlier.checkpoint), classifier


def _differences(run: RunFolder, options: Options, data: ImageSet) -> list[str]:
    record = run.record()
    found = [] if record["data"] == data.digest else ["it was trained on other images"]
    for name, value in vars(options.settings).items():
        if (then := record["settings"].get(name, False)) != value:  # Format 1 has no "audit".
            found.append(f"--{name.replace('_', '-')} was {'not given' if then is None else then}")
    return found
