"""The examples, other than training's own batches, that studies take losses on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchstab.data.samples import Sample
from torchstab.errors import describe
from torchstab.studies.run import Run
from torchstab.swaps import DataChange

DEFAULT_PROBE_SIZE = 128


def choose_probe(run: Run, probe: Any, swaps: Sequence[DataChange], seed: int) -> Sample:
    """The user's `probe`, or else training examples that no swap touches."""
    if probe is not None:
        sample = Sample(run.data, probe, range(len(probe)))
        require_losses("probe", sample, run)
        return sample
    touched = {key for swap in swaps for key in swap.indices}
    touched |= {key for swap in swaps if swap.source is None for key in swap.replacements}
    keys = run.data.candidates
    size = min(len(keys), DEFAULT_PROBE_SIZE + len(touched))
    drawn = np.random.default_rng([seed, 1]).choice(len(keys), size, replace=False)
    untouched = [keys[i] for i in drawn if keys[i] not in touched][:DEFAULT_PROBE_SIZE]
    if not untouched:
        raise ValueError(
            "The swaps touch every training example, which leaves the default probe empty. "
            "Pass probe=, or use fewer swaps."
        )
    return Sample(run.data, run.data.examples, untouched)


def require_losses(name: str, sample: Sample, run: Run) -> None:
    """Raise unless the loss that works on training examples works on `sample`'s too."""
    if run.meter.problem is None:
        try:
            run.meter.tables(run.model, Sample(run.data, sample.dataset, sample.keys[:2]))
        except Exception as error:
            raise ValueError(
                f"The loss of {name}= cannot be taken ({describe(error)}). Its examples must have "
                f"the form of the training examples."
            ) from error
