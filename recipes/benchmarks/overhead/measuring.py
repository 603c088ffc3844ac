"""Timing whole fits, and finding their peak memory."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import math
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, geometric_mean, stdev
from typing import NamedTuple

import lightning as L
import torch
from scipy.special import stdtrit
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, Subset

from torchstab import StabilityWarning
from torchstab.recipes.benchmarks.overhead.cases import (
    BATCH_SIZE,
    Case,
    Classifier,
    TimedClassifier,
    now,
)


@dataclasses.dataclass(frozen=True)
class Cost:
    """What one case costs. Times are ratios to the plain fit."""

    case: Case
    device: str
    plain_seconds: float
    ratios: list[float]
    by_hand: float
    """The plain fit, and one more for each shadow. For a block or fold it validates too."""
    limit: float
    """1 + shadows x the share of a plain fit that is forward, backward and the optimizer."""
    step_milliseconds: float
    plain_megabytes: float
    peak_megabytes: float
    checkpoint_ratio: float | None

    @property
    def ratio(self) -> float:
        """The geometric mean over the pairs of fits."""
        return geometric_mean(self.ratios)

    @property
    def margin(self) -> float:
        """The half-width of its 95% interval, as a share of it."""
        count = len(self.ratios)
        if count < 2:
            return math.nan
        return float(stdtrit(count - 1, 0.975) * stdev(map(math.log, self.ratios)) / count**0.5)


class Fit(NamedTuple):
    """One whole fit, dashboard included."""

    seconds: float
    module: Classifier
    checkpoint_bytes: int


def fit(
    case: Case,
    device: str,
    *callbacks: L.Callback,
    kind: type[Classifier] = Classifier,
    held_out: int = 0,
) -> Fit:
    """Train in order, so that swaps can be placed. The first `held_out` examples only validate."""
    module, data = case.build(kind)
    parts = [Subset(data, range(held_out, len(data))), Subset(data, range(held_out))]
    loaders = [DataLoader(part, BATCH_SIZE) for part in (parts if held_out else [data])]
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=case.epochs,
            callbacks=list(callbacks),
            default_root_dir=folder,
            num_sanity_val_steps=0,
            enable_checkpointing=case.checkpoints,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        gc.collect()
        start = now()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The held-out loss only tracks", StabilityWarning)
            trainer.fit(module, loaders[0], loaders[1:] or None)
        seconds = now() - start
        sizes = (file.stat().st_size for file in Path(folder).rglob("*.ckpt"))
        return Fit(seconds, module, max(sizes, default=0))


def peak_megabytes(device: str, work: Callable[[], object]) -> float:
    """The most memory that tensors made by `work` hold at once."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    results = profiler.profiler.kineto_results
    events = sorted(results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return float(max(itertools.accumulate(changes))) / 1e6


def measure(case: Case, device: str, advance: Callable[[], None]) -> Cost:
    """Time plain and measured fits in turn, with the swaps spread evenly over an epoch."""
    # Peak memory is reached within a few steps. These fits also warm everything up.
    short = dataclasses.replace(case, examples=min(case.examples, 6 * BATCH_SIZE), epochs=1)
    plain_peak = peak_megabytes(device, lambda: fit(short, device))
    peak = peak_megabytes(device, lambda: fit(short, device, short.callback(0.6)))
    plain, measured = [], []
    for repeat in range(case.repeats):
        for is_plain in (True, False) if repeat % 2 else (False, True):
            if is_plain:
                plain.append(fit(case, device, kind=TimedClassifier))
            else:
                measured.append(fit(case, device, case.callback((repeat + 0.5) / case.repeats)))
        advance()
    seconds = separate = fmean(one.seconds for one in plain)
    if case.study != "monitor":
        parts = 3 if case.study == "stopping" else case.shadows
        separate = fit(case, device, held_out=case.examples // parts).seconds
    of_model = fmean(vars(one.module)["model_seconds"] for one in plain)
    steps = case.epochs * case.examples / BATCH_SIZE
    size = plain[0].checkpoint_bytes
    return Cost(
        case,
        device,
        plain_seconds=seconds,
        ratios=[a.seconds / b.seconds for a, b in zip(measured, plain, strict=True)],
        by_hand=1 + case.shadows * separate / seconds,
        limit=1 + case.shadows * of_model / seconds,
        step_milliseconds=1e3 * fmean(one.seconds for one in measured) / steps,
        plain_megabytes=plain_peak,
        peak_megabytes=peak,
        checkpoint_ratio=measured[0].checkpoint_bytes / size if size else None,
    )
