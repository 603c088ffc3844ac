"""Timing whole fits, and finding their peak memory."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable
from statistics import fmean

import lightning as L
import torch
from torch.profiler import ProfilerActivity, profile

from torchstab import StabilityWarning
from torchstab.recipes.benchmarks.overhead.cases import BATCH_SIZE, MODELS, Case


@dataclasses.dataclass(frozen=True)
class Cost:
    """What one case costs. Times are ratios to the plain fit."""

    case: Case
    device: str
    plain_seconds: float
    ratio: float
    ratios: list[float]
    limit: float
    """1 + shadows x the share of a plain fit that is forward, backward and the optimizer."""
    step_milliseconds: float
    plain_megabytes: float
    peak_megabytes: float
    memory_per_shadow: float
    """Extra peak memory for each shadow, over its parameters, gradients and momentum."""


def fit(case: Case, device: str, *callbacks: L.Callback) -> tuple[float, float]:
    """Return the seconds of a whole fit, dashboard included, and the main model's part of them."""
    module, loader = case.build()
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=case.epochs,
            callbacks=list(callbacks),
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        gc.collect()
        start = time.perf_counter()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The held-out loss only tracks", StabilityWarning)
            trainer.fit(module, loader)
        return time.perf_counter() - start, module.model_seconds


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
    """Time plain and monitored fits in turn, with the swaps spread evenly over an epoch."""
    # Peak memory is reached within a few steps. These fits also warm everything up.
    short = dataclasses.replace(case, examples=8 * BATCH_SIZE, epochs=min(case.epochs, 2))
    plain_peak = peak_megabytes(device, lambda: fit(short, device))
    peak = peak_megabytes(device, lambda: fit(short, device, short.callback(0.6)))
    trainable = sum(parameter.nbytes for parameter in MODELS[case.model]().parameters()) / 1e6
    plain, monitored, shares = [], [], []
    for repeat in range(case.repeats):
        for is_plain in (True, False) if repeat % 2 else (False, True):
            if is_plain:
                seconds, of_model = fit(case, device)
                plain.append(seconds)
                shares.append(of_model / seconds)
            else:
                monitored.append(fit(case, device, case.callback((repeat + 0.5) / case.repeats))[0])
        advance()
    return Cost(
        case,
        device,
        plain_seconds=fmean(plain),
        ratio=sum(monitored) / sum(plain),
        ratios=[ours / theirs for ours, theirs in zip(monitored, plain, strict=True)],
        limit=1 + case.shadows * fmean(shares),
        step_milliseconds=1e3 * fmean(monitored) / (case.epochs * case.examples / BATCH_SIZE),
        plain_megabytes=plain_peak,
        peak_megabytes=peak,
        memory_per_shadow=(peak - plain_peak) / case.shadows / (3 * trainable),
    )
