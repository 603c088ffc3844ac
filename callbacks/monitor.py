"""The monitor as a Lightning callback."""

from collections.abc import Sequence
from typing import Any, Literal

from torch.utils.data import Dataset

from torchstab.callbacks.base import Mirrored, ShadowCallback
from torchstab.data.training import ExampleKey
from torchstab.studies.monitor import Monitor
from torchstab.swaps import Swap


class StabilityMonitor(ShadowCallback, Monitor):
    """Logs how much the model changes when one training example is replaced.

    It takes the arguments of `torchstab.Monitor`, and two more.

    Args:
        mirror: Your callbacks that change training, as instances, classes or class names. Each
            shadow gets its own copy of them. Lightning's own are mirrored without asking.
        loader: With several training loaders, the position of the one to swap examples in.
    """

    _RESULTS = ("most_affected", "_pictures", "_loss_note")

    def __init__(
        self,
        swaps: int | Swap | Sequence[Swap] = 1,
        *,
        replacements: Dataset[Any] | None = None,
        probe: Dataset[Any] | None = None,
        chaos_floor: bool = False,
        every_n_steps: int | None = None,
        seed: int = 0,
        example_key: ExampleKey | None = None,
        lipschitz: float | Literal["estimate"] | None = None,
        smoothness: float | None = None,
        convex: bool | None = None,
        mirror: Mirrored = (),
        loader: int = 0,
    ) -> None:
        Monitor.__init__(
            self,
            swaps,
            replacements=replacements,
            probe=probe,
            chaos_floor=chaos_floor,
            every_n_steps=every_n_steps,
            seed=seed,
            example_key=example_key,
            lipschitz=lipschitz,
            smoothness=smoothness,
            convex=convex,
        )
        self._init_callback(mirror, loader)
