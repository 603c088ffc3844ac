"""`torchstab benchmark stopping`: run the trials that are still missing, and report."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from torchstab.recipes.benchmarks import harness, suites
from torchstab.recipes.benchmarks.sources import Folders
from torchstab.recipes.benchmarks.stopping import report
from torchstab.recipes.benchmarks.stopping.trial import run_trial

_DEBIAN = Folders()


def stopping(
    logdir: harness.Logdir = Path("runs"),
    data: harness.ImagesFolder = _DEBIAN.images,
    fortunes: Annotated[
        Path, typer.Option(help="The files of Debian's fortunes package.")
    ] = _DEBIAN.fortunes,
    quick: harness.Quick = False,
    development: harness.Development = False,
    seeds: Annotated[int, typer.Option(min=2, help="Seeds for each task.")] = 6,
    jobs: harness.Jobs = 1,
) -> None:
    """Compare stopping rules on real data. Run it again to go on after an interruption."""
    suite, all_seeds = harness.choose_suite(quick, development, 2 if quick else seeds)
    folders, folder = Folders(data, fortunes), logdir / "benchmark-stopping" / suite
    saved, trials = harness.trials_folder(folder, Path(__file__).parent, harness.TORCHSTAB), []
    for task in suites.STOPPING[suite]:
        task.draw(0, folders)  # Missing data should fail now, not after the tasks that need none.
        for seed in task.seeds(all_seeds):
            every_rule = seed % 2 == 0 and task.seed_share == 1
            run = partial(run_trial, task, seed, folders, every_rule)
            trials.append(harness.Trial(task.name, seed, saved / f"{task.name}-{seed}.json", run))
    results = harness.run_trials(trials, jobs)
    harness.write_results(folder, *report.tables(results), report.plot(results))
