"""What the monitor and early stopping have in common: shadows, checks, history and saved state."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from torchstab.dashboard.report import Report
from torchstab.data.samples import Sample
from torchstab.data.training import ExampleKey, TrainingData
from torchstab.errors import describe, require_count, warn
from torchstab.isolation.weights import checksum
from torchstab.measures.losses import LossMeter
from torchstab.shadows.host import Host, Moment
from torchstab.shadows.shadow import Shadow
from torchstab.swaps import Key, Swap

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
DEFAULT_PROBE_SIZE = 128

Readings = dict[str, float]


@dataclass
class Run:
    """What a study works with while training lasts."""

    host: Host
    data: TrainingData
    meter: LossMeter


class Study:
    """A question that shadows answer about one training run.

    Attributes:
        history: Every reading, as `{tag: [(step, value), ...]}`.
    """

    def __init__(
        self,
        replacements: Any,
        probe: Any,
        every_n_steps: int | None,
        seed: int,
        example_key: ExampleKey | None,
    ) -> None:
        for name, dataset in (("probe", probe), ("replacements", replacements)):
            if dataset is not None:
                require_examples(name, dataset)
        if every_n_steps is not None:
            require_count("every_n_steps", every_n_steps, 1)
        require_count("seed", seed, 0)
        self.replacements = replacements
        self.probe = probe
        self.every_n_steps = every_n_steps
        self.seed = seed
        self.example_key = example_key
        self.history: dict[str, list[tuple[int, float]]] = {}
        self.lanes: list[Shadow] = []
        self.companions: Sequence[Study] = [self]
        self._run: Run | None = None
        self._saved: dict[str, Any] = {}
        self._last_model_id = 0
        self._sealed_checksum: float | None = None
        self._last_check = (0, 0)  # Batches and updates.

    @property
    def swaps(self) -> list[Swap]:
        """The swaps, once training has started."""
        return [shadow.swap for shadow in self.lanes if shadow.swap is not None]

    @property
    def shadows(self) -> list[nn.Module]:
        """The shadow models, in the order of the swaps."""
        return [shadow.model for shadow in self.lanes if shadow.swap is not None]

    @property
    def hits(self) -> list[int]:
        """How many times training has met each swap."""
        return [shadow.hits for shadow in self.lanes if shadow.swap is not None]

    @property
    def is_running(self) -> bool:
        """Whether training has begun and not yet finished."""
        return self._run is not None

    def report(self) -> Report:
        """All that this run's monitor and early stopping have found so far."""
        report = Report()
        for study in self.companions:
            study._contribute(report)
        return report

    def summary(self) -> str:
        """The dashboard's summary, in plain words."""
        from torchstab.dashboard.summary import sentences

        return "\n".join(sentences(self.report()))

    def plot(self) -> dict[str, Figure]:
        """The dashboard's figures, by name."""
        from torchstab.dashboard.figures import figures  # matplotlib is slow to import.

        return figures(self.report())

    def state_dict(self) -> dict[str, Any]:
        """Shadows, swaps and history, as plain values and tensors."""
        if self._run is None:
            return self._saved
        host = self._run.host
        with host.streams.preserved():
            shadows = [shadow.state_dict(host.model) for shadow in self.lanes]
        return {
            "format_version": FORMAT_VERSION,
            "swaps": self._swap_records(),
            "shadows": shadows,
            "checksum": self._sealed_checksum or checksum(host.model),
            "last_check": self._last_check,
            "history": {tag: list(points) for tag, points in self.history.items()},
            "progress": self._progress(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up a saved state. Its shadows come back when training starts."""
        if state_dict["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint holds {type(self).__name__} state of format "
                f"{state_dict['format_version']}, but this torchstab reads format "
                f"{FORMAT_VERSION}. Upgrade torchstab."
            )
        self._saved = state_dict
        self.history = {tag: list(points) for tag, points in state_dict["history"].items()}
        self._set_progress(state_dict["progress"])

    # What `Lockstep` calls, in this order.

    def named_keys(self) -> list[Key]:
        """The training examples that the user's arguments name."""
        raise NotImplementedError

    def plan(self, data: TrainingData) -> None:
        """Choose the swaps, and set `lanes`."""
        raise NotImplementedError

    def begin(self, run: Run, start: Moment) -> None:
        """Training starts. Bring back saved shadows if they belong to this model."""
        self._run, self._sealed_checksum = run, None
        saved, self._saved = self._saved, {}
        for shadow in self.lanes:
            shadow.follow(run.host)
        obstacle = self._obstacle(saved, run.host)
        is_later_fit = self._last_model_id == id(run.host.model)
        self._last_model_id = id(run.host.model)
        self._last_check = (start.batches, start.updates)
        if obstacle is None:
            for shadow, state in zip(self.lanes, saved["shadows"], strict=True):
                shadow.load_state_dict(state, run.host)
        elif run.host.is_resumed or is_later_fit:
            warn(f"{type(self).__name__}: {obstacle}, so {self._restart_note()}")
        if obstacle is None and run.host.is_resumed:
            self._last_check = tuple(saved["last_check"])
        else:
            self._set_progress({})
        if obstacle is not None or start.batches == 0:
            self.history = {}

    def before_update(self) -> None:
        """The main model's optimizer is about to step."""

    def is_check(self, moment: Moment) -> bool:
        """Whether the readings of a check are due."""
        batches, updates = self._last_check
        if moment.batches == batches:
            return False
        if self.every_n_steps is None:
            return moment.epoch_end or moment.final
        return moment.final or moment.updates // self.every_n_steps > updates // self.every_n_steps

    def measure(self, moment: Moment, is_check: bool) -> Readings:
        """Take this process's readings."""
        raise NotImplementedError

    def record(self, readings: Mapping[str, float], moment: Moment, is_check: bool) -> None:
        """Keep the readings that all processes have agreed on."""
        if is_check:
            self._last_check = (moment.batches, moment.updates)
        for tag, value in readings.items():
            points = self.history.setdefault(tag, [])
            while points and points[-1][0] >= moment.step:
                points.pop()
            points.append((moment.step, value))

    def seal(self) -> None:
        """The last step is done. Remember the weights that the shadows are level with."""
        assert self._run is not None
        self._sealed_checksum = checksum(self._run.host.model)

    def finish(self, in_step: bool = True) -> None:
        """Training is over. Unless `in_step`, it broke off between the main model and shadows."""
        self._saved = Study.state_dict(self) | ({} if in_step else {"checksum": None})
        for shadow in self.lanes:
            shadow.end()
        self._run = None

    def conclude(self, model: nn.Module) -> bool:
        """Set the user's final weights, if this study does. May be called more than once."""
        return False

    # What subclasses fill in, and help for them.

    def _progress(self) -> dict[str, Any]:
        raise NotImplementedError

    def _set_progress(self, progress: dict[str, Any]) -> None:
        """Go on from `_progress`, or start afresh if it is empty."""
        raise NotImplementedError

    def _restart_note(self) -> str:
        return (
            "the shadows start from the model's present weights. Readings show only what the "
            "swaps change from here on, and understate the whole run's."
        )

    def _contribute(self, report: Report) -> None:
        report.history |= self.history
        for shadow in self.lanes:
            if shadow.failure is not None:
                report.notes.append(shadow.failure)
            elif shadow.swap is not None and not shadow.hits:
                report.notes.append(f"Training never met {shadow.swap}, so it has no readings.")

    def _probe(self, run: Run) -> Sample:
        if self.probe is not None:
            probe = Sample(run.data, self.probe, range(len(self.probe)))
            require_losses("probe", probe, run)
            return probe
        touched = {key for swap in self.swaps for key in swap.indices}
        touched |= {key for swap in self.swaps if swap.source is None for key in swap.replacements}
        keys = run.data.candidates
        size = min(len(keys), DEFAULT_PROBE_SIZE + len(touched))
        drawn = np.random.default_rng([self.seed, 1]).choice(len(keys), size, replace=False)
        untouched = [keys[i] for i in drawn if keys[i] not in touched][:DEFAULT_PROBE_SIZE]
        if not untouched:
            raise ValueError(
                "The swaps touch every training example, which leaves the default probe empty. "
                "Pass probe=, or use fewer swaps."
            )
        return Sample(run.data, run.data.examples, untouched)

    def _swap_records(self) -> list[Any]:
        return [
            None
            if (swap := shadow.swap) is None
            else [list(swap.indices), list(swap.replacements), swap.source is not None]
            for shadow in self.lanes
        ]

    def _obstacle(self, saved: dict[str, Any], host: Host) -> str | None:
        if not saved:
            return "the checkpoint holds no shadows"
        if saved["swaps"] != self._swap_records():
            return "the saved shadows were trained with other swaps"
        if saved["checksum"] is None:
            return "the shadows were out of step with the model when they were saved"
        now = checksum(host.model)
        # Another device adds up in another order. A NaN model has a NaN checksum.
        if abs(now - saved["checksum"]) > 1e-12 * now or math.isnan(now - saved["checksum"]):
            return "the model's weights were changed or restored since its shadows last trained"
        return None


def require_examples(name: str, dataset: Any) -> None:
    """Raise unless the argument `name` is a map-style dataset with something in it."""
    is_map_style = hasattr(dataset, "__len__") and "__getitem__" in dir(dataset)
    if not is_map_style:
        raise TypeError(
            f"{name}= must be a map-style Dataset, with a length and indices; got "
            f"{type(dataset).__name__}. For a DataLoader, pass its .dataset."
        )
    if len(dataset) == 0:
        raise ValueError(f"{name}= is empty. Pass a Dataset with examples, or leave it out.")


def require_losses(name: str, sample: Sample, run: Run) -> None:
    """Raise unless the loss that works on training examples works on `sample`'s too."""
    if run.meter.problem is None:
        try:
            run.meter.measure(run.host.model, Sample(run.data, sample.dataset, sample.keys[:2]))
        except Exception as error:
            raise ValueError(
                f"The loss of {name}= cannot be taken ({describe(error)}). Its examples must have "
                f"the form of the training examples."
            ) from error
