"""Cross-validation, the generalization gap and wrong labels, from shadows on K folds."""

from torchstab.studies.audit.comparison import compare
from torchstab.studies.audit.study import Audit

__all__ = ["Audit", "compare"]
