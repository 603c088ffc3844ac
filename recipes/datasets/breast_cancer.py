"""The original Wisconsin breast cancer data: 699 biopsies, with nine scores from 1 to 10 each."""

from importlib.resources import files

import numpy as np
import torch
from torch import Tensor


def load_breast_cancer() -> tuple[Tensor, Tensor]:
    """Return scores (699 x 9) and labels (1 for malignant), both float32.

    The 16 missing scores are filled with their column's median.
    """
    with (files(__package__) / "breast_cancer.csv").open() as file:
        table = np.genfromtxt(file, delimiter=",", skip_header=1, dtype=np.float32)
    filled = torch.from_numpy(np.where(np.isnan(table), np.nanmedian(table, axis=0), table))
    return filled[:, :-1], filled[:, -1]
