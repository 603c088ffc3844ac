"""Checking the three guarantees on the user's own project."""

from __future__ import annotations

import hashlib
import pickle
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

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

_Trace = list[tuple[int, dict[str, Any]]]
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

    Each attribute is None where its guarantee holds, and else says where it first failed.
    """

    no_interference: str | None
    null_swap: str | None
    counterfactual: str | None

    def __bool__(self) -> bool:
        return not any(vars(self).values())

    def __str__(self) -> str:
        names = ("A. No interference", "B. Null swap", "C. True counterfactual")
        verdicts = (fault or "holds, bit for bit." for fault in vars(self).values())
        return "\n".join(map("{}: {}".format, names, verdicts))


def verify(
    build: Callable[[], Sequence[Any]],
    *,
    callbacks: Callable[[], Sequence[Any]] = list,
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

    def fit(*added: Any) -> _Recorder:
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
    if unrepeatable := _first_difference(plain.main, fit().main, "between two plain runs"):
        fault = (
            f"cannot be checked: {unrepeatable} Seed all that is random inside build(), and on "
            f"CUDA pass deterministic=True."
        )
        return Verification(fault, fault, fault)
    monitor = _TrialCallback(example_key=example_key, mirror=mirror, loader=loader)
    try:
        monitored = fit(monitor)
    except UnsupportedSetupError as refusal:
        return Verification(*[f"refused. {refusal}"] * 3)
    separate = fit(_OnSwappedData(monitor.study, loader))
    null, swapped = monitored.shadows
    counterfactual = _first_difference(swapped, separate.main, "from a separate run")
    return Verification(
        _first_difference(plain.main, monitored.main, "from the plain run"),
        _first_difference(null, monitored.main, "from the model"),
        counterfactual if monitor.hits[1] else "cannot be checked: the run met no swapped example.",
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

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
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

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._patches.undo()

    on_exception = teardown


class _Recorder(DualCallback):
    def __init__(self, monitor: _TrialCallback | None) -> None:
        self._monitor = monitor
        self._streams = RandomStreams()
        self.main: _Trace = []
        self.shadows: tuple[_Trace, _Trace] = ([], [])

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        metrics = {
            f"the metric {name}": _digest(value)
            for name, value in trainer.callback_metrics.items()
            if not name.startswith("stability")
        }
        state = self._streams.capture()
        streams = {"the random state": _digest(state[0]) + _digest(state[1]) + _digest(state[2][1])}
        self.main.append((trainer.global_step, _weights(pl_module) | metrics | streams))
        for trace, shadow in zip(self.shadows, self._monitor.shadows if self._monitor else ()):  # noqa: B905
            trace.append((trainer.global_step, _weights(shadow)))

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_batch_start(trainer, pl_module)


def _weights(model: nn.Module) -> dict[str, bytes]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: _digest(tensor) for name, tensor in tensors if not is_lazy(tensor)}


def _digest(value: Any) -> bytes:
    if isinstance(value, Tensor):
        value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return hashlib.sha256(pickle.dumps(value)).digest()


def _first_difference(ours: _Trace, theirs: _Trace, compared: str) -> str | None:
    for (step, own), (_, other) in zip(ours, theirs, strict=False):
        for name, digest in own.items():
            if other.get(name) != digest:
                return f"after {step} step(s), {name} differs {compared}."
    return None if len(ours) == len(theirs) else f"the number of steps differs {compared}."
