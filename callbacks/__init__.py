"""Lightning callbacks. Each is one added line, for an unchanged module and loader."""

from torchstab.callbacks.audit import StabilityAudit
from torchstab.callbacks.early_stopping import StabilityEarlyStopping
from torchstab.callbacks.monitor import StabilityMonitor
from torchstab.callbacks.solution import UseSolution
from torchstab.callbacks.verification import Verification, verify

__all__ = [
    "StabilityAudit",
    "StabilityEarlyStopping",
    "StabilityMonitor",
    "UseSolution",
    "Verification",
    "verify",
]
