"""The torch functions that `vmap` would run in the wrong precision, or slowly.

It splits them up before autocast can see them, and takes cross-entropy apart in Python.
"""

from collections.abc import Callable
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
_IGNORED = -100
_PLAIN_MEAN = {
    "weight": None,
    "size_average": None,
    "ignore_index": _IGNORED,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}


class StackFunctions(TorchFunctionMode):
    """Inside it, they give under `vmap` what they give alone."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (func in _IN_LOW_PRECISION or func in _IN_FULL_PRECISION) and args:
            device = args[0].device.type
            if torch.is_autocast_enabled(device):
                is_low = func in _IN_LOW_PRECISION
                dtype = torch.get_autocast_dtype(device) if is_low else torch.float32
                args = [a.to(dtype) if _is_cast(a) else a for a in args]
        is_plain = func is F.cross_entropy and kwargs["weight"] is None and kwargs == _PLAIN_MEAN
        if is_plain and args[0].ndim == 2 and args[1].dtype is torch.int64:
            return _mean_cross_entropy(*args)
        return func(*args, **(kwargs or {}))


def _is_cast(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 8


def _mean_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    counts = labels != _IGNORED
    chosen = logits.log_softmax(1).gather(1, (labels * counts)[:, None])[:, 0]
    return -chosen.where(counts, 0).sum() / counts.sum()
