"""Early stopping as a Lightning callback."""

from collections.abc import Sequence
from typing import Any, Literal

from torch.utils.data import Dataset

from torchstab.callbacks.base import Mirrored, ShadowCallback
from torchstab.data.training import ExampleKey
from torchstab.studies.stopping.criteria import Score
from torchstab.studies.stopping.study import Stopping
from torchstab.swaps import Swap


class StabilityEarlyStopping(ShadowCallback, Stopping):
    """Stops training at the right time, while the model keeps all of its data.

    It takes the arguments of `torchstab.Stopping`, and `StabilityMonitor`'s `mirror` and `loader`.
    """

    _RESULTS = ("_outcome", "_best_weights", "_rule")

    def __init__(
        self,
        rule: Literal["minimum", "crossing"] = "minimum",
        *,
        block: int | float | Sequence[int] | Swap | None = None,
        patience: int | None = None,
        warmup: int = 0,
        restore_best: bool = True,
        loss_floor: float | None = None,
        replacements: Dataset[Any] | None = None,
        probe: Dataset[Any] | None = None,
        every_n_steps: int | None = None,
        seed: int = 0,
        blocks: int = 1,
        groups: Sequence[Any] | None = None,
        gap: int | None = None,
        stratify: bool | Sequence[Any] | None = None,
        deduplicate: bool = True,
        metric: Score | None = None,
        mode: Literal["min", "max"] | None = None,
        eval_dataset: Dataset[Any] | None = None,
        train_to_end: bool | None = None,
        smooth: bool = True,
        example_key: ExampleKey | None = None,
        mirror: Mirrored = (),
        loader: int = 0,
    ) -> None:
        Stopping.__init__(
            self,
            rule,
            block=block,
            patience=patience,
            warmup=warmup,
            restore_best=restore_best,
            loss_floor=loss_floor,
            replacements=replacements,
            probe=probe,
            every_n_steps=every_n_steps,
            seed=seed,
            blocks=blocks,
            groups=groups,
            gap=gap,
            stratify=stratify,
            deduplicate=deduplicate,
            metric=metric,
            mode=mode,
            eval_dataset=eval_dataset,
            train_to_end=train_to_end,
            smooth=smooth,
            example_key=example_key,
        )
        self._init_callback(mirror, loader)

    @property
    def state_key(self) -> str:
        """The two rules keep different state, so each has its own place in a checkpoint."""
        return self._generate_state_key(rule=self.rule)
