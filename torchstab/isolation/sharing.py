"""One copy of frozen weights in memory, for the model and all its copies.

A copy's frozen tensor is a view of the model's own memory, whatever its device or class. The
values are also kept in a temporary file. When one side turns out to have written to the memory, or
to have trained it, the two are parted and the other side gets the old values back from that file.
"""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from torchstab.errors import UnsupportedSetupError, warn
from torchstab.isolation.muting.diversions import unmuted
from torchstab.isolation.patches import class_attribute
from torchstab.isolation.torch_internals import (
    DATA,
    as_plain_tensors,
    lazy_clone,
    raw_version,
    storage_identity,
    version_of,
)

_ALIGNMENT = 64
_CHUNK_BYTES = 2**24
_MOST_OF_DISK = 0.5
_SAMPLE_BYTES = 64

_open: list[SharedWeights] = []
_watches = ExitStack()
_views: weakref.WeakValueDictionary[int, _View] = weakref.WeakValueDictionary()


class _View:
    """One tensor on shared memory. Each has its own version, which tells who has written.

    Attributes:
        owner: The same for all the tensors of one copy, and None for the model's.
        counter: It has the tensor's version, and outlives the tensor.
        version: What that was at the last check.
        handed_out: What its `.data` has returned since. Those have versions of their own.
        is_trained: Whether an optimizer has been about to update it.
    """

    __slots__ = ("__weakref__", "counter", "handed_out", "is_trained", "owner", "tensor", "version")

    def __init__(self, tensor: Tensor, owner: object) -> None:
        self.tensor: Callable[[], Tensor | None] = weakref.ref(tensor)
        self.owner = owner
        with torch.inference_mode(False):
            self.counter = torch.empty(0) if tensor.is_inference() else tensor.detach()
        self.version: int = raw_version(self.counter)
        self.handed_out: list[Tensor] = []
        self.is_trained = False
        _views[id(tensor)] = self

    def was_written(self) -> bool:
        """Whether it was written to since the last call."""
        version, self.version = self.version, raw_version(self.counter)
        handed_out, self.handed_out = self.handed_out, []
        return self.is_trained or version != self.version or any(map(version_of, handed_out))


