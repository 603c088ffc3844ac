"""Any sequence of file operations goes in a shadow as it does in a real folder."""

import os
import shutil
import sys
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.isolation.turns import Turns, run


def opens(mode):
    def operation(path, _, text):
        with open(path, mode) as file:
            file.write(text)
            if "+" in mode:
                file.seek(0)
                return file.read()

    operation.__qualname__ = operation.__name__ = f"opens({mode!r})"
    return operation


def read(path, _, text):
    return Path(path).read_text()


def look(path, _, text):
    return (
        os.path.exists(path),
        os.path.isfile(path),
        Path(path).is_dir(),
        os.path.getsize(path) > 0,
    )


def listdir(path, _, text):
    return sorted(os.listdir(path))


def truncate(path, _, text):
    os.truncate(path, 1)


def touch(path, _, text):
    Path(path).touch()


def remove(path, _, text):
    os.remove(path)


def mkdir(path, _, text):
    os.mkdir(path)


def makedirs(path, _, text):
    os.makedirs(path, exist_ok=True)


def rmdir(path, _, text):
    os.rmdir(path)


def rmtree(path, _, text):
    shutil.rmtree(path)


def replace(path, target, text):
    os.replace(path, target)


def copy(path, target, text):
    shutil.copy(path, target)


OPERATIONS = [
    *map(opens, ["w", "a", "x", "r+", "a+", "w+"]),
    *(read, look, listdir, touch, truncate, remove, mkdir, makedirs, rmdir, rmtree, replace, copy),
]
paths = st.sampled_from(["a", "b", "d", "d/a", "d/e", "b/a", "d/e/a"])
sequences = st.lists(st.tuples(st.sampled_from(OPERATIONS), paths, paths), max_size=6)


def tree():
    return {str(p): p.is_dir() or p.read_text() for p in sorted(Path().rglob("*"))}


def perform(work):
    sequence, text = work
    results = []
    for operation, path, target in sequence:
        try:
            results.append(operation(path, target, text))
        except OSError as error:
            results.append(type(error))
    return results, tree()


def in_a_new_folder(function, *args):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.mkdir("d")
        Path("a").write_text("first")
        Path("d/a").write_text("second")
        return function(*args), tree()


def alone(works):
    return in_a_new_folder(lambda: list(map(perform, works)))


@settings(max_examples=30)
@given(st.lists(sequences, min_size=1, max_size=2), sequences)
def test_a_shadow_and_a_copy_of_it_see_a_real_folder_and_leave_it_alone(steps, scoring):
    def shadowed():
        with closing(Turns(perform)) as turns:
            results = [turns.step(([], ""), (step, "own"))[1] for step in steps]
            with turns.surroundings.scratch(like=turns.sandboxes[0]):
                return [*results, perform((scoring, "own"))]

    results, left = in_a_new_folder(shadowed)
    assert results == alone([(step, "own") for step in (*steps, scoring)])[0]
    assert left == alone([])[1]


@settings(max_examples=30)
@given(st.lists(sequences, min_size=1, max_size=3))
@example([[(OPERATIONS[3], "b", "b"), (OPERATIONS[0], "b", "b")], [(OPERATIONS[3], "b", "b")]])
def test_a_shadow_that_follows_the_model_sees_the_folder_of_a_run_of_its_own(steps):
    results, left = in_a_new_folder(run, perform, *(((s, "model"), (s, "own")) for s in steps))
    assert [shadows for _, shadows in results] == alone([(step, "own") for step in steps])[0]
    assert ([models for models, _ in results], left) == alone([(step, "model") for step in steps])


@pytest.mark.skipif(sys.platform == "win32", reason="it plays Windows")
def test_a_shadow_finds_its_file_where_exists_asks_the_system_directly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os.path, "exists", lambda path: sys.modules["posix"].access(path, os.F_OK))

    def step(name):
        Path(name).touch()
        return os.path.exists(name)

    assert run(step, ("model", "shadow")) == [[True, True]]
