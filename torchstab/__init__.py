"""Measure how much a training run depends on any one training example."""

import pkgutil

# In a checkout this folder hides the installed package, which also holds callbacks and recipes.
__path__ = pkgutil.extend_path(__path__, __name__)

from torchstab.errors import StabilityWarning, UnsupportedSetupError
from torchstab.loop import StabilityLoop
from torchstab.monitor import Monitor
from torchstab.stopping import Stopping
from torchstab.swaps import Swap

__all__ = [
    "Monitor",
    "StabilityLoop",
    "StabilityWarning",
    "Stopping",
    "Swap",
    "UnsupportedSetupError",
]
