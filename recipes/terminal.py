"""What the commands print for the user to paste."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path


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
