"""A task of the benchmarks: its data, its wrong labels, its network, and a run that trains it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler, OneCycleLR
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from torchstab import Audit, Stopping
from torchstab.recipes.benchmarks.networks import mlp
from torchstab.recipes.benchmarks.sources import DataSource, Examples, Folders, Pool
from torchstab.recipes.plain_loop import AfterStep, train_in_loop

PROBE_SIZE = 128

Noise = Literal["clean", "redrawn", "uniform", "confused", "missing"]


class Draw(NamedTuple):
    """One trial's examples. No test or spare example is related to a training example.

    Attributes:
        test: Their labels are never changed.
        spare: A few more, which serve only as the crossing rule's probe.
        outputs: How many the network needs.
        is_wrong: Which training labels were changed.
        groups: Of the training examples, if the source has any.
        gap: For windows: how many neighbours on each side a training example overlaps.
        has_labels: Whether the targets are classes or tags that someone gave the examples.
    """

    train: Examples
    test: Examples
    spare: Examples
    outputs: int
    is_wrong: Tensor
    groups: list[int] | None
    gap: int | None
    has_labels: bool


@dataclass(frozen=True)
class Task:
    """A data set, a network and a way to train it.

    Attributes:
        optimizer: SGD has momentum 0.9, and Adam decouples its weight decay.
        schedule: The linear one warms up for a tenth of the run.
        balancing: How classes are evened out: by weights in the loss, or by the sampler.
        noise: What a wrong label is: any class ("redrawn"), any other class ("uniform"), the class
            whose mean input is nearest ("confused"), or the label less one tag ("missing").
        noise_share: Of the training examples, the share whose label is changed.
        seed_share: Of a benchmark's seeds, the share that this task runs.
    """

    name: str
    source: DataSource
    size: int
    batch_size: int
    epochs: int
    optimizer: Literal["Adam", "SGD"]
    lr: float
    schedule: Literal["constant", "cosine", "one-cycle", "linear"] = "constant"
    network: Callable[[Tensor, int], nn.Module] = mlp
    weight_decay: float = 0.0
    balancing: Literal["none", "weights", "sampler"] = "none"
    noise: Noise = "clean"
    noise_share: float = 0.0
    seed_share: float = 1.0
    test_size: int = 5000

    def seeds(self, seeds: range) -> range:
        """The first of `seeds`, and at least two if there are that many."""
        return seeds[: max(round(self.seed_share * len(seeds)), 2)]

    def draw(self, seed: int, folders: Folders) -> Draw:
        """Draw the examples of one seed."""
        generator, pool = torch.Generator().manual_seed(seed), _pool(self.source, folders)
        rows, rest = _divide(pool, self.size, generator)
        inputs, targets = pool.examples.take(rows)
        is_classes = targets.dtype is torch.long
        outputs = int(pool.examples.targets.max()) + 1 if is_classes else targets.shape[1]
        given = targets
        if self.noise != "clean":
            is_changed = torch.rand(len(rows), generator=generator) < self.noise_share
            wrong = self._wrong_labels(targets, outputs, pool.examples, generator)
            given = torch.where(is_changed.view(-1, *[1] * (targets.ndim - 1)), wrong, targets)
        spare = min(PROBE_SIZE, len(rest) // 5)
        return Draw(
            Examples(inputs, given),
            pool.examples.take(rest[:-spare][: self.test_size]),
            pool.examples.take(rest[-spare:]),
            outputs,
            (given != targets).reshape(len(rows), -1).any(1),
            None if pool.groups is None else pool.groups[rows].tolist(),
            pool.gap,
            not (pool.is_text or targets.is_floating_point()),
        )

    def _wrong_labels(
        self, labels: Tensor, classes: int, pool: Examples, generator: torch.Generator
    ) -> Tensor:
        if self.noise == "redrawn":
            return torch.randint(classes, labels.shape, generator=generator)
        if self.noise == "uniform":
            return (labels + torch.randint(1, classes, labels.shape, generator=generator)) % classes
        if self.noise == "missing":
            chosen = (torch.rand(labels.shape, generator=generator) * (labels > 0)).argmax(1)
            return labels.scatter(1, chosen[:, None], 0)
        means = torch.stack([pool.inputs[pool.targets == c].mean(0) for c in range(classes)])
        distances = torch.cdist(means.flatten(1), means.flatten(1))
        return distances.fill_diagonal_(torch.inf).argmin(1)[labels]


@cache
@torch.no_grad()
def _pool(source: DataSource, folders: Folders) -> Pool:
    return source.pool(folders)


def _divide(pool: Pool, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """`size` rows to train on, and in random order all the rows that are unrelated to them."""
    count = len(pool.examples.inputs)
    if pool.gap is not None:
        start = int(torch.randint(count - size + 1, (), generator=generator))
        order = torch.randperm(count, generator=generator)
        is_apart = (order < start - pool.gap) | (order >= start + size + pool.gap)
        return torch.arange(start, start + size), order[is_apart]
    order = torch.randperm(count, generator=generator)
    if pool.groups is None:
        return order[:size], order[size:]
    rows = order[pool.groups].argsort(stable=True)[:size]
    return rows, order[~torch.isin(pool.groups[order], pool.groups[rows])]


@dataclass(frozen=True)
class TaskLoss:
    """The loss that suits the targets."""

    class_weights: Tensor | None = None

    @classmethod
    def of(cls, task: Task, train: Examples) -> "TaskLoss":
        return cls(_balancing_weights(train.targets) if task.balancing == "weights" else None)

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return F.mse_loss(outputs, targets)
        if targets.dtype is torch.bool:
            return F.binary_cross_entropy_with_logits(outputs, targets.float())
        return F.cross_entropy(outputs, targets, self.class_weights)

    def loss(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        return self(model(batch[0]), batch[1])


class _InMemory(TensorDataset):
    """Reads a batch with one indexing. Row by row, loading would cost more than training."""

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        rows = torch.tensor(indices)
        return [tensor[rows] for tensor in self.tensors]


def fit(
    task: Task,
    train: Examples,
    outputs: int,
    seed: int,
    studies: Sequence[Audit | Stopping] = (),
    *,
    after_step: AfterStep | None = None,
    to_end: bool = False,
) -> nn.Module:
    """`train_in_loop` for at most the task's epochs. One seed gives the same starting weights."""
    torch.manual_seed(seed)
    model, objective = task.network(train.inputs, outputs), TaskLoss.of(task, train)
    loader = _loader(task, train, has_studies=bool(studies))
    objects = model, *_optimization(task, model, task.epochs * len(loader))
    train_in_loop(objects, loader, objective.loss, task.epochs, studies, after_step, to_end=to_end)
    return model


