"""The columns that the Trainer drops from its training set are dropped from the studies' too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import Trainer

from torchstab.data.loaders import dataset_of, source_of
from torchstab.isolation.patches import Patches


def drop_unused_columns(trainer: Trainer, loader: object, patches: Patches) -> None:
    """Let `loader` collate examples that still have them: a probe's, or replacements."""
    had, has = (
        set(getattr(dataset, "column_names", None) or ())
        for dataset in (trainer.train_dataset, dataset_of(loader))
    )
    if has and had - has:
        source = source_of(loader)
        patches.set(source, "collate_fn", _WithoutColumns(source.collate_fn, had - has))


@dataclass
class _WithoutColumns:
    collate: Callable[[Any], Any]
    columns: set[str]

    def __call__(self, examples: list[dict[str, Any]]) -> Any:
        return self.collate(
            [{name: v for name, v in row.items() if name not in self.columns} for row in examples]
        )
