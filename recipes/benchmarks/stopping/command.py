"""`torchstab benchmark stopping`: run the trials that are still missing, and report."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markdown import Markdown

import torchstab
from torchstab.recipes.benchmarks.data import Folders
from torchstab.recipes.benchmarks.running import code_digest, run_missing
from torchstab.recipes.benchmarks.stopping import report
from torchstab.recipes.benchmarks.stopping.summary import Summary
from torchstab.recipes.benchmarks.stopping.tasks import DEVELOPMENT, EVALUATION, QUICK, Task
from torchstab.recipes.benchmarks.stopping.trial import Trial, run_trial
from torchstab.recipes.benchmarks.suites import Development, ImagesFolder, Logdir, choose_suite

_DEBIAN = Folders()


def stopping(
    logdir: Logdir = Path("runs"),
    data: ImagesFolder = _DEBIAN.images,
    fortunes: Annotated[
        Path, typer.Option(help="The files of Debian's fortunes package.")
    ] = _DEBIAN.fortunes,
    quick: Annotated[
        bool, typer.Option(help="Three small tasks and two seeds. Needs no data and no download.")
    ] = False,
    development: Development = False,
    seeds: Annotated[
        int | None, typer.Option(help="Seeds for each task: by default 6, or 2 with --quick.")
    ] = None,
    jobs: Annotated[int, typer.Option(help="Processes, each on one core.")] = 1,
) -> None:
    """Compare stopping rules on real data. Run it again to go on after an interruption."""
    if seeds is None:
        seeds = 2 if quick else 6
    if seeds < 2:
        raise ValueError(f"--seeds must be at least 2 to give an interval, got {seeds}.")
    if jobs < 1:
        raise ValueError(f"--jobs must be at least 1, got {jobs}.")
    suite = choose_suite(quick, development, seeds)
    tasks = {"quick": QUICK, "development": DEVELOPMENT, "evaluation": EVALUATION}[suite.name]
    folder = logdir / "benchmark-stopping" / suite.name
    trials = run_trials(tasks, suite.seeds, Folders(data, fortunes), folder, jobs)
    console = Console()
    console.print(Markdown(write_results(trials, folder)))
    console.print(f"Wrote results.md and results.png in {folder}", markup=False, soft_wrap=True)


def run_trials(
    tasks: Sequence[Task], seeds: Sequence[int], folders: Folders, folder: Path, jobs: int
) -> list[Trial]:
    """Return the trials of these tasks and seeds. Those already saved in `folder` are not run.

    Dear tasks, and the other rules on the rest, get only the even seeds.
    """
    here, package = Path(__file__).parent, Path(torchstab.__file__).parent
    parts = (package / part for part in ("data", "measures", "studies/stopping"))
    saved = folder / f"trials-{code_digest(here, here.parent, *parts)}"
    trials = {
        saved / f"{task.name}-{seed}.json": partial(
            run_trial, task, seed, folders, variants=seed % 2 == 0 and not task.dear
        )
        for seed in seeds
        for task in tasks
        if seed % 2 == 0 or not task.dear
    }
    for task in dict.fromkeys(trial.args[0] for path, trial in trials.items() if not path.exists()):
        task.draw(0, folders)  # Missing data should fail now, not after the tasks that need none.
    return run_missing(trials, jobs)


def write_results(trials: Sequence[Trial], folder: Path) -> str:
    """Write the tables and the plot, and return the main tables."""
    summary = Summary(trials)
    most = max(len(trial["results"]) for trial in trials)
    variants = Summary([trial for trial in trials if len(trial["results"]) == most])
    main = f"{report.methods_table(summary)}\n\n{report.differences_table(summary)}"
    (folder / "results.md").write_text(
        f"{main}\n\n{report.tasks_table(summary)}\n\n"
        f"On the trials that ran every rule:\n\n{report.methods_table(variants)}\n"
    )
    report.plot(summary).savefig(folder / "results.png", dpi=120)
    return main
