"""`torchstab benchmark overhead`."""

import dataclasses
import json
import os
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.markdown import Markdown
from rich.progress import Progress

from torchstab.recipes.benchmarks.overhead.cases import BATCH_SIZE, CASES
from torchstab.recipes.benchmarks.overhead.measuring import Cost, measure

_NAMES = ", ".join(case.name for case in CASES)


def overhead(
    logdir: Annotated[Path, typer.Option(help="Folder for the results.")] = Path("runs"),
    case: Annotated[list[str] | None, typer.Option(help=f"Only these of: {_NAMES}.")] = None,
    repeats: Annotated[int | None, typer.Option(min=1, help="Pairs of fits for each case.")] = None,
    quick: Annotated[bool, typer.Option(help="Tiny fits, to try the command.")] = False,
) -> None:
    """Time whole fits with and without the callbacks, on the CPU and on CUDA if present."""
    if unknown := set(case or ()) - {known.name for known in CASES}:
        raise ValueError(f"Unknown case {min(unknown)!r}. Choose from: {_NAMES}.")
    cases = [known for known in CASES if not case or known.name in case]
    if quick:
        cases = [dataclasses.replace(one, examples=4 * BATCH_SIZE, epochs=1) for one in cases]
    cases = [dataclasses.replace(one, repeats=repeats or one.repeats) for one in cases]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else the memory profiler prints its progress.
    torch.set_num_threads(1)  # Threads that wait for one another would count as work.
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    folder = logdir / "benchmark-overhead"
    folder.mkdir(parents=True, exist_ok=True)
    costs: list[Cost] = []
    # A bar that redraws itself would take time from the fits.
    with Progress(auto_refresh=False) as progress:
        task = progress.add_task("Timing", total=len(devices) * sum(one.repeats for one in cases))
        advance = partial(progress.update, task, advance=1, refresh=True)
        for device in devices:
            for one in cases:
                costs.append(measure(one, device, advance))
                rows = [dataclasses.asdict(cost) for cost in costs]
                results = {"torch": torch.__version__, "costs": rows}
                (folder / "results.json").write_text(json.dumps(results))
    (folder / "table.md").write_text(_table(costs))
    Console(width=150).print(Markdown(_table(costs)))
    print(f"Wrote {folder}")


def _table(costs: list[Cost]) -> str:
    lines = [
        "| case | device | plain fit | measured (95%) | by hand | limit | ms a step | checkpoint "
        "| peak MB (plain) |",
        "|---" * 9 + "|",
    ]
    for cost in costs:
        cells = [
            cost.case.name,
            cost.device,
            f"{cost.plain_seconds:.1f} s",
            f"{cost.ratio:.2f}x" + (f" ±{cost.margin:.0%}" if len(cost.ratios) > 1 else ""),
            f"{cost.by_hand:.2f}x",
            f"{cost.limit:.2f}x",
            f"{cost.step_milliseconds:.1f}",
            "" if cost.checkpoint_ratio is None else f"{cost.checkpoint_ratio:.2f}x",
            f"{cost.peak_megabytes:.1f} ({cost.plain_megabytes:.1f})",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"
