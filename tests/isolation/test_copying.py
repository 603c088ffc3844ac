import collections
import dataclasses
import functools
import itertools
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

from torchstab import UnsupportedSetupError
from torchstab.isolation.copying import Forker, ScoringForker, copy_batch
from torchstab.isolation.weights import same_memory


def test_closures_and_partials_follow_the_copy():
    model = nn.Linear(1, 1)
    model.through_closure = lambda: model.weight
    model.through_default = lambda layer=model: layer.weight
    model.through_partial = functools.partial(getattr, model, "weight")
    copy = Forker()(model)
    assert copy.weight is not model.weight
    for name in ("through_closure", "through_default", "through_partial"):
        assert getattr(copy, name)() is copy.weight


def test_a_librarys_functions_keep_their_identity():
    functions = [torch.nn.functional.relu, torch.nn.functional.max_pool2d, torch.mean]
    assert Forker()(functions) == functions


def test_a_compiled_function_is_shared_and_a_compiled_method_follows_its_object():
    items = []
    function, append = Forker()([torch._C._is_tracing, items.append])
    append(1)
    assert (function, items) == (torch._C._is_tracing, [])


def test_a_scheduled_optimizer_steps_its_own_copy_with_its_gradients():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    optimizer.note = ["kept"]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(torch.ones(1)).backward()
    copy, copied_optimizer, _ = Forker()((model, optimizer, scheduler))
    copied_optimizer.step()
    assert copy.bias == model.bias - 1
    assert copied_optimizer.note == ["kept"]


def test_views_stay_views_locks_are_shared_and_files_are_not_written(tmp_path):
    base = torch.zeros(4)
    with open(tmp_path / "log", "w") as file:
        original = {"base": base, "view": base[2:], "file": file, "lock": threading.Lock()}
        copy = Forker()(original)
        copy["file"].write("from the copy")
    copy["view"] += 1
    assert (copy["base"].tolist(), base.tolist()) == ([0, 0, 1, 1], [0] * 4)
    assert copy["lock"] is original["lock"]
    assert (tmp_path / "log").read_text() == ""


def test_frozen_weights_are_shared_through_training_until_written():
    model = nn.Conv2d(3, 3, 3).requires_grad_(False)
    copy = Forker()(model)
    copy(torch.ones(2, 3, 8, 8, requires_grad=True)).sum().backward()
    assert same_memory(copy.weight, model.weight)
    copy.weight.data.zero_()
    assert model.weight.abs().sum() > 0


def test_memory_that_numpy_sees_stays_with_its_array():
    array = np.zeros(2**16)
    tensor = torch.from_numpy(array)
    copy = Forker()(tensor)
    tensor += 1
    assert (array[0], copy[0]) == (1, 0)


def test_a_released_snapshot_leaves_the_model_its_memory():
    model = nn.Linear(256, 256)
    address = model.weight.data_ptr()
    forker = ScoringForker()
    snapshot = forker(model)
    assert same_memory(snapshot.weight, model.weight)
    forker.release()
    assert model.weight.data_ptr() == address


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    x: torch.Tensor


Pair = collections.namedtuple("Pair", "x names")


def test_batches_of_any_type_are_copied_without_the_data_behind_them():
    data = torch.zeros(1000)
    batch = collections.UserDict(a=Slotted(data[:2]), b=Pair(data[2:4], ["p"]), c=np.zeros(2))
    copy = copy_batch(batch)
    data += 1
    batch["c"] += 1
    assert copy["a"].x.tolist() == copy["b"].x.tolist() == copy["c"].tolist() == [0, 0]
    assert copy["a"].x.untyped_storage().nbytes() == 8


def test_a_counter_is_copied_on_every_python():
    counter = itertools.count(3, 0.5)
    copy = Forker()(counter)
    assert [next(copy), next(copy), next(counter)] == [3, 3.5, 3]


def test_an_iterator_is_copied_or_refused_but_never_shared():
    cycle = itertools.cycle([1, 2])
    if sys.version_info >= (3, 14):
        with pytest.raises(UnsupportedSetupError, match=r"running iterator \(cycle\)"):
            Forker()(cycle)
    else:
        next(Forker()(cycle))
    assert next(cycle) == 1


def test_what_cannot_be_copied_is_refused_when_it_is_used():
    class Session:
        __slots__ = ()
        threads = 2

        def __reduce__(self):
            raise TypeError("cannot pickle")

        def run(self):
            pytest.fail("The original was used.")

    copy = Forker()(Session())
    assert copy.threads == 2
    with pytest.raises(UnsupportedSetupError, match=r"a Session, which cannot be.*__deepcopy__"):
        copy.run()


def test_a_trackers_hooks_leave_outputs_and_gradients_alone():
    hook = eval("lambda: lambda *_: 1 / 0", {"__name__": "wandb.integration"})()
    model = nn.Linear(1, 1)
    model.register_forward_hook(hook)
    model.bias.register_hook(hook)
    copy = Forker()(model)
    copy(torch.zeros(1)).backward()
    assert copy.bias.grad == 1


def test_weights_mapped_from_a_file_keep_their_alignment():
    mapped = torch.frombuffer(bytearray(range(100)), dtype=torch.float32, offset=3, count=8)
    for trainable in (False, True):
        copy = Forker()(nn.Parameter(mapped, trainable))
        assert copy.data_ptr() != mapped.data_ptr()
        assert copy.data_ptr() % 64 == mapped.data_ptr() % 64
        assert torch.equal(copy, mapped)
