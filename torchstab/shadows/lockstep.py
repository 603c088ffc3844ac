"""The runner of shadows, for every trainer: who is awake, and their turns after the model's."""

from __future__ import annotations

import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from torchstab.data.swapped import private_loader
from torchstab.data.training import TrainingData
from torchstab.data.variants import Variant
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation.surroundings import Mark
from torchstab.isolation.weights import can_be_nudged, nudge
from torchstab.shadows.control import Agreement, Control
from torchstab.shadows.frozen.part import FrozenPart
from torchstab.shadows.original import Original
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.sizing import Sizing, Step, Trial
from torchstab.shadows.versions import Versions
from torchstab.swaps import DataChange, LeaveOut

TRIAL_STEPS = 3
"""For this many steps a control trains on the unswapped data, to show that a copy agrees."""


class Lockstep:
    """Has each shadow repeat what the model has just done, on its own version of the data.

    For each batch a trainer calls `meet` and `mark`, lets the model step, and calls `follow`.

    Args:
        original: The user's run.
        who: The name that messages speak in.

    Attributes:
        dataset: The data set that swaps apply to, which a reloaded loader may replace.
        steps: The optimizer steps since `start`.
        sizing: Whether a batch that lacks rows is filled up.
    """

    def __init__(self, original: Original, who: str) -> None:
        self.original = original
        self.shadows: list[Shadow] = []
        self.dataset: object = None
        self.steps = 0
        self.sizing = Sizing()
        self.frozen = FrozenPart(original)
        self._who = who
        self._data: TrainingData | None = None
        self._control = Control()
        self._agreement = Agreement()
        self._keeps_noisy_control = False
        # What this process has seen, and the others do not know yet.
        self._hits: Counter[int] = Counter()
        self._faults: dict[int, str] = {}
        self._trouble: str | None = None

    @property
    def swaps(self) -> list[DataChange]:
        """The swaps, in the order in which `meet` numbers them."""
        return [shadow.swap for shadow in self.shadows if shadow.swap is not None]

    @property
    def awake(self) -> list[Shadow]:
        """The shadows that have to be trained."""
        return [shadow for shadow in self.shadows if shadow.is_awake]

    @property
    def is_on_trial(self) -> bool:
        """Whether the run is so young that a fault refuses it."""
        return self.steps < TRIAL_STEPS

    @property
    def has_trouble(self) -> bool:
        """Whether a fault was reported that has not ended the shadows yet."""
        return self._trouble is not None or bool(self._faults)

    def enlist(self, shadows: Iterable[Shadow], data: TrainingData) -> None:
        """Take on the shadows of all the studies."""
        self.shadows = sorted([*shadows, self._control], key=lambda shadow: shadow.swap is None)
        self._data = data
        if any(isinstance(swap, LeaveOut) for swap in self.swaps):
            self.sizing.demand.keeps_size = None

    def start(self, measures_noise: bool) -> None:
        """Wake the first shadows. With `measures_noise`, a control that drifts stays to the end."""
        self._keeps_noisy_control = measures_noise
        for shadow in self.shadows:
            if shadow.swap is None or shadow.has_ended or shadow.is_awake:
                continue
            if not self.original.can_fork_late or shadow.swap.is_null:
                shadow.wake()
        self._control.follow(self.original)
        if any(shadow.swap is not None and shadow.swap.is_null for shadow in self.awake):
            self._control.end()
        else:
            self._control.wake()

    def meet(self, batch: Any, variants: Mapping[int, Variant], step: Step) -> Versions:
        """The model is about to get `batch`. Wake each shadow whose own batch first differs here.

        Args:
            batch: The model's batch.
            variants: The shadows' batches, by their position.
            step: Trains a throw-away shadow on a batch, to find out if it may be a short one.
        """
        sizing, processes = self.sizing, self.original.processes
        sizing.decide(batch, variants, Trial(self._rehearse, step), processes)
        swapped = {}
        for position, variant in variants.items():
            if position < 0:  # It is for the trial.
                continue
            if sizing.obstacle and isinstance(self.shadows[position].swap, LeaveOut):
                variant, self.shadows[position].filling = variant.filled or variant, sizing.obstacle
            self._hits[position] += variant.hits
            if variant.fault is None:
                swapped[self.shadows[position]] = variant
            else:
                self._faults.setdefault(position, variant.fault)
        # With several processes no shadow sleeps, so the news can wait for the next reading.
        if self.original.processes.count == 1:
            self.agree()
        for shadow in self.shadows:
            if not (shadow.is_awake or shadow.has_ended):
                self._wake_if_needed(shadow)
        if processes.count == 1:
            short = [s.model for s, variant in swapped.items() if s.is_awake and variant.share < 1]
            sizing.notice_skips(self.original.model, short)
        weights = {self.shadows[at]: w for at, w in sizing.weights(variants, processes).items()}
        self.frozen.expect_batch()
        return Versions(batch, swapped, [s for s in self.shadows if not s.has_ended], weights)

    def mark(self) -> Mark | None:
        """The model's turn is about to begin. The shadows' turns will start from the same state."""
        self.frozen.watch(self.awake)
        return self.original.surroundings.mark() if self.awake else None

    def follow(
        self,
        start: Mark | None,
        work: Callable[[Shadow], object],
        shadows: Sequence[Shadow] | None = None,
    ) -> Mark | None:
        """Give each shadow its turn at `work`, and return the state that the model's turn left.

        Args:
            start: From `mark`; or from `follow`, for the rest of a turn that was cut in two.
            work: Does for one shadow what the model has done since `start`.
        sizing: Whether a batch that lacks rows is filled up.
            shadows: By default, all that are awake.
        """
        shadows = self.awake if shadows is None else shadows
        if start is None or not shadows:
            return None
        frozen = self.frozen
        with interrupt_deferred(), self.original.surroundings.aside() as left, frozen.sharing():
            for shadow in shadows:
                if shadow.sandbox is not None:
                    loaders = partial(self.loader_for, shadow)
                    turn = shadow.sandbox.turn(start, loaders)
                    with self.guard(shadow), turn, frozen.serving(shadow):
                        work(shadow)
        return left

    def shadow_of(self, model: nn.Module) -> Shadow | None:
        """The shadow that trains `model`, if one does."""
        return next((shadow for shadow in self.awake if shadow.model is model), None)

    def loader_for(self, shadow: Shadow | None, loader: DataLoader[Any]) -> DataLoader[Any]:
        """What `shadow`'s own code, or a copy of the model's, gets when it iterates `loader`."""
        assert self._data is not None
        is_swapped = shadow is not None and loader.dataset is self.dataset
        change = shadow.swap if shadow and is_swapped else None
        return private_loader(loader, change, self._data, bool(self.sizing.demand.keeps_size))

    def agree(self) -> None:
        """Pool what each process has seen, and act on it as one. All must call it together."""
        own = (self._hits, self._faults, self._trouble)
        self._hits, self._faults, self._trouble = Counter(), {}, None
        for hits, faults, trouble in self.original.processes.gather(own):
            if trouble is not None:
                self.abandon(trouble)
            for position, count in hits.items():
                self.shadows[position].hits += count * (not self.shadows[position].has_ended)
            for position, fault in faults.items():
                cause = f"got a batch that cannot be read or collated ({fault})."
                self.shadows[position].fail(cause)

    def check_control(self, step: int) -> float:
        """Compare the model with a shadow that has seen the same data. Return the kernel noise."""
        unswapped = (s for s in self.awake if s.swap and (s.swap.is_null or not s.hits))
        control = self._control if self._control.is_awake else next(unswapped, None)
        if control is None:
            return 0.0
        noise, cause = self._agreement.check(self.original.model, control.model)
        # Each process's kernels round in their own way, and all must keep the same shadows.
        verdicts = self.original.processes.gather((self._agreement.is_noisy, cause))
        self._agreement.is_noisy = any(is_noisy for is_noisy, _ in verdicts)
        if cause := next(filter(None, (cause for _, cause in verdicts)), None):
            self.abandon(f"After {step + 1} step(s), {cause}")
        return noise

    def count_step(self) -> None:
        """The model and its shadows have taken an optimizer step."""
        self.steps += 1
        if self.steps != TRIAL_STEPS:
            return
        if not (self._agreement.is_noisy and self._keeps_noisy_control):
            self._control.end()
        if any(not (shadow.is_awake or shadow.has_ended) for shadow in self.shadows):
            trial = Control()  # If the run can no longer be copied, refuse it now.
            trial.follow(self.original)
            trial.wake()
            trial.end()

    def refork(self) -> None:
        """The model was changed from outside before the first batch: copy it again."""
        for shadow in self.awake:
            past = shadow.state_dict() if shadow.is_readable else None
            shadow.sleep()
            if past is None:
                shadow.wake()
            else:
                shadow.load_state_dict(past)

    def report_trouble(self, cause: str) -> None:
        """This process found that shadows no longer train as the model does."""
        self._trouble = self._trouble or cause

    def abandon(self, cause: str) -> None:
        """No shadow can be trusted: refuse a run that has just begun, and else let it go on."""
        if self.is_on_trial:
            raise UnsupportedSetupError(f"{self._who} cannot measure this run truly. {cause}")
        for shadow in self.shadows:
            shadow.fail(f"can no longer follow the model. {cause}")

    @contextmanager
    def guard(self, shadow: Shadow) -> Iterator[None]:
        """Turn a shadow's exception into a refusal at the start, and into a warning later."""
        try:
            yield
        except Exception as error:
            if self.original.processes.count > 1:  # The others wait for this one's gradients.
                error.add_note(f"{shadow} raised this.")
                raise
            if self.is_on_trial and isinstance(error, UnsupportedSetupError):
                raise
            if self.is_on_trial and not shadow.is_readable:
                raise UnsupportedSetupError(
                    f"{self._who} cannot train a copy of this model: on the same data it raised "
                    f"{describe(error)}. Keep what training needs on the model itself."
                ) from error
            shadow.fail(f"raised {describe(error).rstrip('.')}.")

    def close(self) -> None:
        """Training is over."""
        self._control.end()
        self.frozen.close()

    def _rehearse(self, work: Callable[[Shadow], object]) -> None:
        copy = Control()
        copy.follow(self.original)
        copy.wake()
        try:
            self.follow(self.original.surroundings.mark(), work, [copy])
        finally:
            copy.end()

    def _wake_if_needed(self, shadow: Shadow) -> None:
        with self.guard(shadow):
            if shadow.hits:
                shadow.wake()
            elif shadow.swap is None and can_be_nudged(self.original.model):
                shadow.wake()
                nudge(shadow.model, seed=0)


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold back the first Ctrl-C, so that a checkpoint saved on it has shadows in step."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupts = []

    def note(*_: object) -> None:
        interrupts.append(signal.signal(signal.SIGINT, signal.default_int_handler))

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt
