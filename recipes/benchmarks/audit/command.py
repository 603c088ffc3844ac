"""`torchstab benchmark audit`: run the trials that are still missing, and report."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from torchstab.recipes.benchmarks import harness, suites
from torchstab.recipes.benchmarks.audit import report
from torchstab.recipes.benchmarks.audit.audited import run_audit, run_last_check, run_stopped_audit
from torchstab.recipes.benchmarks.audit.by_hand import run_by_hand
from torchstab.recipes.benchmarks.sources import Folders

_DEBIAN = Folders()


def audit(
    logdir: harness.Logdir = Path("runs"),
    data: harness.ImagesFolder = _DEBIAN.images,
    wordnet: Annotated[
        Path, typer.Option(help="WordNet 3.0, from Debian's wordnet-base.")
    ] = _DEBIAN.wordnet,
    quick: harness.Quick = False,
    development: harness.Development = False,
    seeds: Annotated[int, typer.Option(min=2, help="The most seeds for a task.")] = 60,
    jobs: harness.Jobs = 1,
) -> None:
    """Compare the audit with cleanlab, MAPIE and a split. After an interruption, run it again."""
    suite, all_seeds = harness.choose_suite(quick, development, 2 if quick else seeds)
    folders, folder = Folders(data, wordnet=wordnet), logdir / "benchmark-audit" / suite
    for peer in ("cleanlab", "mapie"):  # What is missing should fail now, not after some trials.
        harness.import_extra(peer)
    ours = harness.trials_folder(folder, Path(__file__).parent, harness.TORCHSTAB)
    theirs = harness.trials_folder(folder, Path(__file__).parent)
    trials = []
    for task in suites.AUDIT[suite]:
        task.draw(0, folders)
        own = task.seeds(all_seeds)
        first = own[: max(len(all_seeds) // 5, 2)]  # Only coverage takes many runs to measure.
        runs = [(run_audit, ours, first), (run_by_hand, theirs, own)]
        if task.noise == "clean":
            runs += [(run_stopped_audit, ours, first), (run_last_check, ours, own[len(first) :])]
        for run, saved, chosen in runs:
            for seed in chosen:
                path = saved / f"{task.name}-{seed}-{run.__name__}.json"
                trials.append(
                    harness.Trial(task.name, seed, path, partial(run, task, seed, folders))
                )
    results = harness.run_trials(trials, jobs)
    harness.write_results(folder, *report.tables(results), report.plot(results))
