"""The two suites of tasks. They share no example.

Choose defaults on `DEVELOPMENT`. `EVALUATION` is only for reporting: a default tuned on it would
make its figures worthless.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from torchstab.recipes.benchmarks.data import Draw, Folders, Images, Series, Source, Table, Text
from torchstab.recipes.benchmarks.networks import (
    CharacterModel,
    augmented_cnn,
    augmented_mlp,
    cnn,
    mlp,
)
from torchstab.recipes.benchmarks.pretrained import (
    Fortunes,
    Novel,
    Photos,
    TopOfDistilGPT2,
    TopOfMiniLM,
    top_of_resnet,
)


@dataclass(frozen=True)
class Task:
    """A data set, a network and a way to train it.

    SGD has momentum 0.9, and Adam decouples its weight decay. The linear schedule warms up for a
    tenth of the run. A `dear` task gets half the seeds, and only the main methods.
    """

    name: str
    source: Source
    size: int
    batch_size: int
    epochs: int
    optimizer: Literal["Adam", "SGD"]
    lr: float
    schedule: Literal["constant", "cosine", "one-cycle", "linear"] = "constant"
    network: Callable[[Tensor, int], nn.Module] = mlp
    weight_decay: float = 0.0
    dear: bool = False

    def draw(self, seed: int, folders: Folders) -> Draw:
        """Draw the examples of one seed."""
        return self.source.draw(self.size, torch.Generator().manual_seed(seed), folders)


def _is_damp_soil(classes: Tensor) -> Tensor:
    return classes == 3


def _is_letter_h(classes: Tensor) -> Tensor:
    return classes == 7


def _fine_tune(
    name: str,
    source: Source,
    network: Callable[[Tensor, int], nn.Module],
    size: int,
    epochs: int,
    lr: float,
) -> Task:
    return Task(name, source, size, 16, epochs, "Adam", lr, "linear", network, 0.01, dear=True)


DEVELOPMENT = (
    Task("images-mlp-500", Images(0), 500, 50, 60, "SGD", 0.03),
    Task("images-mlp-1500-noisy", Images(0, noise=0.2), 1500, 100, 40, "Adam", 2e-3),
    Task("images-mlp-8000", Images(0), 8000, 250, 30, "Adam", 4e-3),
    Task("images-cnn-600", Images(0), 600, 50, 50, "Adam", 5e-3, "cosine", cnn),
    Task("sacramento", Table("sacramento", torch.log), 200, 32, 80, "SGD", 0.02),
    Task("sacramento-adam", Table("sacramento", torch.log), 500, 64, 80, "Adam", 3e-3),
    Task("biomass", Table("biomass"), 150, 32, 100, "Adam", 2e-3),
    Task("satellite", Table("satellite"), 400, 50, 80, "Adam", 2e-3),
    Task("satellite-annealed", Table("satellite"), 1000, 100, 70, "SGD", 0.2, "one-cycle"),
    Task("satellite-rare-class", Table("satellite", _is_damp_soil), 400, 50, 80, "Adam", 2e-3),
    Task("co2-windows", Series("co2", 52, 8), 600, 60, 80, "Adam", 2e-3),
    Task("emma-windows", Text("emma"), 600, 50, 40, "Adam", 5e-3, network=CharacterModel),
    Task(
        "images-augmented", Images(0, 0.1), 600, 50, 80, "Adam", 4e-3, "cosine", augmented_mlp, 0.05
    ),
    Task(
        "satellite-long",
        Table("satellite"),
        1000,
        20,
        100,
        "Adam",
        1e-3,
        weight_decay=0.01,
        dear=True,
    ),
    Task(
        "images-long",
        Images(0),
        1500,
        30,
        100,
        "SGD",
        0.03,
        "cosine",
        augmented_mlp,
        5e-4,
        dear=True,
    ),
    _fine_tune("minilm", Fortunes(("law", "education", "food", "art")), TopOfMiniLM, 192, 8, 3e-4),
    _fine_tune("resnet", Photos(0), top_of_resnet, 192, 8, 1e-3),
    _fine_tune("distilgpt2", Novel("emma"), TopOfDistilGPT2, 64, 4, 1e-3),
)

EVALUATION = (
    Task("images-mlp-300", Images(1), 300, 75, 50, "Adam", 1.5e-3),
    Task("images-mlp-1000-noisy", Images(1, noise=0.3), 1000, 100, 25, "SGD", 0.1, "cosine"),
    Task("images-mlp-20000", Images(1), 20000, 1000, 20, "Adam", 0.01),
    Task("images-cnn-500", Images(1), 500, 100, 40, "SGD", 0.1, network=cnn),
    Task("images-cnn-1000-noisy", Images(1, 0.2), 1000, 125, 25, "Adam", 0.02, "one-cycle", cnn),
    Task("concrete", Table("concrete"), 200, 50, 90, "Adam", 5e-3),
    Task("ames", Table("ames", torch.log), 400, 80, 50, "SGD", 0.03),
    Task("dna", Table("dna"), 500, 100, 40, "SGD", 0.04),
    Task("vehicle", Table("vehicle"), 300, 100, 80, "Adam", 4e-3),
    Task("letters-rare-class", Table("letters", _is_letter_h), 800, 160, 50, "Adam", 5e-3),
    Task("ridership-windows", Series("ridership", 28, 7), 500, 125, 60, "Adam", 4e-3),
    Task("text-windows", Text("persuasion"), 400, 50, 25, "Adam", 7e-3, network=CharacterModel),
    Task("images-augmented", Images(1), 800, 80, 60, "Adam", 6e-3, "cosine", augmented_cnn, 0.05),
    Task(
        "letters-long", Table("letters"), 1200, 24, 100, "Adam", 2e-3, weight_decay=0.01, dear=True
    ),
    Task(
        "images-long-noisy",
        Images(1, 0.2),
        1000,
        20,
        100,
        "SGD",
        0.02,
        "cosine",
        augmented_mlp,
        5e-4,
        dear=True,
    ),
    _fine_tune(
        "minilm", Fortunes(("computers", "politics", "science", "work")), TopOfMiniLM, 192, 10, 3e-4
    ),
    _fine_tune("resnet", Photos(1), top_of_resnet, 256, 8, 1e-3),
    _fine_tune("distilgpt2", Novel("persuasion"), TopOfDistilGPT2, 96, 4, 1e-3),
)

QUICK = tuple(
    task for task in DEVELOPMENT if task.name in ("sacramento", "satellite", "co2-windows")
)
