"""Numbers in; TensorBoard, figures, a summary and a report page out."""

from torchstab.dashboard.folders import run_folder

__all__ = ["run_folder"]
