"""An MkDocs hook. The API reference is read from source, which must be laid out as installed."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent


def on_startup(command: str, dirty: bool) -> None:
    package = ROOT / "build" / "api" / "torchstab"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "torchstab", package)
    shutil.copytree(ROOT / "callbacks", package / "callbacks")
