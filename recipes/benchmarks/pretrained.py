"""Fine-tunes of pretrained networks, small enough for a CPU. The weights download by name.

Only the top of each network trains. A source runs the frozen part once, and gives its output as the
examples' inputs; the network of the same task is the rest.
"""

import copy
import importlib
import string
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchstab.recipes.benchmarks.data import (
    Draw,
    Examples,
    Folders,
    divide_unseen,
    read_fashion_mnist,
)
from torchstab.recipes.datasets.small_data import load_sequence

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "resnet18.a1_in1k"
DISTILGPT2 = "distilbert/distilgpt2"
TOKENS = 16
TRAINED_LAYERS = 2
"""Of MiniLM's six."""


@dataclass(frozen=True)
class Fortunes:
    """Which of these files of Debian's `fortunes` a saying is from, by its first 16 tokens."""

    topics: tuple[str, ...]
    gap = None

    def draw(self, size: int, generator: torch.Generator, folders: Folders) -> Draw:
        sayings = _encoded_fortunes(folders.fortunes, self.topics)
        return _draw(sayings, size, generator, len(self.topics))


class TopOfMiniLM(nn.Module):
    """The encoder's last two layers, mean pooling and a new head. Padding is a row of zeros."""

    def __init__(self, inputs: Tensor, outputs: int) -> None:
        super().__init__()
        self.layers = copy.deepcopy(transformer(MINILM).encoder.layer[-TRAINED_LAYERS:]).train()
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(inputs.shape[-1], outputs))

    def forward(self, states: Tensor) -> Tensor:
        real = states.any(-1)
        mask = torch.where(real, 0.0, -torch.inf)[:, None, None]
        for layer in self.layers:
            states = layer(states, mask)
        logits: Tensor = self.head((states * real[..., None]).sum(1) / real.sum(1, keepdim=True))
        return logits


@dataclass(frozen=True)
class Photos:
    """1,500 images from one half of Fashion-MNIST, at 48 x 48, through ResNet-18's second stage."""

    half: int
    gap = None

    def draw(self, size: int, generator: torch.Generator, folders: Folders) -> Draw:
        return _draw(_encoded_images(folders.images, self.half), size, generator, 10)


def top_of_resnet(inputs: Tensor, outputs: int) -> nn.Module:
    """ResNet-18's third stage, with its BatchNorm, and a new head."""
    stage = copy.deepcopy(_resnet().layer3).train().requires_grad_()
    return nn.Sequential(stage, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, outputs))


@dataclass(frozen=True)
class Novel:
    """Passages of 16 tokens that do not overlap. Each position predicts the next token.

    The vocabulary is cut down to the tokens of the two embedded novels.
    """

    name: str
    gap = None

    def draw(self, size: int, generator: torch.Generator, folders: Folders) -> Draw:
        passages = _encoded_novel(self.name)
        return _draw(passages, size, generator, len(_vocabulary()), unseen=200)


class TopOfDistilGPT2(nn.Module):
    """The language model's last block. The embeddings, which are also its head, stay frozen."""

    head: Tensor

    def __init__(self, inputs: Tensor, outputs: int) -> None:
        super().__init__()
        whole = transformer(DISTILGPT2)
        self.top = copy.deepcopy(nn.Sequential(whole.h[-1], whole.ln_f)).train()
        self.register_buffer("head", whole.wte.weight.detach()[_vocabulary()], persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        return F.linear(self.top(states), self.head).transpose(1, 2)


def _draw(
    pool: Examples, size: int, generator: torch.Generator, outputs: int, unseen: int = 700
) -> Draw:
    order = torch.randperm(len(pool.inputs), generator=generator)
    return Draw(pool.take(order[:size]), *divide_unseen(pool, order[size:][:unseen]), outputs)


@cache
@torch.no_grad()
def _encoded_fortunes(folder: Path, topics: tuple[str, ...]) -> Examples:
    if missing := [topic for topic in topics if not (folder / topic).exists()]:
        raise ValueError(
            f"{folder} does not hold the file {missing[0]!r}. Install Debian's fortunes, or pass "
            f"--fortunes with the folder of its files."
        )
    labels = {
        " ".join(saying.split()): label
        for label, topic in enumerate(topics)
        for saying in (folder / topic).read_text("utf-8").split("\n%\n")[:300]
        if saying.strip()
    }
    tokens = tokenizer(MINILM)(
        list(labels), max_length=TOKENS, truncation=True, padding=True, return_tensors="pt"
    )
    states = transformer(MINILM)(**tokens, output_hidden_states=True).hidden_states
    inputs = states[-1 - TRAINED_LAYERS] * tokens["attention_mask"][..., None]
    return Examples(inputs, torch.tensor(list(labels.values())))


@cache
@torch.no_grad()
def _encoded_images(folder: Path, half: int) -> Examples:
    images, labels = (part.chunk(2)[half][:1500] for part in read_fashion_mnist(folder, "train"))
    net = _resnet()
    frozen = nn.Sequential(net.conv1, net.bn1, net.act1, net.maxpool, net.layer1, net.layer2)
    pixels = F.interpolate((images / 255 - 0.45) / 0.225, 48, mode="bilinear").expand(-1, 3, -1, -1)
    return Examples(torch.cat([frozen(batch) for batch in pixels.split(100)]), labels)


@cache
@torch.no_grad()
def _encoded_novel(name: str) -> Examples:
    passages = _tokens(name).unfold(0, TOKENS + 1, TOKENS + 1)[:400]
    states = transformer(DISTILGPT2)(passages[:, :-1], output_hidden_states=True).hidden_states
    return Examples(states[-2], torch.searchsorted(_vocabulary(), passages[:, 1:].contiguous()))


@cache
def _vocabulary() -> Tensor:
    tokens: Tensor = torch.cat([_tokens("emma"), _tokens("persuasion")]).unique()
    return tokens


def _tokens(name: str) -> Tensor:
    text = "".join(f" {string.ascii_lowercase}"[code] for code in load_sequence(name).tolist())
    return torch.tensor(tokenizer(DISTILGPT2)(text, verbose=False)["input_ids"])


@cache
def transformer(name: str) -> Any:
    with torch.random.fork_rng([]):  # Else a trial would depend on whether it is the first.
        return optional("transformers").AutoModel.from_pretrained(name)


def tokenizer(name: str) -> Any:
    return optional("transformers").AutoTokenizer.from_pretrained(name)


@cache
def _resnet() -> Any:
    with torch.random.fork_rng([]):
        return optional("timm").create_model(RESNET, pretrained=True).eval()


def optional(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"The fine-tuning tasks need {name}. In the checkout: pip install '.[benchmarks]'"
        ) from error
