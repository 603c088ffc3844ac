"""The private names of torch, and of torchdata's loaders, that the project needs."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

__all__ = [
    "LoaderIterator",
    "is_traceable_wrapper_subclass",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

MAKES_LOADER_ITERATOR = "_get_iterator"
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
"""The attributes in which a module keeps its parts and hooks."""
MODULE_PARTS = ("_parameters", "_buffers", "_modules")
COMPILERS = ("torch._dynamo", "torch._inductor")
COMPILING = ("torch._dynamo.convert_frame", "torch._inductor", "torch.utils.cpp_extension")
"""The modules that are on the stack while code is compiled, and not while it runs."""
FETCHING = "torch.utils.data._utils.fetch"
NATIVE_WRITERS = (
    "torch._C:PyTorchFileWriter",
    "torch._C:ScriptModule.save",
    "torch._C:ScriptModule._save_for_mobile",
    "torch._C:ScriptFunction.save",
)
NATIVE_READERS = ("torch._C:PyTorchFileReader", "torch.jit._serialization:load")

_C: Any = torch._C
DATA: Any = _C.TensorBase.data
"""The descriptor behind `Tensor.data`."""
as_plain_tensors: Any = _C.DisableTorchFunctionSubclass
"""Inside it, a subclass of `Tensor` runs none of its own `__torch_function__`."""
raw_version: Any = attrgetter("_version")
"""As `version_of`, but faster, and not for tensors that were made in inference mode."""
as_subclass: Any = Tensor._make_subclass
foreach_add: Any = torch._foreach_add
foreach_add_: Any = torch._foreach_add_
foreach_mul_: Any = torch._foreach_mul_
foreach_neg: Any = torch._foreach_neg
foreach_norm: Any = torch._foreach_norm
foreach_sub: Any = torch._foreach_sub
fused_sgd_: Any = torch._fused_sgd_


def version_of(tensor: Tensor) -> int:
    """How often `tensor` was changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy-on-write clone of the whole storage of `tensor`."""
    return torch._lazy_clone(tensor)


def shared_address(tensor: Tensor) -> int | None:
    """Where a copy-on-write tensor's memory is, without unsharing it. None for other tensors."""
    return _C._data_address(tensor) if _C._is_cow_tensor(tensor) else None


def storage_identity(storage: torch.UntypedStorage) -> int:
    """The same for all views of one storage."""
    return int(storage._cdata)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which a module keeps its own parameters. A value can be None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which a module keeps its own buffers. A value can be None."""
    return module._buffers


def forward_hook_counts(module: nn.Module) -> tuple[int, int]:
    """How many hooks run before the module's forward pass, and how many after."""
    return len(module._forward_pre_hooks), len(module._forward_hooks)


def tensor_hooks(tensor: Tensor) -> Iterator[tuple[Callable[..., object], Callable[..., Any]]]:
    """Each hook of a leaf tensor, after the method that registers one of its kind."""
    for hook in (tensor._backward_hooks or {}).values():
        yield Tensor.register_hook, hook
    for hook in (tensor._post_accumulate_grad_hooks or {}).values():
        yield Tensor.register_post_accumulate_grad_hook, hook


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether a step runs other code than that of the class, but for a scheduler's counter."""
    hooks = (
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *(h for h in _global_optimizer_pre_hooks.values() if not _is_ours(h)),
        *_global_optimizer_post_hooks.values(),
    )
    step: Any = vars(optimizer).get("step")
    is_replaced = step is not None and not (
        hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is type(optimizer).step
    )
    return is_replaced or bool(hooks) or "zero_grad" in vars(optimizer)


def _is_ours(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torchstab.")


def has_call_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` runs any hook of its own."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


def is_compiled(module: nn.Module) -> bool:
    """Whether `module` came from `torch.compile`, or was compiled in place."""
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def route_module_calls(route: Callable[..., Any] | None) -> None:
    """Have `route(module, ...)` answer the call of every module that is not compiled in place."""
    setattr(nn.Module, "_compiled_call_impl", route)  # noqa: B010


def call_directly(module: nn.Module) -> Callable[..., Any]:
    """What runs a module's hooks and its `forward`, whatever `route_module_calls` was given."""
    return module._call_impl


def never_compile(function: Any) -> None:
    """Keep `torch.compile` from starting a graph in `function`. What it calls is not affected."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


is_under_compile: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback
"""Gives something true inside a call of a compiled function, also between its graphs."""


@contextmanager
def without_modes() -> Iterator[None]:
    """Inside, no `TorchFunctionMode` or `TorchDispatchMode` sees any operation."""
    is_dispatched = _C._len_torch_dispatch_stack()
    with _C.DisableTorchFunction(), _disable_current_modes() if is_dispatched else nullcontext():
        yield


def tensor_without_data(cls: Any, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    """An instance of a subclass of Tensor that has no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def after_backward(callback: Callable[[], None]) -> None:
    """Inside a backward pass, have `callback` run when the pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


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


class ExchangeRecorder(TorchDispatchMode):
    """While it is entered, notes the shapes of what this process gathers from the others."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[torch.Size] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if re.search("c10d.*(gather|all_?to_?all)", str(func)):
            self.shapes += [one.shape for one in tree_leaves(args) if isinstance(one, torch.Tensor)]
        return func(*args, **kwargs or {})
