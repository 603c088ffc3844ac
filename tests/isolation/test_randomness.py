import random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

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
