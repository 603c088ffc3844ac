"""`torchstab train` and its options."""

import math
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal

from typer import Argument, Option

Augmentation = Literal["none", "crop", "crop-flip"]
OptimizerName = Literal["adamw", "adam", "sgd", "heavy-ball", "nag", "sgld", "proximal-point"]
Rule = Literal["minimum", "crossing"]

MIN_IMAGES = 10
_MAY_CHANGE = {"folder", "test", "split_check", "epochs", "resume", "workers", "data_dir", "logdir"}


@dataclass(frozen=True)
class Options:
    """What the command line says."""

    folder: Annotated[
        Path, Argument(help="A sub-folder of images for each class; or FashionMNIST or CIFAR10.")
    ]
    model: Annotated[
        str | None, Option(help="A torchvision classifier.", show_default="resnet18")
    ] = None
    weights: Annotated[
        str | None,
        Option(help="A state dict, a saved model.pt, or DEFAULT for torchvision's pretrained."),
    ] = None
    optimizer: OptimizerName = "adamw"
    lr: Annotated[float | None, Option(help="By default, one that suits optimizer and model.")] = (
        None
    )
    weight_decay: Annotated[float, Option(min=0)] = 0.0
    temperature: Annotated[float | None, Option(min=0, help="SGLD's; by default 1e-6.")] = None
    epochs: Annotated[int, Option(min=1, help="The most epochs to train.")] = 50
    batch_size: Annotated[int, Option(min=2)] = 32
    image_size: Annotated[
        int | None, Option(min=8, max=1024, help="By default the weights', or else the images'.")
    ] = None
    augment: Annotated[Augmentation, Option(help="Random changes to training images.")] = "crop"
    limit: Annotated[
        int | None, Option(min=MIN_IMAGES, help="Train on this many images, drawn at random.")
    ] = None
    rule: Annotated[Rule, Option(help="The stopping rule.")] = "minimum"
    loss_floor: Annotated[
        float | None, Option(help="The lowest reachable training loss, for --rule crossing.")
    ] = None
    patience: Annotated[int | None, Option(min=1, help="Checks to wait before stopping.")] = None
    group_subfolders: Annotated[
        bool, Option(help="Images in one sub-folder of a class are related, as one patient's are.")
    ] = False
    swaps: Annotated[int, Option(min=1, help="Shadows with one image replaced.")] = 1
    chaos_floor: Annotated[bool, Option(help="One more shadow, to tell effect from noise.")] = True
    seed: Annotated[int, Option(min=0, max=2**32 - 1)] = 0
    test: Annotated[Path | None, Option(help="A folder of images to test the result on.")] = None
    resume: Annotated[
        bool, Option("--resume", help="Go on with the newest run of this same command.")
    ] = False
    workers: Annotated[int, Option(min=0, help="Processes that load images.")] = 0
    data_dir: Annotated[Path, Option(help="Where named data sets are kept.")] = Path("data")
    logdir: Annotated[Path, Option(help="Where each run gets its folder.")] = Path("runs")
    audit: Annotated[
        bool,
        Option("--audit", help="Estimate test accuracy and find wrong labels, with five folds."),
    ] = False
    split_check: Annotated[
        bool, Option(help="Refuse a folder whose sub-folders look like splits, not classes.")
    ] = True

    def __post_init__(self) -> None:
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise ValueError(f"--lr must be a positive number; got {self.lr}.")
        if self.temperature is not None and self.optimizer != "sgld":
            raise ValueError("--temperature is for --optimizer sgld. Leave it out.")
        if self.rule == "crossing" and self.loss_floor is None:
            raise ValueError(
                "--rule crossing needs --loss-floor, the lowest training loss that can be "
                "reached. Pass 0 for a network that can fit its data."
            )
        if self.rule == "crossing" and self.group_subfolders:
            raise ValueError("--group-subfolders is for --rule minimum. Leave it out.")

    @property
    def settings(self) -> SimpleNamespace:
        """The options that decide what a run learns. A resume must repeat them."""
        return SimpleNamespace(**{k: v for k, v in vars(self).items() if k not in _MAY_CHANGE})


@wraps(Options, assigned=["__annotations__"], updated=[])  # typer reads the options from there.
def train(*arguments: Any, **options: Any) -> None:
    """Train or fine-tune a torchvision classifier on your images, with no validation set."""
    checked = Options(*arguments, **options)
    from torchstab.recipes.train.steps import carry_out  # Here, so that --help need not load torch.

    carry_out(checked)
