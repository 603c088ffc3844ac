"""The monitor as a Lightning callback."""

from torchstab.callbacks.base import StudyCallback
from torchstab.studies.monitor import Monitor


class StabilityMonitor(StudyCallback, study=Monitor):
    """Logs how much the model changes when one training example is replaced."""

    study: Monitor
