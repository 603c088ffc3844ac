"""The `torchstab` command."""

import logging
import sys
import warnings

import typer
from lightning.fabric.utilities.warnings import PossibleUserWarning

from torchstab.recipes.benchmarks.optimizers import optimizers
from torchstab.recipes.benchmarks.overhead import overhead
from torchstab.recipes.benchmarks.stopping import stopping
from torchstab.recipes.demo import demo
from torchstab.recipes.reproduce import reproduce
from torchstab.recipes.train import train

app = typer.Typer(
    help="Measure how much training depends on one example, and stop it at the right time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
benchmark = typer.Typer(help="Measure torchstab itself.", no_args_is_help=True)
for command in (demo, train, reproduce):
    app.command()(command)
for comparison in (stopping, overhead, optimizers):
    benchmark.command()(comparison)
app.add_typer(benchmark, name="benchmark")


def main() -> None:
    """Run the command. Bad input ends it with a message, not a traceback."""
    # Lightning's advice is for the author of a training script, which the user here is not.
    for name in list(logging.root.manager.loggerDict):
        if "lightning" in name:
            logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
    try:
        app()
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
