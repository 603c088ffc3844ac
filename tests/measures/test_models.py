"""Losses of language models, and of models whose outputs exist only in train mode."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torchmetrics.classification import MulticlassAccuracy
from torchvision import models
from torchvision.models import detection

from tests.measures.harness import Metered, X, Y, seeded
from torchstab.measures import classes
from torchstab.measures.metrics import metric_scores
from torchstab.measures.table import Detail, Task

TEXTS = [torch.randint(1, 20, (3 + i * 7 % 11,), generator=seeded(i)) for i in range(30)]


def pad(texts):
    tokens = pad_sequence(texts, batch_first=True)
    return tokens, tokens.masked_fill(tokens == 0, -100)


def bigrams():
    torch.manual_seed(0)
    return nn.Embedding(20, 20)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def masked(logits, labels):
    losses = F.cross_entropy(logits.mT, labels.clamp(min=0), reduction="none")
    losses *= labels >= 0
    return losses.sum() / (labels >= 0).sum()


def gathered(logits, labels):
    picked = logits.log_softmax(2).gather(2, labels.clamp(min=0)[..., None])[..., 0]
    return -(picked * (labels >= 0)).sum() / (labels >= 0).sum()


def written_out(logits, labels):
    losses = logits.logsumexp(2) - logits.gather(2, labels.clamp(min=0)[..., None])[..., 0]
    return (losses * (labels >= 0)).sum() / (labels >= 0).sum()


TOKEN_LOSSES = {
    "flat": flat,
    "classes second": lambda logits, labels: F.cross_entropy(logits.mT, labels),
    "time major": lambda logits, labels: flat(logits.transpose(0, 1), labels.T),
    "indexed": lambda logits, labels: F.cross_entropy(logits[labels >= 0], labels[labels >= 0]),
    "counted": lambda logits, labels: flat(logits, labels, reduction="sum") / (labels >= 0).sum(),
    "masked": masked,
    "gathered": gathered,
    "written out": written_out,
}


@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_a_language_models_loss_is_a_mean_over_tokens(name):
    def step(model, batch):
        return TOKEN_LOSSES[name](model(batch[0][:, :-1]), batch[1][:, 1:])

    metered = Metered(step, bigrams(), TEXTS, collate_fn=pad)
    tokens, labels = pad(TEXTS)
    logits, labels = metered.model(tokens[:, :-1]).detach(), labels[:, 1:]
    assert metered.table().mean == pytest.approx(flat(logits, labels).item(), rel=1e-5)
    table = metered.table(Detail.OWN_LOSSES)
    assert table.weights.tolist() == [len(text) - 1 for text in TEXTS]
    alone = [F.cross_entropy(*pair) for pair in zip(logits, labels, strict=True)]
    assert_close(table.losses.float(), torch.stack(alone))
    if name == "written out":
        return
    table = metered.table(Detail.CLASSES)
    assert table.task is Task.TOKENS
    best = classes.best_temperature(table)
    least = min(flat(logits / t, labels).item() for t in torch.logspace(0, 1.05, 100))
    assert classes.tempered(table, best).mean == pytest.approx(least, rel=1e-4)
    right = (logits.argmax(2) == labels)[labels >= 0].double().mean().item()
    assert classes.accuracy(table).mean == pytest.approx(right)
    metric = MulticlassAccuracy(20, average="micro")
    assert metric_scores(metered.table(Detail.OUTPUTS), metric).mean == pytest.approx(right)


def test_a_mean_of_each_texts_mean_weighs_texts_equally():
    def step(model, batch):
        losses = F.cross_entropy(model(batch[0]).mT, batch[1], reduction="none")
        return (losses.sum(1) / (batch[1] >= 0).sum(1)).mean()

    metered = Metered(step, bigrams(), TEXTS, collate_fn=pad)
    assert metered.table().mean == pytest.approx(step(metered.model, pad(TEXTS)).item(), rel=1e-5)


@pytest.mark.parametrize("sorts", [False, True])
def test_outputs_stay_with_their_texts_when_padding_counts_and_batches_are_sorted(sorts):
    def collate(texts):
        tokens, _ = pad(sorted(texts, key=len) if sorts else texts)
        return tokens, tokens[:, 0]

    def step(model, batch):
        return F.cross_entropy(model(batch[0]).mean(1), batch[1])

    metered = Metered(step, bigrams(), TEXTS, collate_fn=collate)
    table = metered.table(Detail.CLASSES)
    assert sorts or (len(metered.batches), table.batches) == (4, None)
    assert table.targets.tolist() == [text[0] for text in TEXTS]


def test_masks_drawn_in_the_collate_function_are_the_same_at_every_check():
    def mask(texts):
        tokens, labels = pad(texts)
        hidden = torch.rand(tokens.shape) < 0.15
        return tokens.masked_fill(hidden, 0), labels.masked_fill(~hidden, -100)

    metered = Metered(lambda m, b: flat(m(b[0]), b[1]), bigrams(), TEXTS, collate_fn=mask)
    table = metered.table(Detail.CLASSES)
    labels = torch.cat([batch[1].flatten() for batch in metered.batches])
    hidden = labels[labels >= 0]
    expected = F.cross_entropy(metered.model(0 * hidden), hidden).item()
    assert table.mean == pytest.approx(expected, rel=1e-5)
    assert classes.tempered(table, 1.0).mean == pytest.approx(expected, rel=1e-5)
    assert metered.table().mean == table.mean


@pytest.mark.parametrize("counts_items", [False, True])
def test_a_hugging_face_causal_model(counts_items):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=20, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )

    def step(model, batch):
        count = {"num_items_in_batch": (batch[1][:, 1:] >= 0).sum()} if counts_items else {}
        return model(batch[0], attention_mask=batch[1] >= 0, labels=batch[1], **count)

    metered = Metered(step, transformers.GPT2LMHeadModel(config).eval(), TEXTS, collate_fn=pad)
    table = metered.table(Detail.OWN_LOSSES | Detail.CLASSES)
    assert len(metered.batches) <= 10
    assert table.weights.tolist() == [len(text) - 1 for text in TEXTS]
    assert table.mean == pytest.approx(step(metered.model, pad(TEXTS)).loss.item(), rel=1e-5)
    assert classes.tempered(table, 1.0).mean == pytest.approx(table.mean, rel=1e-5)


def test_the_label_smoothing_of_transformers_is_a_classifiers_loss():
    smooth = pytest.importorskip("transformers.trainer_pt_utils").LabelSmoother(0.1)
    metered = Metered(lambda m, b: smooth([m(b[0])], b[1]), bigrams(), TEXTS, collate_fn=pad)
    table, (tokens, labels) = metered.table(Detail.CLASSES), pad(TEXTS)
    logits = metered.model(tokens).detach()
    assert table.mean == pytest.approx(flat(logits, labels, label_smoothing=0.1).item(), rel=1e-5)
    assert classes.tempered(table, 1.0).mean == pytest.approx(flat(logits, labels).item(), rel=1e-5)


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.main, self.side = nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, x):
        hidden = F.dropout(self.body(x), training=self.training)
        return (self.side(hidden), self.main(hidden)) if self.training else self.main(hidden)


def test_an_auxiliary_head_counts_in_the_loss_with_dropout_and_batch_norm_in_eval_mode():
    def step(model, batch):
        side, main = model(batch[0])
        return 0.4 * F.cross_entropy(side, batch[1]) + F.cross_entropy(main, batch[1])

    metered = Metered(step, Auxiliary().eval())
    model, table = metered.model, metered.table(Detail.OWN_LOSSES | Detail.CLASSES)
    main, side = (
        F.cross_entropy(head(model.body(X)), Y, reduction="none")
        for head in (model.main, model.side)
    )
    assert_close(table.losses.float(), main + 0.4 * side)
    assert_close(table.outputs, model(X))


def with_training_outputs(model):
    model = copy.deepcopy(model).train()
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.BatchNorm2d):
            module.eval()
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("build", "side"), [(models.googlenet, 64), (models.inception_v3, 299)])
def test_torchvisions_classifiers_with_auxiliary_heads(build, side):
    def step(model, batch):
        main, *others = model(batch[0])
        losses = [F.cross_entropy(logits, batch[1]) for logits in (main, *others)]
        return losses[0] + 0.3 * sum(losses[1:])

    data = torch.randn(3, 3, side, side, generator=seeded()), Y[:3]
    metered = Metered(step, build(num_classes=3, init_weights=False).eval(), data, batch_size=3)
    table = metered.table(Detail.CLASSES)
    with torch.no_grad():
        expected = step(with_training_outputs(metered.model), data).item()
        assert table.mean == pytest.approx(expected, rel=1e-4)
        assert_close(table.outputs, metered.model(data[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        detection.fasterrcnn_mobilenet_v3_large_320_fpn,
        detection.retinanet_resnet50_fpn,
        detection.ssdlite320_mobilenet_v3_large,
    ],
)
def test_torchvisions_detectors(build):
    def step(model, batch):
        return sum(model(*batch).values())

    def example(i):
        boxes = torch.tensor([[4.0, 4, 30 + i, 40], [20, 10, 60, 50 + i]])[: 1 + i % 2]
        image = torch.rand(3, 64, 64, generator=seeded(i))
        return image, {"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.long)}

    torch.manual_seed(0)
    sizes = {} if "ssd" in build.__name__ else {"min_size": 64, "max_size": 64}
    model = build(weights_backbone=None, num_classes=2, **sizes).eval()
    data = [example(i) for i in range(4)]
    metered = Metered(step, model, data, 2, collate_fn=lambda rows: list(zip(*rows, strict=True)))
    assert (metered.meter.problem, metered.meter.task) == (None, Task.OTHER)
    table, reference = metered.table(), with_training_outputs(model)
    torch.manual_seed(0)
    with torch.no_grad():
        losses = torch.stack([step(reference, batch) for batch in metered.batches])
    assert table.mean == pytest.approx(losses.mean().item(), rel=1e-4)
