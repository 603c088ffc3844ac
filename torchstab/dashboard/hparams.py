"""Final readings in TensorBoard's HParams tab, beside the user's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from torch.optim import Optimizer
from torch.utils.tensorboard.summary import hparams

from torchstab.dashboard.report import Report

_LAST_OF = (
    "stability/parameter_distance",
    "stability/normalized_distance",
    "stability/max_loss_change",
    "stability/growth_exponent",
    "stability/chaos_floor",
)
_AT_BEST = ("early_stopping/heldout_loss", "early_stopping/stability")


def _final_tag(tag: str) -> str:
    return f"final/{tag.partition('/')[2]}"


def final_readings(report: Report) -> dict[str, float]:
    """The monitor's last readings, and early stopping's at its best check."""
    values = {tag: report.last(tag) for tag in _LAST_OF}
    for tag in _AT_BEST:
        values[tag] = dict(report.history.get(tag, [])).get(report.best_step or 0)
    return {_final_tag(tag): value for tag, value in values.items() if value is not None}


def settings_of(optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """What tells one run's optimizer from another's."""
    return {
        "torchstab/optimizer": "+".join(type(optimizer).__name__ for optimizer in optimizers),
        "torchstab/lr": float(optimizers[0].defaults.get("lr", 0.0)),
    }


def session_start(settings: Mapping[str, Any]) -> Any:
    """A row of the tab. Where no run declares columns, TensorBoard makes one for each scalar."""
    return hparams(dict(settings), {})[1]


class ColumnAdder:
    """Adds our columns to the user's hyperparameters as they are written.

    TensorBoard reads one declaration of columns and ignores the rest, so a second one would
    either hide the user's or be hidden.

    Attributes:
        has_added: Whether the user has logged hyperparameters.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.has_added = False
        self._settings = settings

    def __call__(self, add_summary: Callable[..., None], summary: Any, *a: Any, **k: Any) -> None:
        for value in summary.value:
            if value.tag in (metadata.EXPERIMENT_TAG, metadata.SESSION_START_INFO_TAG):
                plugin = value.metadata.plugin_data
                content = plugin_data_pb2.HParamsPluginData.FromString(plugin.content)
                self._extend(content)
                plugin.content = content.SerializeToString()
                self.has_added = True
        add_summary(summary, *a, **k)

    def _extend(self, content: Any) -> None:
        for name, setting in self._settings.items():
            is_text = isinstance(setting, str)
            if content.HasField("experiment"):
                kind = api_pb2.DATA_TYPE_STRING if is_text else api_pb2.DATA_TYPE_FLOAT64
                content.experiment.hparam_infos.add(name=name, type=kind)
            else:
                field = "string_value" if is_text else "number_value"
                setattr(content.session_start_info.hparams[name], field, setting)
        if content.HasField("experiment"):
            for tag in (*_LAST_OF, *_AT_BEST):
                content.experiment.metric_infos.add().name.tag = _final_tag(tag)