@torch.no_grad()
def predict(model: nn.Module, inputs: Tensor) -> Tensor:
    """The outputs in eval mode. The model is left in training mode."""
    outputs: Tensor = model.eval()(inputs)
    model.train()
    return outputs


def _balancing_weights(labels: Tensor) -> Tensor:
    counts = labels.bincount()
    return len(labels) / (len(counts) * counts)


def _loader(task: Task, train: Examples, has_studies: bool) -> DataLoader[Any]:
    options: dict[str, Any] = {"shuffle": True}
    if task.balancing == "sampler":
        weights = _balancing_weights(train.targets)[train.targets].tolist()
        options = {"sampler": WeightedRandomSampler(weights, len(weights))}
    if has_studies:  # torchstab indexes a TensorDataset at once by itself.
        return DataLoader(TensorDataset(*train), task.batch_size, **options)
    return DataLoader(_InMemory(*train), task.batch_size, collate_fn=list, **options)


def _optimization(task: Task, model: nn.Module, steps: int) -> tuple[Any, ...]:
    """The optimizer, and its scheduler if it has one."""
    options: dict[str, Any] = {"lr": task.lr, "weight_decay": task.weight_decay, "fused": True}
    optimizer = (
        AdamW(model.parameters(), **options)
        if task.optimizer == "Adam"
        else SGD(model.parameters(), momentum=0.9, **options)
    )
    schedulers: dict[str, Callable[[], LRScheduler]] = {
        "cosine": lambda: CosineAnnealingLR(optimizer, steps),
        "one-cycle": lambda: OneCycleLR(optimizer, task.lr, steps),
        "linear": lambda: LambdaLR(optimizer, lambda k: min(k + 1, (steps - k) / 9) * 10 / steps),
    }
    return (optimizer,) if task.schedule == "constant" else (optimizer, schedulers[task.schedule]())
