"""Checking guarantees A, B and C on the user's own project."""

from __future__ import annotations

import hashlib
import pickle
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstab import tags
from torchstab.callbacks.base import StudyCallback
from torchstab.callbacks.lightning.internals import Internals, Part
from torchstab.callbacks.lightning.namespaces import DualCallback
from torchstab.data.loaders import dataset_of, source_of
from torchstab.data.swapped import swap_loader
from torchstab.data.training import ExampleKey, TrainingData
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.patches import Patches
from torchstab.isolation.randomness import RandomStreams
from torchstab.shadows.shadow import Shadow
from torchstab.studies.monitor import Monitor
from torchstab.swaps import Swap

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer

_Trace = list[tuple[int, dict[str, bytes]]]
_RANDOM_STATE = "the random state"
_SHORT_RUN = {"max_epochs": 3, "limit_train_batches": 5, "limit_val_batches": 2, "devices": 1}
_SILENT = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if all three guarantees hold; print it for the details.

    Attributes:
        no_interference: None where guarantee A holds, and else where it first failed.
        null_swap: The same for B.
        counterfactual: The same for C.
        draws_part_at: The step after which a separate run has drawn other random numbers, because
            their number depends on the data. C promises nothing from there on.
    """

    no_interference: str | None
    null_swap: str | None
    counterfactual: str | None
    draws_part_at: int | None = None

    def __bool__(self) -> bool:
        return not (self.no_interference or self.null_swap or self.counterfactual)

    def __str__(self) -> str:
        holds = "holds, bit for bit."
        excepted = (
            f"does not apply from step {self.draws_part_at} on: the number of random draws depends "
            f"on the data, so a separate run gets other draws. The shadow keeps the model's, and "
            f"so shows the effect of the swap alone."
        )
        return (
            f"A. No interference: {self.no_interference or holds}\n"
            f"B. Null swap: {self.null_swap or holds}\n"
            f"C. True counterfactual: "
            f"{self.counterfactual or (holds if self.draws_part_at is None else excepted)}"
        )


def verify(
    build: Callable[[], Sequence[Any]],
    *,
    callbacks: Callable[[], Sequence[Callback]] = list,
    mirror: Sequence[Any] = (),
    example_key: ExampleKey | None = None,
    loader: int = 0,
    seed: int = 0,
    **trainer_arguments: Any,
) -> Verification:
    """Run a set-up plain, monitored, and on swapped data, and compare the runs step by step.

    Args:
        build: Returns new arguments for `Trainer.fit`: `(module, loader)`, `(module, loader,
            validation_loader)` or `(module, datamodule)`.
        callbacks: Returns new instances of your other callbacks.
        mirror: As for `StabilityMonitor`, but classes or class names.
        example_key: As for `StabilityMonitor`.
        loader: As for `StabilityMonitor`.
        seed: Seeds each run. Your own random state is left as it was.
        **trainer_arguments: For the `Trainer`. By default 3 epochs of 5 batches, on one device.
            Raise `max_epochs` to reach whatever happens later, such as unfreezing.
    """
    streams = RandomStreams()

    def fit(*added: Callback) -> _Recorder:
        recorder = _Recorder(next((c for c in added if isinstance(c, _TrialCallback)), None))
        with streams.preserved(seed), tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(seed)
            module, *data = build()
            is_standalone = isinstance(module, pytorch_lightning.LightningModule)
            package: Any = pytorch_lightning if is_standalone else lightning.pytorch
            settings = _SHORT_RUN | _SILENT | {"default_root_dir": folder} | trainer_arguments
            package.Trainer(callbacks=[*callbacks(), *added, recorder], **settings).fit(
                module, *data
            )
        return recorder

    plain = fit()
    if unrepeatable := _first_difference(plain.model, fit().model, "between two plain runs"):
        fault = (
            f"cannot be checked: {unrepeatable} Seed all that is random inside build(), and on "
            f"CUDA pass deterministic=True."
        )
        return Verification(fault, fault, fault)
    monitor = _TrialCallback(example_key=example_key, mirror=mirror, loader=loader)
    try:
        monitored = fit(monitor)
    except UnsupportedSetupError as refusal:
        fault = f"refused. {refusal}"
        return Verification(fault, fault, fault)
    separate = fit(_OnSwappedData(monitor.study, loader))
    null, swapped = monitored.shadows
    pairs = zip(plain.model, separate.model, strict=False)
    parted = (i for i, (a, b) in enumerate(pairs) if a[1][_RANDOM_STATE] != b[1][_RANDOM_STATE])
    end = next(parted, None)
    counterfactual = _first_difference(swapped[:end], separate.model[:end], "from a separate run")
    is_excepted = end is not None and _first_difference(swapped, separate.model, "") is not None
    return Verification(
        _first_difference(plain.model, monitored.model, "from the plain run"),
        _first_difference(null, monitored.model, "from the model"),
        counterfactual if monitor.hits[1] else "cannot be checked: the run met no swapped example.",
        plain.model[end or 0][0] if is_excepted else None,
    )


class _TrialMonitor(Monitor):
    def plan(self, data: TrainingData) -> list[Shadow]:
        """A null swap, and a block large enough for a few batches to meet it."""
        self.data = data
        keys = data.candidates
        taken, fill = keys[1::4], keys[0::4]
        swaps = (Swap(keys[0], keys[0]), Swap(taken, fill[: len(taken)]))
        return [Shadow(swap) for swap in swaps]


class _TrialCallback(StudyCallback, study=_TrialMonitor):
    study: _TrialMonitor


class _OnSwappedData(DualCallback):
    """Makes a plain run train on the trial monitor's swapped data, without the shadow engine."""

    def __init__(self, monitor: _TrialMonitor, position: int) -> None:
        self._monitor = monitor
        self._position = position
        self._patches = Patches()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        def swap(load_states: Callable[[], None]) -> None:
            assert internals.loaders is not None
            loaders = internals.loaders.flattened
            dataset = dataset_of(loaders[self._position])
            for loader in loaders:
                if dataset_of(loader) is dataset and source_of(loader) not in self._patches.owners:
                    swap_loader(loader, self._monitor.swaps[1], self._monitor.data, self._patches)
            load_states()

        internals = Internals(trainer)
        internals.wrap(Part.LOADERS_READY, swap, self._patches)

    def teardown(self, *args: object, **kwargs: object) -> None:
        self._patches.undo()

    on_exception = teardown


