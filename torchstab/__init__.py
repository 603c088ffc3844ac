"""Measure how much a training run depends on any one training example."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from torchstab.errors import StabilityWarning, UnsupportedSetupError
from torchstab.swaps import LeaveOut, Swap

if TYPE_CHECKING:
    from torchstab.answers.calibration import Calibration
    from torchstab.loop.stability_loop import StabilityLoop
    from torchstab.studies.audit import Audit, compare
    from torchstab.studies.monitor import Monitor
    from torchstab.studies.stopping.study import Stopping

# In a checkout this folder hides the installed package, which also holds callbacks and recipes.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "Audit",
    "Calibration",
    "LeaveOut",
    "Monitor",
    "StabilityLoop",
    "StabilityWarning",
    "Stopping",
    "Swap",
    "UnsupportedSetupError",
    "compare",
]

# These need torchmetrics, which takes seconds to import. The optimizers and loader workers do not.
_IMPORTED_ON_USE = {
    "Audit": "studies.audit",
    "Calibration": "answers.calibration",
    "compare": "studies.audit",
    "Monitor": "studies.monitor",
    "StabilityLoop": "loop",
    "Stopping": "studies.stopping",
}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}"), name)
