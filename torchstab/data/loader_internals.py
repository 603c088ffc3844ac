"""The private names of torch's and torchdata's loaders that the tap needs."""

from typing import Any

from torch import Tensor

MAKES_LOADER_ITERATOR = "_get_iterator"


def version_of(tensor: Tensor) -> int:
    """How often `tensor` was changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def loader_iterator(loader: Any) -> Any:
    """The iterator that a DataLoader keeps between passes, or None."""
    return loader._iterator


def forget_loader_iterator(loader: Any) -> None:
    """Make a DataLoader's next pass start a new iterator."""
    vars(loader).update(_iterator=None, _initial_iter_for_state_dict=False)


def stop_loader_workers(loader: Any) -> None:
    """End a DataLoader's persistent workers."""
    loader._iterator._shutdown_workers()
    loader._iterator = None


def holds_unused_iterator(loader: Any) -> bool:
    """Whether torchdata's `state_dict` made the iterator that the next pass will use."""
    return bool(getattr(loader, "_initial_iter_for_state_dict", False))


def has_stateful_sampler(iterator: Any) -> bool:
    """Whether torchdata can put the sampler of `iterator` back to where it is."""
    return hasattr(iterator._sampler_iter, "state_dict")


def wrapped_sampler(sampler: Any) -> Any:
    """The user's sampler in Lightning's `DistributedSamplerWrapper`."""
    return sampler.dataset._sampler
