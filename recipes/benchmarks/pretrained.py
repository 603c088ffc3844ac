"""Fine-tunes of pretrained networks, small enough for a CPU. The weights download by name.

Only the top of each network trains. A source runs the frozen part once, and gives its output as the
examples' inputs; the network of the same task is the rest.
"""

import copy
import string
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchstab.recipes.benchmarks.harness import import_extra
from torchstab.recipes.benchmarks.sources import Examples, Folders, Pool, read_fashion_mnist
from torchstab.recipes.datasets.small_data import load_sequence

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "resnet18.a1_in1k"
DISTILGPT2 = "distilbert/distilgpt2"
TOKENS = 16
TRAINED_LAYERS = 2
"""Of MiniLM's six."""
WORDNET_TOPICS = ("04", "05", "06", "10", "13", "15", "18", "20")
"""WordNet's files of acts, animals, artifacts, communication, food, places, people and plants."""


@dataclass(frozen=True)
class Fortunes:
    """Which of these files of Debian's `fortunes` a saying is from, by its first 16 tokens."""

    topics: tuple[str, ...]

    def pool(self, folders: Folders) -> Pool:
        if missing := [topic for topic in self.topics if not (folders.fortunes / topic).exists()]:
            raise ValueError(
                f"{folders.fortunes} does not hold the file {missing[0]!r}. Install Debian's "
                f"fortunes, or pass --fortunes with the folder of its files."
            )
        labels = {
            " ".join(saying.split()): label
            for label, topic in enumerate(self.topics)
            for saying in (folders.fortunes / topic).read_text("utf-8").split("\n%\n")[:300]
            if saying.strip()
        }
        states = _minilm_states(list(labels), TRAINED_LAYERS)
        return Pool(Examples(states, torch.tensor(list(labels.values()))))


@dataclass(frozen=True)
class Definitions:
    """The topic of a noun, from the first tokens of its definition in WordNet, through MiniLM.

    The inputs are the encoder's embeddings, or with `fine_tune` the states below its top layers.
    """

    half: int
    each: int = 500
    fine_tune: bool = False

    def pool(self, folders: Folders) -> Pool:
        if not (path := folders.wordnet / "data.noun").exists():
            raise ValueError(
                f"{folders.wordnet} does not hold WordNet's data.noun. Install Debian's "
                f"wordnet-base, or pass --wordnet with the folder of WordNet 3.0's files."
            )
        topic_of = {
            line.partition(" | ")[2].partition(";")[0].strip(): line.split()[1]
            for line in path.read_text("utf-8").splitlines()
            if not line.startswith(" ")
        }
        texts: list[str] = []
        for topic in WORDNET_TOPICS:
            own = [text for text, found in topic_of.items() if found == topic][self.half :: 2]
            texts += [own[place * len(own) // self.each] for place in range(self.each)]
        states = _minilm_states(texts, TRAINED_LAYERS if self.fine_tune else 0)
        inputs = states if self.fine_tune else states.sum(1) / states.any(2).sum(1, keepdim=True)
        return Pool(Examples(inputs, torch.arange(len(texts)) // self.each))


class TopOfMiniLM(nn.Module):
    """The encoder's last two layers, mean pooling and a new head. Padding is a row of zeros."""

    def __init__(self, inputs: Tensor, outputs: int) -> None:
        super().__init__()
        self.layers = copy.deepcopy(_transformer(MINILM).encoder.layer[-TRAINED_LAYERS:]).train()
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

    def pool(self, folders: Folders) -> Pool:
        whole, net = read_fashion_mnist(folders.images), _resnet()
        images, labels = (part.chunk(2)[self.half][:1500] for part in whole)
        frozen = nn.Sequential(net.conv1, net.bn1, net.act1, net.maxpool, net.layer1, net.layer2)
        pixels = F.interpolate((images / 255 - 0.45) / 0.225, 48, mode="bilinear")
        batches = pixels.expand(-1, 3, -1, -1).split(100)
        return Pool(Examples(torch.cat([frozen(batch) for batch in batches]), labels))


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

    def pool(self, folders: Folders) -> Pool:
        passages = _tokens(self.name).unfold(0, TOKENS + 1, TOKENS + 1)[:300]
        states = _transformer(DISTILGPT2)(passages[:, :-1], output_hidden_states=True).hidden_states
        targets = torch.searchsorted(_vocabulary(), passages[:, 1:].contiguous())
        return Pool(Examples(states[-2], targets), is_text=True)


class TopOfDistilGPT2(nn.Module):
    """The language model's last block. The embeddings, which are also its head, stay frozen."""

    head: Tensor

    def __init__(self, inputs: Tensor, outputs: int) -> None:
        super().__init__()
        whole = _transformer(DISTILGPT2)
        self.top = copy.deepcopy(nn.Sequential(whole.h[-1], whole.ln_f)).train()
        self.register_buffer("head", whole.wte.weight.detach()[_vocabulary()], persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        return F.linear(self.top(states), self.head).transpose(1, 2)


def _minilm_states(texts: list[str], layers_left: int) -> Tensor:
    """Each token's state below the last `layers_left` layers. Padding is a row of zeros."""
    tokens = _tokenizer(MINILM)(
        texts, max_length=TOKENS, truncation=True, padding=True, return_tensors="pt"
    )
    ids, masks = tokens["input_ids"], tokens["attention_mask"]
    parts = [
        _transformer(MINILM)(*batch, output_hidden_states=True).hidden_states[-1 - layers_left]
        for batch in zip(ids.split(50), masks.split(50), strict=True)
    ]
    states: Tensor = torch.cat(parts) * masks[..., None]
    return states


@cache
def _vocabulary() -> Tensor:
    tokens: Tensor = torch.cat([_tokens("emma"), _tokens("persuasion")]).unique()
    return tokens


def _tokens(name: str) -> Tensor:
    text = "".join(f" {string.ascii_lowercase}"[code] for code in load_sequence(name).tolist())
    return torch.tensor(_tokenizer(DISTILGPT2)(text, verbose=False)["input_ids"])


@cache
def _transformer(name: str) -> Any:
    with torch.random.fork_rng([]):  # Else a trial would depend on whether it is the first.
        return import_extra("transformers").AutoModel.from_pretrained(name)


def _tokenizer(name: str) -> Any:
    return import_extra("transformers").AutoTokenizer.from_pretrained(name)


@cache
def _resnet() -> Any:
    with torch.random.fork_rng([]):
        return import_extra("timm").create_model(RESNET, pretrained=True).eval()
