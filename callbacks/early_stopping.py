"""Early stopping as a Lightning callback."""

from torchstab.callbacks.base import StudyCallback
from torchstab.studies.stopping import Stopping


class StabilityEarlyStopping(StudyCallback, study=Stopping):
    """Stops training at the right time, while the model keeps all of its data."""

    study: Stopping

    @property
    def state_key(self) -> str:
        """The two rules keep different state, so each has its own place in a checkpoint."""
        return self._generate_state_key(rule=self.study.rule)
