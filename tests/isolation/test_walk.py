import collections
import functools
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import torch

from torchstab import Audit
from torchstab.isolation.code import functions_of, names_of
from torchstab.isolation.copying import Forker
from torchstab.isolation.fingerprint import outline
from torchstab.isolation.surroundings import Surroundings
from torchstab.isolation.walk import BULK, Found, parts_of, reachable, walk

NAMED, NOT_NAMED = torch.Generator(), torch.Generator()


def generators(*roots):
    return [found for found in reachable(*roots) if type(found) is torch.Generator]


class Slotted:
    __slots__ = ("held", "unassigned")

    def __init__(self, held):
        self.held = held


def on_a_class(held):
    return type("Holder", (), {"held": held})()


def in_a_module(held):
    settings = types.ModuleType("settings")
    settings.held = held
    return eval("lambda: settings.held", {"settings": settings, "__name__": "__main__"})


@pytest.mark.parametrize(
    "hold",
    [
        lambda held: {"key": [(held,)]},
        lambda held: collections.deque([{held}]),
        lambda held: types.SimpleNamespace(held=held),
        lambda held: lambda: held,
        lambda held: lambda *, own=held: own,
        lambda held: functools.partial(print, file=held),
        *(Slotted, on_a_class, in_a_module),
    ],
)
def test_an_object_is_found_however_it_is_held(hold):
    assert generators(hold(held := torch.Generator())) == [held]


def test_code_leads_to_the_globals_that_it_loads_and_no_others():
    class Draws:
        @property
        def noise(self):
            return NAMED, self.NOT_NAMED

    assert generators(Draws()) == [NAMED]


def test_data_and_trainers_are_not_entered_and_cycles_end():
    cycle = types.SimpleNamespace(trainer=NAMED, rows=[NAMED] * (BULK + 1))
    cycle.again = cycle
    assert list(reachable(cycle)) == [cycle, cycle.rows]


def test_a_study_that_user_code_holds_is_neither_entered_nor_copied():
    holder = types.SimpleNamespace(study=Audit())
    assert list(reachable(holder))[1:] == [holder.study]
    assert Forker()(holder).study is holder.study


def test_a_walk_can_keep_out_of_the_code_of_installed_packages():
    frame = pd.DataFrame({"a": [1]})
    assert pd.DataFrame.to_dict in [each for each in reachable(frame) if callable(each)]
    assert len(list(reachable(frame, into_libraries=False))) < 100


def test_the_nearest_come_first_with_the_names_that_code_would_use():
    root = Found(types.SimpleNamespace(rates={"head": [0.1]}, seed=0), "config")
    assert [found.name for found in walk([root], lambda found: parts_of(found.value))][:3] == [
        "config",
        "config.rates",
        "config.seed",
    ]
    last = [f for f in walk([root], lambda found: parts_of(found.value)) if f.value == 0.1]
    assert [found.name for found in last] == ["config.rates['head'][0]"]


class AnswersEverything:
    __slots__ = ()

    def __getattr__(self, name):
        return AnswersEverything()


class Raises:
    def __getattr__(self, name):
        raise RuntimeError(name)

    @property
    def __class__(self):
        raise RuntimeError("__class__")


class LazyMapping(dict):
    def values(self):
        raise RuntimeError("values")

    items = __iter__ = values


class Unnamed:
    __module__ = None


@pytest.mark.parametrize(
    "make", [AnswersEverything, Raises, LazyMapping, Unnamed, lambda: weakref.proxy(Unnamed())]
)
def test_no_object_is_asked_for_anything(make):
    held = [make(), NAMED]
    assert generators(held) == [NAMED]
    assert outline(held) == outline(held)
    assert Surroundings(lambda: held).streams.generators == [NAMED]


def test_an_object_that_answers_every_name_is_copied():
    assert type(Forker()(AnswersEverything())) is AnswersEverything


def test_annotations_are_not_methods():
    class Annotated:
        trainer: np.ndarray

        def step(self):
            pass

    methods = [f for member in vars(Annotated).values() for f in functions_of(member)]
    assert [method.__name__ for method in methods] == ["step"]


@pytest.mark.parametrize(
    ("statement", "written"),
    [
        ("a[i] = b[j]", {"a"}),
        ("a.b[i] += c", {"a", "b"}),
        ("a[i].mul_(b.c + d)", {"a"}),
        ("a[i].any_name_at_all()", {"a"}),
        ("x = a[i].update(b)", set()),
        ("a[i].append(b)", {"a"}),
        ("a.append(b[i])", set()),
        ("x = 0; x += a[i].sum()", set()),
        ("self.a += 1", set()),
        ("i.a = 1", {"a"}),
        ("self.a.b = 1", {"self", "a", "b"}),
        ("global a; a = b", {"a"}),
    ],
)
def test_the_targets_of_writes_are_told_from_what_is_only_read(statement, written):
    exec(f"def function(self, i, j): {statement}", scope := {})
    assert names_of(scope["function"].__code__).written == written
