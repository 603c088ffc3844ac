"""The options of `torchstab train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchstab.recipes.train.settings import (
    MIN_IMAGES,
    Augmentation,
    Job,
    OptimizerName,
    Rule,
    Settings,
)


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
    lr: Annotated[
        float | None, Option(help="By default, one that suits optimizer and model.")
    ] = None,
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
    audit: Annotated[
        bool,
        Option("--audit", help="Estimate test accuracy and find wrong labels, with five folds."),
    ] = False,
    split_check: Annotated[
        bool, Option(help="Refuse a folder whose sub-folders look like splits, not classes.")
    ] = True,
) -> None:
    """Train or fine-tune a torchvision classifier on your images, with no validation set."""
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
        audit=audit,
    )
    from torchstab.recipes.train.steps import carry_out  # Here, so that --help need not load torch.

    carry_out(Job(folder, test, split_check, epochs, resume, workers, data_dir, logdir), settings)
