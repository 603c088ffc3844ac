"""`torchstab benchmark audit`: run the trials that are still missing, and report."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markdown import Markdown

from torchstab import Audit, Stopping
from torchstab.recipes.benchmarks.audit import report
from torchstab.recipes.benchmarks.audit.sources import Folders
from torchstab.recipes.benchmarks.audit.tasks import DEVELOPMENT, EVALUATION, QUICK, Task
from torchstab.recipes.benchmarks.audit.trial import Trial, run_stopped_trial, run_trial
from torchstab.recipes.benchmarks.pretrained import optional
from torchstab.recipes.benchmarks.running import code_digest, run_missing
from torchstab.recipes.benchmarks.suites import Development, ImagesFolder, Logdir, choose_suite

_DEBIAN = Folders()


def audit(
    logdir: Logdir = Path("runs"),
    data: ImagesFolder = _DEBIAN.images,
    wordnet: Annotated[
        Path, typer.Option(help="WordNet 3.0, from Debian's wordnet-base.")
    ] = _DEBIAN.wordnet,
    quick: Annotated[
        bool, typer.Option(help="One small table and one seed. Needs no other data.")
    ] = False,
    development: Development = False,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="Seeds for each clean task: by default 20.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Processes, each on one core.")] = 1,
) -> None:
    """Compare the audit with cleanlab and a split. Run it again to go on after an interruption."""
    suite = choose_suite(quick, development, seeds or (1 if quick else 20))
    tasks = {"quick": QUICK, "development": DEVELOPMENT, "evaluation": EVALUATION}[suite.name]
    folders = Folders(data, wordnet)
    optional("cleanlab")  # What is missing should fail now, not after the trials that can run.
    for task in tasks:
        task.source.pool(folders)

    folder = logdir / "benchmark-audit" / suite.name
    code = (
        Path(inspect.getfile(part)).parent for part in (run_trial, run_missing, Audit, Stopping)
    )
    saved = folder / f"trials-{code_digest(*code)}"
    trials = run_missing(dict(_trials(tasks, suite.seeds, folders, saved)), jobs)

    overview = report.overview(trials)
    (folder / "results.md").write_text(f"{overview}\n\n{report.by_task(trials)}\n")
    report.plot(trials).savefig(folder / "results.png", dpi=110)
    console = Console()
    console.print(Markdown(overview))
    console.print(f"Wrote results.md and results.png in {folder}", markup=False, soft_wrap=True)


def _trials(
    tasks: Sequence[Task], seeds: range, folders: Folders, saved: Path
) -> Iterator[tuple[Path, Callable[[], Trial]]]:
    for seed, task in product(seeds, tasks):
        if seeds.index(seed) < task.runs * len(seeds):
            arguments = task, seed, folders
            yield saved / f"{task.name}-{seed}.json", partial(run_trial, *arguments)
            if task.noise == "clean":
                stopped = partial(run_stopped_trial, *arguments)
                yield saved / f"{task.name}-{seed}-stopped.json", stopped
