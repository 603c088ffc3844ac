"""What the studies need of the training loader's collate function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from torchstab.callbacks.huggingface.internals import LiveTrainer
from torchstab.data.loaders import dataset_of, source_of
from torchstab.isolation.patches import Patches


def complete_collator(trainer: LiveTrainer, loader: object, patches: Patches) -> None:
    """Give `loader` a collate function that makes the same batches, and serves studies too."""
    dataset = dataset_of(loader)
    if dataset is None:  # The tap will say why.
        return
    had, has = (
        set(getattr(d, "column_names", None) or ()) for d in (trainer.train_dataset, dataset)
    )
    candidates = (trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None))
    tokenizer = next((c for c in candidates if isinstance(c, PreTrainedTokenizerBase)), None)
    source = source_of(loader)
    collator = _Collator(source.collate_fn, had - has if has else set(), tokenizer)
    if collator.unused_columns or tokenizer is not None:
        patches.set(source, "collate_fn", collator)


@dataclass
class _Collator:
    collate: Callable[[Any], Any]
    unused_columns: set[str]
    """The Trainer has dropped them from its own data set, but a probe or a source has them."""
    tokenizer: PreTrainedTokenizerBase | None
    """Reports show examples as text through it."""

    def __call__(self, examples: Any) -> Any:
        if unused := self.unused_columns:
            examples = [{k: v for k, v in row.items() if k not in unused} for row in examples]
        return self.collate(examples)
