"""One task under one seed: the audit, and its peers on five folds that are trained by hand."""

from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchstab import Audit, Stopping, compare
from torchstab.recipes.benchmarks.audit.sources import Folders
from torchstab.recipes.benchmarks.audit.tasks import Draw, Task
from torchstab.recipes.benchmarks.audit.training import fit, predict, score
from torchstab.recipes.benchmarks.pretrained import optional

FOLDS = 5
OTHER_SEED = 100_000
OURS, CLEANLAB, CLEANLAB_BEST = "audit", "cleanlab", "cleanlab, best epoch"
CLEANLAB_MARGIN, AUM = "cleanlab's margin, best epoch", "area under the margin"


class Guess(TypedDict):
    """An estimate, its interval, and the test set's figure."""

    value: float
    low: float
    high: float
    truth: float


class Trial(TypedDict, total=False):
    """What a trial measured.

    Attributes:
        precision: Average precision for the wrong labels, by method.
        f1: Of each method's flags.
        flagged: With clean labels, the share that each method flags.
        last: The audit's guesses for the last weights, by measure.
        stopped: The same in a run that the folds stopped.
        splits: By measure, each 20% split's estimate, and the test figure of the split's own model.
        differs: By measure, whether `compare` told this run from one under another seed.
    """

    data: str
    noise: str
    precision: dict[str, float]
    f1: dict[str, float]
    flagged: dict[str, float]
    last: dict[str, Guess]
    stopped: dict[str, Guess]
    splits: dict[str, list[tuple[float, float]]]
    differs: dict[str, bool]


class ByHand(NamedTuple):
    models: list[nn.Module]
    folds: list[Tensor]
    logits: Tensor
    """Out of fold, epochs x examples x classes."""


def run_trial(task: Task, seed: int, folders: Folders) -> Trial:
    """Measure wrong labels where the task has them, and the estimates where it has none."""
    draw, audit = task.draw(seed, folders), Audit(FOLDS)
    inputs, targets = draw.train
    own_logits: list[Tensor] = []
    model = fit(
        task,
        draw.train,
        draw.outputs,
        seed,
        [audit],
        lambda m: own_logits.append(predict(m, inputs)),
    )
    by_hand = _cross_validate(task, draw, seed)
    trial = Trial(data=task.data, noise=task.noise)
    if targets.ndim == 1:
        trial.update(_labels(draw, audit, torch.stack(own_logits), by_hand.logits))
    if task.noise != "clean":
        return trial

    trial["last"] = _guesses(audit, model, draw)
    splits = [
        (score(own, draw.train.take(fold)), score(own, draw.test))
        for own, fold in zip(by_hand.models, by_hand.folds, strict=True)
    ]
    trial["splits"] = {name: [(a[name], b[name]) for a, b in splits] for name in trial["last"]}

    again = Audit(FOLDS, every_n_steps=10**6)  # Only its last check is needed.
    fit(task, draw.train, draw.outputs, seed + OTHER_SEED, [again])
    tables = {
        name: compare({"one": audit, "other": again}, by=name)
        for name in ("gap", "loss", "accuracy")
        if name in audit.estimates()
    }
    trial["differs"] = {name: bool((t["low"] * t["high"] > 0).any()) for name, t in tables.items()}
    return trial


def run_stopped_trial(task: Task, seed: int, folders: Folders) -> Trial:
    """Measure the estimates in a run whose stop the same folds choose."""
    draw, audit = task.draw(seed, folders), Audit(FOLDS)
    model = fit(task, draw.train, draw.outputs, seed, [audit, Stopping()])
    return Trial(data=task.data, noise=task.noise, stopped=_guesses(audit, model, draw))


def _cross_validate(task: Task, draw: Draw, seed: int) -> ByHand:
    selection, targets = optional("sklearn.model_selection"), draw.train.targets
    splitter = selection.StratifiedKFold if targets.ndim == 1 else selection.KFold
    models, folds, logits = [], [], []
    for rest, fold in splitter(FOLDS, shuffle=True, random_state=seed).split(targets, targets):
        train, heldout = (draw.train.take(torch.from_numpy(rows)) for rows in (rest, fold))
        own: list[Tensor] = []

        def record(model: nn.Module, own: list[Tensor] = own, x: Tensor = heldout.inputs) -> None:
            own.append(predict(model, x))

        models.append(fit(task, train, draw.outputs, seed, after_epoch=record))
        folds.append(torch.from_numpy(fold))
        logits.append(torch.stack(own))
    return ByHand(models, folds, torch.cat(logits, 1)[:, torch.cat(folds).argsort()])


def _labels(draw: Draw, audit: Audit, own_logits: Tensor, heldout_logits: Tensor) -> Trial:
    metrics, rank = optional("sklearn.metrics"), optional("cleanlab.rank")
    find_label_issues = optional("cleanlab.filter").find_label_issues
    targets, table = draw.train.targets, audit.examples()
    labels, is_wrong = targets.numpy(), draw.is_wrong.numpy()
    best_epoch = int(np.argmin([F.cross_entropy(logits, targets) for logits in heldout_logits]))
    last, best = heldout_logits[[-1, best_epoch]].double().softmax(2).numpy()
    flags = {
        OURS: table["is_label_issue"].to_numpy(),
        CLEANLAB: find_label_issues(labels, last, n_jobs=1),
        CLEANLAB_BEST: find_label_issues(labels, best, n_jobs=1),
    }
    if not is_wrong.any():
        return Trial(flagged={method: float(found.mean()) for method, found in flags.items()})
    is_given = F.one_hot(targets, draw.outputs).bool()
    margins = own_logits[:, is_given] - own_logits.masked_fill(is_given, -torch.inf).amax(2)
    scores = {
        OURS: table["label_score"].to_numpy(),
        CLEANLAB: rank.get_label_quality_scores(labels, last),
        CLEANLAB_BEST: rank.get_label_quality_scores(labels, best),
        CLEANLAB_MARGIN: rank.get_label_quality_scores(labels, best, method="normalized_margin"),
        AUM: margins.mean(0).numpy(),
    }
    return Trial(
        precision={
            m: float(metrics.average_precision_score(is_wrong, -s)) for m, s in scores.items()
        },
        f1={method: float(metrics.f1_score(is_wrong, found)) for method, found in flags.items()},
    )


def _guesses(audit: Audit, model: nn.Module, draw: Draw) -> dict[str, Guess]:
    found = audit.estimates()
    return {
        name: Guess(
            value=found[name].value, low=found[name].low, high=found[name].high, truth=truth
        )
        for name, truth in score(model, draw.test).items()
    }
