import types

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchstab.isolation.copying import Forker, ScoringForker
from torchstab.isolation.fingerprint import changes, fingerprint
from torchstab.isolation.weights import is_finite


def trained():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Embedding(1000, 100))
    model[2].requires_grad_(False)
    model.config = types.SimpleNamespace(rates=[0.1, float("nan")])
    optimizer = torch.optim.Adam(model.parameters())
    model[0](torch.ones(2)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m, o: m[0].weight.data.mul_(2), "0.weight"),
        (lambda m, o: m[0].bias.grad.data.zero_(), "0.bias.grad"),
        (lambda m, o: m[0].bias.requires_grad_(False), "0.bias.requires_grad"),
        (lambda m, o: m[1].eval(), "1.training"),
        (lambda m, o: m[1].register_forward_hook(print), "1.hooks"),
        (lambda m, o: m[2].weight.data.mul_(0.9), "2.weight"),
        (lambda m, o: m[2].weight[7].zero_(), "2.weight"),
        (lambda m, o: m.config.rates.__setitem__(0, 0.2), "config"),
        (lambda m, o: o.param_groups[0].update(lr=1), "optimizers[0].param_groups[0].lr"),
        (lambda m, o: o.state[m[0].bias]["exp_avg"].zero_(), "optimizers[0].state"),
        (lambda m, o: m[0](torch.ones(2)), None),
    ],
)
def test_a_change_is_named(change, name):
    model, optimizer = trained()
    before = fingerprint(model, [optimizer], gradients=True)
    change(model, optimizer)
    assert changes(before, fingerprint(model, [optimizer], gradients=True)) == [name] * bool(name)


def test_weights_that_stay_nan_have_not_changed():
    model, _ = trained()
    nn.init.constant_(model[0].weight, torch.nan)
    assert changes(fingerprint(model), fingerprint(model)) == []


class Reads(TorchDispatchMode):
    """Notes the most elements that an operation read, and whether a number went to Python."""

    most, has_waited = 0, False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.has_waited |= function is torch.ops.aten._local_scalar_dense.default
        if not function.is_view:
            tensors = [t for t in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(t)]
            self.most = max([self.most, *(tensor.numel() for tensor in tensors)])
        return function(*args, **kwargs or {})


def test_frozen_weights_are_not_read_and_a_fingerprint_waits_for_no_device():
    model, optimizer = trained()
    with Reads() as reads:
        fingerprint(model, [optimizer])
        assert not reads.has_waited
        is_finite(model)
    assert reads.most < 2000


@pytest.mark.filterwarnings("ignore:.*beta state")
@pytest.mark.parametrize(
    "convert",
    [
        *(torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse_csc),
        *(lambda t: t.to_sparse_bsr((2, 2)), lambda t: t.to_sparse_bsc((2, 2))),
    ],
)
def test_sparse_layouts_are_copied_and_watched(convert):
    model = nn.Linear(1, 1)
    model.register_buffer("adjacency", convert(torch.eye(4)))
    before, forker = fingerprint(model), ScoringForker()
    for copy in (Forker()(model), forker(model)):
        copy.adjacency.values().mul_(2)
        assert changes(before, fingerprint(copy)) == ["adjacency"]
    forker.release()
    assert torch.equal(model.adjacency.to_dense(), torch.eye(4))
