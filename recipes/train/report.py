"""What a run found, with its examples named by file."""

from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor
from torchstab.recipes.train.images import ImageSet


def findings(
    monitor: StabilityMonitor, stopping: StabilityEarlyStopping, data: ImageSet
) -> list[str]:
    """The callbacks' summary, and the swapped and most affected examples."""
    names = [image.name for image in data.images]
    swapped = [
        f"{names[int(old)]} replaced by {names[int(new)]}"
        for swap in monitor.swaps
        for old, new in swap.pairs.items()
    ]
    affected = [f"{change:7.3g}  {names[int(key)]}" for key, change in monitor.most_affected]
    return [
        stopping.summary(),
        *_section("Swapped, one in each shadow", swapped),
        *_section("Most affected probe images, by change of loss at the last check", affected),
    ]


def appendix(stopping: StabilityEarlyStopping, data: ImageSet) -> list[str]:
    """The lists that are too long for the screen."""
    taken_out = [data.images[int(key)].name for swap in stopping.swaps for key in swap.indices]
    return [
        *_section("Swapped out of the stopping rule's shadow", taken_out),
        *_section("Skipped, as they are not images in a class's folder", data.skipped),
    ]


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"\n{title}:", *(f"  {line}" for line in lines)] if lines else []
