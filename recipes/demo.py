"""The main job on real images: a stop, an estimate, wrong labels, and one example's influence."""

from pathlib import Path
from typing import Annotated

import lightning as L
import torch
import torch.nn.functional as F
import typer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor
from torchstab.optim import HeavyBall
from torchstab.recipes.datasets.fashion_mnist import CLASSES, load_fashion_mnist
from torchstab.recipes.output import tensorboard_command
from torchstab.recipes.progress import progress_display

WRONG_SHARE = 0.05


class Clothes(TensorDataset):
    """Embedded Fashion-MNIST images, some of which are given a wrong label on purpose."""

    classes = CLASSES

    def __init__(self, images: Tensor, labels: Tensor, generator: torch.Generator) -> None:
        self.images, self.true_labels = (images / 255 - 0.29) / 0.35, labels
        count = len(labels)
        self.is_wrong = torch.randperm(count, generator=generator) < WRONG_SHARE * count
        shift = torch.randint(1, len(CLASSES), (count,), generator=generator)
        self.labels = (labels + shift * self.is_wrong) % len(CLASSES)
        super().__init__(self.images, self.labels)


class Classifier(L.LightningModule):
    """An ordinary LightningModule, which knows nothing of shadows."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(28 * 28, 128)
        self.dropout = nn.Dropout(0.3)
        self.output = nn.Linear(128, len(CLASSES))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.output(self.dropout(self.hidden(images.flatten(1)).relu()))
        return logits

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> HeavyBall:
        return HeavyBall(self.parameters(), lr=0.01, momentum=0.9)


def demo(
    logdir: Annotated[Path, typer.Option(help="Where the report and the logs go.")] = Path("runs"),
    epochs: Annotated[int, typer.Option(min=1, help="The most epochs to train.")] = 60,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
) -> None:
    """Train on 2,000 images with no validation set, and check the answers against the truth."""
    L.seed_everything(seed, verbose=False)
    torch.set_num_threads(1)  # On so small a model more threads only wait for one another.
    generator = torch.Generator().manual_seed(seed)
    train, test = (Clothes(*load_fashion_mnist(split), generator) for split in ("train", "test"))
    print(
        f"Training on all of {len(train):,} Fashion-MNIST images, with no validation set. "
        f"{train.is_wrong.sum()} labels were made wrong on purpose.\n"
        f"Beside the model train five folds, a shadow with one image swapped, and a control.",
        flush=True,
    )
    audit = StabilityAudit(seed=seed)
    stopping = StabilityEarlyStopping(patience=6, seed=seed)
    monitor = StabilityMonitor(chaos_floor=True, seed=seed)
    logger = TensorBoardLogger(logdir, name="demo")
    model = Classifier()
    L.Trainer(
        callbacks=[monitor, stopping, audit, progress_display()],
        max_epochs=epochs,
        logger=logger,
        log_every_n_steps=5,
        devices=1,
        enable_checkpointing=False,
        enable_model_summary=False,
    ).fit(model, DataLoader(train, batch_size=80, shuffle=True))

    print(f"\n{audit.summary()}\n\nAgainst the truth, which the run never saw:")
    print(*_check_estimates(audit, model, test), _check_flags(audit, train), sep="\n")
    page = audit.save_report(Path(logger.log_dir, "report.html"))
    print(f"\nThe report, for a browser: {page}\nThe curves: {tensorboard_command(logdir)}")


@torch.no_grad()
def _check_estimates(audit: StabilityAudit, model: Classifier, test: Clothes) -> list[str]:
    """An estimate is of data like the training data, wrong labels and all."""
    logits = model.eval()(test.images)
    loss = float(F.cross_entropy(logits, test.labels))
    accuracy, true_accuracy = (
        float((logits.argmax(1) == labels).float().mean())
        for labels in (test.labels, test.true_labels)
    )
    estimates = audit.estimates()
    loss_place, accuracy_place = (
        "inside" if estimates[name].low <= value <= estimates[name].high else "outside"
        for name, value in (("loss", loss), ("accuracy", accuracy))
    )
    return [
        f"  On {len(test):,} test images with as many wrong labels: test loss {loss:.3f} "
        f"({loss_place} its interval), accuracy {accuracy:.1%} ({accuracy_place}).",
        f"  By their true labels the accuracy is {true_accuracy:.1%}.",
    ]


def _check_flags(audit: StabilityAudit, train: Clothes) -> str:
    examples = audit.examples().assign(is_planted=train.is_wrong.numpy())
    planted = examples["is_planted"].sum()
    flagged = examples.loc[examples["is_label_issue"], "is_planted"]
    suspects = examples.nsmallest(planted, "label_score")["is_planted"]
    return (
        f"  Of the {planted} planted wrong labels, {flagged.sum()} are among the {len(flagged)} "
        f"flagged, and {suspects.sum()} among the {planted} most suspect."
    )
