"""A shadow that opens one of the model's checkpoints finds its own state of that moment in it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial

import torch

from torchstab.callbacks.lightning.internals import Checkpoint, Method
from torchstab.errors import UnsupportedSetupError
from torchstab.shadows.group import ShadowGroup


def save_checkpoint(
    groups: dict[str, ShadowGroup],
    save: Method,
    checkpoint: Checkpoint,
    filepath: str | os.PathLike[str],
    *args: object,
    **kwargs: object,
) -> None:
    """Takes the place of the strategy's method. `groups` are by their callbacks' `state_key`."""
    save(checkpoint, filepath, *args, **kwargs)
    path = os.fspath(filepath)
    for key, group in groups.items() if "://" not in path else ():
        for place, shadow in enumerate(group):
            if shadow.sandbox is not None:
                shadow.sandbox.disk.defer(path, partial(_extract, path, key, place))


def _extract(path: str, key: str, place: int, own_path: str) -> None:
    models = torch.load(path, weights_only=False)  # This very run has written it.
    shadows: Sequence[Checkpoint] = models.get("callbacks", {}).get(key, {}).get("shadows", ())
    if not shadows or "replica" not in shadows[place]:
        raise UnsupportedSetupError(
            f"Training reads {os.path.basename(path)}, which holds only the model's weights. A "
            f"shadow needs its own: save that checkpoint without save_weights_only."
        )
    own = shadows[place]["replica"]
    own["state_dict"].update({n: models["state_dict"][n] for n in shadows[place]["as_in_main"]})
    torch.save(own, own_path)
