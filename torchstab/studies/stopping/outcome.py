"""What early stopping has decided so far, and how to say it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchstab.studies.stopping.criteria import HELDOUT_LOSS, OPTIMIZATION_ERROR


@dataclass
class Outcome:
    """Plain values only: this goes into checkpoints."""

    best_epoch: int | None = None
    best_step: int | None = None
    stopped_epoch: int | None = None
    last_epoch: int | None = None
    last_position: float = 0.0
    """Of the last check, in epochs."""
    diverged: bool = False
    lost: str | None = None
    """Why the shadows have no more readings."""
    waited: bool = False
    """Whether the rule had fired at the last check."""
    annealing: bool = False
    ended: bool = False
    restored: bool = False
    rate: float = 0.0
    peak_rate: float = 0.0
    rate_varies: bool = False

    def follow(self, rate: float) -> None:
        """Note the learning rate of one step."""
        self.rate_varies |= self.peak_rate > 0 and rate != self.rate
        self.rate, self.peak_rate = rate, max(rate, self.peak_rate)

    def explain(self, rule: str, judged_by: str) -> str:
        """One or two sentences: why training stopped or did not, and which weights it kept."""
        if self.last_epoch is None:
            return "There has been no check."
        best = f"epoch {self.best_epoch} (step {self.best_step})"
        weights = f" Restored the weights of epoch {self.best_epoch}." if self.restored else ""
        return self._cause(rule, judged_by, best) + weights

    def _cause(self, rule: str, judged_by: str, best: str) -> str:
        stopped = f"Stopped at epoch {self.stopped_epoch}"
        went_on = f"Training {'ended at' if self.ended else 'is at'} epoch {self.last_epoch}"
        if self.diverged:
            return f"{went_on if self.stopped_epoch is None else stopped}: the model went NaN."
        if self.lost is not None:
            return f"{went_on}, and the rule could not judge it to the end. {self.lost}"
        if self.best_step is None:
            return f"{went_on} with nothing to judge: the swap was not met, or warmup lasted."
        if rule == "crossing":
            found = f"stability reached the optimization error at {best}"
        else:
            found = f"the {judged_by} has not improved since {best}"
        if self.stopped_epoch is not None:
            return f"{stopped}: {found}."
        if self.waited and self.annealing:
            return f"{went_on}, to let the learning-rate schedule finish, though {found}."
        if self.waited:
            return f"{went_on}, as it was asked to go on, though {found}."
        unfired = f"{went_on}, and the rule {'never fired' if self.ended else 'has not fired'}"
        if rule == "crossing":
            return (
                f"{unfired}: stability stayed below the optimization error. Train for longer, or "
                f"check that loss_floor can be reached."
            )
        return f"{unfired}: the {judged_by} was best at {best}."


def leak_note(history: Mapping[str, Sequence[tuple[int, float]]], floor: float) -> str | None:
    """A warning, if the held-out loss has fallen in step with the training loss."""
    heldout = history.get(HELDOUT_LOSS, ())
    if len(heldout) < 5:
        return None
    first, last = (history[OPTIMIZATION_ERROR][i][1] + floor for i in (0, -1))
    fall = first - last
    if fall > 0.2 * abs(first) and heldout[-1][1] - last < 0.1 * fall:
        return (
            "The held-out loss only tracks the training loss: either the model does not overfit "
            "yet, or the block leaks. If examples are related, pass groups= (one patient, "
            "document or user) or gap= (overlapping windows)."
        )
    return None
