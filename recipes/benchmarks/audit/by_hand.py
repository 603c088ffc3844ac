"""What the audit is compared with: five folds trained by hand, read by a split, cleanlab and MAPIE.

The folds are made with care: stratified, by group, or contiguous with a gap.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchstab.recipes.benchmarks.audit import truth
from torchstab.recipes.benchmarks.harness import Figures, import_extra
from torchstab.recipes.benchmarks.sources import Folders
from torchstab.recipes.benchmarks.tasks import Draw, Task, TaskLoss, fit, predict

SPLIT, MAPIE, AUM = "20% split", "MAPIE", "area under the margin"
CLEANLAB, CLEANLAB_BEST = "cleanlab", "cleanlab, best epoch"
CLEANLAB_MARGIN = "cleanlab's margin, best epoch"
CONFORMAL_TEST_SIZE = 5000


class Trained(NamedTuple):
    """A model that trained on the rows `train`, and its outputs on the rows `watched` by epoch."""

    model: nn.Module
    train: Tensor
    watched: Tensor
    outputs: Tensor


def run_by_hand(task: Task, seed: int, folders: Folders) -> Figures:
    """Train on five folds and on everything, and judge each peer's answers."""
    draw = task.draw(seed, folders)
    targets, everything = draw.train.targets, torch.arange(len(draw.train.targets))
    folds = [_train(task, draw, seed, *rows) for rows in _folds(draw, seed)]
    full = _train(task, draw, seed, everything, everything)
    figures: Figures = {}
    if draw.has_labels:
        order = torch.cat([fold.watched for fold in folds]).argsort()
        figures |= _cleanlab(draw, torch.cat([fold.outputs for fold in folds], 1)[:, order])
    if targets.ndim == 1 and task.noise != "clean":
        is_given = F.one_hot(targets, draw.outputs).bool()
        rivals = full.outputs.masked_fill(is_given, -torch.inf).amax(2)
        figures[AUM] = truth.judge_flags(draw, (full.outputs[:, is_given] - rivals).mean(0).numpy())
    if task.noise == "clean":
        figures[SPLIT] = _split_errors(task, draw, folds, full)
        if targets.is_floating_point() or targets.ndim == 1:
            figures[SPLIT] |= _split_conformal(draw, folds[seed % truth.FOLDS])
            figures[MAPIE] = _cross_conformal(draw, folds, full)
    return figures


def _folds(draw: Draw, seed: int) -> list[tuple[Tensor, Tensor]]:
    selection, targets = import_extra("sklearn.model_selection"), draw.train.targets
    rows = torch.arange(len(targets))
    if (gap := draw.gap) is not None:
        parts = rows.tensor_split(truth.FOLDS)
        return [(rows[(rows < part[0] - gap) | (rows > part[-1] + gap)], part) for part in parts]
    kind = "Stratified" * (targets.ndim == 1) + "Group" * (draw.groups is not None) + "KFold"
    splitter = getattr(selection, kind)(truth.FOLDS, shuffle=True, random_state=seed)
    return [(rows[train], rows[test]) for train, test in splitter.split(rows, targets, draw.groups)]


def _train(task: Task, draw: Draw, seed: int, train: Tensor, watched: Tensor) -> Trained:
    inputs, outputs = draw.train.inputs[watched], []

    def record(model: nn.Module, step: int, steps_in_epoch: int) -> None:
        if (step + 1) % steps_in_epoch == 0:
            outputs.append(predict(model, inputs))

    model = fit(task, draw.train.take(train), draw.outputs, seed, after_step=record)
    return Trained(model, train, watched, torch.stack(outputs))


def _cleanlab(draw: Draw, logits: Tensor) -> Figures:
    """cleanlab's own method for the kind of task, on out-of-fold `logits` by epoch."""
    targets = draw.train.targets
    best = int(np.argmin([TaskLoss()(own, targets) for own in logits]))
    figures = {}
    for method, own in {
        CLEANLAB: logits[-1].double(),
        CLEANLAB_BEST: logits[best].double(),
    }.items():
        if targets.dtype is torch.bool:
            labels = [row.nonzero().flatten().tolist() for row in targets]
            given = labels, own.sigmoid().numpy()
            scores = _part("multilabel_classification.rank").get_label_quality_scores(*given)
            flags = _part("multilabel_classification.filter").find_label_issues(*given, n_jobs=1)
        elif targets.ndim == 2:
            tokens = targets.tolist(), list(own.softmax(1).transpose(1, 2).numpy())
            scores = _part("token_classification.rank").get_label_quality_scores(*tokens)[0]
            found = _part("token_classification.filter").find_label_issues(*tokens, n_jobs=1)
            flags = np.isin(np.arange(len(targets)), [example for example, _ in found])
        else:
            classes = targets.numpy(), own.softmax(1).numpy()
            score = _part("rank").get_label_quality_scores
            scores, flags = score(*classes), _part("filter").find_label_issues(*classes, n_jobs=1)
            margins = score(*classes, method="normalized_margin")
            figures[CLEANLAB_MARGIN] = truth.judge_flags(draw, margins)  # The best epoch's stays.
        figures[method] = truth.judge_flags(draw, scores, flags)
    return figures


