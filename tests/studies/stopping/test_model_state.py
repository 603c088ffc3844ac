"""The kept model has all of its state, and costs nothing for frozen weights."""

import copy
import io
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from torchstab.studies.stopping.best_state import ArchitectureSignature
from torchstab.studies.stopping.model_state import ModelState
from torchstab.studies.storing import from_state


class Statistics:
    def __init__(self):
        self.mean = np.zeros(3)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Embedding(1000, 100).requires_grad_(False)
        self.head, self.dropout = nn.Linear(100, 2), nn.Dropout(0.1)
        self.register_buffer("centre", torch.zeros(2), persistent=False)
        self.extra, self.threshold, self._steps, self.prototype = [], np.float32(0), 0, None
        self.window, self.counts, self.statistics = deque(maxlen=2), Counter(), Statistics()
        self.activation = torch.relu

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    @torch.no_grad()
    def advance(self):
        self.head.weight += 1
        self.centre += 1
        self.dropout.p += 0.1
        self.threshold += np.float32(0.5)
        self._steps += 1
        self.prototype = torch.full((2,), self._steps)
        self.extra.append(self._steps)
        self.window.append(self._steps)
        self.counts["seen"] += 1
        self.statistics.mean += 1
        return self

    def describe(self):
        tensors = self.head.weight, self.centre, self.prototype, self.statistics.mean
        plain = self.dropout.p, self.threshold, self._steps, self.extra, self.window, self.counts
        return [x.tolist() for x in tensors], copy.deepcopy(plain), self.window.maxlen


def stored(snapshot, model):
    file = io.BytesIO()
    torch.save(snapshot.state_dict(model), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    return from_state(ModelState, state), len(file.getvalue())


@pytest.mark.parametrize("is_resumed", [False, True])
def test_every_kind_of_state_comes_back(is_resumed):
    model = Stateful().advance()
    snapshot = ModelState.of(model)
    model.advance().advance()
    if is_resumed:
        snapshot, model = stored(snapshot, model)[0], Stateful()
        snapshot.share_with(model)
    for _ in range(2):
        snapshot.load_into(model)
        assert model.describe() == Stateful().advance().describe()
        assert isinstance(model.counts, Counter)
        model.advance()


def test_a_log_keeps_its_later_entries_but_a_memory_does_not():
    model = nn.Linear(1, 1)
    model.losses, model.history, model.memory = [0.9], {"loss": [0.9]}, [torch.zeros(2)]
    snapshot = ModelState.of(model)
    model.losses += [0.5] * 2000
    model.history["loss"].append(0.5)
    model.memory.append(torch.ones(2))
    snapshot.load_into(model)
    assert (len(model.losses), model.history, len(model.memory)) == (2001, {"loss": [0.9, 0.5]}, 1)


@pytest.mark.parametrize("thaws_after_resume", [False, True])
def test_frozen_weights_are_stored_only_once_they_change(thaws_after_resume):
    model = Stateful()
    snapshot = ModelState.of(model)
    resumed, size = stored(snapshot, model)
    assert size < 10_000
    resumed.share_with(model)
    model.frozen.weight.add_(1)
    snapshot, size = stored(resumed if thaws_after_resume else snapshot, model)
    assert size > 400_000
    snapshot.load_into(model)
    assert torch.equal(model.frozen.weight, Stateful().frozen.weight)


def test_what_a_shadow_has_learnt_leaves_out_the_settings():
    def made(seed):
        model = nn.BatchNorm1d(3)
        model.register_buffer("class_weights", torch.ones(3))
        model.beta = 0.1 * seed
        model(torch.randn(5, 3, generator=torch.Generator().manual_seed(seed)))
        return model

    learnt = ModelState.of_learnt(made(1), made(2))
    assert {*learnt.weights, *learnt.attributes} == {
        "weight",
        "bias",
        "running_mean",
        "running_var",
    }


def zero_smallest(layer, count):
    layer.weight.data.view(-1)[layer.weight.abs().flatten().argsort()[:count]] = 0


@pytest.mark.parametrize(
    ("change", "is_deliberate"),
    [
        (lambda net: net[0].weight.data.mul_(2), False),
        (lambda net: net[0].requires_grad_(False), False),
        (lambda net: net[0].weight.data.masked_fill_(net[0].weight < -0.098, 0), False),
        (lambda net: zero_smallest(net[0], 20), True),
        (lambda net: prune.l1_unstructured(net[0], "weight", 1), True),
        (lambda net: prune.remove(prune.l1_unstructured(net[0], "weight", 0.5), "weight"), True),
        (lambda net: net.append(nn.Linear(100, 2)), True),
    ],
)
def test_pruning_and_growing_are_told_from_training(change, is_deliberate):
    torch.manual_seed(0)
    model, shadow = (nn.Sequential(nn.Linear(100, 100)) for _ in range(2))
    before = ArchitectureSignature.of(model)
    change(model), change(shadow)
    assert ArchitectureSignature.of(model).departs_from(before, shadow) == is_deliberate


def test_making_a_pruning_permanent_changes_nothing():
    layer = prune.l1_unstructured(nn.Linear(10, 10), "weight", 0.5)
    before = ArchitectureSignature.of(layer)
    assert not ArchitectureSignature.of(prune.remove(layer, "weight")).departs_from(before)
