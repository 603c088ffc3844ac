"""Step time of the optimizers on ResNet-18's parameters, against torch's SGD and torch-sgld."""

import json
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor
from torch.optim import SGD, Optimizer
from torchvision.models import resnet18

from torchstab.optim import NAG, SGLD, HeavyBall

_LR = 1e-3
_WARM_UP = 3


@dataclass(frozen=True)
class Contender:
    """An optimizer to time, and the name of the one to compare it with."""

    name: str
    build: Callable[[list[Tensor]], Optimizer]
    baseline: str
    decays: bool = False


@dataclass(frozen=True)
class Timing:
    """A median step time, and the quartiles of its ratio to the baseline's in the same round."""

    device: str
    name: str
    milliseconds: float
    baseline: str
    ratio: float
    ratio_low: float
    ratio_high: float


def optimizers(
    logdir: Annotated[Path, typer.Option(help="Folder for the results.")] = Path("runs"),
    rounds: Annotated[int, typer.Option(help="Timed steps of each optimizer.")] = 100,
) -> None:
    """Time the optimizers' steps on ResNet-18's parameters, on the CPU and on CUDA if present."""
    if rounds < 2:
        raise ValueError(f"--rounds must be at least 2 to give a spread, got {rounds}.")
    contenders = _contenders()
    path = logdir / "benchmark-optimizers" / "results.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    timings = []
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        parameters: list[Tensor] = list(resnet18().to(device).parameters())
        timings += summarize(device, contenders, time_steps(contenders, parameters, rounds))
    setting = {
        "torch": torch.__version__,
        "machine": platform.machine(),
        "threads": torch.get_num_threads(),
        "rounds": rounds,
    }
    path.write_text(json.dumps({**setting, "timings": list(map(asdict, timings))}, indent=2))
    console = Console()
    console.print(_table(timings))
    console.print(f"Wrote {path}", markup=False, soft_wrap=True)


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


def summarize(
    device: str, contenders: list[Contender], seconds: dict[str, list[float]]
) -> list[Timing]:
    """Take ratios within each round, so that a change in the machine's load cancels."""
    timings = []
    for contender in contenders:
        own, baseline = seconds[contender.name], seconds[contender.baseline]
        ratios = [ours / theirs for ours, theirs in zip(own, baseline, strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        milliseconds = 1000 * statistics.median(own)
        timings.append(
            Timing(device, contender.name, milliseconds, contender.baseline, median, low, high)
        )
    return timings


def _contenders() -> list[Contender]:
    try:
        import torch_sgld
    except ModuleNotFoundError as error:
        raise ValueError(
            "This benchmark compares with the torch-sgld package, which is not installed. "
            "Install torchstab's `benchmarks` extra, or run: pip install torch-sgld"
        ) from error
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


def _table(timings: list[Timing]) -> Table:
    table = Table("device", "optimizer", "ms", "ratio (quartiles)", "to", box=None)
    for row in timings:
        comparison = f"{row.ratio:.2f} ({row.ratio_low:.2f}-{row.ratio_high:.2f})", row.baseline
        cells = ("", "") if row.name == row.baseline else comparison
        table.add_row(row.device, row.name, f"{row.milliseconds:.1f}", *cells)
    return table
