"""`torchstab benchmark overhead`: the time and peak memory of whole fits, against plain ones."""

import gc
import itertools
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import torch
import typer
from scipy import stats
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import Subset

from torchstab.recipes.benchmarks.harness import (
    TORCHSTAB,
    Figures,
    Jobs,
    Logdir,
    Trial,
    markdown_tables,
    run_trials,
    trials_folder,
    write_results,
)
from torchstab.recipes.benchmarks.overhead.cases import BATCH_SIZE, CASES, Examples
from torchstab.recipes.benchmarks.overhead.trainers import FOLDS, TRAINERS, Fit

SIZES = ("small", "large")
_HELD_OUT = {"fold by hand": 1 / FOLDS, "block by hand": 1 / 3}
_BY_HAND = {
    "audit": ("fold by hand", FOLDS),
    "both": ("fold by hand", FOLDS),
    "stopping": ("block by hand", 1),
    "monitor": ("plain", 1),
}
"""The fits that give the same answer by hand, besides the final plain one."""


def _only(names: Collection[str]) -> object:
    return typer.Option(help=f"Only these of: {', '.join(names)}.")


def overhead(
    logdir: Logdir = Path("runs"),
    case: Annotated[list[str] | None, _only(CASES)] = None,
    size: Annotated[list[str] | None, _only(SIZES)] = None,
    trainer: Annotated[list[str] | None, _only(TRAINERS)] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Fits of each kind.")] = 2,
    scale: Annotated[float, typer.Option(min=0, max=2.5, help="Multiplies the examples.")] = 1.0,
    cpu: Annotated[bool, typer.Option(help="Use the CPU even if there is a GPU.")] = False,
    quick: Annotated[bool, typer.Option(help="Tiny fits, to try the command.")] = False,
    jobs: Jobs = 1,
) -> None:
    """Time whole fits with and without the studies, and the same answers by hand."""
    cases, sizes = _choose("case", case, CASES), _choose("size", size, SIZES)
    trainers = _choose("trainer", trainer, TRAINERS)
    device = "cuda" if torch.cuda.is_available() and not cpu else "cpu"
    scale, epochs = (0.0, 1) if quick else (scale, None)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else the memory profiler prints its progress.
    folder = logdir / "benchmark-overhead"
    saved = (
        trials_folder(folder, Path(__file__).parent, TORCHSTAB)
        / f"{device}-{'quick' if quick else scale}"
    )
    times, peaks = [], []
    for repeat, case_name, size_name, trainer_name in itertools.product(
        range(repeats), cases, sizes, trainers
    ):
        setting = Setting(case_name, size_name, trainer_name, device, scale, epochs)
        task, file = (
            f"{case_name}, {size_name}, {trainer_name}",
            f"{case_name}-{size_name}-{trainer_name}",
        )
        path = saved / f"{file}-{repeat}.json"
        times.append(Trial(task, repeat, path, partial(setting.measure, repeat)))
        if not repeat and (size_name, trainer_name) == (sizes[0], trainers[0]):
            peaks.append(Trial(task, 0, saved / f"{file}-memory.json", setting.measure_memory))
    costs = cost_table(run_trials(times, jobs))
    memory = run_trials(peaks, jobs)["megabytes"].droplevel("seed").unstack("method")
    tables = {f"time over a plain fit's, {device}": costs, "peak MB of tensors": memory}
    write_results(folder, markdown_tables(tables, ".2f"))


def _choose(option: str, given: list[str] | None, known: Collection[str]) -> list[str]:
    if unknown := set(given or ()) - set(known):
        raise ValueError(f"Unknown {option} {min(unknown)!r}. Choose from: {', '.join(known)}.")
    return [name for name in known if not given or name in given]


