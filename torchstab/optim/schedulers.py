"""Step-size schedules from the stability literature that torch lacks."""

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchstab.errors import require_number


class PowerDecayLR(LRScheduler):
    """The step size `lr * t ** -power` at step t = 1, 2, ...

    Like torch's own schedules it multiplies the current rate, so it can be chained with them.

    Args:
        optimizer: Any optimizer.
        power: The exponent. 0 keeps the rate constant.
        last_epoch: Index of the last step taken, as in torch's schedulers.
    """

    def __init__(self, optimizer: Optimizer, power: float = 0.5, last_epoch: int = -1) -> None:
        self.power = require_number("power", power, least=0)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        """The next step's rate for each group."""
        step = self.last_epoch + 1
        ratio = 1 if self._is_initial or step == 1 else self._clock(step - 1) / self._clock(step)
        return [group["lr"] * ratio**self.power for group in self.optimizer.param_groups]

    def _get_closed_form_lr(self) -> list[float | Tensor]:
        # SequentialLR calls this when it hands over from the schedule before.
        return [lr * self._clock(self.last_epoch + 1) ** -self.power for lr in self.base_lrs]

    def _clock(self, step: int) -> int:
        return step


class ProximalLR(PowerDecayLR):
    """Yuan and Li's schedule for `ProximalPoint`: `lr / t`, a proximal weight that grows linearly.

    Use it with `averaging="linear"`, and step it after every batch. It starts again from `lr`
    where the optimizer's `restart_after` begins the second phase.

    Args:
        optimizer: A `ProximalPoint`, whose `lr` is of the order of 1 over the risk's curvature.
        last_epoch: Index of the last step taken, as in torch's schedulers.
    """

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, last_epoch)

    def _clock(self, step: int) -> int:
        first_phase: int = self.optimizer.param_groups[0].get("restart_after") or 0
        return step - first_phase if step > first_phase else step
