"""Checking guarantees A, B, C and F on the user's own project."""

from __future__ import annotations

import hashlib
import pickle
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstab import tags
from torchstab.callbacks.base import StudyCallback
from torchstab.callbacks.lightning.internals import Internals, Part
from torchstab.callbacks.lightning.namespaces import DualCallback
from torchstab.data.edits import Demand
from torchstab.data.loaders import dataset_of, source_of
from torchstab.data.partners import MIXING_CAVEAT, mixes_examples
from torchstab.data.streams import ExampleKey
from torchstab.data.swapped import SubstitutingTap, swap_loader
from torchstab.data.training import TrainingData
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.patches import Patches
from torchstab.isolation.randomness import RandomState, RandomStreams
from torchstab.shadows.shadow import Shadow
from torchstab.studies.monitor import Monitor
from torchstab.swaps import DataChange, LeaveOut, Swap

_Trace = list[tuple[int, dict[str, bytes]]]
_RANDOM_STATE = "the random state"
_NOT_MET = "cannot be checked: the run met no swapped example."
_EVERY_FOURTH = slice(1, None, 4)  # Enough examples for a few batches to meet them.
_SHORT_RUN = {"max_epochs": 3, "limit_train_batches": 5, "limit_val_batches": 2, "devices": 1}
_SILENT = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if every guarantee holds; print it for the details.

    Attributes:
        no_interference: None where guarantee A holds, and else where it first failed.
        null_swap: The same for B.
        counterfactual: The same for C, of a swap and of a fold that is left out.
        draws_part_at: The step after which a separate run has drawn other random numbers, because
            their number depends on the data. C promises nothing from there on.
        no_leak: The same for F: with other examples in a fold, its shadow stays the same.
    """

    no_interference: str | None
    null_swap: str | None
    counterfactual: str | None
    draws_part_at: int | None = None
    no_leak: str | None = None

    def __bool__(self) -> bool:
        return not (self.no_interference or self.null_swap or self.counterfactual or self.no_leak)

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
            f"{self.counterfactual or (holds if self.draws_part_at is None else excepted)}\n"
            f"F. No leak: {self.no_leak or holds}"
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
    """Run a set-up plain, with shadows, and on the shadows' data, and compare step by step.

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
    is_on_cpu = trainer_arguments.get("accelerator") == "cpu"
    streams = RandomStreams(devices=() if is_on_cpu else _accelerators())

    def fit(*added: Callback, draws: Sequence[RandomState] = ()) -> _Recorder:
        recorder = _Recorder(streams, draws)
        with streams.preserved(seed), tempfile.TemporaryDirectory() as folder:
            module, *data = build()
            is_standalone = isinstance(module, pytorch_lightning.LightningModule)
            package: Any = pytorch_lightning if is_standalone else lightning.pytorch
            settings = _SHORT_RUN | _SILENT | {"default_root_dir": folder} | trainer_arguments
            trainer = package.Trainer(callbacks=[*callbacks(), *added, recorder], **settings)
            trainer.fit(module, *data)
        return recorder

    def trial(leaves_out: bool) -> _TrialCallback:
        callback = _TrialCallback(example_key=example_key, mirror=mirror, loader=loader)
        callback.study.name, callback.study.leaves_out = "verify", leaves_out
        return callback

    plain = fit()
    if unrepeatable := _first_difference(plain.model, fit().model, "between two plain runs"):
        fault = (
            f"cannot be checked: {unrepeatable} Seed all that is random inside build(), and on "
            f"CUDA pass deterministic=True."
        )
        return Verification(fault, fault, fault, no_leak=fault)
    try:
        monitored = fit(monitor := trial(leaves_out=False))
    except UnsupportedSetupError as refusal:
        fault = f"refused. {refusal}"
        return Verification(fault, fault, fault, no_leak=fault)
    data, (null, swapped) = monitor.study.data, monitored.shadows
    separate = fit(_OnChangedData(monitor.swaps[1], data, loader))
    end = _first_other_draws(plain.model, separate.model)
    is_excepted = end is not None and _first_difference(swapped, separate.model, "") is not None
    interference = _first_difference(plain.model, monitored.model, "from the plain run")
    counterfactual = _first_difference(swapped[:end], separate.model[:end], "from a separate run")
    of_fold = _check_fold(fit, lambda: trial(leaves_out=True), plain, data, loader)
    return Verification(
        interference or of_fold[0],
        _first_difference(null, monitored.model, "from the model"),
        (counterfactual or of_fold[1]) if monitor.hits[1] else _NOT_MET,
        plain.model[end or 0][0] if is_excepted else None,
        of_fold[2],
    )


