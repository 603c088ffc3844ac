"""A shadow's code runs on, reads back what it wrote, and leaves the user's things alone."""

import builtins
import csv
import functools
import gc
import glob
import gzip
import http.server
import io
import logging
import multiprocessing
import os
import queue
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import types
import urllib.request
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from os import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow.fs
import pytest
import requests
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn, save
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from tests.isolation.turns import Turns, run
from torchstab import UnsupportedSetupError
from torchstab.isolation.copying import Forker
from torchstab.isolation.muting import muted, overlay
from torchstab.isolation.muting.temporary import TemporaryFolder

STEPS = [(1, 10, 100), (2, 20, 200), (3, 30, 300)]
POOL = ThreadPoolExecutor(1)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def files():
    # These store the time, or a counter of the process.
    repeats = {
        path: path.is_file() and path.suffix not in (".npz", ".jit") for path in Path().rglob("*")
    }
    return {path.as_posix(): is_read and path.read_bytes() for path, is_read in repeats.items()}


def imported_save(value):
    save(value, "w.pt")
    return torch.load("w.pt", mmap=True)


def safetensors(value):
    save_file({"w": torch.tensor(value)}, "w.safetensors")
    return int(load_file("w.safetensors")["w"])


def torchscript(value):
    module = nn.Identity()
    module.register_buffer("w", torch.tensor(value))
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(module), "w.jit")
        return int(torch.jit.load("w.jit").w)


def numpy_files(value):
    np.savetxt("w.txt", [value])
    np.savez("w.npz", w=value)
    np.array(value).tofile("w.bin")
    with np.load("w.npz") as archive:
        return int(np.loadtxt("w.txt") + archive["w"] + np.fromfile("w.bin", int)[0])


def memory_map(value):
    array = np.memmap("w.map", int, "r+" if os.path.exists("w.map") else "w+", shape=1)
    array += value
    array.flush()
    return int(np.fromfile("w.map", int)[0])


def hdf5(value):
    with h5py.File("w.h5", "a") as file:
        file.create_dataset(f"step {len(file)}", data=value, track_times=False)
        return [int(each[()]) for each in file.values()]


def tables(value):
    pd.DataFrame({"w": [value]}).to_parquet("w.parquet")
    pd.DataFrame({"w": [value]}).to_csv("w.csv", mode="a", header=False)
    return int(pd.read_parquet("w.parquet").w[0]), pd.read_csv("w.csv", header=None)[1].tolist()


def database(value):
    with closing(sqlite3.connect("w.db")) as connection, connection:
        connection.execute("create table if not exists t(step integer primary key, w)")
        connection.execute("insert into t select count(*), ? from t", [value])
        return connection.execute("select * from t").fetchall()


def renamed(value):
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        file.write(str(value))
    replace(file.name, "w")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy2("w", folder)
        return Path(folder, "w").read_text()


def keeps_the_last_two(value):
    os.makedirs("saved", exist_ok=True)
    number = max(map(int, os.listdir("saved")), default=0) + 1
    os.mkdir(f"saved/{number}")
    with open(f"saved/{number}/w", "x") as file:
        file.write(str(value))
    if number > 2:
        shutil.rmtree(f"saved/{number - 2}")
    return Path(f"saved/{number}/w").read_text()


def rotates(value):
    if os.path.exists("new"):
        os.rename("new", "old")
    Path("new").write_text(str(value))
    return [Path(name).read_text() for name in sorted(glob.glob("*"))]


def best_so_far(value):
    best = int(Path("best").read_text()) if Path("best").exists() else 0
    if value in (1, 2, 20, 300):
        Path("best").write_text(str(value))
    return best


def linked(value):
    Path("real").write_text(str(value))
    with suppress(FileNotFoundError):
        os.remove("latest")
    os.symlink("real", "latest")
    return Path("latest").read_text()


