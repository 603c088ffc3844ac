import copy
import math

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchstab import measures
from torchstab.isolation.weights import copy_on_write
from torchstab.measures.layers import LayerGroups

losses = st.lists(st.floats(0, 100), min_size=2, max_size=30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64])
def test_distances_match_the_flattened_vectors(dtype):
    first, second = (nn.Sequential(*[nn.Linear(5, 5, dtype=dtype) for _ in "ab"]) for _ in "ab")
    a, b = (parameters_to_vector(m.parameters()).detach().cdouble() for m in (first, second))
    assert measures.parameter_distance(first, second) == pytest.approx(
        (a - b).norm().item(), rel=1e-6
    )
    expected = (a - b).norm().item() / math.hypot(a.norm(), b.norm())
    assert measures.normalized_distance(first, second) == pytest.approx(expected, rel=1e-6)


def test_shared_frozen_weights_are_read_once_and_again_after_a_change():
    first = nn.Sequential(nn.Embedding(50, 4).requires_grad_(False), nn.Linear(4, 1))
    second = copy.deepcopy(first)
    nn.init.zeros_(second[1].bias)
    read = []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            read.extend(x.shape for x in tree_leaves(args) if isinstance(x, torch.Tensor))
            return func(*args, **(kwargs or {}))

    for _ in range(2):
        second[0].weight.data = copy_on_write(first[0].weight)
        found = measures.divergence(first, second)
        norm = parameters_to_vector([*first.parameters(), *second.parameters()]).norm().item()
        assert found.normalized == pytest.approx(first[1].bias.abs().item() / norm, rel=1e-5)
        with Reads():
            measures.divergence(first, second)
        assert (50, 4) not in read
        for model in (first, second):
            model[0].weight.data.mul_(3)  # As a teacher's average is written: no version changes.


def test_a_large_layer_is_summed_accurately():
    first, second = (nn.Embedding(4096, 1024) for _ in range(2))
    exact = (first.weight.double() - second.weight.double()).norm().item()
    assert measures.parameter_distance(first, second) == pytest.approx(exact, rel=1e-6)


@given(st.floats(-1, 3), st.integers(20, 500))
def test_growth_is_the_exponent_of_a_power_law(exponent, length):
    history = [(step, 0.1 * (step + 1) ** exponent) for step in range(4, 5 * length, 5)]
    assert measures.late_growth(history) == pytest.approx(exponent, abs=1e-9)


@given(losses, st.integers(1, 29))
def test_mean_with_error_accumulates_to_the_textbook_values(values, cut):
    metric = measures.MeanWithError()
    for part in (values[:cut], values[cut:]):
        metric.update(torch.tensor(part, dtype=torch.float64))
    mean, error = map(float, metric.compute())
    assert mean == pytest.approx(np.mean(values))
    assert error == pytest.approx(np.std(values, ddof=1) / math.sqrt(len(values)), abs=1e-5)


def test_max_loss_change_accumulates_over_batches():
    metric = measures.MaxLossChange()
    metric.update(torch.tensor([1.0, 2.0]), torch.tensor([1.5, 5.0]))
    metric.update(torch.tensor([4.0]), torch.tensor([3.0]))
    assert metric.compute() == 3.0


def layers_of(model):
    names = [name for name, _ in model.named_parameters()]
    return list(dict.fromkeys(map(LayerGroups(names), names)))


def test_a_resnet_is_grouped_by_its_blocks():
    with torch.device("meta"):
        layers = layers_of(torchvision.models.resnet50())
    assert len(layers) <= 24
    assert {"conv1", "layer1.0", "layer4.2", "fc"} <= set(layers)


@given(
    st.lists(
        st.lists(st.sampled_from("abcdefgh"), min_size=1, max_size=5), min_size=1, max_size=300
    )
)
def test_any_tree_of_modules_gives_at_most_24_named_layers(paths):
    names = [".".join([*path, "weight"]) for path in paths]
    layers = set(map(LayerGroups(names), names))
    assert len(layers) <= 24
    assert "" not in layers


def test_a_long_sequence_is_grouped_in_ranges():
    layers = layers_of(nn.Sequential(*[nn.Linear(1, 1) for _ in range(240)]))
    assert layers == [f"{start}-{start + 9}" for start in range(0, 240, 10)]
