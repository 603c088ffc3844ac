"""The `torchstab` command."""

import logging
import sys
import warnings

import typer
from lightning.fabric.utilities.warnings import PossibleUserWarning

from torchstab.recipes.benchmarks.optimizers import optimizers
from torchstab.recipes.demo import demo

app = typer.Typer(
    help="Measure how much training depends on one example, and stop it at the right time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
benchmark = typer.Typer(help="Measure torchstab itself.", no_args_is_help=True)
app.command()(demo)
app.add_typer(benchmark, name="benchmark")
benchmark.command()(optimizers)


def main() -> None:
    """Run the command. Bad input ends it with a message, not a traceback."""
    # Lightning's advice is for the author of a training script, which the user here is not.
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
    try:
        app()
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
