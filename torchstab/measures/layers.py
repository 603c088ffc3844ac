"""Grouping a model's parameters into few enough layers to read on one chart."""

import heapq
from collections.abc import Iterable

import numpy as np

MAX_LAYERS = 24

_Path = tuple[str, ...]


class LayerGroups:
    """Maps a parameter's name to a layer's. Deep models get blocks, or ranges such as `body.0-11`.

    It takes the model's parameter names, in their own order.
    """

    def __init__(self, names: Iterable[str]) -> None:
        modules = list(dict.fromkeys(map(_owner, names)))
        final: dict[str, list[_Path]] = {}
        # Split the largest group first, for as long as there is room.
        pending = [(-len(modules), modules)]
        while pending:
            _, group = heapq.heappop(pending)
            room = MAX_LAYERS - len(final) - len(pending)
            # Small groups that still wait need one place for each of their modules.
            wanted = sum(len(other) - 1 for _, other in pending)
            share = (
                room - wanted if 2 * wanted < room else room * len(group) // (len(group) + wanted)
            )
            children = _children(group)
            if 1 < len(children) <= room:
                for child in children:
                    heapq.heappush(pending, (-len(child), child))
            elif (len(children) > max(share, MAX_LAYERS // 2) and share >= 4) or _depth(group) == 0:
                final |= _ranges(children, _depth(group), max(share, 1))
            else:
                final[".".join(group[0][: _depth(group)])] = group
        self._layers = {module: label for label, group in final.items() for module in group}

    def __call__(self, parameter_name: str) -> str:
        owner = _owner(parameter_name)
        return self._layers.get(owner, ".".join(owner))


def _owner(parameter_name: str) -> _Path:
    path = [part for part in parameter_name.split(".") if part != "_orig_mod"]
    if "parametrizations" in path[1:]:
        return tuple(path[: path.index("parametrizations", 1)])
    return tuple(path[:-1] or path)


def _depth(group: list[_Path]) -> int:
    """The length of the path that all of a group's modules start with."""
    levels = list(zip(*group, strict=False))
    return next((i for i, level in enumerate(levels) if len(set(level)) > 1), len(levels))


def _children(group: list[_Path]) -> list[list[_Path]]:
    depth = _depth(group)
    children: dict[_Path, list[_Path]] = {}
    for module in group:
        children.setdefault(module[: depth + 1], []).append(module)
    return list(children.values())


def _ranges(children: list[list[_Path]], depth: int, count: int) -> dict[str, list[_Path]]:
    """Merge neighbouring children into `count` runs, named by their first and last."""
    ranges = {}
    for run in np.array_split(np.arange(len(children)), count):
        modules = [module for i in run for module in children[i]]
        label = ".".join(modules[0][: depth + 1])
        ranges[label if len(run) == 1 else f"{label}-{modules[-1][depth]}"] = modules
    return ranges
