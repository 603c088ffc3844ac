"""Shadows, readings and stopping rules for a plain PyTorch loop."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.tensorboard import SummaryWriter

from torchstab.errors import UnsupportedSetupError, require_count
from torchstab.isolation.copying import copy_batch
from torchstab.isolation.fingerprint import Fingerprint, changes, fingerprint
from torchstab.isolation.muting import muted
from torchstab.isolation.outer_objects import OuterObjects
from torchstab.isolation.randomness import RandomStreams
from torchstab.loop.host import LoopHost, LoopReplica
from torchstab.shadows.host import Moment
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.shadow import Shadow
from torchstab.studies.monitor import Monitor
from torchstab.studies.study import FORMAT_VERSION, Study

T = TypeVar("T")


class StabilityLoop:
    """Runs your own training step on the main model and on each shadow.

    Use it as a context manager around the whole loop. Anything that changes training must go
    through `step` or `apply`, and act on the objects that it is handed.

    Args:
        model: Your model, on its device.
        *objects: All else that training changes, each with a `state_dict`: the optimizer,
            schedulers, a gradient scaler. Each shadow gets copies.
        loader: The training DataLoader. Iterate over it as you always do.
        loss: Takes a model and a batch, and returns the batch's loss or each example's.
        studies: A `Monitor`, a `Stopping`, or both. By default, one `Monitor`.
        logdir: A folder, or your `SummaryWriter`, for the TensorBoard dashboard.
        epochs: How many you plan, so that a short run is checked more often, and a schedule
            may finish.
        log_every_n_steps: How often to log distances between checks.
        accumulate: How many batches your step gathers for each optimizer step.
    """

    def __init__(
        self,
        model: nn.Module,
        *objects: Any,
        loader: DataLoader[Any],
        loss: Callable[[Any, Any], Tensor] | None = None,
        studies: Study | Sequence[Study] = (),
        logdir: str | os.PathLike[str] | SummaryWriter | None = None,
        epochs: int | None = None,
        log_every_n_steps: int = 50,
        accumulate: int = 1,
    ) -> None:
        require_count("log_every_n_steps", log_every_n_steps, 1)
        require_count("accumulate", accumulate, 1)
        self.studies = [studies] if isinstance(studies, Study) else list(studies) or [Monitor()]
        self._host = LoopHost((model, *objects), loss, None, accumulate)
        _require_objects(self._host)
        self._loader = loader
        self._logdir = logdir
        self._epochs = epochs
        self._log_every = log_every_n_steps
        self._lockstep: Lockstep | None = None
        self._progress = {"epoch": 0, "batches": 0, "batches_in_epoch": 0, "updates": 0}
        self._in_step = True
        self._left_as: Fingerprint | None = None

    @property
    def history(self) -> dict[str, list[tuple[int, float]]]:
        """Every study's readings, as `{tag: [(step, value), ...]}`."""
        return {tag: points for study in self.studies for tag, points in study.history.items()}

    @property
    def should_stop(self) -> bool:
        """Whether a stopping rule has fired."""
        return self._host.should_stop

    def summary(self) -> str:
        """The dashboard's summary, in plain words."""
        return self.studies[0].summary()

    def __enter__(self) -> Self:
        host = self._host
        devices = {parameter.device for parameter in host.model.parameters()}
        host.streams = RandomStreams(*host.objects, host.loss, devices=devices)
        host.should_stop = False
        lockstep = Lockstep(self.studies, host)
        self._tap = lockstep.tap(self._loader)
        self._lockstep = lockstep
        try:
            lockstep.start(self._moment())
            opens = isinstance(self._logdir, str | os.PathLike)
            host.writer = SummaryWriter(self._logdir) if opens else self._logdir  # type: ignore[assignment]
            lockstep.board.open(host.writer, host.optimizers)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        self._outer_objects: dict[Any, OuterObjects] = {}
        self._left_as = self._fingerprint()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        lockstep, self._lockstep = self._running(), None
        self._tap.remove()
        moment = None
        try:
            if kind is None:
                lockstep.read(self._moment(final=True))
                moment = self._moment()
        finally:
            lockstep.finish(moment, self._in_step)
            if self._host.writer is not None and self._host.writer is not self._logdir:
                self._host.writer.close()

    def step(self, function: Callable[..., T], batch: Any) -> T:
        """Call `function(model, *objects, batch)` for the main model, then for each shadow.

        Args:
            function: One training step: forward, backward, the optimizer's step.
            batch: The batch just as the loader gave it. Move it to the device in `function`.

        Returns:
            What `function` returned for the main model.
        """
        lockstep, progress = self._running(), self._progress
        variants = self._tap.variants(batch)
        self._notice_outside_changes()
        lockstep.deal({position: [variant] for position, variant in variants.items()})
        pristine = copy_batch(batch) if lockstep.awake else None

        def batch_of(shadow: Shadow) -> tuple[Any]:
            variant = variants.get(lockstep.shadows.index(shadow))
            return (copy_batch(pristine) if variant is None else variant.batch,)

        progress["batches"] += 1
        progress["batches_in_epoch"] += 1
        is_last = progress["batches_in_epoch"] == self._batches_per_epoch()
        updates = is_last or progress["batches_in_epoch"] % self._host.batches_per_update == 0
        if updates:
            lockstep.before_update()
        result = self._everywhere(function, (batch,), batch_of)
        progress["updates"] += updates
        # The last step's readings wait for `end_epoch`, after whatever is applied before it.
        if updates and not is_last:
            lockstep.read(self._moment())
        self._left_as = self._fingerprint()
        return result

    def apply(self, function: Callable[..., T]) -> T:
        """Call `function(model, *objects)` for the main model, then for each shadow.

        Use it for what changes training between steps, such as an epoch's scheduler step.
        """
        self._notice_outside_changes()
        result = self._everywhere(function, (), lambda _: ())
        self._left_as = self._fingerprint()
        return result

    def end_epoch(self) -> bool:
        """Take the epoch's check, and return `should_stop`."""
        lockstep = self._running()
        self._notice_outside_changes()
        lockstep.read(self._moment(epoch_end=True))
        lockstep.share_memory()
        self._progress["epoch"] += 1
        self._progress["batches_in_epoch"] = 0
        return self.should_stop

    def state_dict(self) -> dict[str, Any]:
        """Shadows, history and rules. Save it beside your model's and optimizer's."""
        return {
            "format_version": FORMAT_VERSION,
            "progress": dict(self._progress),
            "studies": [study.state_dict() for study in self.studies],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume. Call it before the `with` block, and load your own objects before that too."""
        if self._lockstep is not None:
            raise RuntimeError("Call load_state_dict before the with block, not inside it.")
        if len(state_dict["studies"]) != len(self.studies):
            raise ValueError("This state is of other studies. Pass the same studies= as before.")
        for study, state in zip(self.studies, state_dict["studies"], strict=True):
            study.load_state_dict(state)
        self._progress = dict(state_dict["progress"])
        self._host.is_resumed = True

    def _running(self) -> Lockstep:
        if self._lockstep is None:
            raise RuntimeError("Train inside the block: `with StabilityLoop(...) as run:`.")
        return self._lockstep

    def _everywhere(
        self,
        function: Callable[..., T],
        arguments: tuple[Any, ...],
        arguments_of: Callable[[Shadow], tuple[Any, ...]],
    ) -> T:
        lockstep, host = self._running(), self._host
        code = getattr(function, "__code__", function)
        if code not in self._outer_objects:
            host.streams.include(function)  # It may draw from a generator of its own.
            self._outer_objects[code] = OuterObjects(function)
        outer = self._outer_objects[code]
        before = host.streams.capture() if lockstep.awake else None
        self._in_step = False
        result = function(*host.objects, *arguments)
        if before is not None:
            with outer.unchanged(), host.streams.preserved():
                for shadow in lockstep.awake:
                    assert isinstance(shadow.replica, LoopReplica)
                    host.streams.restore(before)
                    with lockstep.guard(shadow), muted(partial(lockstep.loader_for, shadow)):
                        function(*shadow.replica.objects, *arguments_of(shadow))
        self._in_step = True
        return result

    def _fingerprint(self) -> Fingerprint:
        return fingerprint(self._host.model, self._host.optimizers, gradients=True)

    def _notice_outside_changes(self) -> None:
        """Pass on `train()` and `eval()`, and refuse any other change that bypassed shadows."""
        lockstep = self._running()
        changed = changes(self._left_as or {}, self._fingerprint())
        if others := [name for name in changed if name.rpartition(".")[2] != "training"]:
            lockstep.report_trouble(
                f"The main model's {others[0]} changed outside step() and apply(), where shadows "
                f"do not follow. Make that change through run.apply(function)."
            )
        elif changed:
            for shadow in lockstep.awake:
                for own, main in zip(
                    shadow.model.modules(), self._host.model.modules(), strict=False
                ):
                    own.training = main.training

    def _batches_per_epoch(self) -> int | None:
        return None if isinstance(self._loader.dataset, IterableDataset) else len(self._loader)

    def _moment(self, epoch_end: bool = False, final: bool = False) -> Moment:
        progress, length = self._progress, self._batches_per_epoch()
        fraction = progress["batches_in_epoch"] / length if length else 0.0
        return Moment(
            step=max(progress["updates"] - 1, 0),
            epoch=progress["epoch"],
            batches=progress["batches"],
            updates=progress["updates"],
            log=not final and progress["updates"] % self._log_every == 0,
            epoch_end=epoch_end,
            final=final,
            epoch_fraction=1.0 if epoch_end else fraction,
            planned_epochs=self._epochs,
        )


def _require_objects(host: LoopHost) -> None:
    if not host.optimizers:
        raise ValueError("StabilityLoop needs the optimizer: pass it after the model.")
    own = set(host.model.parameters())
    groups = [group for optimizer in host.optimizers for group in optimizer.param_groups]
    if any(parameter not in own for group in groups for parameter in group["params"]):
        raise ValueError(
            "The optimizer trains parameters outside the model, which would be neither measured "
            "nor restored. Pass one model that holds them all, such as an nn.ModuleDict."
        )
    for item in host.objects:
        if not hasattr(item, "state_dict"):
            raise TypeError(
                f"StabilityLoop saves each shadow's objects, and a {type(item).__name__} has no "
                f"state_dict. Pass models, optimizers, schedulers and scalers only."
            )
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise UnsupportedSetupError(
            "StabilityLoop trains in one process. For DDP, use torchstab.callbacks with Lightning."
        )
