"""What all studies have in common: shadows, checks, history, answers and saved state."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from torchstab.dashboard.folders import write_bytes
from torchstab.dashboard.report import Ending, Report
from torchstab.dashboard.summary import as_dict, summary_text
from torchstab.data.description import DataDescription
from torchstab.data.training import TrainingData
from torchstab.errors import require_count, warn
from torchstab.isolation.walk import Sealed
from torchstab.measures.losses import NOT_THE_MODELS_OUTPUT
from torchstab.shadows.group import STORED, ShadowGroup
from torchstab.shadows.original import State
from torchstab.shadows.shadow import Shadow
from torchstab.studies.run import Progress, Run, Stage
from torchstab.swaps import DataChange, Key, Swap

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 3

Readings = dict[str, float]
_RESULT = (
    "kept_step",
    "kept_path",
    "error",
    "initial_loss",
    "final_loss",
    "least_loss",
    "scored_as",
)


class Study(Sealed):
    """A question that shadows answer about one training run.

    Attributes:
        description: What its own arguments say about the data. The run's is `data.description`.
        history: Every reading, as `{tag: [(step, value), ...]}`.
        kept_step: The step whose weights were restored at the end. None means the last.
        wording: For a program whose users write no Python: regular expressions for phrases of the
            summary and the page, such as "chaos_floor=True", and what to say in their place.
    """

    prefixes: ClassVar[tuple[str, ...]]
    """What its tags start with."""
    restart_note: ClassVar[str]
    """What follows if its shadows must start from weights that have trained, as a clause."""
    can_stop: ClassVar[bool] = False

    def __init__(
        self, every_n_steps: int | None, seed: int, description: DataDescription, show_data: bool
    ) -> None:
        if every_n_steps is not None:
            every_n_steps = require_count("every_n_steps", every_n_steps, 1)
        self.every_n_steps = every_n_steps
        self.seed = require_count("seed", seed, 0)
        self.description = description
        self.show_data = bool(show_data)
        self.name = type(self).__name__
        self.history: dict[str, list[tuple[int, float]]] = {}
        self.group = ShadowGroup()
        self.companions: Sequence[Study] = [self]
        self.kept_step: int | None = None
        self.kept_path: str | None = None
        self.ending = Ending.RUNNING
        self.error: str | None = None
        self.initial_loss: float | None = None
        self.final_loss: float | None = None
        self.least_loss: float | None = None
        self.scored_as: list[str] | None = None
        self.wording: dict[str, str] = {}
        self._run: Run | None = None
        self._saved_group: State = {}
        self._last_check = (0, 0)  # Batches and updates.

    @property
    def swaps(self) -> list[DataChange]:
        """The swaps, once training has started."""
        return self.group.swaps

    @property
    def shadows(self) -> list[nn.Module]:
        """The shadow models, in the order of the swaps."""
        return self.group.models

    @property
    def hits(self) -> list[int]:
        """How many times training has met each swap."""
        return self.group.hits

    def summary(self) -> str:
        """What this run's studies have found, in plain words."""
        return summary_text(self.report())

    def to_dict(self) -> dict[str, object]:
        """The same findings, as plain JSON values."""
        return as_dict(self.report())

    def save_report(self, path: str | os.PathLike[str]) -> Path | str:
        """Write the findings as one HTML page that needs no other file. Return its path or URL."""
        from torchstab.dashboard.page import render

        write_bytes(path, render(self.report(), all_examples=True).encode())
        return path if isinstance(path, str) and "://" in path else Path(path)

    def plot(self) -> dict[str, Figure]:
        """The dashboard's figures, by name."""
        from torchstab.dashboard.figures import figures  # matplotlib is slow to import.

        return figures(self.report())

    def report(self) -> Report:
        """All that this run's studies have found so far."""
        report = Report(kept_step=self.kept_step, ending=self.ending, error=self.error)
        report.initial_loss, report.final_loss = self.initial_loss, self.final_loss
        report.least_loss, report.observations = self.least_loss, list(self.scored_as or ())
        for study in self.companions:
            report.history |= study.history
            report.notes += study.group.notes
            report.wording |= study.wording
            report.observations += study.group.observations
            report.show_data &= study.show_data
        for study in self.companions:
            study.contribute(report)
        return report

    def state_dict(self, in_step: bool = True) -> State:
        """Shadows, swaps and history, as plain values and tensors.

        Args:
            in_step: Whether the shadows have done all that the model has.
        """
        group = self.group.state_dict(in_step) if self.is_running else self._saved_group
        if not group:
            return {}
        return group | {
            "format_version": FORMAT_VERSION,
            "last_check": self._last_check,
            "history": {tag: list(points) for tag, points in self.history.items()},
            "progress": self._progress(),
            "ending": self.ending.value,
            "result": {name: getattr(self, name) for name in _RESULT},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take up a saved state. Its shadows come back when training starts."""
        if not state_dict:
            return
        if (version := state_dict["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"This checkpoint holds {self.name} state of format {version}, but "
                f"this torchstab reads formats up to {FORMAT_VERSION}. Upgrade torchstab."
            )
        state = _with_additions_of_format_2(state_dict) if version == 1 else state_dict
        self._saved_group = {key: state[key] for key in STORED}
        self._last_check = tuple(state["last_check"])
        self.history = {tag: list(points) for tag, points in state["history"].items()}
        self.ending = Ending(state["ending"])
        vars(self).update(state["result"])
        self._set_progress(self._migrated(state) if version < FORMAT_VERSION else state["progress"])

    # What a `Session` calls, in this order.

    @property
    def is_running(self) -> bool:
        """Whether training has begun and not yet finished."""
        return self._run is not None

    @property
    def wants_noise_floor(self) -> bool:
        """Whether its readings mean little without the drift of kernels that do not repeat."""
        return False

    def named_keys(self) -> list[Key]:
        """The training examples that the user's arguments name."""
        return []

    def plan(self, data: TrainingData) -> Sequence[Shadow]:
        """Choose the swaps, and return a new shadow for each."""
        raise NotImplementedError

    def begin(self, run: Run, start: Progress) -> None:
        """Training starts. Bring back saved shadows if they belong to this model."""
        self._run, is_resumed = run, run.original.is_resumed
        self.kept_step = self.kept_path = self.error = self.final_loss = None
        self.ending = Ending.RUNNING
        saved, self._saved_group = self._saved_group, {}
        obstacle = self.group.follow(run.original, saved)
        if obstacle is not None and run.has_seen_data and (saved or is_resumed or self.can_stop):
            warn(f"{self.name}: {obstacle}, so {self.restart_note}")
        if obstacle is not None or not is_resumed:
            self._last_check = (start.batches, start.updates)
            self._set_progress({})
        if obstacle is not None or start.batches == 0:
            self.history, self.initial_loss, self.least_loss = {}, None, None

    def skip(self, data: TrainingData) -> None:
        """In place of `begin` to `finish`: the run was resumed with no step left."""

    def before_update(self) -> None:
        """The model's optimizer is about to step."""

    def can_check(self, progress: Progress) -> bool:
        """Whether a check at `progress` would be a new one."""
        return progress.batches != self._last_check[0]

    def is_check(self, progress: Progress) -> bool:
        """Whether a check is due."""
        if (every := self.every_n_steps) is None or progress.stage is Stage.TRAINING:
            return progress.stage is not Stage.STEP and self.can_check(progress)
        return progress.updates // every > self._last_check[1] // every and self.can_check(progress)

    def measure(self, progress: Progress, is_check: bool) -> Readings:
        """Take this process's readings, at a check or a logged step, and act on a check's."""
        raise NotImplementedError

    def record(self, readings: Mapping[str, float], progress: Progress, is_check: bool) -> None:
        """Keep the first process's readings."""
        if is_check:
            self._last_check = (progress.batches, progress.updates)
        self._note_meter()
        for tag, value in readings.items():
            points = self.history.setdefault(tag, [])
            while points and points[-1][0] >= progress.step:
                points.pop()
            points.append((progress.step, float(value)))

    @property
    def held_step(self) -> int | None:
        """The step whose weights this study holds, to restore them at the end."""
        return None

    def note_kept(self, progress: Progress) -> None:
        """Another study holds the weights of the check just taken. Remember what describes them."""

    def complete(self, keeper: Study | None) -> None:
        """Finish describing the weights that `keeper` holds, or with None the present ones."""

    def should_restore(self, model: nn.Module) -> bool:
        """Whether training, if it ends now, should end with the weights of `held_step`."""
        return False

    def restore(self, model: nn.Module) -> None:
        """Load the held weights into `model`."""
        raise NotImplementedError

    def finish(self, in_step: bool) -> None:
        """Training is over. Unless `in_step`, it broke off between the model and its shadows."""
        self._saved_group = self.group.close(in_step)
        self._note_meter()
        self._run = None

    def forget_shadows(self) -> None:
        """Let the next run start with new shadows."""
        self._saved_group = {}

    def contribute(self, report: Report) -> None:
        """Add this study's findings. Its history is there already."""
        raise NotImplementedError

    # What a study stores of its own.

    def _progress(self) -> State:
        """All that it needs to go on, and to give its results once training is over."""
        raise NotImplementedError

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        """Go on from `_progress`, or start afresh if it is empty."""
        raise NotImplementedError

    def _migrated(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """The "progress" of a stored state of an earlier format, as `_progress` gives it."""
        raise NotImplementedError

    def _note_meter(self) -> None:
        if self._run is not None and self._run.meter.has_read_predictions:
            self.scored_as = self._run.meter.observations
        if self._run is not None and math.isfinite(least := self._run.meter.least_loss):
            self.least_loss = least if self.least_loss is None else min(self.least_loss, least)

    def _warn_of_calibration(self) -> None:
        """Warn if a calibration would be wrong for what the user is likely to give it."""
        self._note_meter()
        if NOT_THE_MODELS_OUTPUT in (self.scored_as or ()):
            warn(NOT_THE_MODELS_OUTPUT)

    def _stored_swaps(self, source: Any) -> list[Swap]:
        """The swaps of a loaded state, for `plan` to adopt. `source` holds fresh replacements."""
        records = filter(None, self._saved_group.get("swaps", ()))
        return [Swap(old, new, source if fresh else None) for old, new, fresh in records if new]

    def _repr_html_(self) -> str:
        from torchstab.dashboard.page import in_notebook

        return in_notebook(self.report())


def _with_additions_of_format_2(state: Mapping[str, Any]) -> State:
    return {
        **state,
        "checksum": None if state["checksum"] is None else (state["checksum"], None),
        "shadows": [{**shadow, "sandbox": {}} for shadow in state["shadows"]],
        "ending": Ending.RUNNING.value,
        "result": dict.fromkeys(_RESULT),
    }
