"""The audit as a Lightning callback."""

from torchstab.callbacks.base import StudyCallback
from torchstab.studies.audit import Audit


class StabilityAudit(StudyCallback, study=Audit):
    """Cross-validates inside one fit: test estimates, the generalization gap and wrong labels."""

    study: Audit
