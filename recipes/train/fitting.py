"""One fit with the stability callbacks, and a test of its result."""

from contextlib import suppress
from typing import Any, NamedTuple

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger

from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor
from torchstab.recipes.progress import progress_display
from torchstab.recipes.train.classifier import ImageClassifier, best_device
from torchstab.recipes.train.command import Options
from torchstab.recipes.train.images import ImageSet, Inputs, SeededEpochs, with_progress
from torchstab.recipes.train.learner import Learner
from torchstab.recipes.train.runs import EpochCheckpoint, RunFolder

_WORDING = {
    r"chaos_floor=True": "--chaos-floor",
    r"loss_floor": "--loss-floor",
    r"an audit \(StabilityAudit, or Audit\)": "--audit",
    r"examples\(\)": "examples.csv",
    r"use calibration\(\)": "run torchstab predict with --coverage 0.9",
    r"save_report\(path\)": "../report.html",
    r"pass groups=[^.]*": "pass --group-subfolders",
    r"groups=": "--group-subfolders",
    r" ?[A-Z][^.]* pass [a-z_]+=[^.]*\.": "",  # A sentence whose advice has no option.
}
"""The report's advice for Python, and what the command's user can do in its place."""


class Studies(NamedTuple):
    """The callbacks of one fit."""

    monitor: StabilityMonitor
    stopping: StabilityEarlyStopping
    audit: StabilityAudit | None


def fit(classifier: ImageClassifier, data: ImageSet, options: Options, run: RunFolder) -> Studies:
    """Train, and leave the kept weights and their calibration in the classifier."""
    examples = Inputs(data, classifier.preprocessing, options.augment)
    batches = SeededEpochs(examples, options.batch_size, options.workers, options.seed)
    studies = _studies(data, Inputs(data, classifier.preprocessing), options, batches.steps)
    studies.stopping.wording = _WORDING
    callbacks = [*filter(None, studies), EpochCheckpoint(run.checkpoint), progress_display()]
    L.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=1,
        callbacks=callbacks,
        logger=TensorBoardLogger(run.folder, name="", version="", default_hp_metric=False),
        max_epochs=options.epochs,
        log_every_n_steps=int(np.clip(batches.steps // 4, 1, 50)),
        reload_dataloaders_every_n_epochs=1,
        enable_model_summary=False,
    ).fit(
        Learner(classifier.network, classifier.architecture, options.settings),
        datamodule=batches,
        ckpt_path=run.resumes,
        weights_only=True,
    )
    classifier.temperature, classifier.calibration = studies.stopping.temperature, None
    with suppress(ValueError):  # There is none if no image was held out, or training went NaN.
        # With no bias, dividing by the temperature is all that a user of model.pt must do.
        classifier.calibration = studies.stopping.calibration(bias=False)
        classifier.temperature = classifier.calibration.temperature
    return studies


def _studies(data: ImageSet, plain: Inputs, options: Options, epoch_steps: int) -> Studies:
    # Only at an epoch's end are BatchNorm's statistics sound.
    checks: dict[str, Any] = {"every_n_steps": epoch_steps, "eval_dataset": plain}
    checks["seed"] = options.seed
    split: dict[str, Any] = {"stratify": [image.label for image in data.images]}
    if options.group_subfolders:
        split["groups"] = [image.group for image in data.images]
    return Studies(
        StabilityMonitor(options.swaps, chaos_floor=options.chaos_floor, seed=options.seed),
        StabilityEarlyStopping(
            options.rule,
            patience=options.patience,
            loss_floor=options.loss_floor,
            **checks,
            **(split if options.rule == "minimum" else {}),
        ),
        StabilityAudit(**checks, **split) if options.audit else None,
    )


def evaluate(classifier: ImageClassifier, data: ImageSet) -> tuple[float, float]:
    """The loss of the calibrated probabilities, and the accuracy."""
    classifier.network.to(best_device())
    examples = Inputs(data, classifier.preprocessing)
    indices = with_progress(range(len(examples)), "Testing", len(examples))
    logits = classifier.logits(examples[index][0] for index in indices)
    labels = torch.tensor([image.label for image in data.images])
    accuracy = (logits.argmax(1) == labels).double().mean()
    return float(F.cross_entropy(logits, labels)), float(accuracy)
