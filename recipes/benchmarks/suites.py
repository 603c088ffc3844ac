"""The tasks that each benchmark runs.

Choose defaults on the development suites. The evaluation suites are only for reporting: a default
tuned on them would make their figures worthless. A benchmark's two suites share no example.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from torchstab.recipes.benchmarks.networks import (
    CharacterModel,
    SetTagger,
    Tagger,
    augmented_cnn,
    augmented_mlp,
    cnn,
)
from torchstab.recipes.benchmarks.pretrained import (
    Definitions,
    Fortunes,
    Novel,
    Photos,
    TopOfDistilGPT2,
    TopOfMiniLM,
    top_of_resnet,
)
from torchstab.recipes.benchmarks.sources import (
    DataSource,
    Images,
    RareClass,
    Series,
    Table,
    Tagged,
    Text,
    Views,
)
from torchstab.recipes.benchmarks.tasks import Noise, Task

_DRESS, _SHIRT, _LETTER_H, _DAMP_SOIL = 3, 6, 7, 3
_TROUSER_SANDAL_BAG, _CLOTHES = (1, 5, 8), (0, 1, 3, 4, 5, 8, 9)


def _noisy(task: Task, noise: Noise, share: float, seed_share: float = 1.0) -> Task:
    name = f"{task.name}, {noise}"
    return replace(task, name=name, noise=noise, noise_share=share, seed_share=seed_share)


def _fine_tune(
    name: str, source: DataSource, top: Callable[[Tensor, int], nn.Module], size: int, epochs: int
) -> Task:
    lr = 3e-4 if top is TopOfMiniLM else 1e-3
    task = Task(name, source, size, 16, epochs, "Adam", lr, "linear", top, 0.01)
    return replace(task, seed_share=0.5, test_size=600)


_stopped = partial(Task, test_size=2000)
_long = partial(_stopped, seed_share=0.5)
_SATELLITE, _SACRAMENTO = Table("satellite"), Table("sacramento", relabel=torch.log)
_AMES, _LETTERS = Table("ames", relabel=torch.log), Table("letters")

_STOPPING_DEVELOPMENT = (
    _stopped("sacramento", _SACRAMENTO, 200, 32, 80, "SGD", 0.02),
    _stopped("satellite", _SATELLITE, 400, 50, 80, "Adam", 2e-3),
    _stopped("co2-windows", Series("co2", 52, 8), 600, 60, 80, "Adam", 2e-3),
    _stopped("images-mlp-500", Images(0), 500, 50, 60, "SGD", 0.03),
    _noisy(_stopped("images-mlp-1500", Images(0), 1500, 100, 40, "Adam", 2e-3), "redrawn", 0.2),
    _stopped("images-mlp-8000", Images(0), 8000, 250, 30, "Adam", 4e-3),
    _stopped("images-cnn-600", Images(0), 600, 50, 50, "Adam", 5e-3, "cosine", cnn),
    _stopped("sacramento-adam", _SACRAMENTO, 500, 64, 80, "Adam", 3e-3),
    _stopped("biomass", Table("biomass"), 150, 32, 100, "Adam", 2e-3),
    _stopped("satellite-annealed", _SATELLITE, 1000, 100, 70, "SGD", 0.2, "one-cycle"),
    _stopped("satellite-rare", RareClass(_SATELLITE, _DAMP_SOIL, 0.1), 400, 50, 80, "Adam", 2e-3),
    _stopped("emma-windows", Text("emma"), 600, 50, 40, "Adam", 5e-3, network=CharacterModel),
    _noisy(
        _stopped("augmented", Images(0), 600, 50, 80, "Adam", 4e-3, "cosine", augmented_mlp, 0.05),
        "redrawn",
        0.1,
    ),
    _long("satellite-long", _SATELLITE, 1000, 20, 100, "Adam", 1e-3, weight_decay=0.01),
    _long("images-long", Images(0), 1500, 30, 100, "SGD", 0.03, "cosine", augmented_mlp, 5e-4),
    _fine_tune("minilm", Fortunes(("law", "education", "food", "art")), TopOfMiniLM, 192, 8),
    _fine_tune("resnet", Photos(0), top_of_resnet, 192, 8),
    _fine_tune("distilgpt2", Novel("emma"), TopOfDistilGPT2, 64, 4),
)

_STOPPING_EVALUATION = (
    _stopped("images-mlp-300", Images(1), 300, 75, 50, "Adam", 1.5e-3),
    _noisy(
        _stopped("images-mlp-1000", Images(1), 1000, 100, 25, "SGD", 0.1, "cosine"), "redrawn", 0.3
    ),
    _stopped("images-mlp-20000", Images(1), 20000, 1000, 20, "Adam", 0.01),
    _stopped("images-cnn-500", Images(1), 500, 100, 40, "SGD", 0.1, network=cnn),
    _noisy(
        _stopped("images-cnn-1000", Images(1), 1000, 125, 25, "Adam", 0.02, "one-cycle", cnn),
        "redrawn",
        0.2,
    ),
    _stopped("concrete", Table("concrete"), 200, 50, 90, "Adam", 5e-3),
    _stopped("ames", _AMES, 400, 80, 50, "SGD", 0.03),
    _stopped("dna", Table("dna"), 500, 100, 40, "SGD", 0.04),
    _stopped("vehicle", Table("vehicle"), 300, 100, 80, "Adam", 4e-3),
    _stopped("letters-rare", RareClass(_LETTERS, _LETTER_H, 0.1), 800, 160, 50, "Adam", 5e-3),
    _stopped("ridership-windows", Series("ridership", 28, 7), 500, 125, 60, "Adam", 4e-3),
    _stopped("text-windows", Text("persuasion"), 400, 50, 25, "Adam", 7e-3, network=CharacterModel),
    _stopped("augmented", Images(1), 800, 80, 60, "Adam", 6e-3, "cosine", augmented_cnn, 0.05),
    _long("letters-long", _LETTERS, 1200, 24, 100, "Adam", 2e-3, weight_decay=0.01),
    _noisy(
        _long("images-long", Images(1), 1000, 20, 100, "SGD", 0.02, "cosine", augmented_mlp, 5e-4),
        "redrawn",
        0.2,
        seed_share=0.5,
    ),
    _fine_tune(
        "minilm", Fortunes(("computers", "politics", "science", "work")), TopOfMiniLM, 192, 10
    ),
    _fine_tune("resnet", Photos(1), top_of_resnet, 256, 8),
    _fine_tune("distilgpt2", Novel("persuasion"), TopOfDistilGPT2, 96, 4),
)

STOPPING = {
    "quick": _STOPPING_DEVELOPMENT[:3],
    "development": _STOPPING_DEVELOPMENT,
    "evaluation": _STOPPING_EVALUATION,
}

# Coverage takes more runs to measure than precision does, and is measured on clean labels.
_balanced = partial(Task, seed_share=0.2)


def _with_noise(task: Task, uniform: float, confused: float) -> list[Task]:
    return [task, _noisy(task, "uniform", uniform, 0.05), _noisy(task, "confused", confused, 0.05)]


def _audits_of_both_suites(half: int) -> list[Task]:
    """Tasks that differ between the suites only in the half of their data."""
    images, tasks = Images(half), []
    for percent, rare in ((2, _DRESS), (10, _SHIRT)):
        source = RareClass(images, rare, percent / 100)
        plain = Task(f"rare {percent}%", source, 1000, 200, 10, "Adam", 4e-3, test_size=25_000)
        weighted = replace(plain, name=f"{plain.name}, weighted", balancing="weights")
        resampled = replace(plain, name=f"{plain.name}, resampled", balancing="sampler")
        kinds = [plain, weighted, resampled]
        tasks += [*kinds, *(_noisy(kind, "uniform", percent / 200, 0.1) for kind in kinds)]
    groups = Task("uneven groups", Views(images), 800, 160, 10, "Adam", 5e-3, test_size=20_000)
    labels, tags = Tagged(images, 3, _CLOTHES, as_set=True), Tagged(images, 5, _TROUSER_SANDAL_BAG)
    multi_label = Task("multi-label", labels, 500, 100, 12, "Adam", 8e-3, network=SetTagger)
    tagging = Task("tagging", tags, 300, 60, 10, "Adam", 5e-3, network=Tagger)
    texts = Definitions(half, each=50, fine_tune=True)
    fine_tune = Task("text, fine-tuned", texts, 192, 16, 8, "Adam", 4e-4, "cosine", TopOfMiniLM)
    return [
        *tasks,
        *(groups, _noisy(groups, "uniform", 0.1, 0.1)),
        *(multi_label, _noisy(multi_label, "missing", 0.15, 0.1)),
        *(tagging, _noisy(tagging, "missing", 0.15, 0.1)),
        _noisy(fine_tune, "uniform", 0.2, 0.0),
    ]


_AUDIT_DEVELOPMENT = (
    *_with_noise(Task("satellite", _SATELLITE, 400, 80, 50, "Adam", 6e-3), 0.3, 0.15),
    *_with_noise(_balanced("images-mlp", Images(0), 600, 60, 30, "Adam", 3e-3), 0.2, 0.1),
    *_with_noise(
        _balanced("images-cnn", Images(0), 600, 60, 25, "SGD", 0.08, "cosine", cnn), 0.1, 0.2
    ),
    *_with_noise(
        _balanced("letters", Table("letters", 0), 1000, 125, 30, "SGD", 0.2, "cosine"), 0.1, 0.2
    ),
    *_with_noise(_balanced("text", Definitions(0), 400, 50, 20, "Adam", 3e-3), 0.2, 0.2),
    _balanced("biomass", Table("biomass"), 150, 50, 50, "Adam", 5e-3),
    _balanced("emma", Text("emma", 13), 400, 50, 20, "Adam", 7e-3, network=CharacterModel),
    Task("heavy tails", Table("sacramento"), 300, 75, 12, "Adam", 4e-3),
    Task("windows", Series("co2", 52, 8), 600, 120, 12, "Adam", 4e-3),
    *_audits_of_both_suites(0),
)

_AUDIT_EVALUATION = (
    *_with_noise(_balanced("images-mlp", Images(1), 800, 100, 30, "SGD", 0.1, "cosine"), 0.1, 0.2),
    *_with_noise(
        _balanced("images-cnn", Images(1), 500, 64, 25, "Adam", 8e-3, network=cnn), 0.2, 0.1
    ),
    *_with_noise(_balanced("dna", Table("dna"), 500, 100, 25, "SGD", 0.06), 0.2, 0.1),
    *_with_noise(_balanced("letters", Table("letters", 1), 1000, 125, 30, "Adam", 0.01), 0.3, 0.15),
    *_with_noise(_balanced("text", Definitions(1), 500, 64, 20, "Adam", 5e-3, "cosine"), 0.1, 0.2),
    _balanced("ames", _AMES, 400, 80, 30, "SGD", 0.03),
    _balanced(
        "persuasion", Text("persuasion", 13), 400, 50, 20, "Adam", 0.01, "cosine", CharacterModel
    ),
    Task("heavy tails", Table("ames"), 300, 75, 12, "Adam", 4e-3),
    Task("concrete mixtures", Table("concrete", group_columns=7), 240, 60, 12, "Adam", 0.01),
    Task("windows", Series("ridership", 28, 7), 600, 120, 12, "Adam", 4e-3),
    *_audits_of_both_suites(1),
)

AUDIT = {
    "quick": _AUDIT_DEVELOPMENT[:2],
    "development": _AUDIT_DEVELOPMENT,
    "evaluation": _AUDIT_EVALUATION,
}
