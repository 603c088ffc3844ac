"""`torchstab benchmark stopping`: run the trials that are still missing, and report."""

import hashlib
import json
import multiprocessing
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.markdown import Markdown
from rich.progress import track

from torchstab.data import blocks
from torchstab.recipes.benchmarks.data import Folders
from torchstab.recipes.benchmarks.stopping import report
from torchstab.recipes.benchmarks.stopping.summary import Summary
from torchstab.recipes.benchmarks.stopping.tasks import DEVELOPMENT, EVALUATION, QUICK, Task
from torchstab.recipes.benchmarks.stopping.trial import Trial, run_trial
from torchstab.studies.stopping import rules, scoring
from torchstab.studies.stopping import study as stopper

FIRST_EVALUATION_SEED = 1000


def stopping(
    logdir: Annotated[Path, typer.Option(help="Folder for the results.")] = Path("runs"),
    data: Annotated[
        Path, typer.Option(help="Fashion-MNIST, from Debian's package or torchvision's download.")
    ] = Path("/usr/share/datasets/fashion-mnist"),
    quick: Annotated[
        bool, typer.Option(help="Three small tasks and two seeds. Needs no --data.")
    ] = False,
    development: Annotated[
        bool, typer.Option(help="Run the tasks on which to choose defaults.")
    ] = False,
    seeds: Annotated[
        int | None, typer.Option(help="Seeds for each task: by default 10, or 2 with --quick.")
    ] = None,
    jobs: Annotated[int, typer.Option(help="Processes, each on one core.")] = 1,
) -> None:
    """Compare stopping rules on real data. Run it again to go on after an interruption."""
    if seeds is None:
        seeds = 2 if quick else 10
    if seeds < 2:
        raise ValueError(f"--seeds must be at least 2 to give an interval, got {seeds}.")
    if jobs < 1:
        raise ValueError(f"--jobs must be at least 1, got {jobs}.")
    suite = "quick" if quick else "development" if development else "evaluation"
    tasks = {"quick": QUICK, "development": DEVELOPMENT, "evaluation": EVALUATION}[suite]
    first = FIRST_EVALUATION_SEED if suite == "evaluation" else 0
    folder = logdir / "benchmark-stopping" / suite
    summary = Summary(run_trials(tasks, range(first, first + seeds), data, folder, jobs))

    methods, targets = report.methods_table(summary), report.targets_table(summary)
    (folder / "results.md").write_text(f"{methods}\n\n{targets}\n\n{report.tasks_table(summary)}\n")
    report.plot(summary).savefig(folder / "results.png", dpi=120)
    console = Console()
    console.print(Markdown(f"{methods}\n\n{targets}"))
    console.print(f"Wrote results.md and results.png in {folder}", markup=False, soft_wrap=True)


def run_trials(
    tasks: Sequence[Task], seeds: Sequence[int], data: Path, folder: Path, jobs: int
) -> list[Trial]:
    """Return every task's trial for every seed. Those already saved in `folder` are not run."""
    saved = folder / f"trials-{_code_digest()}"
    paths = {(task, seed): saved / f"{task.name}-{seed}.json" for seed in seeds for task in tasks}
    missing = [(*key, path) for key, path in paths.items() if not path.exists()]
    for task in {task for task, _, _ in missing}:
        task.draw(
            0, Folders(data)
        )  # Missing data should fail now, not after the tasks that need none.
    saved.mkdir(parents=True, exist_ok=True)
    run = partial(_run_and_save, data=data)
    if jobs == 1:
        for work in track(missing, "Trials"):
            run(work)
    else:
        with multiprocessing.get_context("spawn").Pool(jobs) as pool:
            for _ in track(pool.imap_unordered(run, missing), "Trials", len(missing)):
                pass
    return [json.loads(path.read_text()) for path in paths.values()]


def _run_and_save(work: tuple[Task, int, Path], data: Path) -> None:
    task, seed, path = work
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Sums depend on the number of threads, and results should not.
    try:
        trial = run_trial(task, seed, Folders(data))
    finally:
        torch.set_num_threads(threads)
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(trial))
    unfinished.replace(path)


def _code_digest() -> str:
    """Changes with the tasks and the rules, so that no table mixes the trials of two versions."""
    names = "baselines", "tasks", "training", "trial"
    files = [Path(__file__).with_name(f"{name}.py") for name in names]
    files += [Path(str(module.__file__)) for module in (blocks, scoring, rules, stopper)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
