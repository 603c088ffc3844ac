"""Our columns in TensorBoard's HParams tab, beside the user's own.

Logging hyperparameters writes a row, and a declaration of the tab's columns. TensorBoard keeps the
first of each that it reads in a run, and shows the columns of one run, picked at random. So ours
must be part of the user's first declaration, and a declaration of our own would hide theirs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.optim import Optimizer
from torch.utils.tensorboard.summary import hparams

from torchstab import tags
from torchstab.dashboard.events import find_events, write_events
from torchstab.dashboard.folders import join
from torchstab.dashboard.results import FINAL_READINGS

_DECLARATION, _ROW = metadata.EXPERIMENT_TAG, metadata.SESSION_START_INFO_TAG
# TensorBoard reads a run's files in the order of their names: before `events.out.*`, and after.
_READ_FIRST, _READ_LAST = "amended-hparams.tfevents", "hparams.tfevents"

Settings = Mapping[str, str | float]


def settings_of(optimizers: Sequence[Optimizer]) -> Settings:
    """What tells one run's optimizer from another's."""
    group = optimizers[0].param_groups[0] if optimizers else {}
    return {
        "torchstab/optimizer": "+".join(type(optimizer).__name__ for optimizer in optimizers),
        "torchstab/lr": float(group.get("max_lr", group.get("initial_lr", group.get("lr"))) or 0),
    }


def add_columns(summary: Summary, settings: Settings) -> bool:
    """Add `settings` and the final readings to a row or a declaration. Say if it lacked any."""
    changed = False
    for value in summary.value:
        if value.tag in (_DECLARATION, _ROW):
            plugin = value.metadata.plugin_data
            content = HParamsPluginData.FromString(plugin.content)
            if value.tag == _ROW:
                _fill(content.session_start_info.hparams, settings)
            else:
                _declare(content.experiment, settings)
            changed |= content != HParamsPluginData.FromString(plugin.content)
            plugin.content = content.SerializeToString()
    return changed


def complete_run(folder: str, settings: Settings) -> None:
    """See that a finished run has our columns, whether the user logged theirs before it or not."""
    first: dict[str, Summary] = {}
    for event in find_events(folder, (_DECLARATION, _ROW)):
        for value in event.summary.value:
            if value.tag in (_DECLARATION, _ROW):
                first.setdefault(value.tag, event.summary)
    if lacking := [summary for summary in first.values() if add_columns(summary, settings)]:
        write_events(join(folder, _READ_FIRST), lacking)
    if _ROW not in first:  # A row that the user logs later must win over this one.
        write_events(join(folder, _READ_LAST), [hparams(dict(settings), {})[1]])


def _fill(row: Any, settings: Settings) -> None:
    for name, value in settings.items():
        setattr(row[name], "string_value" if isinstance(value, str) else "number_value", value)


def _declare(experiment: Any, settings: Settings) -> None:
    known = {info.name for info in experiment.hparam_infos}
    known |= {info.name.tag for info in experiment.metric_infos}
    for name, value in settings.items():
        kind = api_pb2.DATA_TYPE_STRING if isinstance(value, str) else api_pb2.DATA_TYPE_FLOAT64
        if name not in known:
            experiment.hparam_infos.add(name=name, type=kind)
    for name in FINAL_READINGS:
        if tags.FINAL + name not in known:
            experiment.metric_infos.add().name.tag = tags.FINAL + name