def archives(value):
    with gzip.GzipFile("w.gz", "w", mtime=0) as file:
        file.write(bytes(value))
    with zipfile.ZipFile("w.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo("w"), bytes(value))
    with tarfile.open("w.tar.bz2", "w:bz2") as archive:
        archive.addfile(tarfile.TarInfo(str(value)))
    with tarfile.open("w.tar.bz2") as archive:
        return archive.getnames()


def in_a_pool(value):
    return POOL.submit(imported_save, value).result()


def in_a_thread(value):
    thread = threading.Thread(target=torch.save, args=(value, "w.pt"))
    thread.start()
    thread.join()
    return torch.load("w.pt")


def in_a_forked_process(value):
    process = multiprocessing.get_context("fork").Process(target=torch.save, args=(value, "w.pt"))
    process.start()
    process.join()
    return process.exitcode


WRITERS = [
    *(imported_save, safetensors, torchscript, numpy_files, memory_map, hdf5, tables, database),
    *(renamed, rotates, best_so_far, linked, archives, in_a_pool, in_a_thread),
    *([in_a_forked_process] if sys.platform == "linux" else []),
]


@pytest.mark.parametrize("function", WRITERS)
def test_each_copy_sees_the_disk_of_a_run_of_its_own(function, tmp_path, monkeypatch):
    results, left = run(function, *STEPS), files()
    for copy in (2, 1, 0):
        monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
        assert [step[copy] for step in results] == [function(step[copy]) for step in STEPS]
    assert left == files()


def test_folders_are_made_and_removed():
    assert run(keeps_the_last_two, *STEPS) == [list(map(str, step)) for step in STEPS]
    assert {name: held for name, held in files().items() if held} == {
        "saved/2/w": b"2",
        "saved/3/w": b"3",
    }


def test_a_shadow_scans_a_folder_as_the_model_does():
    def scan(name):
        Path(name).touch()
        with os.scandir() as entries:
            first = next(entries)
            return first.name, first.is_file(), list(entries)

    assert run(scan, ("model", "shadow")) == [[("model", True, []), ("shadow", True, [])]]


def test_nothing_stays_diverted_and_no_folder_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    before = builtins.open, os.stat, replace, sys.stdout, torch._C.PyTorchFileWriter
    run(renamed, *STEPS)
    assert (builtins.open, os.stat, replace, sys.stdout, torch._C.PyTorchFileWriter) == before
    assert os.listdir(tempfile.tempdir) == []


def test_a_variable_that_was_given_a_function_during_the_fit_holds_the_real_one(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))
    with closing(Turns(abs)):
        settings.remove = os.remove
    assert settings.remove is os.remove


def test_a_step_searches_no_module_again(monkeypatch):
    with closing(Turns(abs)) as turns:
        turns.step(1, 10)
        monkeypatch.setattr(muted.installation, "_apply", None)
        assert turns.step(1, 10) == [1, 10]


def test_a_shadows_oldest_files_give_way(monkeypatch):
    monkeypatch.setattr(overlay, "_MOST_BYTES", 10)

    def save_one_more(name):
        Path(name).write_text("12345")
        return sorted(os.listdir())

    steps = run(save_one_more, *((f"model{n}", f"shadow{n}") for n in range(8)))
    assert steps[-1][1] == [f"shadow{n}" for n in range(4, 8)]


def test_a_large_file_is_not_copied_to_be_changed(monkeypatch):
    monkeypatch.setattr(overlay, "LARGEST_COPY", 2)
    Path("large").write_text("123")
    with closing(Turns(len)) as turns, turns.surroundings.scratch():
        with pytest.raises(UnsupportedSetupError, match=r"opens large.*read-only"):
            open("large", "r+")  # noqa: SIM115
        assert Path("large").read_text() == "123"


def test_prints_logs_and_the_environment_are_the_models(capsys, caplog, monkeypatch):
    monkeypatch.setenv("LAST", "")

    def report(value):
        print(value)
        sys.stderr.write(f"{value}\n")
        logging.getLogger("mine").warning(value)
        os.environ["LAST"] = str(value)
        print(value, file=(text := io.StringIO()))
        return text.getvalue()

    assert run(report, (1, 10), (2, 20)) == [["1\n", "10\n"], ["2\n", "20\n"]]
    assert tuple(capsys.readouterr()) == ("1\n2\n", "1\n2\n")
    assert (caplog.messages, os.environ["LAST"]) == (["1", "2"], "2")


def test_what_was_opened_before_gets_the_models_rows_only():
    file, board = open("rows", "w"), SummaryWriter("board")  # noqa: SIM115
    connection, waiting = sqlite3.connect("w.db"), queue.Queue()
    connection.execute("create table t(w)")
    held = {"writers": (csv.writer(file),), "write": file.write}
    say, descriptor = functools.partial(print, file=file), os.open("raw", os.O_CREAT | os.O_WRONLY)

    def record(value, default=file):
        held["writers"][0].writerow([value])
        held["write"](f"{value}\n")
        say(value)
        default.write(f"{value}\n")
        os.write(descriptor, bytes([value]))
        board.add_scalar("w", value)
        waiting.put(value)
        with connection:
            connection.execute("insert into t values (?)", [value])
        return board.log_dir

    assert run(record, (1, 10), (2, 20)) == [["board"] * 2] * 2
    assert connection.execute("select * from t").fetchall() == [(1,), (2,)]
    for each in (file, board, connection):
        each.close()
    os.close(descriptor)
    assert Path("rows").read_text().split() == list("11112222")
    assert (Path("raw").read_bytes(), list(waiting.queue)) == (b"\1\2", [1, 2])
    assert [row.value for row in EventAccumulator("board").Reload().Scalars("w")] == [1, 2]


