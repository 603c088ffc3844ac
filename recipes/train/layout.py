"""Which files in a folder are images, and which sub-folders are classes, not splits or results."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from itertools import permutations
from pathlib import Path

from torchstab.recipes.output import quoted

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
    # Pillow cannot read these. They are pictures all the same, and must not be dropped quietly.
    *(".dcm", ".heic", ".heif", ".jxl"),
}
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
_RESULT = re.compile(r"(^|/)(version_\d+|benchmark-\w+)/")
_LOG = re.compile(r"run\.json|events\.out\.tfevents\..*")
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(
    r"(?<![a-z])(test(ing)?|e?val(id)?(u?ation)?|dev)(set|data)?(?![a-z])", re.IGNORECASE
)


def is_image(file: Path) -> bool:
    """Whether its name says so."""
    return file.suffix.lower() in _SUFFIXES


def visible(folder: Path) -> list[Path]:
    """What a person would see in a folder, in an order that is the same on every system."""
    entries = (e for e in folder.iterdir() if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS)
    return sorted(entries, key=lambda entry: name_in(folder, entry))


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The visible files at any depth."""
    real = folder.resolve()
    if any(seen.is_relative_to(real) for seen in above):  # A link that leads back up.
        return
    for entry in visible(folder):
        yield from files_under(entry, (*above, real)) if entry.is_dir() else [entry]


def name_in(root: Path, path: Path) -> str:
    """The path below `root`, the same on macOS too, which stores accents apart."""
    return unicodedata.normalize("NFC", printable(path.relative_to(root).as_posix()))


def printable(path: str | Path) -> str:
    """A path as text, whatever its bytes."""
    return os.fsencode(path).decode(errors="backslashreplace")


def class_folders(root: Path, outputs: Collection[Path] = ()) -> list[Path]:
    """The sub-folders, but for those that hold `outputs` or earlier results."""
    if not root.is_dir():
        raise ValueError(
            f"{root} is not a folder. Pass one with a sub-folder of images for each class."
        )
    return [entry for entry in visible(root) if entry.is_dir() and not _is_output(entry, outputs)]


def _is_output(folder: Path, outputs: Collection[Path]) -> bool:
    """Whether this command or an earlier one writes in a folder, and its only images are theirs."""
    has_logs = False
    for file in files_under(folder):
        if is_image(file) and not _RESULT.search(name_in(folder, file)):
            return False
        has_logs = has_logs or bool(_LOG.fullmatch(file.name))
    return has_logs or any(output.resolve().is_relative_to(folder.resolve()) for output in outputs)


def refuse_splits(root: Path, folders: list[Path], grouped: bool) -> None:
    """Raise if `folders` look like a data set's splits, which would be learnt as its classes.

    Splits hold sub-folders of the same names. So may classes whose images are `grouped`, and then
    only groups one step deeper give splits away. Splits with no sub-folders show in their names.
    """
    names = {folder: _class_names(_unwrapped(folder), grouped) for folder in folders}
    splits = {
        folder
        for first, second in permutations([folder for folder in folders if names[folder]], 2)
        if len(names[first]) > 1 and 2 * len(names[first] & names[second]) > len(names[second])
        for folder in (first, second)
    }
    if 2 * len(splits) < len(folders):
        splits = _named_as_splits(folders)
    if not splits:
        return
    training, held_out, *_ = sorted(
        splits, key=lambda f: (not _TRAINING.search(f.name), -len(list(files_under(f))), f)
    )
    raise ValueError(
        f"{root} seems to hold splits ({name_in(root, training)}, {name_in(root, held_out)}), not "
        f"classes. Train on {quoted(_unwrapped(training))}, and pass --test "
        f"{quoted(_unwrapped(held_out))}. If they are classes, pass --no-split-check."
    )


def _named_as_splits(folders: list[Path]) -> set[Path]:
    training = {folder for folder in folders if _TRAINING.search(folder.name)}
    held_out = {folder for folder in folders if _HELD_OUT.search(folder.name)} - training
    return training | held_out if training and held_out else set()


def _unwrapped(folder: Path) -> Path:
    """An archive often unpacks as train/train/..."""
    inner = _sub_folders(folder)
    return inner[0] if len(inner) == 1 and len(_sub_folders(inner[0])) > 1 else folder


def _class_names(folder: Path, grouped: bool) -> set[str]:
    inner = (each for each in _sub_folders(folder) if not grouped or _sub_folders(each))
    return {name_in(folder, each).casefold() for each in inner}


def _sub_folders(folder: Path) -> list[Path]:
    """None, for a folder that is mostly images."""
    entries = visible(folder)
    inner = [entry for entry in entries if entry.is_dir()]
    return inner if len(inner) >= sum(map(is_image, entries)) else []