def _part(name: str) -> Any:
    return import_extra(f"cleanlab.{name}")


def _split_errors(task: Task, draw: Draw, folds: list[Trained], full: Trained) -> dict[str, float]:
    """The mean square of each fold's distance from the test figure of the full model."""
    objective = TaskLoss.of(task, draw.train)
    test = truth.figures_of(
        predict(full.model, draw.test.inputs), draw.test.targets, objective, draw
    )
    splits = [
        truth.figures_of(fold.outputs[-1], draw.train.targets[fold.watched], objective, draw)
        for fold in folds
    ]
    return {
        f"{name} squared error": float(np.mean([(split[name] - value) ** 2 for split in splits]))
        for name, value in test.items()
    }


def _split_conformal(draw: Draw, fold: Trained) -> dict[str, float]:
    """Split conformal prediction: the fold's own model, calibrated on the rows that it left out."""
    outputs, given = predict(fold.model, draw.test.inputs), draw.train.targets[fold.watched]
    targets = draw.test.targets
    figures: dict[str, float] = {}
    if given.is_floating_point():
        scores = (fold.outputs[-1] - given).abs()
    else:
        scores = -fold.outputs[-1].softmax(1).gather(1, given[:, None])
    for coverage in truth.COVERAGES:
        limit = scores.kthvalue(int(np.ceil(coverage * (len(scores) + 1))), 0).values
        if given.is_floating_point():
            figures |= truth.judge_coverage((outputs - limit, outputs + limit), targets, coverage)
        else:
            figures |= truth.judge_coverage(outputs.softmax(1) >= -limit, targets, coverage)
    return figures


def _cross_conformal(draw: Draw, folds: list[Trained], full: Trained) -> dict[str, float]:
    """MAPIE's cross-conformal method with its defaults, on the models that are trained already."""
    inputs, targets = draw.test.take(torch.arange(len(draw.test.inputs))[:CONFORMAL_TEST_SIZE])
    given, is_regression = draw.train.targets, targets.is_floating_point()
    rows = np.arange(len(given) + len(targets))[:, None]
    pool = torch.cat([draw.train.inputs, inputs])
    outputs = {tuple(run.train.tolist()): predict(run.model, pool) for run in (*folds, full)}
    module = import_extra("mapie.regression" if is_regression else "mapie.classification")
    kind = module.CrossConformalRegressor if is_regression else module.CrossConformalClassifier

    class Folds(import_extra("sklearn.model_selection").KFold):  # type: ignore[misc]
        def split(self, *args: object, **kwargs: object) -> Any:
            return ((fold.train.numpy(), fold.watched.numpy()) for fold in folds)

    def conformalized(y: Tensor, choose: Callable[[Tensor], Tensor]) -> Any:
        estimator = _lookup(lambda train: choose(outputs[train]).double().numpy())
        method = kind(estimator, list(truth.COVERAGES), cv=Folds(truth.FOLDS))
        return method.fit_conformalize(rows[: len(y)], y.numpy())

    figures: dict[str, float] = {}
    new = rows[len(given) :]
    if is_regression:
        by_output = [
            conformalized(y, itemgetter((..., k))).predict_interval(new)[1]
            for k, y in enumerate(given.T)
        ]
        answers = torch.from_numpy(np.stack(by_output)).permute(3, 2, 1, 0)
    else:
        sets = conformalized(given, lambda own: own.softmax(1)).predict_set(new)[1]
        answers = torch.from_numpy(sets).movedim(2, 0)
    for own, coverage in zip(answers, truth.COVERAGES, strict=True):
        figures |= truth.judge_coverage(own, targets, coverage)
    return figures


def _lookup(outputs_of: Callable[[tuple[int, ...]], Any]) -> Any:
    """A scikit-learn estimator whose inputs are row numbers, and which looks its outputs up."""

    class Lookup(import_extra("sklearn.base").BaseEstimator):  # type: ignore[misc]
        def fit(self, rows: Any, y: Any) -> "Lookup":
            self.outputs_ = outputs_of(tuple(rows[:, 0].tolist()))
            self.classes_ = np.arange(self.outputs_.shape[-1])
            return self

        def predict_proba(self, rows: Any) -> Any:
            return self.outputs_[rows[:, 0]]

        def predict(self, rows: Any) -> Any:
            found = self.predict_proba(rows)
            return found if found.ndim == 1 else found.argmax(1)

    return Lookup()