def _check_fold(
    fit: Callable[..., _Recorder],
    new_audit: Callable[[], _TrialCallback],
    plain: _Recorder,
    data: TrainingData,
    loader: int,
) -> tuple[str | None, str | None, str | None]:
    """Where A, C and F first fail for a shadow that leaves a fold out, as an audit's does."""
    audit, fold = new_audit(), data.candidates[_EVERY_FOURTH]
    try:
        audited = fit(audit)
        # A stream is told apart by its examples, so what takes their place is of the same fold.
        copies = Swap(fold[1:] or fold, [fold[0]] * max(len(fold) - 1, 1))
        changed = fit(new_audit(), _OnChangedData(copies, data, loader))
    except UnsupportedSetupError as refusal:
        return None, None, f"refused. {refusal}"
    interference = _first_difference(plain.model, audited.model, "from the plain run")
    (shadow,) = audited.shadows
    if not audit.hits[0]:
        return interference, None, _NOT_MET
    # On fewer rows it would draw fewer numbers, so it starts each step from the model's state.
    keeps_size = any(one.filling for one in audit.study.group)
    separate = fit(_OnChangedData(audit.swaps[0], data, loader, keeps_size), draws=audited.draws)
    end = _first_other_draws(audited.model, changed.model)
    end = min(len(shadow), len(changed.shadows[0])) if end is None else end
    leak = _first_difference(shadow[:end], changed.shadows[0][:end], "if its fold is changed")
    return (
        interference,
        _first_difference(shadow, separate.model, "from a separate run without a fold"),
        leak or (MIXING_CAVEAT if mixes_examples(data) else None),
    )


class _Trial(Monitor):
    """Trains the shadows that are compared, without an audit's scoring of the whole data set."""

    leaves_out = False

    def plan(self, data: TrainingData) -> list[Shadow]:
        """One fold if it `leaves_out`. Otherwise a null swap, and the swap of a block."""
        self.data, keys, taken = data, data.candidates, data.candidates[_EVERY_FOURTH]
        if self.leaves_out:
            return [Shadow(LeaveOut(taken))]
        return [Shadow(Swap(keys[0], keys[0])), Shadow(Swap(taken, keys[0::4][: len(taken)]))]


class _TrialCallback(StudyCallback, study=_Trial):
    study: _Trial


class _OnChangedData(DualCallback):
    """Makes a run train on a shadow's data, without the shadow engine."""

    def __init__(
        self, change: DataChange, data: TrainingData, position: int, keeps_size: bool = False
    ) -> None:
        self._change, self._data, self._position = change, data, position
        self._keeps_size = keeps_size
        self._patches, self._taps = Patches(), ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        def change(load_states: Callable[[], None]) -> None:
            self._taps.close()
            loaders, demand = internals.loaders.flattened, Demand(self._keeps_size, pl_module)
            dataset = dataset_of(loaders[self._position])
            for loader in {id(one): one for one in loaders if dataset_of(one) is dataset}.values():
                self._apply(loader, demand)
            load_states()

        internals = Internals(trainer)
        internals.wrap(Part.LOADERS_READY, change, self._patches)

    def _apply(self, loader: Any, demand: Demand) -> None:
        if isinstance(self._change, LeaveOut):
            tap = SubstitutingTap(loader, [self._change], self._data, demand=demand)
            self._taps.callback(tap.remove)
        elif source_of(loader) not in self._patches.owners:
            swap_loader(loader, self._change, self._data, self._patches, demand)

    def teardown(self, *args: object, **kwargs: object) -> None:
        self._taps.close()
        self._patches.undo()

    on_exception = teardown


class _Recorder(DualCallback):
    """Notes digests of the model and its shadows before each batch.

    Args:
        streams: The random streams to follow.
        imposed: Another run's `draws`, which this one is then made to have.

    Attributes:
        draws: The random state at the start and the end of each batch.
    """

    def __init__(self, streams: RandomStreams, imposed: Sequence[RandomState]) -> None:
        self._streams, self._imposed = streams, imposed
        self.model: _Trace = []
        self.shadows: list[_Trace] = []
        self.draws: list[RandomState] = []

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        self.on_train_batch_end()
        metrics = {
            f"the metric {name}": _digest(value)
            for name, value in trainer.callback_metrics.items()
            if not tags.is_ours(name)
        }
        streams = {_RANDOM_STATE: b"".join(map(_digest, self.draws[-1]))}
        self.model.append((trainer.global_step, _weights(module) | metrics | streams))
        trials = (each for each in vars(trainer)["callbacks"] if isinstance(each, _TrialCallback))
        shadows = [shadow for trial in trials for shadow in trial.shadows]
        self.shadows = self.shadows or [[] for _ in shadows]
        for trace, shadow in zip(self.shadows, shadows, strict=True):
            trace.append((trainer.global_step, _weights(shadow)))

    def on_train_batch_end(self, *args: object) -> None:
        if len(self.draws) < len(self._imposed):
            self._streams.restore(self._imposed[len(self.draws)])
        self.draws.append(self._streams.capture())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_batch_start(trainer, pl_module)


def _accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = 0 if kind is None else torch.accelerator.device_count()
    return [torch.device(kind.type, index) for index in range(count) if kind is not None]


def _weights(model: nn.Module) -> dict[str, bytes]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: _digest(tensor) for name, tensor in tensors if not is_lazy(tensor)}


def _digest(value: object) -> bytes:
    if isinstance(value, Tensor):
        value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return hashlib.sha256(pickle.dumps(value)).digest()


def _first_other_draws(ours: _Trace, theirs: _Trace) -> int | None:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((at for at, (a, b) in pairs if a[1][_RANDOM_STATE] != b[1][_RANDOM_STATE]), None)


def _first_difference(ours: _Trace, theirs: _Trace, compared: str) -> str | None:
    for (step, own), (_, other) in zip(ours, theirs, strict=False):
        for name, digest in own.items():
            if other.get(name) != digest:
                return f"after {step} step(s), {name} differs {compared}."
    return None if len(ours) == len(theirs) else f"the number of steps differs {compared}."
