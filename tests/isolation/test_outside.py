"""Each shadow has the outside state of a run of its own, and the model that of a plain run."""

import collections
import dataclasses
import gc
import io
import itertools
import sys
import types
import weakref
from contextlib import closing
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Dataset, DistributedSampler, TensorDataset

from tests.isolation.turns import Turns, run
from torchstab import UnsupportedSetupError
from torchstab.isolation.copying import Forker
from torchstab.isolation.surroundings import Surroundings

BEST = 0


def a_global():
    global BEST
    BEST = 0

    def step(value):
        global BEST
        if value > BEST:
            BEST = value
        return BEST

    return step


def a_cell():
    total = 0

    def step(value):
        nonlocal total
        total += value
        return total

    return step


def class_attributes():
    class Counts:
        seen = []  # noqa: RUF012

        @classmethod
        def add(cls, value):
            cls.seen.append(value)
            cls.last = getattr(cls, "last", 0) + value
            return cls.last, list(cls.seen)

    return Counts.add


def containers():
    history, recent, kinds = collections.defaultdict(list), collections.deque(maxlen=2), set()

    def step(value):
        history[value % 2].append(value)
        recent.append(value)
        kinds.add(value)
        return repr(dict(history)), list(recent), sorted(kinds)

    return step


def long_containers():
    rows, seen = [0] * 5000, {index: [] for index in range(200)}

    def step(value):
        rows[value] += 1
        seen[value].append(value)
        return rows[:10], repr(seen)

    return step


def slots_and_defaults():
    @dataclasses.dataclass(slots=True)
    class Meter:
        total: int = 0

    meter = Meter()

    def step(value, cache=[]):  # noqa: B006
        meter.total += value
        cache.append(value)
        return meter.total, list(cache)

    return step


def another_module():
    settings = types.ModuleType("settings")
    settings.scale = 1

    def step(value):
        settings.scale *= value + 1
        return settings.scale

    return step


def arrays():
    small, large, bank = np.zeros(10), np.zeros(2**20), torch.zeros(2**21)
    table, sorted_ = pd.DataFrame({"w": [0]}), -np.arange(2.0**19 + 1)

    def step(value):
        alias, view = small, bank.view(-1)
        alias[value] += 1
        large[value] += 1
        sorted_.partition(value)
        view[value] += 1
        table.loc[len(table)] = value
        table.loc[0, "w"] += value
        return small.tolist(), [*large[:10], sorted_[0]], bank[:10].tolist(), table.w.tolist()

    return step


def outer_modules():
    torch.manual_seed(0)
    average, metric = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)), torchmetrics.SumMetric()

    def step(value):
        for parameter in average.parameters():
            parameter.data.add_(value)
        average(torch.tensor([[0.0], [value]])).square().sum().backward()
        metric.update(value)
        state = [*average.state_dict().values(), average[1].bias.grad, metric.compute()]
        return [each.tolist() for each in state]

    return step


def a_counter():
    counter = itertools.count(5, 2)
    return lambda value: [next(counter) for _ in range(value)]


KINDS = [
    *(a_global, a_cell, class_attributes, containers, long_containers, slots_and_defaults),
    *(another_module, arrays, outer_modules, a_counter),
]


def assert_separate_runs(make, first, steps):
    """Before `steps`, the model takes the steps `first` alone, and then the shadows are forked."""
    function = make()
    with closing(Turns(function, shadows=0)) as turns:
        for value in first:
            function(value)
        turns.sandboxes = [turns.surroundings.sandbox() for _ in range(2)]
        results = []
        for values in steps:
            results.append(turns.step(*values))
            for like in (None, *turns.sandboxes):
                with turns.surroundings.scratch(like=like):
                    function(9)
    for copy in range(3):
        alone = make()
        expected = [alone(value) for value in (*first, *(values[copy] for values in steps))]
        assert [each[copy] for each in results] == expected[len(first) :]


@pytest.mark.parametrize("make", KINDS)
def test_each_copy_has_the_state_of_a_run_of_its_own(make):
    assert_separate_runs(make, [1], [(2, 2, 1), (1, 5, 1), (4, 3, 0), (3, 3, 3)])


values = st.integers(0, 4)


@given(
    st.sampled_from([a_global, class_attributes, containers]),
    st.lists(values, max_size=2),
    st.lists(st.tuples(values, values, values), max_size=5),
)
def test_in_any_order_of_writes(make, first, steps):
    assert_separate_runs(make, first, steps)


