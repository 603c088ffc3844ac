"""Waking the shadows, and giving each its turn after the model's, under any trainer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from torchstab.data.edits import Demand
from torchstab.data.swapped import private_loader
from torchstab.data.training import TrainingData
from torchstab.data.variants import Variant
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation.equality import are_equal
from torchstab.isolation.surroundings import Mark
from torchstab.isolation.weights import can_be_nudged, nudge
from torchstab.shadows.agreement import distance_between
from torchstab.shadows.control import TRIAL_STEPS, Control, Controls
from torchstab.shadows.frozen.part import FrozenPart
from torchstab.shadows.guards import RANDOM_STATE, GuardWatch
from torchstab.shadows.leaks import HookSpan, Leaks, hold_same_numbers
from torchstab.shadows.original import Original
from torchstab.shadows.shadow import Shadow, Work
from torchstab.shadows.sizing import SizeTrial, Sizing, TrainOnBatch
from torchstab.shadows.versions import Versions
from torchstab.swaps import DataChange, LeaveOut, Swap


class Lockstep:
    """Has each shadow repeat what the model has just done, on its own version of the data.

    A trainer's loop is cut into phases. For each, the trainer calls `begin` (for a batch, `meet`)
    and `mark`, lets the model work, and then calls `follow` and `end`.

    Args:
        original: The user's run.
        who: The name that messages speak in.

    Attributes:
        dataset: The data set that swaps apply to, which a reloaded loader may replace.
        steps: The optimizer steps since `start`.
        sizing: Whether a batch that lacks rows is filled up.
        leaks: What keeps the folds from their shadows outside the batches.
        checks_next_batch: Whether a control is to repeat the batches that `meet` is given.
        has_lost_track: Whether a control found that shadows stopped following, at an unknown step.
    """

    leaks: Leaks

    def __init__(self, original: Original, who: str) -> None:
        self.original = original
        self.shadows: list[Shadow] = []
        self.dataset: object = None
        self.steps = 0
        self.sizing = Sizing()
        self.frozen = FrozenPart(original)
        self.checks_next_batch = self.has_lost_track = False
        self._who = who
        self.controls = Controls(original)
        self.guards = GuardWatch(original)
        self._drifter = Control(original)  # Lives on, to show how far kernel noise leads.
        self._has_hooks = False
        self._span: HookSpan | None = None
        self._measures_noise = False
        # What this process has seen, and the others do not know yet.
        self._hits: Counter[int] = Counter()
        self._faults: dict[int, str] = {}
        self._trouble: str | None = None
        self._suspects: dict[str, str] = {}

    @property
    def swaps(self) -> list[DataChange]:
        """The swaps, in the order in which `meet` numbers them."""
        return [shadow.swap for shadow in self.shadows if shadow.swap is not None]

    @property
    def awake(self) -> list[Shadow]:
        """The shadows and controls that have to be trained."""
        everyone = (*self.shadows, *self.controls.awake, self._drifter)
        return [shadow for shadow in everyone if shadow.is_awake]

    @property
    def is_on_trial(self) -> bool:
        """Whether the run is in its first steps, where a fault raises and does not only warn."""
        return self.steps < TRIAL_STEPS

    @property
    def has_trouble(self) -> bool:
        """Whether a fault was reported that has not ended the shadows yet."""
        return self._trouble is not None or bool(self._faults)

    def enlist(self, shadows: Iterable[Shadow], data: TrainingData) -> None:
        """Take on the shadows of all the studies."""
        self.shadows = sorted(shadows, key=lambda shadow: shadow.swap is None)
        self._data, self.leaks = data, Leaks(self.original, data)
        if any(isinstance(swap, LeaveOut) for swap in self.swaps):
            self.sizing.demand = Demand(keeps_size=None, model=self.original.model)

    def start(self, measures_noise: bool) -> None:
        """Wake the shadows. With `measures_noise`, keep a copy to show where noise alone leads."""
        self._measures_noise = measures_noise
        self.controls.start()
        self.leaks.trained.start(self.original.model, self._data)
        for shadow in self.shadows:
            if not (shadow.swap is None or shadow.has_ended or shadow.is_awake):
                with self.guard(shadow):
                    shadow.wake()

    def redo(self, span: HookSpan, work: Work) -> None:
        """Hooks ran before there were shadows. If they can be repeated, each shadow does so.

        Args:
            span: What they did to the model.
            work: Calls a shadow's copies of them.
        """

        def rewound(shadow: Shadow) -> None:
            span.rewind()
            work(shadow)

        def compare(copy: Shadow) -> None:
            with suppress(Exception):
                rewound(copy)
                own, users = (s.state.arrays(span.changed) for s in (copy.replica, self.original))
                outcome.update(
                    is_same=are_equal(own, users), is_alike=hold_same_numbers(own, users)
                )

        gather, outcome = self.original.processes.gather, {"is_same": False, "is_alike": False}
        if not any(gather(bool(span.changed))):
            return
        self._rehearse(compare)
        self._has_hooks = True
        if all(gather(outcome["is_same"])):
            self.follow(self.original.surroundings.mark(), rewound)
        elif all(gather(outcome["is_alike"])):  # A sampler has moved on to another order.
            folds = [shadow for shadow in self.awake if isinstance(shadow.swap, LeaveOut)]
            self.follow(self.original.surroundings.mark(), rewound, folds)
        elif self.leaks.loaders_read:
            self.leaks.add_caveat(
                "A hook read all the training examples before there were shadows, and cannot be "
                "repeated. The estimates may be too good: move it to the start of the first epoch."
            )
        self._has_hooks = False
        self._report(self.leaks.find(self.shadows, span))

    def begin(self, has_hooks: bool, is_frequent: bool = False) -> None:
        """A phase that is no batch is about to begin.

        Args:
            has_hooks: Whether any of the user's code may run in it.
            is_frequent: Whether it comes with every step, too often to fork a control for it.
        """
        self._has_hooks = has_hooks
        if has_hooks:
            self.leaks.record(self.shadows)
        if is_checked := has_hooks and not is_frequent:
            self._span = HookSpan(lambda: self.original.state, self.original.surroundings.streams)
        self._fork_controls(is_checked)

    def meet(self, batch: Any, variants: Mapping[int, Variant], step: TrainOnBatch) -> Versions:
        """The model is about to get `batch`. Copy it for each shadow whose data first differs.

        Args:
            batch: The model's batch.
            variants: The shadows' batches, by their position.
            step: Trains a throw-away shadow on a batch, to find out if it may be a short one.
        """
        sizing, processes = self.sizing, self.original.processes
        sizing.decide(batch, variants, SizeTrial(self._rehearse, step), processes)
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
        if processes.count == 1:
            self.agree()
        for shadow in self.shadows:
            if not (shadow.is_awake or shadow.has_ended):
                self._wake_if_needed(shadow)
        self._fork_controls(self.checks_next_batch)
        if processes.count == 1:
            short = [s.model for s, variant in swapped.items() if s.is_awake and variant.share < 1]
            sizing.notice_skips(self.original.model, short)
        weights = {self.shadows[at]: w for at, w in sizing.weights(variants, processes).items()}
        self.frozen.expect_batch()
        takers = [*(shadow for shadow in self.shadows if not shadow.has_ended), *self.awake]
        return Versions(batch, swapped, takers, weights)

    def mark(self) -> Mark | None:
        """The model's turn is about to begin. The shadows' turns will start from the same state."""
        self.frozen.watch(self.awake)
        if not self.awake:
            return None
        if not self.controls.awake:
            self.guards.begin()
        return self.original.surroundings.mark()

    def follow(
        self,
        start: Mark | None,
        work: Work,
        shadows: Sequence[Shadow] | None = None,
    ) -> Mark | None:
        """Give each shadow its turn at `work`, and return the state that the model's turn left.

        Args:
            start: From `mark`; or from `follow`, for the rest of a turn that was cut in two.
            work: Does for one shadow what the model has done since `start`.
            shadows: By default, all that are awake.
        """
        shadows = self.awake if shadows is None else shadows
        self.guards.end_models_turn()
        if start is None or not shadows:
            return None
        frozen = self.frozen
        with self.original.surroundings.preserve_model_state() as left, frozen.sharing():
            for shadow in shadows:
                if shadow.sandbox is not None:
                    loaders = partial(self.loader_for, shadow)
                    turn = shadow.sandbox.turn(start, loaders)
                    with self.guard(shadow), turn, frozen.serving(shadow), self.guards.turn(shadow):
                        self.leaks.run_hooks(shadow, work) if self._has_hooks else work(shadow)
        if names := self.guards.close():
            self.notice(names, _explain_guard(names[0]))
        return left

    def end(self) -> None:
        """The model and the shadows are through a phase. All processes must call it together."""
        self.guards.close()
        if self.controls.awake:
            self.check_control()
            self.controls.end()
        if self._has_hooks:
            if self._span is not None:
                self._span.end()
            self._report(self.leaks.find(self.shadows, self._span))
            self._has_hooks, self._span = False, None

    def shadow_of(self, model: nn.Module) -> Shadow | None:
        """The shadow that trains `model`, if one does."""
        return next((shadow for shadow in self.awake if shadow.model is model), None)

    def loader_for(self, shadow: Shadow | None, loader: DataLoader[Any]) -> DataLoader[Any]:
        """What `shadow`'s own code, or a copy of the model's, gets when it iterates `loader`."""
        is_swapped = shadow is not None and loader.dataset is self.dataset
        self.leaks.loaders_read += is_swapped
        change = shadow.swap if shadow and is_swapped else None
        demand = Demand(keeps_size=True) if self.leaks.fills_loaders else self.sizing.demand
        return private_loader(loader, change, self._data, demand)

    def agree(self) -> None:
        """Pool what each process has seen, and act on it as one. All must call it together."""
        own = (self._hits, self._faults, self._trouble, self._suspects)
        self._hits, self._faults, self._trouble, self._suspects = Counter(), {}, None, {}
        for hits, faults, trouble, suspects in self.original.processes.gather(own):
            self.controls.suspect(suspects)
            if trouble is not None:
                self.abandon(trouble)
            for position, count in hits.items():
                self.shadows[position].hits += count * (not self.shadows[position].has_ended)
            for position, fault in faults.items():
                cause = f"got a batch that cannot be read or collated ({fault})."
                self.shadows[position].fail(cause)

    def check_control(self) -> None:
        """Compare the model with the control, if there is one. Both must be at the same point."""
        if self.controls.awake and self.original.processes.count > 1:
            self.agree()
        if (cause := self.controls.compare()) is not None:
            self.has_lost_track = self._trouble is None
            self.abandon(self._trouble or cause)

    def before_check(self) -> None:
        """The studies are about to take a check. Call `agree` next."""
        self.leaks.record(self.shadows)
        span, self.leaks.before_first_check = self.leaks.before_first_check, None
        if span is not None:
            self._report(self.leaks.find(self.shadows, span))

    def noise_floor(self) -> float:
        """How far kernels that do not repeat have taken a copy on the same data from the model."""
        if not self._drifter.is_awake:
            return 0.0
        return distance_between(self.original.state, self._drifter.replica.state)

    def count_step(self) -> None:
        """The model and its shadows have taken an optimizer step."""
        self.steps += 1
        self.checks_next_batch = False
        self.controls.count_step()
        if self._measures_noise and self.controls.is_noisy:
            self._measures_noise = False
            with self.guard(self._drifter):
                self._drifter.wake()
        if self.steps == TRIAL_STEPS and self.original.processes.count == 1:
            self._let_shadows_sleep()

    def notice(self, names: Sequence[str], cause: str) -> None:
        """These parts changed for the model alone. If they are attributes, controls will judge."""
        if self.original.state.attributes().keys() >= set(names):
            self._suspects |= dict.fromkeys(names, cause)
        else:
            self._report(cause)
        if self.original.processes.count == 1:
            self.controls.suspect(self._suspects)

    def abandon(self, cause: str) -> None:
        """No shadow can be trusted: refuse a run that has just begun, and else let it go on."""
        if self.is_on_trial:
            raise UnsupportedSetupError(f"{self._who} cannot measure this run truly. {cause}")
        self.close()
        for shadow in self.shadows:
            shadow.fail(f"can no longer follow the model. {cause}")

    @contextmanager
    def guard(self, shadow: Shadow) -> Iterator[None]:
        """Turn a shadow's exception into a refusal at the start, and into a warning later."""
        try:
            yield
        except Exception as error:
            advice = self._memory_advice() if _is_out_of_memory(error) else ""
            # Other processes would wait for this one's gradients.
            if self.original.processes.count > 1 or (advice and self.is_on_trial):
                error.add_note(f"{shadow} raised this.{advice}")
                raise
            if self.is_on_trial and isinstance(error, UnsupportedSetupError):
                raise
            if self.is_on_trial and not shadow.is_readable:
                raise UnsupportedSetupError(
                    f"{self._who} cannot train a copy of this model: on the same data it raised "
                    f"{describe(error)}. Keep what training needs on the model itself."
                ) from error
            shadow.fail(f"raised {describe(error).rstrip('.')}.{advice}")

    def close(self) -> None:
        """Training is over."""
        self.frozen.close()
        self.controls.close()
        self.guards.close()
        self._drifter.end()

    def _fork_controls(self, is_wanted: bool) -> None:
        shadows = [shadow for shadow in self.shadows if shadow.is_awake]
        with self.guard(self._drifter):
            self.controls.begin(is_wanted, shadows)

    def _report(self, cause: str | None) -> None:
        """Note why this process found that shadows no longer train as the model does, if it did."""
        self._trouble = self._trouble or cause

    def _let_shadows_sleep(self) -> None:
        """Free the shadows that have not met their swap: they equal the model until they do."""
        if self.controls.try_fork() and not (self.leaks.loaders_read or self.controls.suspects):
            for shadow in self.shadows:
                if isinstance(shadow.swap, Swap) and not (shadow.swap.is_null or shadow.hits):
                    shadow.sleep()

    def _memory_advice(self) -> str:
        count = sum(not shadow.has_ended for shadow in self.shadows)
        size = sum(p.nbytes for p in self.original.model.parameters() if p.requires_grad)
        return (
            f" {self._who} keeps {count} shadow(s) beside the model, and at times one or two more "
            f"copies to check them. Each has its own trainable weights ({size / 2**20:,.0f} MiB), "
            f"gradients and optimizer state. Lower the batch size or the number of folds, blocks "
            f"or swaps, or freeze more of the model."
        )

    def _rehearse(self, work: Work) -> None:
        copy = Control(self.original)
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


def _is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has a class of its own for it."""
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    is_said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _explain_guard(name: str) -> str:
    if name == RANDOM_STATE:
        return (
            "A training step draws random numbers only on the first process, which a shadow is "
            "not. Move that code out of the step, or into a callback."
        )
    return (
        f"Code that runs only on the first process, and so not in a shadow, changed {name}. "
        f"Make that change in every process."
    )
