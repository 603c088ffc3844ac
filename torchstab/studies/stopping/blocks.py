"""Which examples the default rule is judged on: its own blocks, or an audit's folds."""

from __future__ import annotations

from collections.abc import Sequence

from torchstab.data.blocks import BlockPlan
from torchstab.data.samples import Sample
from torchstab.data.splitter import Block
from torchstab.data.training import TrainingData
from torchstab.studies.audit import Audit
from torchstab.studies.heldout import HeldOut
from torchstab.studies.run import Run
from torchstab.studies.study import Study
from torchstab.swaps import Key, Swap


class BlockChoice:
    """Chooses the blocks when a run is planned, and gives their tables when it begins.

    Attributes:
        audit: The audit whose folds serve as the blocks, if any.
    """

    def __init__(self, plan: BlockPlan) -> None:
        self.plan = plan
        self.audit: Audit | None = None
        self._blocks: list[Block] = []

    def named_keys(self) -> list[Key]:
        """The training examples that `block=` names."""
        swap = self.plan.block
        is_own = isinstance(swap, Swap) and swap.source is None
        return self.plan.named + list(
            swap.replacements if isinstance(swap, Swap) and is_own else ()
        )

    def choose(
        self, data: TrainingData, companions: Sequence[Study], earlier: Sequence[Swap]
    ) -> list[Swap]:
        """The swaps that need a shadow. `earlier` are stored ones to go on with, if they fit."""
        self.audit, self._blocks = None, []
        if self._is_unspecified() and not self.plan.can_resume(data, earlier):
            self.audit = next((study for study in companions if isinstance(study, Audit)), None)
        if self.audit is None:
            self._blocks = self.plan.draw(data, earlier).blocks
        return [block.swap for block in self._blocks]

    def heldout(self, run: Run) -> HeldOut:
        """The tables of the chosen blocks."""
        if self.audit is not None:
            return self.audit.heldout(run)
        dataset = run.data.scored
        samples = [Sample(run.data, dataset, block.scored) for block in self._blocks]
        return HeldOut(run.meter, self._blocks, samples)

    def _is_unspecified(self) -> bool:
        plan = self.plan
        return plan.blocks == 1 and plan.block is None and plan.replacements is None
