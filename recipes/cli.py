"""The `torchstab` command."""

import logging
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module

import typer

from torchstab.recipes.quiet import silence_lightning

# By name: the module of `torchstab.recipes` that has a function of that name, and its summary.
_COMMANDS = {
    "demo": ("demo", "See it all at work on real images, in about a minute."),
    "train": ("train", "Train a classifier on a folder of images, with no validation set."),
    "predict": ("train.predict", "Classify new images with a model from train."),
    "reproduce": ("reproduce.command", "Rerun a paper's experiment."),
}
_BENCHMARKS = {
    "stopping": ("benchmarks.quality", "Compare the stopping rules with a validation split."),
    "audit": ("benchmarks.quality", "Compare the audit with cleanlab and a validation split."),
    "overhead": ("benchmarks.overhead.command", "Measure the time and memory that shadows cost."),
    "optimizers": ("benchmarks.optimizers", "Time the optimizers against their peers."),
}


def main() -> None:
    """Run the command. Bad input ends it with a message, not a traceback."""
    words = [word for word in sys.argv[1:] if not word.startswith("-")]
    about = "See how much training depends on its examples: when to stop, and what to trust."
    app = _group(about, _COMMANDS, words[:1])
    chosen = words[1:2] if words[:1] == ["benchmark"] else []
    app.add_typer(_group("Measure torchstab itself.", _BENCHMARKS, chosen), name="benchmark")
    disabled_level = logging.root.manager.disable
    silence_lightning()
    try:
        app()
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
    finally:
        logging.disable(disabled_level)


def _group(
    about: str, commands: Mapping[str, tuple[str, str]], chosen: Sequence[str]
) -> typer.Typer:
    """Import only the chosen command: torch takes seconds, and a benchmark optional packages."""
    group = typer.Typer(
        help=about, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for name, (module, summary) in commands.items():
        if name in chosen:
            group.command(name)(getattr(import_module(f"torchstab.recipes.{module}"), name))
        else:
            group.command(name, help=summary)(lambda: None)
    return group


if __name__ == "__main__":
    main()
