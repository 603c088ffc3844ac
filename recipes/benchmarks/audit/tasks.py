"""The two suites of tasks. They share no example.

Choose defaults on `DEVELOPMENT`. `EVALUATION` is only for reporting: a default tuned on it would
make its figures worthless.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from torchstab.recipes.benchmarks.audit.sources import (
    Definitions,
    Folders,
    Images,
    Novel,
    Source,
    Table,
)
from torchstab.recipes.benchmarks.data import Examples
from torchstab.recipes.benchmarks.networks import CharacterModel, cnn, mlp
from torchstab.recipes.benchmarks.pretrained import TopOfMiniLM

TEST_SIZE = 5000

Noise = Literal["clean", "uniform", "confused"]


class Draw(NamedTuple):
    """One trial's examples. `is_wrong` marks the training labels that were changed."""

    train: Examples
    test: Examples
    outputs: int
    is_wrong: Tensor


@dataclass(frozen=True)
class Task:
    """A data set, its label noise, a network and a way to train it. SGD has momentum 0.9.

    Attributes:
        noise: A wrong label is any other class ("uniform"), or the class whose mean input is
            nearest ("confused").
        share: Of the labels, how many are made wrong.
        runs: Of the benchmark's seeds, the share that this task takes.
    """

    data: str
    source: Source
    size: int
    batch_size: int
    epochs: int
    optimizer: Literal["Adam", "SGD"]
    lr: float
    anneal: bool = False
    network: Callable[[Tensor, int], nn.Module] = mlp
    noise: Noise = "clean"
    share: float = 0.0
    runs: float = 1.0

    @property
    def name(self) -> str:
        return f"{self.data}-{self.noise}"

    def draw(self, seed: int, folders: Folders) -> Draw:
        """Draw the examples of one seed."""
        generator = torch.Generator().manual_seed(seed)
        pool = self.source.pool(folders)
        order = torch.randperm(len(pool.inputs), generator=generator)
        train, test = pool.take(order[: self.size]), pool.take(order[self.size :][:TEST_SIZE])
        outputs = 1 if pool.targets.is_floating_point() else int(pool.targets.max()) + 1
        is_wrong = torch.rand(self.size, generator=generator) < self.share
        if self.noise == "clean":
            return Draw(train, test, outputs, is_wrong)
        if self.noise == "uniform":
            shift = torch.randint(1, outputs, (self.size,), generator=generator)
            wrong = (train.targets + shift) % outputs
        else:
            wrong = _nearest_classes(pool, outputs)[train.targets]
        labels = torch.where(is_wrong, wrong, train.targets)
        return Draw(Examples(train.inputs, labels), test, outputs, is_wrong)


def _nearest_classes(pool: Examples, classes: int) -> Tensor:
    means = torch.stack([pool.inputs[pool.targets == c].flatten(1).mean(0) for c in range(classes)])
    return torch.cdist(means, means).fill_diagonal_(torch.inf).argmin(1)


def _with_noise(task: Task, uniform: float, confused: float) -> tuple[Task, ...]:
    # Coverage takes more runs to measure than precision does, and is measured on clean labels.
    return (
        task,
        replace(task, noise="uniform", share=uniform, runs=0.25),
        replace(task, noise="confused", share=confused, runs=0.25),
    )


def _is_grey_soil(classes: Tensor) -> Tensor:
    return classes == 2


def _is_damp_soil(classes: Tensor) -> Tensor:
    return classes == 3


def _fine_tune(half: int) -> Task:
    source = Definitions(half, each=50, fine_tune=True)
    return Task(
        "text-fine-tune", source, 192, 16, 8, "Adam", 4e-4, True, TopOfMiniLM, "uniform", 0.2, 0.1
    )


DEVELOPMENT = (
    *_with_noise(Task("images-mlp", Images(0), 600, 60, 30, "Adam", 3e-3), 0.2, 0.1),
    *_with_noise(Task("images-cnn", Images(0), 600, 60, 25, "SGD", 0.08, True, cnn), 0.1, 0.2),
    *_with_noise(Task("satellite", Table("satellite"), 400, 80, 50, "Adam", 6e-3), 0.3, 0.15),
    *_with_noise(Task("letters", Table("letters", 0), 1000, 125, 30, "SGD", 0.2, True), 0.1, 0.2),
    *_with_noise(Task("text", Definitions(0), 400, 50, 20, "Adam", 3e-3), 0.2, 0.2),
    *_with_noise(
        Task("soil", Table("satellite", None, _is_grey_soil), 400, 80, 50, "Adam", 6e-3), 0.1, 0.2
    ),
    *_with_noise(
        Task("rare-soil", Table("satellite", None, _is_damp_soil), 400, 80, 50, "Adam", 6e-3),
        0.03,
        0.06,
    ),
    Task("concrete", Table("concrete"), 200, 50, 50, "Adam", 5e-3),
    Task("emma", Novel("emma"), 400, 50, 20, "Adam", 7e-3, network=CharacterModel),
    _fine_tune(0),
)

EVALUATION = (
    *_with_noise(Task("images-mlp", Images(1), 800, 100, 30, "SGD", 0.1, True), 0.1, 0.2),
    *_with_noise(Task("images-cnn", Images(1), 500, 64, 25, "Adam", 8e-3, network=cnn), 0.2, 0.1),
    *_with_noise(Task("dna", Table("dna"), 500, 100, 25, "SGD", 0.06), 0.2, 0.1),
    *_with_noise(Task("letters", Table("letters", 1), 1000, 125, 30, "Adam", 0.01), 0.3, 0.15),
    *_with_noise(Task("text", Definitions(1), 500, 64, 20, "Adam", 5e-3, True), 0.1, 0.2),
    Task("ames", Table("ames", None, torch.log), 400, 80, 30, "SGD", 0.03),
    Task("persuasion", Novel("persuasion"), 400, 50, 20, "Adam", 0.01, True, CharacterModel),
    _fine_tune(1),
)

QUICK = tuple(task for task in DEVELOPMENT if task.data == "satellite")
