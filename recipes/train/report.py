"""What a run says at its start and its end, with examples named by file."""

from __future__ import annotations

import pandas as pd

from torchstab.callbacks import StabilityAudit
from torchstab.recipes.train.classifier import ImageClassifier
from torchstab.recipes.train.fitting import Studies
from torchstab.recipes.train.images import ImageSet
from torchstab.recipes.train.optimizers import learning_rate
from torchstab.recipes.train.runs import Run
from torchstab.recipes.train.settings import Settings
from torchstab.recipes.train.weights import Start

_CLASSES_SHOWN = 10


def opening(
    classifier: ImageClassifier, data: ImageSet, settings: Settings, run: Run, start: Start | None
) -> list[str]:
    """What is about to be trained, on what."""
    more = ", ..." if len(data.classes) > _CLASSES_SHOWN else ""
    lines = [
        f"Training {classifier.architecture} from {settings.weights or 'scratch'} on "
        f"{len(data.images):,} images of {len(data.classes)} classes "
        f"({', '.join(data.classes[:_CLASSES_SHOWN])}{more}), at "
        f"{classifier.preprocessing.size} pixels, with {settings.optimizer}"
        + ("." if run.resumes else f" at lr {learning_rate(classifier.architecture, settings):g}.")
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


def test_result(loss: float, accuracy: float, count: int, copies: dict[str, str]) -> list[str]:
    """The test's figures, and what was left out of it."""
    lines = [f"\nOn {count:,} test images: loss {loss:.3f}, accuracy {accuracy:.1%}."]
    if copies:
        lines.append(
            f"Left out of the test: {len(copies):,} copies of training images, such as "
            f"{next(iter(copies))}."
        )
    return lines


def appendix(studies: Studies, data: ImageSet, copies: dict[str, str]) -> list[str]:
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


def examples(audit: StabilityAudit, data: ImageSet) -> pd.DataFrame:
    """The audit's table, with files and classes by name, and the most suspect label first."""
    table: pd.DataFrame = audit.examples()
    table.insert(0, "file", [data.images[key].file for key in table.index])
    for column in table.columns.intersection(["label", "predicted"]):
        table[column] = table[column].map(dict(enumerate(data.classes)))
    return table.sort_values("label_score", kind="stable")


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"\n{title}:", *(f"  {line}" for line in lines)] if lines else []
