"""The `torchstab reproduce` command."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from torchstab.recipes.output import new_version

EXPERIMENTS = ("growth", "tradeoff", "proximal", "networks", "gap")


def reproduce(
    name: Annotated[str, typer.Argument(help=f"One of: {', '.join(EXPERIMENTS)}.")],
    logdir: Annotated[Path, typer.Option(help="Where to write.")] = Path("runs"),
    seed: Annotated[int, typer.Option(help="Seed of the data, swaps and batch orders.")] = 0,
    quick: Annotated[
        bool, typer.Option(help="Take a few seconds, at a size where some claims will not show.")
    ] = False,
) -> Path:
    """Rerun a paper's experiment: figures, TensorBoard runs, and measured against claimed."""
    if name not in EXPERIMENTS:
        raise ValueError(f"There is no experiment {name!r}. Choose from {', '.join(EXPERIMENTS)}.")
    if not 0 <= seed < 2**31:
        raise ValueError(f"seed must be from 0 to {2**31 - 1}; got {seed}.")
    # Imported here, so that `torchstab --help` need not load torch and matplotlib.
    from torchstab.recipes.reproduce.report import PaperReport

    folder = new_version(Path(logdir) / name)
    with PaperReport(folder) as report:
        import_module(f"{__package__}.{name}").run(report, seed, quick)
    return folder