def test_a_cached_writer_is_the_models_even_if_a_copy_asks_first():
    @functools.cache
    def log():
        return open("rows", "w")

    with closing(Turns(lambda value: log().write(f"{value} "))) as turns:
        with turns.surroundings.scratch():
            turns.function(0)
        turns.step(1, 10)
    log().close()
    assert Path("rows").read_text() == "1 "


def test_a_discarded_write_is_never_read_back_as_the_models():
    with h5py.File("w.h5", "w") as file:
        stored = file.create_dataset("w", data=[0])

        def remember(value):
            stored[0] = value
            return stored[0]

        with pytest.raises(UnsupportedSetupError, match="uses stored, and reads from it"):
            run(remember, (1, 10))
        assert stored[0] == 1


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_trackers_package_records_the_model_only(name, monkeypatch):
    package, rows = types.ModuleType(name), []
    exec("def log(row): rows.append(row)", vars(package))
    vars(package).update(rows=rows, config=types.SimpleNamespace(lr=0.5))
    monkeypatch.setitem(sys.modules, name, package)
    imported = package.log

    def track(value):
        __import__(name).log(value)
        imported(value)
        return __import__(name).config.lr

    assert run(track, (1, 10)) == [[0.5, 0.5]]
    assert rows == [1, 1]
    assert type(package) is types.ModuleType


def test_commands_are_run_for_the_model_only():
    def command(value):
        os.system(f"echo {value} >> rows")
        return subprocess.run(f"echo {value} >> rows", shell=True, check=True).returncode

    assert run(command, (1, 10)) == [[0, 0]]
    assert Path("rows").read_text().split() == ["1", "1"]
    with pytest.raises(UnsupportedSetupError, match=r"skips running 'echo 10'.*ValueError"):
        run(lambda value: float(subprocess.check_output(f"echo {value}", shell=True)), (1, 10))


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            own.rows.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    own = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    own.rows = []
    threading.Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
    yield own
    own.shutdown()
    own.server_close()


