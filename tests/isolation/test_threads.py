"""Threads and signal handlers see, and keep, the state of their own run."""

import builtins
import gc
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, Dataset

from tests.isolation.turns import Turns, run
from torchstab.isolation.copying import ScoringForker

COUNT = 0


@contextmanager
def beside(work):
    """Call `work` again and again in a thread."""
    done = threading.Event()

    def loop():
        while not done.is_set():
            time.sleep(0.0002)
            work()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_thread_loses_no_write_sees_no_shadows_value_and_repeats_no_draw():
    global COUNT
    COUNT, rows, latest, seen, draws = 0, [], {"loss": 1}, set(), []

    def monitor():
        global COUNT
        COUNT += 1
        rows.append("thread")
        seen.add(latest["loss"])
        draws.append(random.getrandbits(64))

    def step(value):
        latest["loss"] = value
        rows.append(value)
        time.sleep(0.002)
        return COUNT

    with beside(monitor):
        results = run(step, *[(1, 10)] * 20)
    assert COUNT == rows.count("thread") == len(set(draws)) > 5
    assert (seen, rows.count(1), rows.count(10)) == ({1}, 20, 0)
    assert results[-1][1] >= results[-2][0]  # What it only reads keeps up with the thread.


def test_a_thread_that_holds_a_lock_which_the_shadow_needs_is_let_through(monkeypatch):
    monkeypatch.setattr("torchstab.isolation.muting.threads._STUCK_SECONDS", 0.1)
    lock, holds, may_go = threading.Lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            holds.set()
            may_go.wait()

    def step(is_shadow):
        if is_shadow:
            may_go.set()
            return lock.acquire(timeout=20)
        return holds.wait()

    threading.Thread(target=hold).start()
    assert run(step, (False, True)) == [[True, True]]


def test_a_data_sets_own_pool_reads_for_a_shadow_without_waiting(monkeypatch):
    monkeypatch.setattr("torchstab.isolation.muting.threads._STUCK_SECONDS", 100)

    class Pooled(Dataset):
        def __getitem__(self, index):
            return pool.submit(lambda: index + 1).result(timeout=20)

    def step(index):
        return list(DataLoader(Pooled(), None, sampler=[index]))

    with ThreadPoolExecutor(1) as pool:
        assert run(step, (1, 10)) == [[[2], [11]]]


def test_a_shadows_thread_works_on_its_state_and_ends_with_the_fit(tmp_path):
    rows, done, threads = [], threading.Event(), {}
    before = builtins.open, list(gc.callbacks)

    def loop(name):
        while not done.wait(0.001):
            rows.append(name)
            Path(tmp_path, name).touch()

    def step(name):
        if name not in threads:
            threads[name] = threading.Thread(target=loop, args=[name], daemon=True)
            threads[name].start()
        while name not in rows:
            time.sleep(0.001)
        return threads[name]

    (model, shadow), *_ = run(step, *[("model", "shadow")] * 3)
    assert (builtins.open, gc.callbacks) == before
    shadow.join(20)
    assert (model.is_alive(), shadow.is_alive()) == (True, False)
    done.set()
    model.join()
    assert (set(rows), os.listdir(tmp_path)) == ({"model"}, ["model"])


def test_a_scoring_copy_does_not_stop_the_models_threads():
    outer, own = threading.Event(), {"done": threading.Event()}

    def end_training(held):
        outer.set()
        held["done"].set()

    with closing(Turns(end_training)) as turns, turns.surroundings.scratch():
        end_training(ScoringForker()(own))
    assert (outer.is_set(), own["done"].is_set()) == (False, False)


def test_no_thread_stays_traced():
    traces = []
    with beside(lambda: traces.append(sys.gettrace())):
        run(lambda _: time.sleep(0.002), (1, 10))
        count = len(traces)
        while len(traces) < count + 2:
            time.sleep(0.001)
    assert traces[-1] is threading.gettrace()


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@pytest.mark.parametrize("signalled", [(True, False), (False, True)])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGABRT])
def test_a_handlers_flag_reaches_the_model_and_the_shadow(number, signalled):
    wishes = {"stop": False}

    def step(is_signalled):
        if is_signalled:
            signal.raise_signal(number)
        return wishes["stop"]

    with handling(number, lambda *_: wishes.update(stop=True)):
        assert run(step, signalled, (False, False))[-1] == [True, True]


def test_a_handlers_exception_is_the_users_and_comes_after_the_shadows_turns():
    def time_out(*_):
        raise TimeoutError

    def step(value):
        if value == 10:
            signal.raise_signal(signal.SIGTERM)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        steps.append(value)
        return list(steps)

    steps = []
    with handling(signal.SIGTERM, time_out), closing(Turns(step, shadows=2)) as turns:
        with pytest.raises(TimeoutError):
            turns.step(1, 10, 100)
        assert turns.step(2, 20, 200) == [[1, 2], [10, 20], [100, 200]]
        assert signal.getsignal(signal.SIGTERM) is time_out


def test_a_second_ctrl_c_does_not_wait():
    def step(count):
        for _ in range(count):
            signal.raise_signal(signal.SIGINT)
        if count:
            raise AssertionError("The turn went on.")

    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        run(step, (0, 2))
