"""A table holds the model's own predictions and the examples' own labels, under any loss."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import Dataset, default_collate
from torchvision.ops import sigmoid_focal_loss
from torchvision.transforms import v2

from tests.measures.harness import Metered, X, Y, mlp, seeded
from torchstab.answers.task import Task
from torchstab.measures.table import Detail

PRIOR = torch.tensor([0.8, 0.15, 0.05]).log()
EVERYTHING = Detail.OWN_LOSSES | Detail.CLASSES


def hot(labels):
    return F.one_hot(labels, 3).float()


def plain(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def angular_margin(logits, y):
    cosines = logits.tanh()
    return F.cross_entropy(
        30 * torch.where(hot(y).bool(), (cosines.acos() + 0.5).cos(), cosines), y
    )


def margin_in_place(logits, y):
    logits[range(len(y)), y] -= 2.0
    return F.cross_entropy(logits, y)


def focal(logits, y):
    likelihood = logits.softmax(1)[torch.arange(len(y)), y]
    return (-((1 - likelihood) ** 2) * likelihood.log()).mean()


CLASS_LOSSES = {
    "angular margin": angular_margin,
    "margin in place": margin_in_place,
    "prior": lambda z, y: F.cross_entropy(z + PRIOR, y),
    "prior in place": lambda z, y: F.cross_entropy(z.add_(PRIOR), y),
    "prior, weights and smoothing": lambda z, y: F.cross_entropy(
        z + PRIOR, y, torch.tensor([1, 50.0, 1]), label_smoothing=0.2
    ),
    "temperature": lambda z, y: F.cross_entropy(z / 0.1, y),
    "normalised logits": lambda z, y: F.cross_entropy(F.normalize(z) * 10, y),
    "focal": focal,
    "focal with a prior": lambda z, y: focal(z + PRIOR, y),
    "soft targets": lambda z, y: -(z.log_softmax(1) * (0.9 * hot(y) + 0.1 / 3)).sum(1).mean(),
    "smoothed by hand": lambda z, y: F.cross_entropy(z, 0.9 * hot(y) + 0.1 / 3),
    "hinge": F.multi_margin_loss,
    "sigmoid": lambda z, y: F.binary_cross_entropy_with_logits(z, hot(y)),
    "sigmoid focal": lambda z, y: sigmoid_focal_loss(z, hot(y), reduction="mean"),
}


def assert_is_own(table, model, inputs=X, labels=Y):
    assert table.task is Task.MULTI_CLASS
    assert_close(table.outputs, model(inputs))
    assert torch.equal(table.targets, labels)
    assert table.counted.all()


@pytest.mark.parametrize("name", CLASS_LOSSES)
@pytest.mark.parametrize("labels", [Y, (torch.arange(45) == 44).long()], ids=["even", "rare"])
def test_the_prediction_is_the_models_own_output(name, labels):
    metered = Metered(lambda m, b: CLASS_LOSSES[name](m(b[0]), b[1]), data=(X, labels))
    table = metered.table(Detail.CLASSES)
    assert_is_own(table, metered.model, labels=labels)
    assert len(metered.batches) <= 20
    assert table.mean == pytest.approx(CLASS_LOSSES[name](metered.model(X), labels).item(), 1e-5)
    assert "the model's output" in metered.meter.observations[0]
    assert "batch[1]" in metered.meter.observations[0]


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_model_that_ends_with_a_softmax_gives_log_probabilities(last):
    def step(model, batch):
        output = model(batch[0])[torch.arange(len(batch[1])), batch[1]]
        likelihood = output if isinstance(last, nn.Softmax) else output.exp()
        return (-((1 - likelihood) ** 2) * likelihood.log()).mean()

    table = Metered(step, nn.Sequential(mlp(), last)).table(Detail.CLASSES)
    assert_is_own(table, lambda x: mlp()(x).log_softmax(1))


class MarginHead(nn.Module):
    """Its one layer is given the labels, as in the usual code for faces and speakers."""

    def __init__(self, needs_labels, margin=0.3):
        super().__init__()
        self.body, self.centres = mlp(4), nn.Parameter(torch.randn(3, 4, generator=seeded()))
        self.needs_labels, self.margin = needs_labels, margin

    def cosines(self, x):
        return F.linear(F.normalize(self.body(x)), F.normalize(self.centres))

    def forward(self, x, y=None):
        if (y is None and not self.needs_labels) or not self.margin:
            return 10 * self.cosines(x)
        return 10 * (self.cosines(x) - self.margin * hot(y))


def with_labels(model, batch):
    return F.cross_entropy(model(*batch), batch[1])


def test_a_model_that_is_given_the_labels_is_called_without_them():
    metered = Metered(with_labels, MarginHead(needs_labels=False).eval())
    assert_is_own(metered.table(Detail.CLASSES), metered.model)


def test_an_output_that_needs_the_label_is_not_judged_until_predict_is_given():
    model = MarginHead(needs_labels=True).eval()
    metered = Metered(with_labels, model)
    table = metered.table(Detail.CLASSES)
    assert (table.task, table.outputs) == (Task.OTHER, None)
    assert table.mean == pytest.approx(with_labels(model, (X, Y)).item())
    assert "computed from the label" in metered.meter.observations[0]
    metered = Metered(with_labels, model, predict=lambda m, b: m.cosines(b[0]))
    assert_is_own(metered.table(Detail.CLASSES), model.cosines)


def test_a_margin_that_begins_late_is_noticed():
    metered = Metered(with_labels, MarginHead(needs_labels=False, margin=0).eval())
    metered.model.margin = 0.3
    assert_is_own(metered.table(Detail.CLASSES), metered.model)


@pytest.mark.parametrize(
    ("predict", "cause"),
    [
        (lambda m, b: m(b["image"]), "fails on a training batch"),
        (lambda m, b: m(b[0]).argmax(1), "a logit for each class"),
        (lambda m, b: m(b[0]) + hot(b[1]), "computed from the label"),
    ],
)
def test_a_predict_that_cannot_serve_is_refused_at_once(predict, cause):
    with pytest.raises(ValueError, match=cause):
        Metered(plain, predict=predict)


def test_predict_serves_where_the_loss_has_no_prediction():
    metered = Metered(lambda m, b: m(b[0]).var(1).mean(), predict=lambda m, b: -m(b[0]))
    assert_is_own(metered.table(Detail.CLASSES), lambda x: -metered.model(x))


def test_a_prediction_in_the_labels_own_units_is_set_against_them():
    prices = 100 + 10 * X[:, :3]
    metered = Metered(
        lambda m, b: F.mse_loss(m(b[0]), (b[1] - 100) / 10),
        data=(X, prices),
        predict=lambda m, b: 100 + 10 * m(b[0]),
    )
    table = metered.table(Detail.CLASSES)
    assert_close((table.outputs, table.targets), (100 + 10 * metered.model(X), prices))


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.deep, self.wide, self.frozen = mlp(), nn.Linear(6, 3), nn.Linear(6, 3)
        self.frozen.requires_grad_(False)
        self.bias = nn.Parameter(torch.tensor([1.0, 0.0, -1.0]))


@pytest.mark.parametrize(
    "logits",
    [
        lambda m, x: m.deep(x) + m.wide(x),
        lambda m, x: m.frozen(x) + m.deep(x),
        lambda m, x: m.deep(x) + m.bias,
        lambda m, x: -m.deep(x),
        lambda m, x: -torch.cdist(m.deep(x), torch.eye(3)) * m.bias.exp(),
    ],
)
def test_a_model_that_is_put_together_in_the_step_is_taken_whole(logits):
    metered = Metered(lambda m, b: F.cross_entropy(logits(m, b[0]), b[1]), Parts().eval())
    assert_is_own(metered.table(Detail.CLASSES), lambda x: logits(metered.model, x))
    table = Metered(lambda m, b: focal(logits(m, b[0]), b[1]), metered.model).table(Detail.CLASSES)
    assert table.task is Task.OTHER


def test_a_prior_in_a_layer_that_only_the_step_calls_is_left_out():
    class Prior(nn.Module):
        def forward(self, logits):
            return logits + PRIOR

    model = nn.ModuleDict({"net": mlp(), "prior": Prior()})
    metered = Metered(lambda m, b: F.cross_entropy(m.prior(m.net(b[0])), b[1]), model)
    assert_is_own(metered.table(Detail.CLASSES), model.net)


def test_a_margin_on_several_labels_is_not_taken_for_a_decoder():
    class Margins(nn.Linear):
        def forward(self, x, y):
            return super().forward(x) - (2 * y - 1)

    step = lambda m, b: F.binary_cross_entropy_with_logits(m(*b), b[1])  # noqa: E731
    assert Metered(step, Margins(6, 3), (X, (X[:, :3] > 0).float())).meter.task is Task.OTHER


def test_labels_that_the_data_set_blends_are_not_judged():
    class Blends(Dataset):
        def __len__(self):
            return 45

        def __getitem__(self, index):
            rows, share = [index, random.randrange(45)], torch.rand(2).softmax(0)
            return share @ X[rows], share @ hot(Y[rows])

    meter = Metered(plain, data=Blends()).meter
    assert meter.task is Task.OTHER
    assert "blends labels" in meter.observations[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_model_gives_its_own_output():
    model = nn.ModuleList([mlp()[0], torch.jit.script(mlp()[1:])])
    metered = Metered(lambda m, b: CLASS_LOSSES["prior"](m[1](m[0](b[0])), b[1]), model)
    assert_is_own(metered.table(Detail.CLASSES), mlp())


@pytest.mark.parametrize("loss", [lambda z, y: (1 - z * y).relu().mean(), F.soft_margin_loss])
def test_labels_of_minus_one_and_one_are_a_binary_models(loss):
    signs = 2.0 * (Y > 1) - 1
    table = Metered(lambda m, b: loss(m(b[0])[:, 0], b[1]), mlp(1), (X, signs)).table(EVERYTHING)
    assert table.task is Task.BINARY
    assert torch.equal(table.targets > 0.5, Y > 1)


def test_the_first_examples_may_all_be_masked():
    def step(model, batch):
        return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * batch[2]).mean()

    weights = (torch.arange(45) % 5).float()
    assert torch.equal(Metered(step, data=(X, Y, weights)).table(EVERYTHING).counted, weights > 0)


def test_of_two_heads_under_a_loss_written_by_hand_the_main_one_is_judged():
    metered = Metered(
        lambda m, b: focal(m.deep(b[0]), b[1]) + 0.3 * focal(m.wide(b[0]), b[1]), Parts().eval()
    )
    assert_is_own(metered.table(Detail.CLASSES), metered.model.deep)


def test_an_adversarially_trained_model_is_judged_on_the_examples_as_they_are():
    def step(model, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(plain(model, (x, batch[1])), x)
        return plain(model, (x.detach() + 0.1 * slope.sign(), batch[1]))

    metered = Metered(step)
    assert_is_own(metered.table(Detail.CLASSES), metered.model)


SHUFFLES = {
    "randperm": lambda x, y: (x[order := torch.randperm(len(x))], y[order]),
    "numpy": lambda x, y: (x[order := np.random.permutation(len(x)), :], y[order]),
    "flip": lambda x, y: (x.flip(0), y.flip(0)),
    "roll": lambda x, y: (x.roll(1, 0), y.roll(1, 0)),
    "python": lambda x, y: (x[order := random.sample(range(len(x)), len(x))], y[order]),
}


def mixup(x, y, shuffle, chance=1.0):
    if random.random() > chance:
        return x, hot(y)
    share, (other_x, other_y) = np.random.beta(1, 1), SHUFFLES[shuffle](x, y)
    return share * x + (1 - share) * other_x, share * hot(y) + (1 - share) * hot(other_y)


def assert_is_unmixed(metered):
    table, logits = metered.table(EVERYTHING), metered.model(X)
    assert_close(table.outputs, logits)
    assert torch.equal(table.targets.argmax(1) if table.targets.ndim > 1 else table.targets, Y)
    assert_close(table.losses.float(), F.cross_entropy(logits, Y, reduction="none"))


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("place", ["step", "collate"])
def test_mixup_is_turned_off(shuffle, place):
    if place == "step":
        metered = Metered(lambda m, b: plain(m, mixup(*b, shuffle)))
    else:
        metered = Metered(plain, collate_fn=lambda rows: mixup(*default_collate(rows), shuffle))
    assert_is_unmixed(metered)
    assert (len(metered.batches) < 45) == (shuffle != "python")


@pytest.mark.parametrize("first_chance", [0.0, 0.2])
def test_mixup_that_is_rare_or_begins_late_is_turned_off(first_chance):
    chance = [first_chance]
    metered = Metered(lambda m, b: plain(m, mixup(*b, "randperm", *chance)))
    chance[0] = 1.0
    assert_is_unmixed(metered)


def test_mixup_with_two_losses_is_turned_off():
    def step(model, batch):
        (x, y), share, order = batch, np.random.beta(1, 1), torch.randperm(len(batch[0]))
        logits = model(share * x + (1 - share) * x[order])
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])

    metered = Metered(step)
    assert_is_unmixed(metered)
    assert "Mixup is turned off" in metered.meter.observations[1]


def test_the_cutmix_of_torchvision_is_turned_off():
    mix = v2.RandomChoice([v2.CutMix(num_classes=3), v2.MixUp(num_classes=3)])

    def collate(rows):
        x, y = default_collate(rows)
        images, labels = mix(x.view(-1, 1, 2, 3), y)
        return images.flatten(1), labels

    assert_is_unmixed(Metered(plain, collate_fn=collate))


def test_a_shuffle_that_draws_negatives_is_left_as_it_is():
    def step(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1]) + (logits * logits.roll(1, 0)).mean()

    metered = Metered(step, batch_size=45, shuffle=False)
    table = metered.table(Detail.CLASSES)
    assert_is_own(table, metered.model)
    assert table.mean == pytest.approx(step(metered.model, (X, Y)).item())


def test_one_class_under_a_sigmoid_is_multi_label_once_an_example_has_two():
    def step(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

    metered = Metered(step, data=(X, hot(Y)))
    assert_is_own(metered.table(Detail.CLASSES), metered.model)
    labels = hot(Y)
    labels[43] = 1
    table = Metered(step, data=(X, labels)).table(Detail.CLASSES)
    assert table.task is Task.MULTI_LABEL
    assert torch.equal(table.targets, labels)


BITS = (torch.rand(45, 3, generator=seeded(3)) > 0.5).float()
VALUES = torch.randn(45, 3, generator=seeded(4))
KNOWN = torch.rand(45, 3, generator=seeded(5)) > 0.4
RARELY_UNKNOWN = (torch.arange(135) != 130).view(45, 3)
bce = F.binary_cross_entropy_with_logits

MASKED = {
    "as a weight": (BITS, lambda z, y, known: bce(z, y, weight=known.float())),
    "as a factor": (BITS, lambda z, y, known: (bce(z, y, reduction="none") * known).mean()),
    "as an index": (BITS, lambda z, y, known: bce(z[known], y[known])),
    "on both sides": (BITS, lambda z, y, known: bce(z * known, y * known)),
    "by hand": (BITS, lambda z, y, known: (F.softplus((1 - 2 * y) * z) * known).mean()),
    "squares, on both sides": (VALUES, lambda z, y, known: F.mse_loss(z * known, y * known)),
    "squares, as an index": (VALUES, lambda z, y, known: F.mse_loss(z[known], y[known])),
    "squares, as a weight": (VALUES, lambda z, y, known: F.mse_loss(z, y, weight=known.float())),
    "quantile": (VALUES, lambda z, y, known: (known * (y - z) * (0.9 - (y < z).float())).mean()),
}


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("known", [KNOWN, RARELY_UNKNOWN], ids=["often", "rarely"])
def test_a_mask_is_honoured_however_it_enters(name, known):
    labels, loss = MASKED[name]
    model = mlp()
    model[3].weight.data *= 100  # So sure that gradients vanish.
    metered = Metered(lambda m, b: loss(m(b[0]), *b[1:]), model, (X, labels, known))
    table = metered.table(Detail.CLASSES)
    assert table.task is (Task.MULTI_LABEL if labels is BITS else Task.REGRESSION)
    assert torch.equal(table.counted, known)
    assert_close(table.outputs[known], model(X)[known])
    assert torch.equal(table.targets[known], labels[known])
    assert torch.equal(table.left_out, ~known.any(1))


def test_a_class_of_no_weight_is_masked():
    weight = torch.tensor([0.0, 1.0, 2.0])
    metered = Metered(lambda m, b: F.cross_entropy(m(b[0]), b[1], weight))
    assert torch.equal(metered.table(Detail.CLASSES).counted, Y > 0)


def test_training_on_the_hardest_examples_is_no_mask():
    def step(model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return losses.topk(math.ceil(len(losses) / 2)).values.mean()

    metered = Metered(step)
    assert_is_own(metered.table(Detail.CLASSES), metered.model)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: (z.exp() - y * z).mean(),
        lambda z, y: ((z.logcumsumexp(0) - z) * (y > 0)).mean(),
    ],
    ids=["Poisson", "Cox"],
)
@pytest.mark.parametrize("most", [1, 2])
def test_a_rate_or_a_risk_is_not_taken_for_a_class(loss, most):
    metered = Metered(
        lambda m, b: loss(m(b[0])[:, 0], b[1]), mlp(1), (X, Y.clamp(max=most).float())
    )
    assert metered.meter.task is Task.OTHER


def test_pixels_keep_their_places_under_a_dice_loss():
    def dice(model, batch):
        p, y = model(batch[0]).softmax(1), hot(batch[1]).movedim(-1, 1)
        return 1 - (2 * (p * y).sum((0, 2, 3)) / (p + y).sum((0, 2, 3))).mean()

    images = torch.randn(12, 1, 3, 3, generator=seeded())
    masks = torch.randint(3, (12, 3, 3), generator=seeded())
    metered = Metered(dice, nn.Conv2d(1, 3, 1), (images, masks), batch_size=4)
    table = metered.table(Detail.CLASSES).predictions().flat()
    assert table.task is Task.TOKENS
    at = table.rows, table.places
    assert torch.equal(table.targets, masks.flatten(1)[at])
    assert_close(table.outputs, metered.model(images).flatten(2).mT[at])
    assert len(table.targets) == masks.numel()


def test_a_step_that_skips_every_smaller_batch_has_a_loss_for_each_example():
    metered = Metered(lambda m, b: plain(m, b) if len(b[0]) == 12 else None, batch_size=12)
    table = metered.table(EVERYTHING)
    assert_close(table.losses.float(), F.cross_entropy(metered.model(X), Y, reduction="none"))


class Noisy(Dataset):
    def __len__(self):
        return 45

    def __getitem__(self, index):
        return X[index] + torch.randn(6), Y[index]


def test_scoring_augmented_examples_is_said():
    assert "eval_dataset=" in Metered(plain, data=Noisy()).meter.observations[1]
    assert len(Metered(plain, data=list(zip(X, Y, strict=True))).meter.observations) == 1
