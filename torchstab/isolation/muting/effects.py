"""What a copy's code can do besides writing files: log, start work elsewhere, send requests."""

from __future__ import annotations

import io
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from email.message import Message
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.response import addinfourl

from torch.utils.data import DataLoader

from torchstab.isolation.muting.diversions import SKIPPED, Diversion, Function, Muting
from torchstab.isolation.muting.files import refused
from torchstab.isolation.muting.threads import adopt, call_without_waiting
from torchstab.isolation.stand_ins import ADVICE, refuse

_REFUSED_IN_OS = ("chdir", "fchdir", "execv", "execve", "killpg", "posix_spawn", "posix_spawnp")
# It reads its input to the end, so that whoever writes to it meets no broken pipe.
_IDLE = [sys.executable, "-ISc", "import sys\nwhile sys.stdin.buffer.read(65536): pass"]


def _iterate(muting: Muting, iterate: Function, loader: DataLoader[Any]) -> Any:
    chosen = loader if muting.choose_loader is None else muting.choose_loader(loader)
    return iterate(chosen)


def _start_thread(muting: Muting, start: Function, thread: threading.Thread) -> None:
    adopt(thread, muting.disk, muting.resumed(thread.run))
    start(thread)
    muting.threads.append(thread)


def _submit(muting: Muting, _: Function, pool: object, task: Function, /, *a: Any, **k: Any) -> Any:
    """Run a pool's task at once, since it must see the shadow's own globals and files."""
    future: Future[Any] = Future()
    try:
        future.set_result(muting.resumed(task)(*a, **k))
    except Exception as error:
        future.set_exception(error)
    return future


def _submit_for_all(submit: Function, pool: object, task: Function, /, *a: Any, **k: Any) -> Any:
    """A data set's own threads must not wait for the end of a turn that is waiting for them."""
    has_threads = isinstance(pool, ThreadPoolExecutor | ThreadPool)
    return submit(pool, partial(call_without_waiting, task) if has_threads else task, *a, **k)


def _in_own_pool(muting: Muting, method: Function, _: object, task: Any, *a: Any, **k: Any) -> Any:
    pool = ThreadPool(1)
    result = method(pool, muting.resumed(task), *a, **k)
    pool.close()
    pool.join()
    return result


def _start_process(muting: Muting, start: Function, process: Any) -> None:
    """A forked process stays muted. A pool's workers get no tasks from a shadow."""
    target = getattr(process._target, "__module__", None)
    method = process._start_method or sys.modules["multiprocessing"].get_start_method()
    if target != "multiprocessing.pool":
        if method != "fork":
            refuse(f"Training starts a process, which a shadow would repeat. {ADVICE}", muting)
        process.run = muting.resumed(process.run)
    start(process)


def _popen(muting: Muting, init: Function, process: object, args: Any, *a: Any, **k: Any) -> None:
    muting.skipped = f"running {args!r}"
    pipes = {
        name: subprocess.PIPE if k.get(name) == subprocess.PIPE else subprocess.DEVNULL
        for name in ("stdin", "stdout", "stderr")
    }
    text = {name: k[name] for name in ("text", "universal_newlines", "encoding") if name in k}
    init(process, _IDLE, **pipes, **text)


def _system(muting: Muting, _: Function, command: str) -> int:
    muting.skipped = f"running {command!r}"
    return 0


def _requests(muting: Muting, _: Function, session: object, request: Any, **options: Any) -> Any:
    muting.skipped = f"a request to {request.url.partition('?')[0]}"
    response = sys.modules["requests"].Response()
    vars(response).update(status_code=200, raw=io.BytesIO(), request=request, url=request.url)
    return response


def _httpx(muting: Muting, _: Function, client: object, request: Any, **options: Any) -> Any:
    muting.skipped = f"a request to {request.url.host}"
    package = sys.modules[type(request).__module__.partition(".")[0]]
    return package.Response(200, request=request)


def _urllib(muting: Muting, open_: Function, opener: object, url: Any, *a: Any, **k: Any) -> Any:
    address: str = getattr(url, "full_url", url)
    if not address.startswith("http"):
        return muting.resumed(open_)(opener, url, *a, **k)
    muting.skipped = f"a request to {address.partition('?')[0]}"
    return addinfourl(io.BytesIO(), Message(), address, 200)


def _send(muting: Muting, send: Function, channel: socket.socket, data: bytes, *a: Any) -> Any:
    if channel.type == socket.SOCK_DGRAM:
        return len(data)
    if not (peer := channel.getpeername()):  # One of a pair, by which an event loop wakes itself.
        return send(channel, data, *a)
    refuse(f"Training sends data to {peer}, and so would a shadow. {ADVICE}", muting)


def _connect(muting: Muting, connect: Function, channel: socket.socket, address: Any) -> Any:
    if channel.type == socket.SOCK_DGRAM:  # That sends nothing yet.
        return connect(channel, address)
    return refused(muting, connect, address)


def _kill(muting: Muting, kill: Function, process: int, number: int) -> Any:
    is_harmless = process == os.getpid() or not number
    return kill(process, number) if is_harmless else refused(muting, kill, process)


EFFECTS = {
    "torch.utils.data:DataLoader.__iter__": Diversion(_iterate),
    "threading:Thread.start": Diversion(_start_thread),
    "concurrent.futures.thread:ThreadPoolExecutor.submit": Diversion(
        _submit, for_all=_submit_for_all
    ),
    "concurrent.futures.process:ProcessPoolExecutor.submit": Diversion(_submit),
    "multiprocessing.process:BaseProcess.start": Diversion(_start_process),
    **{
        f"multiprocessing.pool:Pool.{name}": Diversion(_in_own_pool, for_all=_submit_for_all)
        for name in ("apply_async", "_map_async", "imap", "imap_unordered")
    },
    "subprocess:Popen.__init__": Diversion(_popen),
    "os:system": Diversion(_system),
    "requests:Session.send": Diversion(_requests),
    "httpx:Client.send": Diversion(_httpx),
    "urllib.request:OpenerDirector.open": Diversion(_urllib),
    **{
        f"socket:socket.{name}": Diversion(_send)
        for name in ("send", "sendall", "sendto", "sendmsg")
    },
    **{f"socket:socket.{name}": Diversion(_connect) for name in ("connect", "connect_ex")},
    "os:kill": Diversion(_kill),
    "signal:signal": Diversion(lambda muting, _, number, handler: signal.getsignal(number)),
    **{f"os:{name}": Diversion(refused) for name in _REFUSED_IN_OS},
    "builtins:input": Diversion(refused),
    "ssl:SSLSocket.send": Diversion(_send),
    "warnings:_showwarnmsg": Diversion(None),
    **dict.fromkeys(
        [
            *(f"logging:Logger.{name}" for name in ("handle", "addHandler", "removeHandler")),
            *("loguru._logger:Logger._log", "loguru._logger:Logger.add"),
            *("os:_Environ.__setitem__", "os:_Environ.__delitem__"),
            "concurrent.futures.thread:ThreadPoolExecutor.shutdown",
            "concurrent.futures.process:ProcessPoolExecutor.shutdown",
            *("builtins:breakpoint", "atexit:register", "matplotlib.pyplot:show"),
            *("IPython.display:display", "IPython.display:clear_output"),
            "tensorboard.summary.writer.event_file_writer:EventFileWriter.add_event",
            *("ray.train:report", "ray.tune:report", "ipywidgets.widgets.widget:Widget.open"),
            *("os:putenv", "os:unsetenv", "syslog:syslog", "webbrowser:open"),
            *("signal:alarm", "signal:setitimer"),
        ],
        SKIPPED,
    ),
}
