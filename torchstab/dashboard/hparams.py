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
from torchstab.dashboard.events import OUR_SUFFIX, find_events, write_events
from torchstab.dashboard.results import FINAL_READINGS

_DECLARATION, _ROW = metadata.EXPERIMENT_TAG, metadata.SESSION_START_INFO_TAG
# TensorBoard reads a run's files in the order of their names, so these before `events.out.*`.
_COLUMNS_FILE, _DEFAULT_FILE = f"columns{OUR_SUFFIX}", f"default_columns{OUR_SUFFIX}"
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
                (self._folder / _COLUMNS_FILE).unlink(missing_ok=True)
                self.give_way()
            self.has_row = True

    def give_way(self) -> None:
        """The user declares columns, which a declaration of ours alone would sometimes hide."""
        (self._folder / _DEFAULT_FILE).unlink(missing_ok=True)

    def finish(self) -> None:
        """See that the run has a row, and that no earlier version of it hides our columns."""
        folder = self._folder
        if not folder.is_dir():
            return
        is_version = folder.name.startswith("version_")
        for other in folder.parent.glob("version_*") if is_version else ():
            with suppress(OSError):  # It may be someone else's.
                if self.has_row:
                    (other / _DEFAULT_FILE).unlink(missing_ok=True)
                if other != folder and not (other / _COLUMNS_FILE).exists():
                    self._amend(other, _HEAD)
        if not self.has_row:
            declaration, row, _ = hparams({}, {})
            self._write_own(_COLUMNS_FILE, row)
            # With no declaration at all, the columns are every scalar's last value, kept or not.
            near = folder.parent.parent.glob("*/version_*") if is_version else folder.iterdir()
            if not any(True for other in near for _ in find_events(other, [_DECLARATION], _HEAD)):
                self._write_own(_DEFAULT_FILE, declaration)

    def _write_own(self, name: str, summary: Any) -> None:
        self._add_to(summary)
        write_events(self._folder / name, [Event(wall_time=time.time(), summary=summary)])

    def _amend(self, folder: Path, limit: int | None = None) -> bool:
        """Put our columns before a run's written ones, and say whether it has any."""
        first: dict[str, Event] = {}
        wanted = (_DECLARATION, _ROW) if folder == self._folder else (_DECLARATION,)
        for event in find_events(folder, wanted, limit):
            for value in event.summary.value:
                if value.tag in wanted:
                    first.setdefault(value.tag, event)
        if lacking := [event for event in first.values() if self._add_to(event.summary)]:
            write_events(folder / _COLUMNS_FILE, lacking)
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
