"""Step time of the optimizers on ResNet-18's parameters, against torch's SGD and torch-sgld."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import pandas as pd
import torch
import typer
from rich.progress import track
from torch import Tensor
from torch.optim import SGD, Optimizer
from torchvision.models import resnet18

from torchstab.optim import NAG, SGLD, HeavyBall
from torchstab.recipes.benchmarks.harness import (
    Logdir,
    import_extra,
    markdown_tables,
    write_results,
)

_LR = 1e-3
_WARM_UP = 3


@dataclass(frozen=True)
class Contender:
    """An optimizer to time, and the name of the one to compare it with."""

    name: str
    build: Callable[[list[Tensor]], Optimizer]
    baseline: str
    decays: bool = False


def optimizers(
    logdir: Logdir = Path("runs"),
    rounds: Annotated[int, typer.Option(min=2, help="Timed steps of each optimizer.")] = 100,
) -> None:
    """Time the optimizers' steps on ResNet-18's parameters, on the CPU and on CUDA if present."""
    contenders, tables = _contenders(), {}
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        parameters: list[Tensor] = list(resnet18().to(device).parameters())
        tables[device] = summarize(contenders, time_steps(contenders, parameters, rounds))
    setting = f"torch {torch.__version__}, {torch.get_num_threads()} threads, {rounds} rounds."
    write_results(logdir / "benchmark-optimizers", markdown_tables(tables, ".2f"), setting)


def time_steps(
    contenders: list[Contender], parameters: list[Tensor], rounds: int
) -> dict[str, list[float]]:
    """Seconds per step. Contenders take turns on the same tensors, in a new order each round."""
    generator = torch.Generator().manual_seed(0)
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.device)
    built = [contender.build(parameters) for contender in contenders]
    synchronize = torch.get_device_module(parameters[0].device).synchronize
    seconds: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    steps = range(1, _WARM_UP + rounds + 1)
    # A thread that redrew the bar would compete with the step being timed.
    for step in track(steps, f"Timing on {parameters[0].device}", auto_refresh=False):
        for index in torch.randperm(len(built), generator=generator).tolist():
            if contenders[index].decays:
                built[index].param_groups[0]["lr"] = _LR / step**0.5
            synchronize()
            start = time.perf_counter()
            built[index].step()
            synchronize()
            seconds[contenders[index].name].append(time.perf_counter() - start)
    return {name: times[_WARM_UP:] for name, times in seconds.items()}


def summarize(contenders: list[Contender], seconds: dict[str, list[float]]) -> pd.DataFrame:
    """Median step times, and the quartiles of their ratios to the baseline's in the same round."""
    rows = {}
    for contender in contenders:
        own, baseline = seconds[contender.name], seconds[contender.baseline]
        ratios = [ours / theirs for ours, theirs in zip(own, baseline, strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        rows[contender.name] = 1000 * statistics.median(own), median, low, high, contender.baseline
    columns = ["ms", "ratio", "lower quartile", "upper quartile", "to"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns)


def _contenders() -> list[Contender]:
    torch_sgld = import_extra("torch_sgld")
    sgd = partial(SGD, lr=_LR, momentum=0.9)
    momentum, nesterov = "SGD fused", "SGD fused Nesterov"
    return [
        Contender(momentum, partial(sgd, fused=True), momentum),
        Contender("SGD default", sgd, momentum),
        Contender("HeavyBall", partial(HeavyBall, lr=_LR), momentum),
        Contender("HeavyBall, decaying lr", partial(HeavyBall, lr=_LR), momentum, decays=True),
        Contender(nesterov, partial(sgd, nesterov=True, fused=True), nesterov),
        Contender("NAG", partial(NAG, lr=_LR), nesterov),
        Contender("NAG, decaying lr", partial(NAG, lr=_LR), nesterov, decays=True),
        Contender("torch-sgld", partial(torch_sgld.SGLD, lr=_LR, temperature=1e-4), "torch-sgld"),
        Contender("SGLD", partial(SGLD, lr=_LR, temperature=1e-4), "torch-sgld"),
    ]
