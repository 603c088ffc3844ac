"""Our columns in TensorBoard's HParams tab, beside the user's own.

TensorBoard keeps the first row and the first declaration of columns that it reads in a run, and
shows the columns of one run, picked at random. So ours must be added to every declaration.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams import api_pb2, metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.optim import Optimizer
from torch.utils.tensorboard.summary import hparams

from torchstab import tags
from torchstab.dashboard.events import FIRST_FILE, find_events, write_first_file
from torchstab.dashboard.results import FINAL_READINGS

_DECLARATION, _ROW = metadata.EXPERIMENT_TAG, metadata.SESSION_START_INFO_TAG
_HEAD = 100
"""Another run's declaration is looked for among this many of its first events."""


def settings_of(optimizers: Sequence[Optimizer]) -> dict[str, str | float]:
    """What tells one run's optimizer from another's."""
    group = optimizers[0].param_groups[0] if optimizers else {}
    return {
        "torchstab/optimizer": "+".join(type(optimizer).__name__ for optimizer in optimizers),
        "torchstab/lr": float(group.get("max_lr", group.get("initial_lr", group.get("lr"))) or 0),
    }


class Columns:
    """Adds the optimizer and the final readings to one run's hyperparameters.

    Attributes:
        has_row: Whether the user has logged hyperparameters.
    """

    def __init__(self, folder: Path, settings: Mapping[str, str | float]) -> None:
        self._folder, self._settings = folder, settings
        self.has_row = self._amend(folder)

    def extend(self, summary: Any) -> None:
        """Add ours to the user's hyperparameters, as they are being written."""
        if any(value.tag in (_DECLARATION, _ROW) for value in summary.value):
            self._add_to(summary)
            if not self.has_row:
                (self._folder / FIRST_FILE).unlink(missing_ok=True)
            self.has_row = True

    def finish(self) -> None:
        """See that the run has a row, and that no earlier version of it hides our columns."""
        if not self.has_row and self._folder.is_dir():
            # With no declaration, TensorBoard makes a column of each scalar and hides no one's.
            row = hparams(dict(self._settings), {})[1]
            write_first_file(self._folder, [Event(wall_time=time.time(), summary=row)])
        if self._folder.name.startswith("version_"):
            for other in self._folder.parent.glob("version_*"):
                if other != self._folder and not (other / FIRST_FILE).exists():
                    with suppress(OSError):  # It may be someone else's.
                        self._amend(other, _HEAD)

    def _amend(self, folder: Path, limit: int | None = None) -> bool:
        """Put our columns before a run's written ones, and say whether it has any."""
        first: dict[str, Event] = {}
        wanted = (_DECLARATION, _ROW) if folder == self._folder else (_DECLARATION,)
        for event in find_events(folder, wanted, limit):
            for value in event.summary.value:
                if value.tag in wanted:
                    first.setdefault(value.tag, event)
        if lacking := [event for event in first.values() if self._add_to(event.summary)]:
            write_first_file(folder, lacking)
        return bool(first)

    def _add_to(self, summary: Any) -> bool:
        changed = False
        for value in summary.value:
            if value.tag in (_DECLARATION, _ROW):
                plugin = value.metadata.plugin_data
                content = HParamsPluginData.FromString(plugin.content)
                if value.tag == _ROW:
                    self._fill(content.session_start_info.hparams)
                else:
                    self._declare(content.experiment)
                changed |= content != HParamsPluginData.FromString(plugin.content)
                plugin.content = content.SerializeToString()
        return changed

    def _fill(self, row: Any) -> None:
        for name, value in self._settings.items():
            setattr(row[name], "string_value" if isinstance(value, str) else "number_value", value)

    def _declare(self, experiment: Any) -> None:
        known = {info.name for info in experiment.hparam_infos}
        known |= {info.name.tag for info in experiment.metric_infos}
        for name, value in self._settings.items():
            kind = api_pb2.DATA_TYPE_STRING if isinstance(value, str) else api_pb2.DATA_TYPE_FLOAT64
            if name not in known:
                experiment.hparam_infos.add(name=name, type=kind)
        for name in FINAL_READINGS:
            if tags.FINAL + name not in known:
                experiment.metric_infos.add().name.tag = tags.FINAL + name
