"""The free check: a shadow that has seen the main model's data must equal it."""

import numpy as np
import torch
from torch import nn

from torchstab.measures.distances import divergence

_ROUNDING = 1e-6


class Agreement:
    """Tells a faulty set-up from kernels that do not repeat their results.

    Attributes:
        is_noisy: Whether two runs on the same data have been seen to drift apart by rounding.
    """

    def __init__(self) -> None:
        self.is_noisy = False

    def check(self, main: nn.Module, twin: nn.Module) -> tuple[float, str | None]:
        """Return the twin's distance from `main` if that is noise, and else the fault."""
        try:
            found = divergence(main, twin)
        except ValueError as error:
            return 0.0, f"something has changed the main model alone. {error}"
        if not found.distance > 0:  # A NaN in both is the run's own, and reported elsewhere.
            return 0.0, None
        if self.is_noisy or _may_be_noise(main, found.normalized):
            self.is_noisy = True
            return found.distance, None
        name = found.names[int(np.flatnonzero(found.squared_distances)[0])]
        return 0.0, (
            f"a shadow that has seen the same data differs from the main model, first in "
            f"{name!r}. Training depends on something that a copy does not get, such as a global "
            f"variable or the clock. Move that state onto the model."
        )


def _may_be_noise(model: nn.Module, normalized_distance: float) -> bool:
    if torch.are_deterministic_algorithms_enabled() and not (
        torch.is_deterministic_algorithms_warn_only_enabled()
    ):
        return False
    on_cpu = all(parameter.is_cpu for parameter in model.parameters())
    # A few threaded CPU kernels, such as index_put with accumulation, also add in any order.
    return not on_cpu or (torch.get_num_threads() > 1 and normalized_distance < _ROUNDING)
