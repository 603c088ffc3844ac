"""Hides Lightning's advice, which is for the author of a training script, not a command's user."""

import logging
import warnings


def silence_lightning() -> None:
    """Hide Lightning's warnings, and all log records below a warning, in this process."""
    logging.disable(logging.INFO)  # Lightning sets its loggers' levels when it is imported.
    warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning\b")
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