def test_changes_between_turns_reach_the_shadows():
    config, rows = {"total": 0, "scale": 1}, []

    def step(value):
        config["total"] += config["scale"] * value
        rows.append(value)
        config.get("extra", []).append(value)
        return config["total"], list(rows), list(config.get("extra", []))

    with closing(Turns(step)) as turns:
        turns.step(1, 10)
        config.update(scale=2, extra=[])
        rows.append("mine")
        assert turns.step(1, 10) == [(3, [1, "mine", 1], [1]), (30, [10, "mine", 10], [10])]
        config["total"] = 0
        rows.clear()
        assert turns.step(1, 10) == [(2, [1], [1, 1]), (20, [10], [10, 10])]


def test_a_recorded_change_reaches_a_shadow_at_the_same_point():
    config = {"scale": 1}

    def read():
        return config["scale"]

    with closing(Surroundings(read)) as surroundings:
        sandbox, start = surroundings.sandbox(), surroundings.mark()
        with surroundings.record_side_effects() as trace:
            config["scale"] = 2
        with surroundings.preserve_model_state(), sandbox.turn(start):
            before = read()
            trace.replay()
            assert (before, read()) == (1, 2)
        assert surroundings.written_since(start) == ["config"]


@pytest.mark.parametrize("make", [a_global, a_cell, containers, slots_and_defaults, arrays])
def test_state_that_the_code_has_yet_to_write_is_reported(make):
    surroundings, only_reads = Surroundings(make()), Surroundings(lambda: BEST)
    assert surroundings.written_since(surroundings.mark())
    assert only_reads.written_since(only_reads.mark()) == []


def test_a_closure_made_anew_is_followed():
    with closing(Turns(a_cell())) as turns:
        for _ in range(2):
            turns.function = a_cell()
            turns.surroundings.include(turns.function)
            assert turns.step(1, 10) == [1, 10]


def test_a_closure_made_anew_lets_go_of_its_batch():
    def made_for(batch):
        return lambda value: batch.sum() + value

    batches = weakref.WeakSet()
    with closing(Turns(abs)) as turns:
        for _ in range(5):
            batches.add(batch := torch.ones(3))
            turns.function = made_for(batch)
            turns.surroundings.include(turns.function)
            turns.step(1, 10)
        gc.collect()
        assert len(batches) == 1


class Total:
    def __init__(self):
        self.total = 0

    def __call__(self, value):
        self.total += value
        return self.total


@pytest.mark.parametrize("make", [a_cell, Total, lambda: Total().__call__])
def test_functions_of_one_kind_that_are_called_in_turn_each_keep_their_state(make):
    results = []
    with closing(Turns(abs)) as turns:
        for function in [make(), make()] * 2:
            turns.function = function
            turns.surroundings.include(function)
            results.append(turns.step(1, 10))
    assert results == [[1, 10], [1, 10], [2, 20], [2, 20]]


@pytest.mark.parametrize("make", [a_cell, Total, lambda: Total().__call__])
def test_more_functions_of_one_kind_than_are_followed_are_refused_when_one_comes_back(make):
    functions = [make() for _ in range(9)]
    with closing(Turns(abs)) as turns:
        for function in functions:
            turns.function = function
            turns.surroundings.include(function)
            assert turns.step(1, 10) == [1, 10]
        with pytest.raises(UnsupportedSetupError, match="More than 8 steps of one class"):
            turns.surroundings.include(functions[0])


def test_functions_made_anew_do_not_crowd_out_one_of_their_kind_that_keeps_state():
    kept, results = partial(Total().__call__), []
    with closing(Turns(abs)) as turns:
        for function in [kept, *(partial(Total().__eq__) for _ in range(12)), kept]:
            turns.function = function
            turns.surroundings.include(function)
            results.append(turns.step(1, 10))
    assert [results[0], results[-1]] == [[1, 10], [2, 20]]


def test_a_callback_keeps_its_state_apart_when_another_of_its_class_is_included():
    class Records:
        def __init__(self):
            self.rows = []

    first, second = Records(), Records()
    with closing(Turns(lambda call: call())) as turns:
        turns.surroundings.include(first)
        copy = Forker(turns.surroundings.shared).by_attributes(first)
        turns.surroundings.include(second)
        turns.step(lambda: first.rows.append(1), lambda: copy.rows.append(10))
    assert first.rows == [1]


def test_an_object_that_the_module_and_a_global_share_stays_one_object():
    model, config = nn.Linear(1, 1), {"scale": 1}
    model.config = config

    def step(module):
        config["scale"] += 1 if module is model else 10
        return module.config["scale"]

    with closing(Turns(step, model)) as turns:
        assert turns.step(model, Forker(turns.surroundings.shared)(model)) == [2, 11]


