"""Which of a folder's sub-folders are classes: not a data set's splits, nor a run's results."""

from __future__ import annotations

import re
from collections.abc import Collection
from itertools import permutations
from pathlib import Path

from torchstab.recipes.terminal import quoted
from torchstab.recipes.train.files import files_under, is_image, name_in, visible

_RESULT = re.compile(r"(^|/)(version_\d+|benchmark-\w+)/")
_LOG = re.compile(r"run\.json|events\.out\.tfevents\..*")
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(
    r"(?<![a-z])(test(ing)?|e?val(id)?(u?ation)?|dev)(set|data)?(?![a-z])", re.IGNORECASE
)


def is_output(folder: Path, outputs: Collection[Path]) -> bool:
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
