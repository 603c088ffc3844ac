import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchstab import UnsupportedSetupError
from torchstab.isolation.randomness import RandomStreams

OWNER = {"nested": [torch.Generator(), np.random.default_rng(0), random.Random(0)]}
DRAWS = [
    lambda: torch.randn(1).item(),
    np.random.normal,  # Keeps a spare deviate outside its bit generator.
    np.random.random,
    lambda: random.gauss(0, 1),
    lambda: torch.rand(1, generator=OWNER["nested"][0]).item(),
    OWNER["nested"][1].normal,
    OWNER["nested"][2].random,
]
programs = st.lists(st.sampled_from(DRAWS), max_size=4)


@given(st.lists(st.tuples(programs, programs), max_size=6))
def test_draws_inside_preserved_leave_no_trace(rounds):
    streams = RandomStreams(OWNER)

    def run(detours):
        streams.seed(0)
        drawn = []
        for own, detour in rounds:
            drawn += [draw() for draw in own]
            if detours:
                with streams.preserved():
                    for draw in detour:
                        draw()
        return drawn + [draw() for draw in DRAWS]

    assert run(detours=True) == run(detours=False)


def test_a_spare_normal_deviate_is_replayed():
    streams = RandomStreams()
    np.random.seed(0)
    np.random.normal()
    state = streams.capture()
    spare = np.random.normal()
    streams.restore(state)
    assert np.random.normal() == spare


@pytest.fixture
def fake_gpu(monkeypatch):
    """The states that the device is set to."""
    states = [torch.zeros(16, dtype=torch.uint8)]
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: states[-1])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: states.append(state))
    return states


def test_an_accelerators_state_is_set_only_if_it_has_moved(fake_gpu):
    streams = RandomStreams(devices=[torch.device("cuda", 0)])
    with streams.preserved():
        streams.begin_turn()
    assert len(fake_gpu) == 1
    with streams.preserved():
        fake_gpu.append(fake_gpu[0] + 1)
    assert [int(state[0]) for state in fake_gpu] == [0, 1, 0]


def test_cudnns_dropout_is_seeded_for_every_turn_or_refused(fake_gpu, monkeypatch):
    monkeypatch.setattr(torch.nn.Parameter, "is_cuda", True, raising=False)
    streams = RandomStreams(devices=[torch.device("cuda", 0)])
    layers = [torch.nn.GRU(1, 1, num_layers=2), torch.nn.LSTM(1, 1, num_layers=2, dropout=0.5)]
    streams.allow_for(layers)
    streams.begin_turn()
    streams.restore(streams.capture())
    assert len(fake_gpu) == 3
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with pytest.raises(UnsupportedSetupError, match=r"dropout of LSTM.*cudnn\.enabled"):
        streams.allow_for(layers)
