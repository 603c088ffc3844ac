"""The command's options, and the order of its steps."""

import shlex
from pathlib import Path
from typing import Annotated

import lightning as L
from typer import Argument, Option

from torchstab.recipes.train.classifier import ImageClassifier
from torchstab.recipes.train.fitting import evaluate, fit
from torchstab.recipes.train.folder import read_folder
from torchstab.recipes.train.images import ImageSet
from torchstab.recipes.train.named import DATA_SETS, read_named
from torchstab.recipes.train.networks import build_classifier
from torchstab.recipes.train.pixels import Augmentation
from torchstab.recipes.train.report import appendix, findings
from torchstab.recipes.train.runs import Run, resume_run, start_run, write_whole
from torchstab.recipes.train.settings import OptimizerName, Rule, Settings
from torchstab.recipes.train.weights import find_start

MIN_IMAGES = 10


def train(
    folder: Annotated[
        Path, Argument(help="A sub-folder of images for each class; or FashionMNIST or CIFAR10.")
    ],
    model: Annotated[
        str | None, Option(help="A torchvision classifier.", show_default="resnet18")
    ] = None,
    weights: Annotated[
        str | None,
        Option(help="A state dict, a saved model.pt, or DEFAULT for torchvision's pretrained."),
    ] = None,
    optimizer: OptimizerName = "adamw",
    lr: Annotated[float | None, Option(help="By default, one that suits the optimizer.")] = None,
    weight_decay: Annotated[float, Option(min=0)] = 0.0,
    temperature: Annotated[float | None, Option(min=0, help="SGLD's; by default 1e-6.")] = None,
    epochs: Annotated[int, Option(min=1, help="The most epochs to train.")] = 50,
    batch_size: Annotated[int, Option(min=2)] = 32,
    image_size: Annotated[
        int | None, Option(min=8, max=1024, help="By default the weights', or else the images'.")
    ] = None,
    augment: Annotated[Augmentation, Option(help="Random changes to training images.")] = "crop",
    limit: Annotated[
        int | None, Option(min=MIN_IMAGES, help="Train on this many images, drawn at random.")
    ] = None,
    rule: Annotated[Rule, Option(help="The stopping rule.")] = "minimum",
    loss_floor: Annotated[
        float | None, Option(help="The lowest reachable training loss, for --rule crossing.")
    ] = None,
    patience: Annotated[int | None, Option(min=1, help="Checks to wait before stopping.")] = None,
    group_subfolders: Annotated[
        bool, Option(help="Images in one sub-folder of a class are related, as one patient's are.")
    ] = False,
    swaps: Annotated[int, Option(min=1, help="Shadows with one image replaced.")] = 1,
    chaos_floor: Annotated[bool, Option(help="One more shadow, to tell effect from noise.")] = True,
    seed: Annotated[int, Option(min=0, max=2**32 - 1)] = 0,
    test: Annotated[Path | None, Option(help="A folder of images to test the result on.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the newest run of this same command.")
    ] = False,
    workers: Annotated[int, Option(min=0, help="Processes that load images.")] = 0,
    data_dir: Annotated[Path, Option(help="Where named data sets are kept.")] = Path("data"),
    logdir: Annotated[Path, Option(help="Where each run gets its folder.")] = Path("runs"),
) -> None:
    """Train or fine-tune a torchvision classifier on your images, with both callbacks."""
    settings = Settings(
        model=model,
        weights=weights,
        optimizer=optimizer,
        lr=lr,
        weight_decay=weight_decay,
        temperature=temperature,
        batch_size=batch_size,
        image_size=image_size,
        augment=augment,
        limit=limit,
        rule=rule,
        loss_floor=loss_floor,
        patience=patience,
        group_subfolders=group_subfolders,
        swaps=swaps,
        chaos_floor=chaos_floor,
        seed=seed,
    )
    start = None if resume else find_start(model, weights)
    data, test_data = _read_images(folder, test, data_dir)
    data = data.sample(limit, seed)
    L.seed_everything(seed, verbose=False)
    if start is None:
        run, classifier = resume_run(logdir, settings, data, epochs)
    else:
        classifier = build_classifier(start, data, image_size)
        run = start_run(logdir, settings, data, classifier)
    opening = _opening(classifier, data, settings, run)
    if start is not None and start.classes == data.classes:
        opening.append(
            "These weights were trained on the same classes. If they have seen these images, the "
            "held-out loss is too low, and the distances too small."
        )
    print(*opening, sep="\n", flush=True)

    try:
        monitor, stopping = fit(classifier, data, settings, run, epochs, workers)
    except (KeyboardInterrupt, SystemExit):  # Lightning exits on Ctrl-C and SIGTERM.
        if run.checkpoint.exists():
            print("\nInterrupted. To go on, repeat the command with --resume.")
        raise
    if not all(value.isfinite().all() for value in classifier.network.state_dict().values()):
        raise ValueError(
            f"Training went NaN, so no model was saved. Pass an --lr below "
            f"{settings.learning_rate:g}."
        )
    result = findings(monitor, stopping, data)
    if test_data is not None:
        loss, accuracy = evaluate(classifier, test_data, batch_size, workers)
        result.append(
            f"\nOn {len(test_data.images):,} test images: loss {loss:.3f}, accuracy {accuracy:.1%}."
        )
    lines = [*opening, "", *result, *appendix(stopping, data), ""]
    run.report.write_text("\n".join(lines), encoding="utf-8")
    write_whole(run.model, classifier.save)
    print("", *result, f"\nWrote {run.model} and {run.report}.", sep="\n")
    print(f"To see the run: tensorboard --logdir {shlex.quote(str(logdir))}")


def _read_images(
    folder: Path, test: Path | None, data_dir: Path
) -> tuple[ImageSet, ImageSet | None]:
    is_named = str(folder).lower() in DATA_SETS and not folder.is_dir()
    data = read_named(str(folder), data_dir, "train") if is_named else read_folder(folder)
    if len(data.images) < MIN_IMAGES:
        raise ValueError(
            f"{folder} has {len(data.images)} images. Training and choosing the stop take at "
            f"least {MIN_IMAGES}."
        )
    if test is None:
        return data, read_named(str(folder), data_dir, "test") if is_named else None
    if test.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"--test {test} would be trained on. Move it out of {folder}.")
    return data, read_folder(test, data.classes)


def _opening(
    classifier: ImageClassifier, data: ImageSet, settings: Settings, run: Run
) -> list[str]:
    lines = [
        f"Training {classifier.architecture} from {settings.weights or 'scratch'} on "
        f"{len(data.images):,} images of {len(data.classes)} classes, at "
        f"{classifier.preprocessing.size} pixels, with {settings.optimizer} at lr "
        f"{settings.learning_rate:g}."
    ]
    if data.skipped:
        lines.append(
            f"Skipped {len(data.skipped):,} file(s) that are not images in a class's folder, such "
            f"as {data.skipped[0]}."
        )
    return lines + ([f"Resuming from {run.resumes}."] if run.resumes else [])