@dataclass(eq=False)
class _Memory:
    """The bytes of one storage, where the file has them, and the tensors that use them."""

    bytes: Tensor
    position: int
    views: list[_View] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sample = self.bytes[len(self.bytes) // 2 :][:_SAMPLE_BYTES]
        self.expected = self.sample.clone()

    def tensors_by_owner(self) -> dict[object, list[Tensor]]:
        """Those that are alive, and have not been given other memory."""
        found: dict[object, list[Tensor]] = {}
        views, self.views = self.views, []
        for view in views:
            if (tensor := view.tensor()) is not None and _key(tensor) == _key(self.bytes):
                found.setdefault(view.owner, []).append(tensor)
                self.views.append(view)
        return found


class SharedWeights:
    """The frozen tensors of one run. Call `check` whenever the turn passes to another model."""

    def __init__(self) -> None:
        self._memories: dict[int | None, _Memory] = {}
        self._known: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._file = tempfile.SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._known

    def add(self, tensors: Iterable[Tensor], trained: Iterable[Tensor] = ()) -> None:
        """Let copies share `tensors`, except those that were parted or lie beside `trained`."""
        with as_plain_tensors(), torch.inference_mode(False), unmuted():
            if self._file.closed or not (new := [t for t in tensors if t not in self]):
                return
            excluded = {None, *map(_key, trained)}
            self._known.update({id(tensor): tensor for tensor in new})
            sizes = {_key(t): t.untyped_storage().nbytes() for t in new if _key(t) not in excluded}
            folder, size = tempfile.gettempdir(), sum(sizes.values())
            if size > _CHUNK_BYTES and size > shutil.disk_usage(folder).free * _MOST_OF_DISK:
                warn(
                    f"{folder} has no room for {size / 1e9:.1f} GB of frozen weights, so each "
                    f"shadow may need its own copy in memory. Set TMPDIR to a larger folder."
                )
                return
            for tensor in new:
                if (key := _key(tensor)) in excluded:
                    continue
                if key not in self._memories:
                    self._memories[key] = self._backed_up(storage_bytes(tensor))
                self._memories[key].views.append(_View(tensor, None))
        if self._memories and self not in _open:
            if not _open:
                _watches.enter_context(register_optimizer_step_pre_hook(_before_step))
                data = property(_watched_data, DATA.__set__)
                _watches.enter_context(class_attribute(Tensor, "data", data))
            _open.append(self)

    def check(self, after_a_copy: bool = False) -> None:
        """Part the tensors that were written to or trained since the last check.

        Raises:
            UnsupportedSetupError: If a copy wrote to one past torch. Its values are put back.
        """
        if not self._memories:
            return
        with as_plain_tensors():
            for memory in list(self._memories.values()):
                self._settle(memory)
            missed = self._written_past_torch()
            for memory in missed:
                self._restore(memory, memory.bytes) if after_a_copy else self._part(memory, {None})
        if missed and after_a_copy:
            raise UnsupportedSetupError(
                "A shadow wrote to a frozen weight through NumPy or a compiled extension, where "
                "the model did not. Write to it with torch's own operations."
            )

    def close(self) -> None:
        """Stop sharing. The copies that live on share one copy on the host, until they write."""
        self.check()
        with as_plain_tensors():
            for memory in self._memories.values():
                copies = memory.tensors_by_owner()
                copies.pop(None, None)
                if copies:
                    is_usable = memory.bytes.is_cpu and can_copy_lazily(memory.bytes)
                    host = memory.bytes if is_usable else memory.bytes.to("cpu", copy=True)
                    for tensors in copies.values():
                        _move(tensors, lazy_clone(host))
        self._memories.clear()
        self._file.close()
        if self in _open:
            _open.remove(self)
            if not _open:
                _watches.close()

    def _settle(self, memory: _Memory) -> None:
        written = [
            view
            for view in memory.views
            if (view.handed_out or view.is_trained or raw_version(view.counter) != view.version)
            and view.was_written()
        ]
        if written:
            # Loading a checkpoint writes the values that are there already.
            if any(view.is_trained for view in written) or not self._is_unchanged(memory):
                self._part(memory, {view.owner for view in written})
            memory.tensors_by_owner()

    def _part(self, memory: _Memory, writers: set[object]) -> None:
        """The writers keep the new values, and the model keeps its memory."""
        tensors = memory.tensors_by_owner()
        if None in writers:
            for owner in tensors.keys() - writers:
                _move(tensors[owner], self._restore(memory, aligned_clone(memory.bytes)))
            del self._memories[_key(memory.bytes)]
        for owner in (writers & tensors.keys()) - {None}:
            _move(tensors[owner], aligned_clone(memory.bytes))
        if None not in writers:
            self._restore(memory, memory.bytes)

    def _written_past_torch(self) -> list[_Memory]:
        """A write through a raw pointer shows in no version, so a sample is compared too."""
        by_device: dict[torch.device, list[_Memory]] = {}
        for memory in self._memories.values():
            by_device.setdefault(memory.sample.device, []).append(memory)
        written = []
        for group in by_device.values():  # One comparison, so that a device is waited for once.
            samples = torch.cat([memory.sample for memory in group])
            if not samples.equal(torch.cat([memory.expected for memory in group])):
                written += [memory for memory in group if not memory.sample.equal(memory.expected)]
        return written

    def _backed_up(self, values: Tensor) -> _Memory:
        memory = _Memory(values, self._file.seek(0, 2))
        for chunk in values.split(_CHUNK_BYTES):
            self._file.write(chunk.to("cpu", copy=True).numpy().data)
        return memory

    def _is_unchanged(self, memory: _Memory) -> bool:
        return all(now.equal(then) for now, then in self._chunks(memory, memory.bytes))

    def _restore(self, memory: _Memory, target: Tensor) -> Tensor:
        for now, then in self._chunks(memory, target):
            now.copy_(then)
        return target

    def _chunks(self, memory: _Memory, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each chunk of `target`, with the file's values for it."""
        self._file.seek(memory.position)
        for chunk in target.split(_CHUNK_BYTES):
            stored = torch.frombuffer(bytearray(self._file.read(len(chunk))), dtype=torch.uint8)
            yield chunk, stored.to(chunk.device)


def is_shared_weight(tensor: Tensor) -> bool:
    """Whether `tensor` is on memory that a run shares, and that is still as it was."""
    return _memory_of(tensor) is not None


def watch_copy(tensor: Tensor, owner: object) -> None:
    """Note that `owner` has a new tensor, if that is on shared memory."""
    if (memory := _memory_of(tensor)) is not None:
        with as_plain_tensors():
            memory.views = [view for view in memory.views if view.tensor() is not None]
            memory.views.append(_View(tensor, owner))


def end_copy(tensor: Tensor) -> None:
    """Take a copy's memory away. Else checks would look at it until the collector comes."""
    tensor.data = tensor.new_empty(0)
    if (view := _view_of(tensor)) is not None:
        view.tensor = lambda: None


def _memory_of(tensor: Tensor) -> _Memory | None:
    with as_plain_tensors():
        key = _key(tensor) if _open else None
        for weights in _open:
            if (memory := weights._memories.get(key)) is not None:
                weights._settle(memory)
                return weights._memories.get(_key(tensor))
    return None


def _view_of(tensor: Tensor) -> _View | None:
    view = _views.get(id(tensor))
    return view if view is not None and view.tensor() is tensor else None


def _watched_data(tensor: Tensor) -> Any:
    """Stands for `Tensor.data` while weights are shared: a write through it changes no version."""
    data = DATA.__get__(tensor)
    if (view := _view_of(tensor)) is not None:
        view.handed_out.append(data)
    return data


def _before_step(optimizer: Optimizer, *_: object) -> None:
    """Note the shared weights that are about to be trained: a fused step changes no version."""
    for group in () if torch.compiler.is_compiling() else optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and (view := _view_of(parameter)) is not None:
                view.is_trained = True


def has_storage(tensor: Tensor) -> bool:
    """Whether `tensor` is a strided view of one block of memory."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return is_dense and not is_wrapper and not is_lazy(tensor)


def _key(tensor: Tensor) -> int | None:
    has_values = has_storage(tensor) and tensor.numel() and not tensor.is_meta
    return storage_identity(tensor.untyped_storage()) if has_values else None


def storage_bytes(tensor: Tensor) -> Tensor:
    """The whole storage of `tensor`, as a view with a version of its own."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def view_like(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    """A plain tensor that lies in `storage` as `tensor` does in its own."""
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _move(tensors: list[Tensor], memory: Tensor) -> None:
    for tensor in tensors:
        tensor.data = view_like(tensor, memory.untyped_storage())


def can_copy_lazily(tensor: Tensor) -> bool:
    """Whether torch itself can put off copying `tensor` until one side writes to it."""
    if not has_storage(tensor):
        return False
    storage = tensor.untyped_storage()
    # Memory that NumPy or another process also sees cannot be handed over.
    return storage.resizable() and (tensor.is_cuda or (tensor.is_cpu and not storage.is_shared()))


def aligned_clone(tensor: Tensor) -> Tensor:
    """A clone at the same address modulo 64, by which a product with a single row rounds.

    torch aligns its own memory, but not the weights that it maps from a file.
    """
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_cpu
    if not is_plain or tensor.untyped_storage().resizable() or not tensor.is_contiguous():
        return tensor.clone()
    if not (shift := tensor.data_ptr() % _ALIGNMENT):
        return tensor.clone()
    storage = torch.UntypedStorage(shift + tensor.nbytes)[shift:]
    return tensor.new_empty(0).set_(storage).view_as(tensor).copy_(tensor)
