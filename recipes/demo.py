"""The main job on real images: measure stability, and stop without a validation set."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import lightning as L
import torch
import torch.nn.functional as F
import typer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor
from torchstab.optim import HeavyBall
from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist

Example = tuple[Tensor, Tensor]


class Clothes(Dataset[Example]):
    """Embedded Fashion-MNIST images, mirrored at random if `augment`."""

    def __init__(self, images: Tensor, labels: Tensor, augment: bool = False) -> None:
        normalize = v2.Compose(
            [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.29], [0.35])]
        )
        self.images, self.labels = normalize(images), labels
        self.flip = v2.RandomHorizontalFlip(0.5 if augment else 0.0)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Example:
        return self.flip(self.images[index]), self.labels[index]


class Classifier(L.LightningModule):
    """An ordinary LightningModule, which knows nothing of shadows."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 5, stride=2)
        self.conv2 = nn.Conv2d(16, 32, 3, stride=2)
        self.hidden = nn.Linear(32 * 5 * 5, 64)
        self.output = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Any:
        features = self.conv2(self.conv1(images).relu()).relu()
        return self.output(self.hidden(features.flatten(1)).relu())

    def training_step(self, batch: Example, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> HeavyBall:
        return HeavyBall(self.parameters(), lr=0.03, momentum=0.9)


def demo(
    logdir: Annotated[Path, typer.Option(help="Where TensorBoard's files go.")] = Path("runs"),
    epochs: Annotated[int, typer.Option(min=1, help="The most epochs to train.")] = 25,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Train a small CNN on 2,000 images, with both callbacks."""
    L.seed_everything(seed, verbose=False)
    torch.set_num_threads(1)  # On so small a model more threads only wait for one another.
    images, labels = load_fashion_mnist("train")
    loader = DataLoader(Clothes(images, labels, augment=True), batch_size=64, shuffle=True)
    monitor = StabilityMonitor(chaos_floor=True, seed=seed)
    stopping = StabilityEarlyStopping(patience=4, seed=seed)
    logger = TensorBoardLogger(logdir, name="demo")
    model = Classifier()
    L.Trainer(
        callbacks=[monitor, stopping],
        max_epochs=epochs,
        logger=logger,
        log_every_n_steps=8,
        devices=1,
        enable_checkpointing=False,
        enable_model_summary=False,
    ).fit(model, loader)

    test = Clothes(*load_fashion_mnist("test"))
    with torch.no_grad():
        logits = model.eval()(test.images)
    loss, accuracy = F.cross_entropy(logits, test.labels), (logits.argmax(1) == test.labels).float()
    print(f"\n{monitor.summary()}\n")
    print(f"On {len(test):,} unseen images: test loss {loss:.3f}, accuracy {accuracy.mean():.1%}.")
    print(f"Wrote {logger.log_dir}. To see it: tensorboard --logdir {shlex.quote(str(logdir))}")