def test_requests_are_sent_for_the_model_only(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url = f"http://127.0.0.1:{server.server_port}"

    def post(value):
        with urllib.request.urlopen(url, value) as response:
            return response.status, requests.post(url, value).status_code

    assert run(post, (b"1", b"10")) == [[(200, 200)] * 2]
    assert server.rows == [b"1", b"1"]


def test_what_cannot_be_made_harmless_is_refused_before_it_happens():
    Path("mine").write_text("kept")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        folder = os.open(".", os.O_RDONLY)
        for attempt, message in [
            (lambda: os.remove("mine", dir_fd=folder), r"remove\('mine'\)"),
            (lambda: os.chdir(".."), r"chdir\('..'\)"),
            (lambda: socket.create_connection(address), r"connect\(.*127.0.0.1"),
        ]:

            def catches(is_shadow, attempt=attempt):
                with suppress(Exception):
                    is_shadow and attempt()

            with pytest.raises(UnsupportedSetupError, match=message):
                run(catches, (False, True))
        os.close(folder)
    assert files() == {"mine": b"kept"}


def test_a_signals_handler_and_the_collector_work_for_the_model():
    def interrupted(is_shadow):
        if is_shadow:
            signal.raise_signal(signal.SIGTERM)
            gc.collect(0)

    class Flushes:
        def __del__(self):
            Path("flushed").touch()

    previous = signal.signal(signal.SIGTERM, lambda *_: Path("last checkpoint").touch())
    with closing(Turns(interrupted)) as turns:
        cycle = Flushes()
        cycle.again = cycle
        del cycle
        turns.step(False, True)
    signal.signal(signal.SIGTERM, previous)
    assert sorted(files()) == ["flushed", "last checkpoint"]


def test_a_file_that_only_the_model_wrote_can_be_copied_but_is_not_read_as_a_shadows():
    def saves(is_model):
        if is_model:
            torch.save(1, "best.pt")
        shutil.copy("best.pt", "backup.pt")
        return list(tqdm(range(2)))

    assert run(saves, (True, False)) == [[[0, 1]] * 2]
    os.remove("best.pt")
    with pytest.raises(UnsupportedSetupError, match=r"reads best\.pt, of which a shadow has no"):
        run(lambda is_model: (saves(is_model), torch.load("best.pt")), (True, False))


def test_backward_stays_on_the_muted_thread():
    assert run(lambda _: torch.autograd.is_multithreading_enabled(), (0, 0)) == [[True, False]]


def test_an_import_in_a_shadow_is_real_and_its_names_are_diverted(tmp_path, monkeypatch):
    source = "from os import remove\nopen('imported', 'w').close()"
    (tmp_path / "lazily_imported.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    run(lambda is_shadow: is_shadow and __import__("lazily_imported").remove("imported"), (0, 1))
    del sys.modules["lazily_imported"]
    assert list(files()) == ["imported"]


def test_pyplots_open_figure_is_the_models():
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    run(lambda value: plt.plot([value]), (1, 10), (2, 20))
    assert [line.get_ydata()[0] for line in plt.gca().lines] == [1, 2]
    plt.close()


def test_a_copied_queue_keeps_its_own_items_and_never_waits_for_the_models_thread():
    original = queue.Queue(2)
    original.put("first")
    copy = Forker()(original)
    assert (copy.get(), original.qsize()) == ("first", 1)
    for item in range(100):
        copy.put(item)
    copy.join()
    assert (list(copy.queue), list(original.queue)) == ([98, 99], ["first"])


@pytest.mark.slow
def test_inductor_compiles_in_a_shadow(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    compiled = torch.compile(lambda x: (x * 2).sum(), dynamic=False)
    assert run(lambda size: float(compiled(torch.ones(size))), (2, 3)) == [[4, 6]]


def write_natively(path, value):
    with pyarrow.fs.LocalFileSystem().open_output_stream(str(path)) as stream:
        stream.write(bytes([value]))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a thread's writes")
@pytest.mark.parametrize("folder", [".", "../elsewhere"])
def test_a_compiled_writer_that_no_diversion_knows_leaves_the_models_file(folder):
    import resource

    os.makedirs(folder, exist_ok=True)
    path, before = Path(folder, "w").absolute(), resource.getrusage(resource.RUSAGE_THREAD)
    write_natively(path, 0)
    if resource.getrusage(resource.RUSAGE_THREAD).ru_oublock == before.ru_oublock:
        pytest.skip("this folder is not on a disk")

    def step(value):
        torch.save(value, "known.pt")
        if value:
            write_natively(path, value)

    run(step, (1, 0), (2, 0))  # As under a test of the rank.
    with pytest.raises(UnsupportedSetupError, match=r"writes .*w through a compiled library"):
        run(step, (3, 0), (0, 10))
    assert path.read_bytes() == b"\3"


def test_a_log_that_another_process_keeps_is_left_alone():
    code = "import sys\nfor line in sys.stdin: open('log', 'a').write(line); print(flush=True)"
    other = subprocess.Popen([sys.executable, "-ISc", code], stdin=-1, stdout=-1)

    def step(value):
        torch.save(torch.zeros(5000), "known.pt")

    with other, closing(Turns(step)) as turns:
        for _ in range(2):
            start = turns.surroundings.mark()
            step(1)
            other.stdin.write(b"x\n"), other.stdin.flush(), other.stdout.readline()
            with turns.surroundings.preserve_model_state(), turns.sandboxes[0].turn(start):
                step(10)
                other.stdin.write(b"x\n"), other.stdin.flush(), other.stdout.readline()
    assert Path("log").read_text() == "x\n" * 4


def test_a_killed_runs_folder_is_removed_and_a_live_ones_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    live = TemporaryFolder()
    killed = Path(tempfile.tempdir, "torchstab-killed")
    shutil.copytree(Path(live.path).parent, killed)  # The same files, and no process has the lock.
    run(abs, (1, 10))
    assert (os.path.isdir(live.path), killed.exists()) == (True, False)


def test_a_shadow_opens_no_widget():
    widgets = pytest.importorskip("ipywidgets")
    opened = run(lambda _: widgets.FloatProgress().comm is not None, (1, 10))
    assert opened == [[True, False]]


def test_a_function_that_was_stored_for_later_is_diverted_too():
    Path("mine").write_text("kept")
    stored = {"remove": os.remove}

    def step(is_shadow, opener=open):
        if is_shadow:
            opener("mine", "w").close()
            io.FileIO("mine", "w").close()
            stored["remove"]("mine")
        return os.path.exists("mine")

    assert run(step, (False, True)) == [[True, False]]
    assert files() == {"mine": b"kept"}
