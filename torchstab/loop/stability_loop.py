"""Shadows and studies for a plain PyTorch loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from torchstab.data.loaders import dataset_of
from torchstab.errors import Problems, require_count
from torchstab.isolation.fingerprint import Fingerprint, changes
from torchstab.isolation.surroundings import Surroundings
from torchstab.isolation.walk import Sealed
from torchstab.loop.adapter import LogDir, LoopOutput, LoopRun, Objects
from torchstab.shadows.original import State
from torchstab.shadows.phase import Phase, Work
from torchstab.shadows.shadow import Shadow
from torchstab.studies.monitor import Monitor
from torchstab.studies.run import Progress, Stage
from torchstab.studies.session import Session
from torchstab.studies.study import FORMAT_VERSION, Study

T = TypeVar("T")


@dataclass
class _Counts:
    epoch: int = 0
    batches: int = 0
    batches_in_epoch: int = 0
    updates: int = 0


class StabilityLoop(Sealed):
    """Runs your own training step on the model and on each shadow.

    Use it as a context manager around the whole loop. Anything that changes training must go
    through `step` or `apply`.

    Args:
        model: Your model, on its device.
        *objects: All else that training changes, each with a `state_dict`: the optimizer,
            schedulers, a gradient scaler. Each shadow gets copies.
        loader: The training DataLoader. Iterate over it as you always do.
        loss: Takes a model and a batch, and returns the batch's loss or each example's. It
            gets each tensor on the device where your step gets it, if it works there.
        studies: Any of `Monitor`, `Stopping` and `Audit`. By default, one `Monitor`.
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
        loader: Iterable[Any],
        loss: Callable[[Any, Any], Tensor] | None = None,
        studies: Study | Sequence[Study] = (),
        logdir: LogDir = None,
        epochs: int | None = None,
        log_every_n_steps: int = 50,
        accumulate: int = 1,
    ) -> None:
        self.studies = [studies] if isinstance(studies, Study) else list(studies) or [Monitor()]
        self._objects = Objects((model, *objects))
        _require_objects(self._objects)
        self._loader = loader
        self._loss = loss
        self._output = LoopOutput(logdir)
        self._epochs = None if epochs is None else require_count("epochs", epochs, 1)
        self._log_every = require_count("log_every_n_steps", log_every_n_steps, 1)
        self._accumulate = require_count("accumulate", accumulate, 1)
        self._session: Session | None = None
        self._counts = _Counts()
        self._is_resumed = False
        self._phase: Phase | None = None
        self._left_as: Fingerprint = {}
        self._applied_at: dict[object, int] = {}

    @property
    def history(self) -> dict[str, list[tuple[int, float]]]:
        """Every study's readings, as `{tag: [(step, value), ...]}`."""
        return {tag: points for study in self.studies for tag, points in study.history.items()}

    @property
    def should_stop(self) -> bool:
        """Whether a stopping rule has fired."""
        return self._output.should_stop

    def summary(self) -> str:
        """What the studies have found, in plain words."""
        return self.studies[0].summary()

    def __enter__(self) -> Self:
        items, devices = self._objects.items, {p.device for p in self._objects.model.parameters()}
        run = LoopRun(
            items,
            loss=self._loss,
            surroundings=Surroundings(*items, self._loss, devices=devices),
            is_resumed=self._is_resumed,
            batches_per_update=self._accumulate,
        )
        self._placement, self._output = run.placement, LoopOutput(self._output.logdir)
        session = Session(self.studies, run, run, run, self._output)
        self._tap = session.tap(self._loader, ahead=self._accumulate + 8)
        self._session = session
        try:
            session.start(self._progress())
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        self._left_as = self._fingerprint()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session = self._running()
        self._tap.remove()
        try:
            if error is None:
                session.end_training(self._progress(Stage.TRAINING))
        finally:
            session.close(error, self._in_step)
            self._session = None
            self._output.close()

    def step(self, function: Callable[..., T], batch: Any) -> T:
        """Call `function(model, *objects, batch)` for your model, then for each shadow.

        Args:
            function: One training step: forward, backward, the optimizer's step.
            batch: The loader's batch. It may be moved or cast, but its contents must not change.

        Returns:
            What `function` returned for your model.
        """
        session, counts = self._running(), self._counts
        self._placement.note_step(batch)
        variants = self._tap.variants(batch)

        def train(shadow: Shadow, own: Any) -> None:
            function(*Objects.of(shadow).items, own)

        with self._one_call():
            counts.batches += 1
            counts.batches_in_epoch += 1
            is_last = counts.batches_in_epoch == self._batches_per_epoch()
            updates = is_last or counts.batches_in_epoch % self._accumulate == 0
            if updates:
                session.before_update(is_last)
            session.lockstep.original.surroundings.include(function)
            versions = session.lockstep.meet(batch, variants, train)
            with self._followed_by(lambda shadow: train(shadow, versions.take(shadow))):
                result = function(*self._objects.items, batch)
            counts.updates += updates
            # The last step's readings wait for `end_epoch`, after whatever is applied before it.
            if updates and not is_last:
                session.read(self._progress())
        return result

    def apply(self, function: Callable[..., T]) -> T:
        """Call `function(model, *objects)` for your model, then for each shadow.

        Use it for what changes training between steps, such as an epoch's scheduler step.
        """
        lockstep = self._running().lockstep
        with self._one_call():
            lockstep.original.surroundings.include(function)
            lockstep.begin(has_hooks=True, is_frequent=not self._is_seldom(function))
            with self._followed_by(lambda shadow: function(*Objects.of(shadow).items)):
                return function(*self._objects.items)

    def end_epoch(self) -> bool:
        """Take the epoch's check, and return `should_stop`."""
        session = self._running()
        with self._one_call():
            session.read(self._progress(Stage.EPOCH))
        self._counts.epoch += 1
        self._counts.batches_in_epoch = 0
        return self.should_stop

    def state_dict(self) -> State:
        """Shadows, history and rules. Save it beside your model's and optimizer's."""
        return {
            "format_version": FORMAT_VERSION,
            "progress": asdict(self._counts),
            "studies": [study.state_dict(self._in_step) for study in self.studies],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume. Call it before the `with` block, and load your own objects before that too."""
        if self._session is not None:
            raise RuntimeError("Call load_state_dict before the with block, not inside it.")
        if len(state_dict["studies"]) != len(self.studies):
            raise ValueError("This state is of other studies. Pass the same studies= as before.")
        for study, state in zip(self.studies, state_dict["studies"], strict=True):
            study.load_state_dict(state)
        self._counts = _Counts(**state_dict["progress"])
        self._is_resumed = True

    def _running(self) -> Session:
        if self._session is None:
            raise RuntimeError("Train inside the block: `with StabilityLoop(...) as run:`.")
        return self._session

    @contextmanager
    def _one_call(self) -> Iterator[None]:
        """The body is one call from the user's loop. Shadows miss what changes between two."""
        with self._tap.paused():
            self._notice_outside_changes()
            yield
            self._left_as = self._fingerprint()

    @contextmanager
    def _followed_by(self, work: Work) -> Iterator[None]:
        """The body is the model's turn. After an exception the phase stays, for `_in_step`."""
        phase = self._phase = Phase(self._running().lockstep, work)
        phase.mark()
        yield
        phase.complete()
        self._phase = None

    @property
    def _in_step(self) -> bool:
        return self._phase is None or self._phase.is_in_step

    def _is_seldom(self, function: Callable[..., object]) -> bool:
        """Whether `function` was not also applied after the step before, as a scheduler's is."""
        key, updates = getattr(function, "__code__", type(function)), self._counts.updates
        is_seldom = self._applied_at.get(key) != updates - 1
        self._applied_at[key] = updates
        return is_seldom

    def _fingerprint(self) -> Fingerprint:
        return self._objects.state.fingerprint(gradients=True)

    def _notice_outside_changes(self) -> None:
        """Pass on `train()` and `eval()`, and report any other change that bypassed shadows."""
        lockstep = self._running().lockstep
        changed = changes(self._left_as, self._fingerprint())
        if others := [name for name in changed if name.rpartition(".")[2] != "training"]:
            lockstep.notice(
                others,
                f"The model's {others[0]} changed outside step() and apply(), where shadows do "
                f"not follow. Make that change through run.apply(function).",
            )
        if len(others) < len(changed):
            for shadow in lockstep.awake:
                pairs = zip(shadow.model.modules(), self._objects.model.modules(), strict=False)
                for own, users in pairs:
                    own.training = users.training

    def _batches_per_epoch(self) -> int | None:
        is_stream = isinstance(dataset_of(self._loader), IterableDataset)
        return len(self._loader) if isinstance(self._loader, Sized) and not is_stream else None

    def _progress(self, stage: Stage = Stage.STEP) -> Progress:
        counts, length = self._counts, self._batches_per_epoch()
        fraction = counts.batches_in_epoch / length if length else 0.0
        return Progress(
            step=max(counts.updates - 1, 0),
            epoch=counts.epoch,
            batches=counts.batches,
            updates=counts.updates,
            stage=stage,
            is_logged=stage is not Stage.TRAINING and counts.updates % self._log_every == 0,
            epoch_fraction=1.0 if stage is Stage.EPOCH else fraction,
            planned_epochs=self._epochs,
        )


def _require_objects(objects: Objects) -> None:
    for item in objects.items:
        if not hasattr(item, "state_dict"):
            raise TypeError(
                f"StabilityLoop saves each shadow's objects, and a {type(item).__name__} has no "
                f"state_dict. Pass models, optimizers, schedulers and scalers only."
            )
    with Problems() as problems:
        if not objects.optimizers:
            problems.refuse("StabilityLoop needs the optimizer: pass it after the model.")
        own = set(objects.model.parameters())
        groups = [group for optimizer in objects.optimizers for group in optimizer.param_groups]
        if any(parameter not in own for group in groups for parameter in group["params"]):
            problems.refuse(
                "The optimizer trains parameters outside the model, which would be neither "
                "measured nor restored. Pass one model that holds all, such as an nn.ModuleDict."
            )
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            problems.refuse(
                "StabilityLoop trains in one process. For DDP, use Lightning and the callbacks."
            )