def test_an_outer_model_is_the_shadows_own_or_is_refused_untouched():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)

    def step(value):
        model.weight.data.add_(value)
        return model.weight.item()

    with closing(Turns(step, model, shadows=0)) as turns:
        copy = (forker := Forker())(model)
        turns.sandboxes = [turns.surroundings.sandbox(forker)]
        assert turns.step(1, 10) == [1, 10] == [model.weight.item(), copy.weight.item()]
        turns.sandboxes = [turns.surroundings.sandbox()]
        with pytest.raises(UnsupportedSetupError, match="uses model, an outer variable"):
            turns.step(1, 10)
    assert model.weight.item() == 2


def test_an_outer_iterator_is_refused_before_it_loses_an_item():
    batches = (number for number in range(5))
    with pytest.raises(UnsupportedSetupError, match="uses batches, an iterator"):
        run(lambda _: next(batches), (0, 0))
    assert next(batches) == 1


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_write_to_a_large_array_that_has_no_copy_is_refused(wrap):
    table = wrap(np.zeros(2**20))

    def step(value):
        alias = table
        alias[0] += value

    with pytest.raises(UnsupportedSetupError, match="writes to table, an array of more than 4 MB"):
        run(step, (1, 10))
    assert table[0] == 1


class Curriculum(Dataset):
    def __init__(self):
        self.stage, self.losses = 0, np.zeros(2)

    def __getitem__(self, index):
        return index * self.stage


def test_a_data_set_may_change_alike_for_all_and_keep_records():
    data = Curriculum()

    def step(value):
        data.stage += 1
        data.losses[0] += value
        return data[1], data.losses[0]

    assert run(step, (1, 10), (1, 10), data=[data]) == [[(1, 1), (1, 10)], [(2, 2), (2, 20)]]


def test_what_the_trainer_does_to_the_data_in_the_models_turn_reaches_the_shadows():
    sampler = DistributedSampler(range(4), num_replicas=1, rank=0)

    class Module:
        def step(self, _):
            self.epoch = sampler.epoch
            return self.epoch

    with closing(Turns(Module().step, data=[sampler])) as turns:
        start = turns.surroundings.mark()
        sampler.set_epoch(1)
        with turns.surroundings.preserve_model_state(), turns.sandboxes[0].turn(start):
            pass
        assert turns.step(0, 0) == [1, 1]


@pytest.mark.parametrize("steps", [[(1, 10)], [(0, 0), (0, 0), (1, 0)], [(0, 0), (0, 10)]])
def test_data_that_would_differ_for_a_shadow_is_refused_by_name(steps):
    data, stages = TensorDataset(torch.zeros(2)), Curriculum()

    def relabel(value):
        if value:
            data.tensors[0][0] = value

    def advance(value):
        if value:
            stages.stage = value

    with pytest.raises(UnsupportedSetupError, match=r"changes \w+\.tensors\[0\].*buffer"):
        run(relabel, *steps, data=[data])
    with pytest.raises(UnsupportedSetupError, match=r"changes \w+\.stage"):
        run(advance, *steps, data=[stages])
    assert data.tensors[0][0] == stages.stage == steps[-1][0]


@pytest.mark.parametrize("make", [a_global, containers, arrays])
def test_a_shadows_state_is_loaded_where_the_models_is_the_same(make):
    with closing(Turns(make())) as turns:
        turns.step(1, 3)
        stored = io.BytesIO()
        torch.save(turns.sandboxes[0].state_dict(), stored)
        turns.sandboxes.append(turns.surroundings.sandbox())
        turns.sandboxes[1].load_state_dict(torch.load(io.BytesIO(stored.getvalue())))
        _, kept, loaded = turns.step(2, 2, 2)
    assert loaded == kept if make is a_global else loaded[1] == kept[1]
    with closing(Turns(make())) as restarted:
        restarted.sandboxes[0].load_state_dict(torch.load(io.BytesIO(stored.getvalue())))
        model, shadow = restarted.step(2, 2)
    assert shadow == model


def test_a_shadow_that_only_reads_has_no_state_of_its_own():
    table = torch.ones(3)
    with closing(Turns(lambda index: table[index] + len(sys.argv))) as turns:
        turns.step(0, 1)
        assert not turns.sandboxes[0].contents()
    with closing(Turns(a_cell())) as turns:
        turns.step(1, 2)
        assert turns.sandboxes[0].contents()
