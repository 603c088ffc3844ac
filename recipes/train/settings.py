"""The command's options: those that decide what a run learns, and the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Augmentation = Literal["none", "crop", "crop-flip"]
OptimizerName = Literal["adamw", "adam", "sgd", "heavy-ball", "nag", "sgld", "proximal-point"]
Rule = Literal["minimum", "crossing"]

MIN_IMAGES = 10


@dataclass(frozen=True)
class Settings:
    """The command's options of the same names. A resume must repeat them."""

    model: str | None
    weights: str | None
    optimizer: OptimizerName
    lr: float | None
    weight_decay: float
    temperature: float | None
    batch_size: int
    image_size: int | None
    augment: Augmentation
    limit: int | None
    rule: Rule
    loss_floor: float | None
    patience: int | None
    group_subfolders: bool
    swaps: int
    chaos_floor: bool
    seed: int
    audit: bool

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


@dataclass(frozen=True)
class Job:
    """The options that a resume may change."""

    folder: Path
    test: Path | None
    split_check: bool
    epochs: int
    resume: bool
    workers: int
    data_dir: Path
    logdir: Path

    @property
    def outputs(self) -> tuple[Path, Path]:
        """Where the command may write."""
        return self.logdir, self.data_dir
