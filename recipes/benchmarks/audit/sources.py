"""Pools of real examples. A trial draws its training and its test examples from one pool.

A pool's `half` is 0 for the development tasks and 1 for the evaluation tasks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchstab.recipes.benchmarks import pretrained
from torchstab.recipes.benchmarks.data import Examples, halved_fashion_mnist, standardize_table
from torchstab.recipes.datasets.small_data import load_sequence, load_table

TOPICS = ("04", "05", "06", "10", "13", "15", "18", "20")
"""WordNet's files of acts, animals, artifacts, communication, food, places, people and plants."""


class Folders(NamedTuple):
    """Where the data lies that does not ship with torchstab. The defaults are Debian's."""

    images: Path = Path("/usr/share/datasets/fashion-mnist")
    wordnet: Path = Path("/usr/share/wordnet")


class Source(Protocol):
    def pool(self, folders: Folders) -> Examples: ...


@dataclass(frozen=True)
class Images:
    """Fashion-MNIST's training images, at 14 x 14."""

    half: int

    def pool(self, folders: Folders) -> Examples:
        whole = halved_fashion_mnist(folders.images, "train")
        return Examples(*(part.chunk(2)[self.half] for part in whole))


@dataclass(frozen=True)
class Table:
    """A table, or one half of it, standardized. `relabel` makes the targets."""

    name: str
    half: int | None = None
    relabel: Callable[[Tensor], Tensor] = torch.clone

    def pool(self, folders: Folders) -> Examples:
        inputs, targets = load_table(self.name)
        if self.half is not None:
            inputs, targets = inputs.chunk(2)[self.half], targets.chunk(2)[self.half]
        return standardize_table(inputs, self.relabel(targets), slice(None))


@dataclass(frozen=True)
class Novel:
    """Passages of 13 characters that do not overlap. Each position predicts the next."""

    name: str

    def pool(self, folders: Folders) -> Examples:
        passages = load_sequence(self.name).unfold(0, 13, 13)
        return Examples(passages[:, :-1], passages[:, 1:])


@dataclass(frozen=True)
class Definitions:
    """The topic of a noun, from the first tokens of its definition in WordNet, through MiniLM.

    The inputs are the encoder's embeddings, or with `fine_tune` the states below its top layers.
    """

    half: int
    each: int = 500
    fine_tune: bool = False

    def pool(self, folders: Folders) -> Examples:
        return _definitions(folders.wordnet, self.half, self.each, self.fine_tune)


@cache
@torch.no_grad()
def _definitions(folder: Path, half: int, each: int, fine_tune: bool) -> Examples:
    texts, labels = _read_wordnet(folder, half, each)
    tokenizer, encoder = (
        pretrained.tokenizer(pretrained.MINILM),
        pretrained.transformer(pretrained.MINILM),
    )
    tokens = tokenizer(
        texts, max_length=pretrained.TOKENS, truncation=True, padding=True, return_tensors="pt"
    )
    layer = -1 - pretrained.TRAINED_LAYERS if fine_tune else -1
    parts = []
    for ids, mask in zip(
        tokens["input_ids"].split(50), tokens["attention_mask"].split(50), strict=True
    ):
        states = (
            encoder(ids, mask, output_hidden_states=True).hidden_states[layer] * mask[..., None]
        )
        parts.append(states if fine_tune else states.sum(1) / mask.sum(1, keepdim=True))
    return Examples(torch.cat(parts), labels)


def _read_wordnet(folder: Path, half: int, each: int) -> tuple[list[str], Tensor]:
    if not (path := folder / "data.noun").exists():
        raise ValueError(
            f"{folder} does not hold WordNet's data.noun. Install Debian's wordnet-base, or pass "
            f"--wordnet with the folder of WordNet 3.0's files."
        )
    topic_of = {
        line.partition(" | ")[2].partition(";")[0].strip(): line.split()[1]
        for line in path.read_text("utf-8").splitlines()
        if not line.startswith(" ")
    }
    texts: list[str] = []
    for topic in TOPICS:
        own = [text for text, found in topic_of.items() if found == topic][half::2]
        texts += [own[place * len(own) // each] for place in range(each)]
    return texts, torch.arange(len(TOPICS)).repeat_interleave(each)
