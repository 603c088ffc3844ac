"""`torchstab benchmark stopping` and `audit`: run a suite's missing trials, and report."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated

from typer import Option

from torchstab.recipes.benchmarks import harness, suites
from torchstab.recipes.benchmarks.audit import report as audit_report
from torchstab.recipes.benchmarks.audit.audited import run_audit, run_last_check, run_stopped_audit
from torchstab.recipes.benchmarks.audit.by_hand import run_by_hand
from torchstab.recipes.benchmarks.sources import Folders
from torchstab.recipes.benchmarks.stopping import report as stopping_report
from torchstab.recipes.benchmarks.stopping.trial import run_trial
from torchstab.recipes.benchmarks.tasks import Task

FIRST_EVALUATION_SEED = 1000
_DEBIAN = Folders()

ImagesFolder = Annotated[
    Path, Option(help="Fashion-MNIST, from Debian's package or torchvision's download.")
]
Fortunes = Annotated[Path, Option(help="The files of Debian's fortunes package.")]
WordNet = Annotated[Path, Option(help="WordNet 3.0, from Debian's wordnet-base.")]
Development = Annotated[bool, Option(help="Run the tasks on which to choose defaults.")]
Quick = Annotated[bool, Option(help="Two seeds of a few tasks that need no other data.")]
Plan = dict[Callable[[Task, int, Folders], harness.Figures], range]
"""For one task: each kind of trial, and the seeds under which it runs."""


def stopping(
    logdir: harness.Logdir = Path("runs"),
    data: ImagesFolder = _DEBIAN.images,
    fortunes: Fortunes = _DEBIAN.fortunes,
    quick: Quick = False,
    development: Development = False,
    seeds: Annotated[int, Option(min=2, help="Seeds for each task.")] = 6,
    jobs: harness.Jobs = 1,
) -> None:
    """Compare stopping rules on real data. Run it again to go on after an interruption."""
    suite, all_seeds = _choose_suite(quick, development, seeds)
    plans = [(task, Plan({run_trial: task.seeds(all_seeds)})) for task in suites.STOPPING[suite]]
    folder = logdir / "benchmark-stopping" / suite
    _run(plans, stopping_report, Folders(data, fortunes), folder, jobs)


def audit(
    logdir: harness.Logdir = Path("runs"),
    data: ImagesFolder = _DEBIAN.images,
    wordnet: WordNet = _DEBIAN.wordnet,
    quick: Quick = False,
    development: Development = False,
    seeds: Annotated[int, Option(min=2, help="The most seeds for a task.")] = 60,
    jobs: harness.Jobs = 1,
) -> None:
    """Compare the audit with cleanlab, MAPIE and a split. After an interruption, run it again."""
    for peer in ("cleanlab", "mapie"):  # What is missing should fail now, not after some trials.
        harness.import_extra(peer)
    suite, all_seeds = _choose_suite(quick, development, seeds)
    plans = []
    for task in suites.AUDIT[suite]:
        own = task.seeds(all_seeds)
        first = own[: max(len(all_seeds) // 5, 2)]  # Only coverage takes many runs to measure.
        plan: Plan = {run_audit: first, run_by_hand: own}
        if task.noise == "clean":
            plan |= {run_stopped_audit: first, run_last_check: own[len(first) :]}
        plans.append((task, plan))
    folder = logdir / "benchmark-audit" / suite
    _run(plans, audit_report, Folders(data, wordnet=wordnet), folder, jobs)


def _choose_suite(quick: bool, development: bool, seeds: int) -> tuple[str, range]:
    """The suite's name and seeds. Evaluation has seeds on which no default was chosen."""
    name = "quick" if quick else "development" if development else "evaluation"
    first = FIRST_EVALUATION_SEED if name == "evaluation" else 0
    return name, range(first, first + (2 if quick else seeds))


def _run(
    plans: Sequence[tuple[Task, Plan]], report: ModuleType, data: Folders, folder: Path, jobs: int
) -> None:
    code, trials = Path(str(report.__file__)).parent, []
    ours = harness.trials_folder(folder, code, harness.TORCHSTAB)
    theirs = harness.trials_folder(folder, code)  # The peers' trials outlast a change to torchstab.
    for task, plan in plans:
        task.draw(0, data)  # Missing data should fail now, not after the tasks that need none.
        for run, seeds in plan.items():
            saved = theirs if run is run_by_hand else ours
            for seed in seeds:
                path = saved / f"{task.name}-{seed}-{run.__name__}.json"
                trials.append(harness.Trial(task.name, seed, path, partial(run, task, seed, data)))
    results = harness.run_trials(trials, jobs)
    main, details = report.tables(results)
    harness.write_results(folder, main, details, report.plot(results))
