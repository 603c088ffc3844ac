"""Where `loss=` gets each tensor. The meta device stands for an accelerator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset

from torchstab import Audit, StabilityLoop
from torchstab.loop.placement import Placement

META = torch.device("meta")


def batch(*devices):
    return {name: torch.ones(2, device=d) for name, d in zip("xny", devices, strict=True)}


def needs(*devices):
    def loss(batch):
        pairs = zip(batch.values(), devices, strict=True)
        assert all(wanted in (None, tensor.device.type) for tensor, wanted in pairs)

    return loss


def moved(placement, loss):
    found = placement.move(batch("cpu", "cpu", "cpu"), META, loss)
    return [tensor.device.type for tensor in found.values()]


@pytest.mark.parametrize("devices", [["meta"] * 3, ["meta", "cpu", "meta"], ["cpu"] * 3])
def test_before_the_first_step_tensors_go_where_the_loss_works(devices):
    assert moved(Placement(), needs(*devices)) == devices


def test_from_the_first_step_on_tensors_go_where_the_step_gets_them():
    placement, loss = Placement(), needs("meta", None, None)
    assert moved(placement, loss) == ["meta"] * 3
    placement.note_step(batch("meta", "cpu", "meta"))
    assert moved(placement, loss) == ["meta", "cpu", "meta"]


def test_a_step_that_moves_the_batch_itself_leaves_the_loss_on_the_models_device():
    placement = Placement()
    placement.note_step(batch("cpu", "cpu", "cpu"))
    assert moved(placement, needs("meta", "meta", "meta")) == ["meta"] * 3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_lengths_of_an_rnn_stay_on_the_cpu():
    def loss(model, batch):
        x, lengths, y = batch
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return F.cross_entropy(model(packed)[1][0], y)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

    torch.manual_seed(0)
    x, lengths, y = torch.randn(40, 5, 2), torch.randint(1, 6, (40,)), torch.randint(3, (40,))
    model, audit = nn.GRU(2, 3).cuda(), Audit(2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(TensorDataset(x, lengths, y), 10)
    with StabilityLoop(model, optimizer, loader=loader, loss=loss, studies=audit) as run:
        for inputs, sizes, labels in loader:
            run.step(step, (inputs.cuda(), sizes, labels.cuda()))
    expected = loss(model, (x.cuda(), lengths, y.cuda())).item()
    assert audit.examples()["train_loss"].mean() == pytest.approx(expected, rel=1e-3)