class _Recorder(DualCallback):
    def __init__(self, monitor: _TrialCallback | None) -> None:
        self._monitor = monitor
        self._streams = RandomStreams()
        self.model: _Trace = []
        self.shadows: tuple[_Trace, _Trace] = ([], [])

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: object
    ) -> None:
        metrics = {
            f"the metric {name}": _digest(value)
            for name, value in trainer.callback_metrics.items()
            if not tags.is_ours(name)
        }
        state = self._streams.capture()
        streams = {_RANDOM_STATE: _digest(state[0]) + _digest(state[1]) + _digest(state[2][1])}
        self.model.append((trainer.global_step, _weights(pl_module) | metrics | streams))
        for trace, shadow in zip(self.shadows, self._monitor.shadows if self._monitor else ()):  # noqa: B905
            trace.append((trainer.global_step, _weights(shadow)))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_batch_start(trainer, pl_module)


def _weights(model: nn.Module) -> dict[str, bytes]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: _digest(tensor) for name, tensor in tensors if not is_lazy(tensor)}


def _digest(value: object) -> bytes:
    if isinstance(value, Tensor):
        value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return hashlib.sha256(pickle.dumps(value)).digest()


def _first_difference(ours: _Trace, theirs: _Trace, compared: str) -> str | None:
    for (step, own), (_, other) in zip(ours, theirs, strict=False):
        for name, digest in own.items():
            if other.get(name) != digest:
                return f"after {step} step(s), {name} differs {compared}."
    return None if len(ours) == len(theirs) else f"the number of steps differs {compared}."
