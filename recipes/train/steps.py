"""What `torchstab train` does, in order."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import lightning as L

from torchstab.recipes.terminal import quoted, tensorboard_command, torchstab_command
from torchstab.recipes.train import report
from torchstab.recipes.train.copies import find_copies
from torchstab.recipes.train.fitting import evaluate, fit
from torchstab.recipes.train.folder import class_folders, read_folder
from torchstab.recipes.train.images import ImageSet
from torchstab.recipes.train.layout import refuse_splits
from torchstab.recipes.train.named import DATA_SETS, read_named
from torchstab.recipes.train.networks import build_classifier
from torchstab.recipes.train.optimizers import learning_rate
from torchstab.recipes.train.runs import resume_run, start_run, write_whole
from torchstab.recipes.train.settings import MIN_IMAGES, Job, Settings
from torchstab.recipes.train.tables import write_csv
from torchstab.recipes.train.weights import find_start


def carry_out(job: Job, settings: Settings) -> None:
    """Check all input, train, and write the results."""
    start = None if job.resume else find_start(settings.model, settings.weights)
    data = _read_training_images(job, settings)
    test, copies = _read_test_images(job, data)
    L.seed_everything(settings.seed, verbose=False)
    if start is None:
        run, classifier = resume_run(job.logdir, settings, data, job.epochs)
    else:
        classifier = build_classifier(start, data, settings.image_size)
        run = start_run(job.logdir, settings, data, classifier)
    opening = report.opening(classifier, data, settings, run, start)
    print(*opening, sep="\n", flush=True)

    try:
        studies = fit(classifier, data, settings, run, job.epochs, job.workers)
    except (KeyboardInterrupt, SystemExit):  # Lightning exits on Ctrl-C and SIGTERM.
        if run.checkpoint.exists():
            print("\nInterrupted. To go on, repeat the command with --resume.")
        raise
    if not all(value.isfinite().all() for value in classifier.network.state_dict().values()):
        raise ValueError(
            f"Training went NaN, so no model was saved. Pass an --lr below "
            f"{learning_rate(classifier.architecture, settings):g}."
        )
    result = [studies.stopping.summary()]
    if test is not None:
        result += report.test_result(*evaluate(classifier, test), len(test.images), copies)
    lines = [*opening, "", *result, *report.appendix(studies, data, copies), ""]
    run.report.write_text("\n".join(lines), encoding="utf-8")
    written = [run.report, studies.stopping.save_report(run.page)]
    if studies.audit is not None:
        write_csv(report.examples(studies.audit, data), run.examples)
        written.append(run.examples)
    write_whole(run.model, classifier.save)
    print("", *result, sep="\n")
    print(f"\nWrote {run.model}, and beside it {', '.join(path.name for path in written)}.")
    if studies.audit is None:
        print("To estimate test accuracy and find wrong labels, train with --audit.")
    print(f"To predict: {torchstab_command()} predict {quoted(run.model)} IMAGES")
    print(f"To see the curves: {tensorboard_command(job.logdir)}")


def _read_training_images(job: Job, settings: Settings) -> ImageSet:
    if _is_named(job.folder):
        data = read_named(str(job.folder), job.data_dir, "train")
    else:
        if job.test is not None and job.test.resolve().is_relative_to(job.folder.resolve()):
            raise ValueError(f"--test {job.test} would be trained on. Move it out of {job.folder}.")
        if job.split_check:
            folders = class_folders(job.folder, job.outputs)
            refuse_splits(job.folder, folders, settings.group_subfolders)
        data = read_folder(job.folder, outputs=job.outputs)
    if len(data.images) < MIN_IMAGES:
        raise ValueError(
            f"{job.folder} has {len(data.images)} images. Training and choosing the stop take at "
            f"least {MIN_IMAGES}."
        )
    return data.sample(settings.limit, settings.seed)


def _read_test_images(job: Job, training: ImageSet) -> tuple[ImageSet | None, dict[str, str]]:
    """The images to test on, and the copies of training images that were left out of them."""
    if job.test is None:
        is_named = _is_named(job.folder)
        return read_named(str(job.folder), job.data_dir, "test") if is_named else None, {}
    test = read_folder(job.test, training, job.outputs)
    copies = find_copies(test, training)
    unseen = [image for image in test.images if image.name not in copies]
    if not unseen:
        copy, original = next(iter(copies.items()))
        raise ValueError(
            f"Every image in --test {job.test} is a copy of a training image, as {copy} is of "
            f"{original}. Pass images that the model will not see, or leave out --test."
        )
    return replace(test, images=unseen), copies


def _is_named(folder: Path) -> bool:
    return str(folder).lower() in DATA_SETS and not folder.is_dir()