@dataclass(frozen=True)
class Setting:
    """One case at one size, under one trainer. `scale` multiplies its examples."""

    case: str
    size: str
    trainer: str
    device: str
    scale: float = 1.0
    epochs: int | None = None

    def measure(self, repeat: int) -> Figures:
        """Time the plain fit and each study's. The first repeat also times those by hand."""
        _warm_up(replace(self, size="small", scale=0, epochs=1))
        studies = CASES[self.case].studies
        methods = ["plain", *studies]
        if not repeat:
            methods += sorted({_BY_HAND[study][0] for study in studies} - {"plain"})
        # In both orders, so that a machine that slows down favours neither.
        return {m: {"seconds": self._seconds(m)} for m in methods[:: -1 if repeat % 2 else 1]}

    def measure_memory(self) -> Figures:
        """The peak of the plain fit and of each study's, which two epochs reach."""
        short = replace(self, epochs=2)
        methods = ["plain", *CASES[self.case].studies]
        return {m: {"megabytes": _peak_megabytes(self.device, short.prepare(m))} for m in methods}

    def prepare(self, method: str) -> Callable[[], None]:
        """Build the same model and data each time, and return what trains them."""
        case = CASES[self.case]
        width, examples = case.sizes[SIZES.index(self.size)]
        count = max(2 * BATCH_SIZE, round(examples * self.scale))
        factor = case.gpu_factor if self.device == "cuda" else 1
        side = case.side * factor
        torch.manual_seed(0)
        network, data = case.network(width * factor, side), _data(self.case, count, side)
        fit = Fit(network, data, self.epochs or case.epochs, self.device, "")
        if method in _HELD_OUT:
            cut = round(count * _HELD_OUT[method])
            trained, held_out = Subset(data, range(cut, count)), Subset(data, range(cut))
            fit = replace(fit, data=trained, validation=held_out)
        elif method != "plain":
            fit = replace(fit, study=method)
        return partial(_train, self.trainer, fit)

    def _seconds(self, method: str) -> float:
        train = self.prepare(method)
        gc.collect()
        start = _now(self.device)
        train()
        return _now(self.device) - start


def cost_table(trials: pd.DataFrame) -> pd.DataFrame:
    """For each task and study: its time over the plain fit's, a 95% interval, and that by hand.

    Args:
        trials: Has `seconds` for each task ("case, size, trainer"), repeat and method.
    """
    seconds = trials["seconds"].unstack("method")
    studies = [study for study in _BY_HAND if study in seconds]
    logs = pd.DataFrame(np.log(seconds[studies].div(seconds["plain"], axis=0))).stack().dropna()
    groups = logs.groupby(["task", "method"], sort=False)
    # A few repeats say little about their own spread, so a case's rows pool theirs.
    kind = logs.index.get_level_values("task").str.partition(",").get_level_values(0)
    squares = ((logs - groups.transform("mean")) ** 2).groupby(kind).sum()
    freedom = (1 - 1 / groups.transform("size")).groupby(kind).sum().round()
    margins = stats.t.ppf(0.975, freedom) * np.sqrt(squares / freedom)
    means, rows = seconds.groupby("task").mean().to_dict("index"), {}
    for key, own in groups:
        task, study = map(str, key)
        method, count = _BY_HAND[study]
        margin = np.expm1(margins[task.partition(",")[0]] / np.sqrt(len(own)))
        rows[f"{study}: {task}"] = {
            "plain fit (s)": means[task]["plain"],
            "measured": np.exp(own.mean()),
            "95% interval (±%)": 100 * margin,
            "by hand": 1 + count * means[task][method] / means[task]["plain"],
        }
    return pd.DataFrame.from_dict(rows, orient="index").sort_index()


@cache
def _data(case: str, count: int, side: int) -> Examples:
    return CASES[case].data(count, side)


@cache
def _warm_up(setting: Setting) -> None:
    """Imports, fonts and kernels are loaded once in a process, whatever it then trains."""
    setting.prepare(CASES[setting.case].studies[0])()


def _train(trainer: str, fit: Fit) -> None:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The held-out loss only tracks")
        TRAINERS[trainer](replace(fit, folder=folder))


def _now(device: str) -> float:
    """This process's processor time, which other jobs disturb least; on a GPU, the clock."""
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def _peak_megabytes(device: str, work: Callable[[], object]) -> float:
    """The most memory that tensors made by `work` hold at once."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return float(max(itertools.accumulate(changes))) / 1e6
