"""What `torchstab train` does, in order, and what it says, with examples named by file."""

import lightning as L
import pandas as pd

from torchstab.callbacks import StabilityAudit
from torchstab.recipes.output import quoted, tensorboard_command, torchstab_command, write_whole
from torchstab.recipes.train.classifier import ImageClassifier
from torchstab.recipes.train.command import Options
from torchstab.recipes.train.fitting import Studies, evaluate, fit
from torchstab.recipes.train.images import ImageSet
from torchstab.recipes.train.learner import learning_rate
from torchstab.recipes.train.networks import Start, build_classifier, find_start
from torchstab.recipes.train.reading import read_images
from torchstab.recipes.train.runs import RunFolder, resume_run, start_run
from torchstab.recipes.train.tables import write_csv

_CLASSES_SHOWN = 10


def carry_out(options: Options) -> None:
    """Check all input, train, and write the results."""
    start = None if options.resume else find_start(options.model, options.weights)
    data, test, copies = read_images(options)
    L.seed_everything(options.seed, verbose=False)
    if start is None:
        run, classifier = resume_run(options, data)
    else:
        classifier = build_classifier(start, data, options.image_size)
        run = start_run(options, data, classifier)
    opening = _opening(classifier, data, options, run, start)
    print(*opening, sep="\n", flush=True)

    try:
        studies = fit(classifier, data, options, run)
    except (KeyboardInterrupt, SystemExit):  # Lightning exits on Ctrl-C and SIGTERM.
        if run.checkpoint.exists():
            print("\nInterrupted. To go on, repeat the command with --resume.")
        raise
    if not all(value.isfinite().all() for value in classifier.network.state_dict().values()):
        raise ValueError(
            f"Training went NaN, so no model was saved. Pass an --lr below "
            f"{learning_rate(classifier.architecture, options.settings):g}."
        )
    result = [studies.stopping.summary()]
    if test is not None:
        loss, accuracy = evaluate(classifier, test)
        count = len(test.images)
        result.append(f"\nOn {count:,} test images: loss {loss:.3f}, accuracy {accuracy:.1%}.")
    if copies:
        result.append(
            f"Left out of the test: {len(copies):,} copies of training images, such as "
            f"{next(iter(copies))}."
        )
    lines = [*opening, "", *result, *_appendix(studies, data, copies), ""]
    (run.folder / "report.txt").write_text("\n".join(lines), encoding="utf-8")
    studies.stopping.save_report(run.folder / "report.html")
    written = "report.txt, report.html"
    if studies.audit is not None:
        write_csv(_examples_by_file(studies.audit, data), run.folder / "examples.csv")
        written += ", examples.csv"
    write_whole(run.model, classifier.save)
    print("", *result, sep="\n")
    print(f"\nWrote {run.model}, and beside it {written}.")
    if studies.audit is None:
        print("To estimate test accuracy and find wrong labels, train with --audit.")
    print(f"To predict: {torchstab_command()} predict {quoted(run.model)} IMAGES")
    print(f"To see the curves: {tensorboard_command(options.logdir)}")


def _opening(
    classifier: ImageClassifier,
    data: ImageSet,
    options: Options,
    run: RunFolder,
    start: Start | None,
) -> list[str]:
    """What is about to be trained, on what."""
    lr = learning_rate(classifier.architecture, options.settings)
    more = ", ..." if len(data.classes) > _CLASSES_SHOWN else ""
    lines = [
        f"Training {classifier.architecture} from {options.weights or 'scratch'} on "
        f"{len(data.images):,} images of {len(data.classes)} classes "
        f"({', '.join(data.classes[:_CLASSES_SHOWN])}{more}), at "
        f"{classifier.preprocessing.size} pixels, with {options.optimizer}"
        + ("." if run.resumes else f" at lr {lr:g}.")
    ]
    for kind in data.ranges:
        black, white = classifier.preprocessing.ranges[kind]
        lines.append(f"In deep images with {kind} pixels, {black:g} is black and {white:g} white.")
    if data.skipped:
        lines.append(
            f"Skipped {len(data.skipped):,} file(s) that are not images in a class's folder, such "
            f"as {data.skipped[0]}."
        )
    if start is not None and start.classes == data.classes:
        lines.append(
            "These weights were trained on the same classes. If they have seen these images, the "
            "held-out loss is too low, and the distances too small."
        )
    return lines + ([f"Resuming from {run.resumes}."] if run.resumes else [])


def _appendix(studies: Studies, data: ImageSet, copies: dict[str, str]) -> list[str]:
    """The lists that are too long for the screen."""
    names = [image.file for image in data.images]
    swapped = [
        f"{names[int(old)]} replaced by {names[int(new)]}"
        for swap in studies.monitor.swaps
        for old, new in swap.pairs.items()
    ]
    blocks = [] if studies.audit else studies.stopping.swaps
    taken_out = [names[int(key)] for swap in blocks for key in swap.indices]
    return [
        *_section("Swapped, one in each shadow", swapped),
        *_section("Left out of the test", [f"{a} is a copy of {b}" for a, b in copies.items()]),
        *_section("Swapped out of the stopping rule's shadow", taken_out),
        *_section("Skipped, as they are not images in a class's folder", data.skipped),
    ]


def _examples_by_file(audit: StabilityAudit, data: ImageSet) -> pd.DataFrame:
    """The audit's table, with files and classes by name, and the most suspect label first."""
    table: pd.DataFrame = audit.examples()
    table.insert(0, "file", [data.images[key].file for key in table.index])
    for column in table.columns.intersection(["label", "predicted"]):
        table[column] = table[column].map(dict(enumerate(data.classes)))
    return table.sort_values("label_score", kind="stable")


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"\n{title}:", *(f"  {line}" for line in lines)] if lines else []
