"""Mixed precision inside `vmap`, which splits some functions up before autocast can see them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_IN_LOW_PRECISION = {
    *(F.linear, torch.addmm, F.scaled_dot_product_attention),
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d),
}
_IN_FULL_PRECISION = {
    *(F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits),
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
}


class _Casts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (func in _IN_LOW_PRECISION or func in _IN_FULL_PRECISION) and args:
            device = args[0].device.type
            if torch.is_autocast_enabled(device):
                is_low = func in _IN_LOW_PRECISION
                dtype = torch.get_autocast_dtype(device) if is_low else torch.float32
                args = [a.to(dtype) if _is_cast(a) else a for a in args]
        return func(*args, **(kwargs or {}))


def autocast_in_stack(is_mixed: bool) -> AbstractContextManager[object]:
    """Cast the arguments of those functions as autocast would, where it is on."""
    return _Casts() if is_mixed else nullcontext()


def _is_cast(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 8
