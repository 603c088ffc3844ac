"""The name of every reading. Loggers, checkpoints and users' `monitor=` arguments rely on them."""

MONITOR = "stability/"
LAYERS = "stability_layers/"
STOPPING = "early_stopping/"
AUDIT = "audit/"
FINAL = "final/"
PREFIXES = (MONITOR, LAYERS, STOPPING, AUDIT)

DISTANCE = f"{MONITOR}parameter_distance"
NORMALIZED_DISTANCE = f"{MONITOR}normalized_distance"
CHAOS_FLOOR = f"{MONITOR}chaos_floor"
NOISE_FLOOR = f"{MONITOR}noise_floor"
SWAPS_MET = f"{MONITOR}swaps_met"
GROWTH_EXPONENT = f"{MONITOR}growth_exponent"
MAX_LOSS_CHANGE = f"{MONITOR}max_loss_change"
SWAPPED_EXAMPLE = f"{MONITOR}swapped_example"
PROBE_LOSS = f"{MONITOR}probe_loss"
DISTANCE_BOUND = f"{MONITOR}distance_bound"
LOSS_BOUND = f"{MONITOR}loss_bound"
CONVEX_REFERENCE = f"{MONITOR}convex_reference"

OPTIMIZATION_ERROR = f"{STOPPING}optimization_error"
STABILITY = f"{STOPPING}stability"
STOPPING_DISTANCE = f"{STOPPING}parameter_distance"
HELDOUT_LOSS = f"{STOPPING}heldout_loss"
HELDOUT_ERROR = f"{STOPPING}heldout_loss_stderr"
HELDOUT_METRIC = f"{STOPPING}heldout_metric"
SCORE = f"{STOPPING}score"
SCORE_MARGIN = f"{STOPPING}score_margin"
BEST_SCORE = f"{STOPPING}best_score"
TEMPERATURE = f"{STOPPING}temperature"

AUDIT_LOSS = f"{AUDIT}loss"
AUDIT_TRAIN_LOSS = f"{AUDIT}train_loss"
AUDIT_GAP = f"{AUDIT}gap"
AUDIT_ACCURACY = f"{AUDIT}accuracy"
AUDIT_METRIC = f"{AUDIT}metric"

ON_PROGRESS_BAR = {
    DISTANCE: "distance",
    HELDOUT_LOSS: "heldout_loss",
    STABILITY: "stability",
    AUDIT_GAP: "gap",
}
"""A study shows the first of these that it has read, under the short name."""


def extremes(tag: str) -> tuple[str, str]:
    """The tags of the least and the greatest value over several shadows."""
    return f"{tag}_min", f"{tag}_max"


def interval(tag: str) -> tuple[str, str]:
    """The tags of the two ends of an estimate's 95% interval."""
    return f"{tag}_low", f"{tag}_high"


def is_ours(tag: str | None) -> bool:
    """Whether `tag` names one of torchstab's readings."""
    return tag is not None and tag.startswith(PREFIXES)
