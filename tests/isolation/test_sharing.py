"""Frozen weights are held once, and each copy still has those of a run of its own."""

import copy
import io
import shutil
import types
from contextlib import closing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from torchstab import StabilityWarning, UnsupportedSetupError
from torchstab.isolation import sharing
from torchstab.isolation.copying import Forker, ScoringForker
from torchstab.isolation.surroundings import Surroundings
from torchstab.isolation.weights import copy_on_write


class Copies:
    """A model and two copies, which take turns."""

    def __init__(self, model):
        self.surroundings = Surroundings(model)
        self.models = [model, Forker()(model), Forker()(model)]
        self.sandboxes = [self.surroundings.sandbox() for _ in range(2)]

    def step(self, *actions):
        start = self.surroundings.mark()
        actions[0](self.models[0])
        with self.surroundings.preserve_model_state():
            for sandbox, model, action in zip(
                self.sandboxes, self.models[1:], actions[1:], strict=True
            ):
                with sandbox.turn(start):
                    action(model)

    def addresses(self):
        return {torch._C._data_address(model.weight) for model in self.models}

    def close(self):
        self.surroundings.close()


class Subclass(nn.Parameter):
    pass


def frozen(kind=nn.Parameter, is_mapped=False):
    values = torch.arange(400.0)
    if is_mapped:  # At an odd address, as in a safetensors file.
        values = torch.frombuffer(bytearray(1604), dtype=torch.float32, offset=4).copy_(values)
    model = nn.Linear(20, 20, bias=False)
    model.weight = kind(values.view(20, 20), requires_grad=False)
    return model


def reads(model):
    model(torch.ones(20))
    model.weight.data_ptr(), model.weight.data.sum()
    model.load_state_dict(copy.deepcopy(model.state_dict()))


def unfreezes(model):
    model.requires_grad_().zero_grad()
    model(torch.ones(20)).sum().backward()
    torch.optim.SGD(model.parameters(), 1.0, fused=True).step()
    model.requires_grad_(False)


def writes_and_moves(model):
    model.weight[3, 3] += 1
    model.weight.data = model.weight.data * 2


def in_inference_mode(model):
    with torch.inference_mode():
        model.weight.data[1, 1] += 1


WRITES = [
    lambda model: model.weight[0, 0].add_(1),
    lambda model: model.weight.data[19, 19].add_(1),
    lambda model: torch._foreach_mul_([model.weight.data], 0.5),
    lambda model: model.state_dict()["weight"][2].zero_(),
    *(unfreezes, writes_and_moves, in_inference_mode),
]
actions = st.sampled_from([reads, *WRITES])


@pytest.mark.parametrize("options", [{}, {"kind": Subclass}, {"is_mapped": True}])
def test_weights_that_are_only_read_are_held_once(options):
    with closing(Copies(frozen(**options))) as run:
        run.step(reads, reads, reads)
        assert len(run.addresses()) == 1
        assert {type(model.weight) for model in run.models} == {type(run.models[0].weight)}
    assert len(run.addresses()) <= 2
    assert "data" not in vars(torch.Tensor)
    run.models[1].weight.zero_()
    assert torch.equal(run.models[0].weight, frozen().weight)
    assert torch.equal(run.models[2].weight, frozen().weight)


@settings(max_examples=30)
@given(st.lists(st.tuples(actions, actions, actions), max_size=3), actions, st.booleans())
def test_each_copy_ends_with_the_weights_of_a_run_of_its_own(steps, scoring, is_mapped):
    alone = [frozen() for _ in range(3)]
    with closing(Copies(frozen(is_mapped=is_mapped))) as run:
        kept = copy_on_write(run.models[0].weight)
        for step in steps:
            with run.surroundings.scratch():
                scoring((forker := ScoringForker())(run.models[0]))
                forker.release()
            run.step(*step)
            for model, action in zip(alone, step, strict=True):
                action(model)
    assert [m.weight.tolist() for m in run.models] == [m.weight.tolist() for m in alone]
    assert torch.equal(kept, frozen().weight)


def test_a_write_past_torch_is_noticed_and_never_reaches_the_model():
    def halve(model):
        model.weight.numpy()[:] /= 2

    with closing(Copies(frozen())) as run:
        with pytest.raises(UnsupportedSetupError, match="through NumPy"):
            run.step(reads, halve, reads)
        run.step(halve, halve, reads)
    assert [float(model.weight[-1, -1]) for model in run.models] == [199.5, 199.5, 399]


def test_compiled_code_may_write_through_data():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def add(model):
        model.weight.data.add_(1)

    with closing(Copies(frozen())) as run:
        run.step(add, add, reads)
    assert [float(model.weight[0, 0]) for model in run.models] == [1, 1, 0]


def test_a_tensor_that_wraps_others_shares_those():
    from torch.testing._internal.two_tensor import TwoTensor

    model = nn.Module()
    model.weight = nn.Parameter(TwoTensor(torch.ones(2), torch.ones(2)), requires_grad=False)
    with closing(Copies(model)) as run:
        assert len({model.weight.a.data_ptr() for model in run.models}) == 1
        assert isinstance(run.models[1].weight, nn.Parameter)


def test_a_copy_of_paged_state_does_not_claim_to_be_paged():
    state = torch.frombuffer(bytearray(8), dtype=torch.float32)
    state.is_paged = True
    assert not hasattr(Forker()(state), "is_paged")


def test_a_full_disk_is_not_filled_and_the_copies_are_still_right(monkeypatch):
    monkeypatch.setattr(sharing, "_CHUNK_BYTES", 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=2000))
    with pytest.warns(StabilityWarning, match="TMPDIR"):
        run = Copies(frozen())
    with closing(run):
        run.step(reads, WRITES[0], reads)
    assert [float(model.weight[0, 0]) for model in run.models] == [0, 1, 0]


def test_weights_come_back_from_a_file_of_many_chunks(monkeypatch):
    monkeypatch.setattr(sharing, "_CHUNK_BYTES", 100)
    with closing(Copies(frozen())) as run:
        run.step(WRITES[2], reads, reads)
    assert torch.equal(run.models[1].weight, frozen().weight)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("write", WRITES[:4])
def test_on_a_gpu_copies_take_no_memory_and_end_on_the_host(write):
    model = nn.Linear(2048, 2048, bias=False, device="cuda").requires_grad_(False)
    values, before = model.weight.cpu(), torch.cuda.memory_allocated()
    with closing(Copies(model)) as run:
        run.step(*[lambda each: torch.save(each.state_dict(), io.BytesIO())] * 3)
        assert torch.cuda.memory_allocated() - before < model.weight.nbytes / 10
        run.step(id, write, id)
    assert torch.equal(model.weight.cpu(), values)
    assert torch.equal(run.models[2].weight, values)
    assert not torch.equal(run.models[1].weight.cpu(), values)


def test_scoring_copies_that_have_ended_are_watched_no_longer():
    with closing(Copies(frozen())) as run:
        uncollected = []
        for _ in range(10):
            uncollected.append((forker := ScoringForker())(run.models[0]))
            forker.release()
        watched = sharing._memory_of(run.models[0].weight).views
        assert len(watched) == len(run.models) + 1  # The last goes when the next copy comes.
