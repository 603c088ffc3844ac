"""Reports written by hand, so that what they should say is known."""

from itertools import count

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset

from torchstab import tags
from torchstab.answers.estimates import Estimate
from torchstab.answers.skill import Skill
from torchstab.answers.task import Task
from torchstab.dashboard.gallery import Gallery
from torchstab.dashboard.report import (
    AuditFindings,
    Ending,
    LossChanges,
    MonitorFindings,
    Report,
    StopFindings,
)
from torchstab.data.description import DataDescription
from torchstab.data.training import TrainingData

MARKUP = "<b>$x_1$*[y](z)</b></script><script>document.title='ran'</script>{{7*7}}"
STEPS = (9, 19, 29, 39, 49)


class Files(Dataset):
    """Named pictures or texts, which count how often they are read."""

    def __init__(self, size, is_text=False):
        self.paths = [f"photos/{index}.png" for index in range(size)]
        self.is_text, self.reads = is_text, count()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        next(self.reads)
        pixels = torch.rand(3, 12, 12, generator=torch.Generator().manual_seed(index))
        return f"text number {index}, {MARKUP}" if self.is_text else pixels, 0


def gallery_of(dataset, show=None):
    return Gallery(TrainingData(DataLoader(dataset, 4), description=DataDescription(show=show)))


def curve(*values):
    return list(zip(STEPS, map(float, values), strict=False))


def monitored(rise=0.9, floor=None, **fields):
    """Example 3 is swapped out. At step 29 the probe's losses have moved by at most 0.3."""
    history = {
        tags.DISTANCE: curve(1, 2, 3, 4, 5),
        tags.NORMALIZED_DISTANCE: curve(0.01, 0.02, 0.03, 0.04, 0.05),
        tags.MAX_LOSS_CHANGE: curve(0.1, 0.2, 0.3, 0.4, 0.5),
        tags.PROBE_LOSS: curve(2, 1.5, 1, 0.5, 0.25),
        f"{tags.LAYERS}first": curve(0.01, 0.02, 0.03, 0.04, 0.05),
        f"{tags.LAYERS}{MARKUP}": curve(0.02, 0.03, 0.04, 0.05, 0.06),
    }
    if floor is not None:
        history[tags.CHAOS_FLOOR] = curve(*[floor] * 5)
    changes = {
        step: LossChanges([(3, rise, most)], [(step, most), (5, most / 10)], floor and floor / 10)
        for step, most in history[tags.MAX_LOSS_CHANGE]
    }
    gallery = gallery_of(Files(50))
    monitor = MonitorFindings(1, changes, gallery=gallery, probe_gallery=gallery)
    defaults = {"initial_loss": 2.3, "final_loss": 0.25, "ending": Ending.FINISHED}
    return Report(history, monitor=monitor, **defaults | fields)


def stopped(**fields):
    report = monitored(**{"kept_step": 29} | fields)
    report.history |= {
        tags.SCORE: curve(1.9, 1.4, 1.2, 1.3, 1.35),
        tags.SCORE_MARGIN: curve(0, 0.05, 0.05, 0.05, 0.05),
        tags.HELDOUT_LOSS: curve(2, 1.3, 1.4, 1.6, 1.9),
        tags.HELDOUT_ERROR: curve(0.05, 0.05, 0.05, 0.05, 0.05),
        tags.STABILITY: curve(0, 0.1, 0.4, 1.1, 1.65),
    }
    report.stop = StopFindings(
        "Stopped at epoch 4.", "minimum", 2, 29, 4, 49, "calibrated loss", False, 1.2, 0.05, 1.5
    )
    return report


def audited(size=200, gap=0.1, reach=0.05, dataset=None, **fields):
    """The later an example, the more suspect. The last tenth are flagged. The loss is 1."""
    keys = np.arange(size)
    memorization = np.random.default_rng(0).exponential(gap, size)
    table = pd.DataFrame(
        {
            "fold": keys % 5,
            "train_loss": 1 - gap,
            "heldout_loss": 1 - gap + memorization,
            "memorization": memorization,
            "label_score": 1 - keys / size,
            "is_label_issue": keys >= 0.9 * size,
            "label": keys % 3,
            "predicted": (keys + (keys >= 0.9 * size)) % 3,
        }
    )
    estimates = {
        "loss": Estimate(1.0, 0.9, 1.1),
        "gap": Estimate(gap, gap - reach, gap + reach),
        "accuracy": Estimate(0.8, 0.75, 0.85, baseline=1 / 3),
    }
    history = {tags.AUDIT_TRAIN_LOSS: curve(*(1 - gap) * np.linspace(2, 1, 5))}
    for name, estimate in estimates.items():
        scale = np.linspace(2 if name == "loss" else 0.5, 1, 5)
        ends = (tags.AUDIT + name, *tags.interval(tags.AUDIT + name))
        values = (estimate.value, estimate.low, estimate.high)
        history |= {tag: curve(*value * scale) for tag, value in zip(ends, values, strict=True)}
    gallery = gallery_of(Files(size) if dataset is None else dataset)
    audit = AuditFindings(5, estimates, table, gallery, ["cat", "dog", MARKUP], size // 10)
    audit.task = Task.MULTI_CLASS
    defaults = {"initial_loss": 2.3, "final_loss": 1 - gap, "ending": Ending.FINISHED}
    return Report(history, audit=audit, **defaults | fields)


def skilled(heldout=0.6, trained=0.63, reach=0.05, recalls=(0.9, 0.8, 0.7), **fields):
    """An audit that knows its baseline."""
    report = audited(**fields)
    report.audit.skill = Skill(
        "log loss", Estimate(heldout, heldout - reach, heldout + reach, reach / 1.96), trained
    )
    columns = {"examples": [67, 67, 66], "predicted": [66, 67, 67]}
    for name in ("recall", "precision"):
        columns |= {
            name + end: np.array(recalls) + shift
            for end, shift in (("", 0), ("_low", 0), ("_high", 0.05))
        }
    report.audit.by_class = pd.DataFrame(columns, index=report.audit.class_names)
    return report
