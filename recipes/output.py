"""Where the commands write, and what they print for the user to paste."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def versions(parent: Path) -> dict[int, Path]:
    """The folders `version_N` in `parent`, by number, from the oldest to the newest."""
    endings = {path.name.removeprefix("version_"): path for path in parent.glob("version_*")}
    return dict(sorted((int(end), path) for end, path in endings.items() if end.isdecimal()))


def new_version(parent: Path) -> Path:
    """Make the next folder `version_N` in `parent`, which no run has used."""
    number = max(versions(parent), default=-1)
    while True:
        number += 1
        folder = parent / f"version_{number}"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # Another run started at the same moment.
                folder.mkdir()
                return folder
        except OSError as error:
            raise ValueError(f"Cannot create {folder}: {error}. Pass another --logdir.") from error


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Have `path` hold either all that `write` writes, or what it held before."""
    partial = path.with_suffix(".partial")
    write(partial)
    partial.replace(path)


def quoted(argument: str | Path) -> str:
    """One argument, as the user's shell needs it."""
    text = str(argument)
    if isinstance(argument, Path) and text.startswith("-"):
        text = os.path.join(os.curdir, text)
    return subprocess.list2cmdline([text]) if os.name == "nt" else shlex.quote(text)


def torchstab_command() -> str:
    """What to type for `torchstab`."""
    return _program("torchstab", "torchstab.recipes.cli")


def tensorboard_command(logdir: Path) -> str:
    """The command that shows the runs in `logdir`."""
    return f"{_program('tensorboard', 'tensorboard.main')} --logdir {quoted(logdir)}"


def _program(name: str, module: str) -> str:
    """How to start a program of this Python's environment, which need not be activated."""
    script = shutil.which(name, path=sysconfig.get_path("scripts"))
    if script is None:
        return f"{quoted(sys.executable)} -m {module}"
    if script == shutil.which(name):
        return name
    path = Path(script)
    is_below = Path.cwd() in path.parent.parents
    return quoted(path.relative_to(Path.cwd()) if is_below else path)
