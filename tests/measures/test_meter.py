"""The table of each kind of loss, against the same loss written out on all the examples."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy

from tests.measures.harness import Metered, X, Y, mlp, seeded
from torchstab.data.samples import Sample
from torchstab.measures import classes, loss_capture, outputs, passes
from torchstab.measures.metrics import metric_scores
from torchstab.measures.table import Detail, LossTable, Task

WEIGHT = torch.tensor([1.0, 5.0, 0.2])
SOFT = torch.rand(45, 3, generator=seeded(2)).softmax(1)
BITS = (torch.rand(45, 3, generator=seeded(3)) > 0.5).float()
SOME = Y.masked_fill(torch.arange(45) % 4 == 1, -100)
EVERYTHING = Detail.OWN_LOSSES | Detail.CLASSES | Detail.OUTPUTS


def cross_entropy(model, batch, **options):
    return F.cross_entropy(model(batch[0]), batch[1], **options)


def penalised(model, batch):
    loss = cross_entropy(model, batch)
    loss += 0.1 * sum(p.square().sum() for p in model.parameters())
    return loss


def regularised(model, batch):
    return cross_entropy(model, batch) + 0.5 * model(batch[0]).square().mean()


def indexed(model, batch):
    return cross_entropy(model, [part[batch[1] >= 0] for part in batch])


def focal(model, batch):
    losses = cross_entropy(model, batch, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def adversarial(model, batch):
    x = batch[0].requires_grad_()
    (slope,) = torch.autograd.grad(cross_entropy(model, (x, batch[1])), x)
    return cross_entropy(model, (x.detach() + 0.1 * slope.sign(), batch[1]))


def two_heads(model, batch):
    return cross_entropy(model, batch) + F.cross_entropy(-model(batch[0]), (batch[1] + 1) % 3)


def two_labels(model, batch):
    logits = model(batch[0])
    return 0.8 * F.cross_entropy(logits, batch[1]) + 0.2 * F.cross_entropy(logits, 2 - batch[1])


def logged(model, batch):
    with torch.no_grad():
        F.mse_loss(batch[0], 2 * batch[0])
    return {"loss": cross_entropy(model, batch)}


# The step, its targets, the task, and whether one batched pass gives each example's loss.
STEPS = {
    "plain": (cross_entropy, Y, Task.MULTI_CLASS, True),
    "weights": (lambda m, b: cross_entropy(m, b, weight=WEIGHT), Y, Task.MULTI_CLASS, True),
    "smoothing": (
        lambda m, b: cross_entropy(m, b, weight=WEIGHT, label_smoothing=0.2),
        SOME,
        Task.MULTI_CLASS,
        True,
    ),
    "soft": (lambda m, b: cross_entropy(m, b, weight=WEIGHT), SOFT, Task.MULTI_CLASS, True),
    "ignored": (cross_entropy, SOME, Task.MULTI_CLASS, True),
    "indexed": (indexed, SOME, Task.MULTI_CLASS, False),
    "nll": (lambda m, b: F.nll_loss(m(b[0]).log_softmax(1), b[1]), Y, Task.MULTI_CLASS, True),
    "nll of scores": (lambda m, b: F.nll_loss(m(b[0]), b[1]), Y, Task.MULTI_CLASS, True),
    "halved": (lambda m, b: cross_entropy(m, b) / 2, Y, Task.MULTI_CLASS, True),
    "penalised": (penalised, Y, Task.MULTI_CLASS, True),
    "regularised": (regularised, Y, Task.MULTI_CLASS, False),
    "focal": (focal, Y, Task.MULTI_CLASS, True),
    "adversarial": (adversarial, Y, Task.MULTI_CLASS, True),
    "two heads": (two_heads, Y, Task.OTHER, True),
    "gathered": (
        lambda m, b: (-m(b[0]).log_softmax(-1)).gather(dim=-1, index=b[1][:, None]).mean(),
        Y,
        Task.MULTI_CLASS,
        True,
    ),
    "rewarded": (
        lambda m, b: (cross_entropy(m, b, reduction="none") * b[0][:, 0]).mean(),
        Y,
        Task.OTHER,
        True,
    ),
    "two labels": (two_labels, Y, Task.OTHER, True),
    "margins": (
        lambda m, b: nn.MultiLabelSoftMarginLoss()(m(b[0]), b[1]),
        BITS,
        Task.MULTI_LABEL,
        True,
    ),
    "logged": (logged, Y, Task.MULTI_CLASS, True),
    "binary": (
        lambda m, b: F.binary_cross_entropy_with_logits(m(b[0])[:, :1].squeeze(), b[1].squeeze()),
        BITS[:, 0],
        Task.BINARY,
        True,
    ),
    "probabilities": (
        lambda m, b: F.binary_cross_entropy(m(b[0])[:, :1].sigmoid(), b[1]),
        BITS[:, :1],
        Task.BINARY,
        True,
    ),
    "labels": (
        lambda m, b: nn.BCEWithLogitsLoss(pos_weight=WEIGHT)(m(b[0]), b[1]),
        BITS,
        Task.MULTI_LABEL,
        True,
    ),
    "missing labels": (
        lambda m, b: F.binary_cross_entropy_with_logits(m(b[0]), b[1], reduction="none")[
            b[1] >= 0
        ].mean(),
        BITS.masked_fill(SOFT < 0.3, -1),
        Task.MULTI_LABEL,
        True,
    ),
    "squares": (lambda m, b: F.mse_loss(m(b[0]), b[1]), SOFT, Task.REGRESSION, True),
    "by hand": (lambda m, b: (m(b[0]) - b[1]).abs().mean(), SOFT, Task.REGRESSION, True),
    "nanmean": (
        lambda m, b: (m(b[0]) - b[1])[~b[1].isnan()].square().mean(),
        SOFT.masked_fill(SOFT < 0.3, math.nan),
        Task.REGRESSION,
        False,
    ),
}


def loss_of(step, model, *batch):
    output = step(model, [part.clone() for part in batch])
    return (output["loss"] if isinstance(output, dict) else output).item()


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("is_small", [False, True])
def test_the_mean_is_the_steps_loss_on_all_the_examples_at_once(name, is_small):
    step, targets, task, is_one_pass = STEPS[name]
    metered = Metered(step, data=(X, targets), is_small=is_small)
    assert metered.meter.task is task
    expected = loss_of(step, metered.model, X, targets)
    assert metered.table().mean == pytest.approx(expected, rel=1e-5)
    assert len(metered.batches) <= 10
    table = metered.table(Detail.OWN_LOSSES)
    assert (len(metered.batches) <= 10) == is_one_pass
    alone = [loss_of(step, metered.model, X[i : i + 1], targets[i : i + 1]) for i in range(45)]
    assert_close(table.losses.float(), torch.tensor(alone), equal_nan=True)
    assert table.mean == pytest.approx(expected, rel=1e-5)
    assert table.batches is None


@pytest.mark.parametrize("name", [name for name, row in STEPS.items() if row[2].is_classifier])
@pytest.mark.parametrize("limit", [2**28, 10])
def test_a_temperature_is_the_step_on_divided_logits(name, limit, monkeypatch):
    monkeypatch.setattr(outputs, "OUTPUT_LIMIT", limit)
    step, targets, *_ = STEPS[name]
    if name == "adversarial":
        step = cross_entropy
    metered = Metered(step, data=(X, targets))
    table = metered.table(Detail.CLASSES)
    assert (table.outputs is None) == (limit == 10)
    if name in ("halved", "penalised", "regularised", "focal", "nll of scores"):
        step = cross_entropy
    expected = loss_of(step, lambda x: metered.model(x) / 1.7, X, targets)
    assert classes.tempered(table, 1.7).mean == pytest.approx(expected, rel=1e-4)
    logits = metered.model(X).detach()
    if table.task is Task.MULTI_CLASS:
        labels = targets.argmax(1) if name == "soft" else targets
        right = (logits.argmax(1) == labels)[labels >= 0]
    else:
        targets = targets.view(45, -1)
        right = ((logits[:, : targets.shape[1]] > 0) == targets)[targets >= 0]
    assert classes.accuracy(table).mean == pytest.approx(right.double().mean().item())


def test_a_per_example_loss_with_a_cross_entropy_inside_is_a_classifiers():
    metered = Metered(lambda m, b: cross_entropy(m, b, weight=WEIGHT, reduction="none"))
    table, logits = metered.table(EVERYTHING), metered.model(X).detach()
    assert_close(table.losses.float(), F.cross_entropy(logits, Y, WEIGHT, reduction="none"))
    assert_close(table.outputs, logits)
    assert torch.equal(table.targets, Y)
    assert classes.tempered(table, 1.0).mean == pytest.approx(table.mean)


def test_equal_losses_under_class_weights_have_no_error():
    model = mlp()
    nn.init.zeros_(model[3].weight), nn.init.zeros_(model[3].bias)
    estimate = Metered(STEPS["weights"][0], model).table().scores().estimate()
    assert estimate.value == pytest.approx(math.log(3))
    assert estimate.error < 1e-7


@pytest.mark.parametrize("step", [cross_entropy, regularised, STEPS["halved"][0]])
def test_a_nan_example_is_left_out_and_does_not_take_its_batch_along(step):
    x = X.clone()
    x[[0, 7, 30]] = math.nan
    metered = Metered(step, data=(x, Y))
    table, rest = metered.table(Detail.CLASSES), ~x[:, 0].isnan()
    assert table.left_out.nonzero().flatten().tolist() == [0, 7, 30]
    assert table.mean == pytest.approx(loss_of(step, metered.model, X[rest], Y[rest]), rel=1e-5)
    expected = loss_of(cross_entropy, metered.model, X[rest], Y[rest])
    assert classes.tempered(table, 1.0).mean == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("ceiling", [1.2, 3.0])
def test_a_clamped_loss_is_not_taken_for_a_masked_one(ceiling):
    def step(model, batch):
        return (
            F.l1_loss(model(batch[0])[:, 0], batch[1], reduction="none").clamp(max=ceiling).mean()
        )

    metered = Metered(step, data=(X, Y.float()))
    nn.init.constant_(metered.model[3].bias, -2.0)
    table = metered.table()
    assert not table.left_out.any()
    assert table.mean == pytest.approx(loss_of(step, metered.model, X, Y.float()), rel=1e-5)


def test_a_model_that_went_nan_has_no_mean_and_takes_one_pass():
    metered = Metered(cross_entropy)
    table = metered.table(adjust=lambda model: model[0].bias.fill_(math.nan))
    assert math.isnan(table.mean)
    assert len(metered.batches) == 6
    assert math.isfinite(metered.table().mean)


@pytest.mark.parametrize("step", [cross_entropy, regularised])
def test_only_the_batches_that_the_step_skips_are_left_out(step):
    y = (torch.arange(45) % 9 == 0).long()
    metered = Metered(lambda m, b: step(m, b) if b[1].any() else None, data=(X, y))
    table = metered.table()
    skipped = len(torch.cat([x for x, labels in metered.batches if not labels.any()]).unique(dim=0))
    assert 0 < skipped == table.left_out.sum() < 30
    rest = ~table.left_out
    assert table.mean == pytest.approx(loss_of(step, metered.model, X[rest], y[rest]), rel=1e-5)


@pytest.mark.parametrize("limit", [2**28, 10])
def test_a_block_that_the_step_skips_whole_leaves_the_others_their_figures(limit, monkeypatch):
    monkeypatch.setattr(outputs, "OUTPUT_LIMIT", limit)
    data = X, Y, torch.arange(45) >= 3
    metered = Metered(lambda m, b: cross_entropy(m, b) if b[2].any() else None, data=data)
    blocks = [Sample(metered.data, metered.sample.dataset, k) for k in (range(3), range(3, 45))]
    parts = metered.meter.tables(metered.model, *blocks, detail=Detail.CLASSES, among=45)
    table, logits = LossTable.joined(parts), metered.model(X[3:])
    assert table.left_out.nonzero().flatten().tolist() == [0, 1, 2]
    right = (logits.argmax(1) == Y[3:]).double().mean().item()
    assert classes.accuracy(table).mean == pytest.approx(right)
    expected = F.cross_entropy(logits / 2, Y[3:]).item()
    assert classes.tempered(table, 2.0).mean == pytest.approx(expected, rel=1e-5)


def dice(model, batch):
    p, y = model(batch[0]).softmax(1)[:, 1], batch[1] == 1
    return 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)


def cox(model, batch):
    risk = model(batch[0])[batch[0][:, 0].argsort(), 0]
    return (risk.logcumsumexp(0) - risk).mean()


def contrastive(model, batch):
    first, second = model(batch[0]), model(batch[0] + 0.1 * torch.randn_like(batch[0]))
    return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def correlation(model, batch):
    return -torch.corrcoef(torch.stack([model(batch[0])[:, 0], batch[0][:, 0]]))[0, 1]


def root_mean_square(model, batch):
    return F.mse_loss(model(batch[0]), batch[0][:, :3]).sqrt()


@pytest.mark.filterwarnings("ignore:cov")
@pytest.mark.parametrize("step", [dice, cox, contrastive, correlation, root_mean_square])
def test_a_loss_over_a_batch_is_the_mean_over_fixed_mixed_batches(step):
    metered = Metered(step, data=(X, Y.sort().values), batch_size=9)
    table = metered.table()
    assert [len(batch[0]) for batch in metered.batches] == [9] * 5
    assert all(len(batch[1].unique()) > 1 for batch in metered.batches)
    torch.manual_seed(0)
    losses = torch.tensor([loss_of(step, metered.model, *batch) for batch in metered.batches])
    assert table.mean == pytest.approx(losses.mean().item(), rel=1e-5)
    assert table.scores().estimate().error == pytest.approx(losses.std().item() / 5**0.5, rel=1e-3)
    assert torch.equal(table.losses, metered.table().losses)
    assert not metered.meter.task.is_classifier
    assert metered.meter.problem is None
    assert (metered.meter.per_example_problem is None) == (step is root_mean_square)


@pytest.mark.parametrize("batch_size", [20, 40, 44])
@pytest.mark.parametrize("step", [cox, contrastive])
def test_a_loss_that_grows_with_its_batch_is_taken_at_the_size_of_training(step, batch_size):
    metered = Metered(step, batch_size=batch_size)
    table = metered.table()
    assert {len(batch[0].unique(dim=0)) for batch in metered.batches} == {batch_size}
    # Batches that share examples are no second opinion.
    assert len(table.batches.unique()) == len(X) // batch_size


def test_a_cross_entropy_beside_a_loss_over_the_batch_is_still_a_classifiers():
    metered = Metered(lambda m, b: cross_entropy(m, b) + cox(m, b))
    table = metered.table(Detail.CLASSES)
    assert_close(table.outputs, metered.model(X))
    assert table.batches is not None


def test_an_autoencoder_of_bits_is_no_classifier():
    bits = (X > 0).float()
    step = lambda m, b: F.binary_cross_entropy_with_logits(m(b[0]), b[0])  # noqa: E731
    assert Metered(step, mlp(6), (bits,)).meter.task is Task.OTHER


@pytest.mark.parametrize("batch_size", [1, 2, 3, 20])
@pytest.mark.parametrize("step", [cross_entropy, regularised, dice])
def test_no_batch_of_a_large_model_is_larger_than_in_training(step, batch_size):
    metered = Metered(step, batch_size=batch_size)
    assert math.isfinite(metered.table(Detail.CLASSES).mean)
    assert max(len(batch[0]) for batch in metered.tried + metered.batches) <= batch_size


def wide():
    return nn.Sequential(nn.Linear(6, 2**17), nn.Tanh(), nn.Linear(2**17, 3))


@pytest.mark.parametrize(
    ("step", "model", "batches"),
    [
        (cross_entropy, mlp, 1),
        (cross_entropy, wide, 3),
        (lambda m, b: cross_entropy(m, (b[0] + torch.zeros(16, 1)[: len(b[0])], b[1])), mlp, 3),
        (lambda m, b: cross_entropy(m, (b[0][:16], b[1][:16])), mlp, 3),
    ],
    ids=["small", "much memory", "fails", "cuts off"],
)
def test_larger_batches_are_taken_only_where_they_are_small_and_work(step, model, batches):
    metered = Metered(step, model(), batch_size=16, is_small=True)
    expected = F.cross_entropy(metered.model(X), Y, reduction="none")
    assert_close(metered.table(EVERYTHING).losses.float(), expected)
    assert len(metered.batches) == batches


@pytest.mark.parametrize("has_call", [True, False])
def test_a_mean_under_the_examples_own_weights_is_taken_with_them(has_call):
    def each(logits, y):
        if has_call:
            return F.cross_entropy(logits, y, reduction="none")
        return logits.logsumexp(1) - logits[range(len(y)), y]

    def step(model, batch):
        return (each(model(batch[0]), batch[1]) * batch[2]).sum() / batch[2].sum()

    weights = 10 * SOFT[:, 0] * (SOME >= 0)
    metered = Metered(step, data=(X, Y, weights))
    table, logits = metered.table(EVERYTHING), metered.model(X).detach()
    assert table.mean == pytest.approx(loss_of(step, metered.model, X, Y, weights), rel=1e-5)
    assert_close(table.losses[SOME >= 0].float(), each(logits, Y)[SOME >= 0])
    expected = loss_of(step, lambda x: metered.model(x) / 1.7, X, Y, weights)
    assert classes.tempered(table, 1.7).mean == pytest.approx(expected, rel=1e-5)
    right = (logits.argmax(1) == Y)[SOME >= 0].double().mean().item()
    assert classes.accuracy(table).mean == pytest.approx(right)


def test_a_step_that_takes_only_full_batches():
    metered = Metered(lambda m, b: cross_entropy(m, (b[0].view(12, 6), b[1])), batch_size=12)
    expected = F.cross_entropy(metered.model(X), Y, reduction="none")
    assert_close(metered.table(EVERYTHING).losses.float(), expected)


@pytest.mark.parametrize("size", [6, 20, 100])
def test_a_contrastive_loss_that_takes_only_full_batches(size):
    def step(model, batch):
        embedded = model(batch[0])
        return F.cross_entropy(embedded @ model(batch[0] + 0.1).T, torch.arange(size))

    metered = Metered(step, batch_size=size)
    losses = metered.table().losses.unique().tolist()
    expected = sorted(loss_of(step, metered.model, *batch) for batch in metered.batches)
    assert losses == pytest.approx(expected)
    assert all(len(batch[0].unique(dim=0)) == min(size, 45) for batch in metered.batches)


def test_a_sum_is_given_for_each_example():
    metered = Metered(lambda m, b: cross_entropy(m, b, reduction="sum"), data=(X, SOME))
    assert metered.meter.sums
    assert metered.table().mean == pytest.approx(loss_of(cross_entropy, metered.model, X, SOME))


def test_items_that_are_batches_weigh_by_their_length():
    items = list(zip(X.split(10), Y.split(10), strict=True))
    metered = Metered(cross_entropy, data=items, batch_size=None)
    table = metered.table(EVERYTHING)
    assert table.mean == pytest.approx(loss_of(cross_entropy, metered.model, X, Y))
    metric = MulticlassAccuracy(3, average="micro")
    assert metric_scores(table, metric).mean == pytest.approx(metric(metered.model(X), Y).item())


@pytest.mark.parametrize("start", [0.0, None])
def test_a_term_that_is_added_or_ramped_up_later_is_noticed(start):
    factor = [start]

    def step(model, batch):
        if factor[0] is None:
            return cross_entropy(model, batch)
        return cross_entropy(model, batch) + factor[0] * model(batch[0]).square().mean()

    metered, factor[0] = Metered(step), 2.0
    alone = [loss_of(step, metered.model, X[i : i + 1], Y[i : i + 1]) for i in range(45)]
    assert_close(metered.table(Detail.OWN_LOSSES).losses.float(), torch.tensor(alone))


@pytest.mark.parametrize(
    "step",
    [
        lambda m, b: F.binary_cross_entropy(m(b[0])[:, 0].sigmoid(), b[1].float()),
        lambda m, b: F.mse_loss(b[1].float(), m(b[0])[:, 0].sigmoid()),
    ],
)
def test_a_metric_gets_predictions_and_then_targets(step):
    metered = Metered(step, data=(X, Y % 2))
    found = metric_scores(metered.table(Detail.OUTPUTS), lambda x, y: (x - y).mean()).mean
    assert found == pytest.approx((metered.model(X)[:, 0].sigmoid() - Y % 2).mean().item(), 1e-4)


def test_a_metric_needs_no_loss():
    metered = Metered(lambda m, b: "nothing", mlp(1), (X, Y[:, None] % 2))
    assert "returned str" in metered.meter.problem
    expected = BinaryAUROC()(metered.model(X), Y[:, None] % 2).item()
    found = metric_scores(metered.table(Detail.OUTPUTS), BinaryAUROC())
    assert found.mean == pytest.approx(expected)


def test_outputs_past_the_limit_are_refused_to_a_metric(monkeypatch):
    monkeypatch.setattr(outputs, "OUTPUT_LIMIT", 100)
    with pytest.raises(ValueError, match=r"45 scored examples.*Score fewer examples, or judge by"):
        Metered(cross_entropy).table(Detail.OUTPUTS)
    assert Metered(cross_entropy, data=(X[:30], Y[:30])).table(Detail.OUTPUTS).outputs is not None


def test_an_error_of_ours_is_not_put_down_to_the_step(monkeypatch):
    monkeypatch.setattr(loss_capture, "_counted", lambda *_: 1 / 0)
    metered = Metered(cross_entropy)
    assert metered.table().mean == pytest.approx(loss_of(cross_entropy, metered.model, X, Y))
    monkeypatch.setattr(passes.Sample, "batch", lambda *_: 1 / 0)
    assert Metered(cross_entropy).meter.problem.startswith("your loss is not at fault")
    assert "advice" not in Metered(cross_entropy).meter.explain("advice")


@pytest.mark.parametrize("step", [cross_entropy, STEPS["halved"][0]])
def test_a_batch_takes_one_loss_call_no_wait_for_the_device_and_no_float64(step):
    class Counts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            value = func(*args, **(kwargs or {}))
            is_double = getattr(value, "dtype", None) is torch.float64
            names.append("double" if is_double else func.overloadpacket.__name__)
            return value

    counts = []
    for batch_size in (2, 4):
        metered, names = Metered(step, batch_size=batch_size), []
        metered.table(EVERYTHING)
        with Counts():
            metered.table(EVERYTHING)
        assert names.count("nll_loss_forward") <= len(metered.batches) + 1
        counts.append([names.count(name) for name in ("double", "_local_scalar_dense", "nonzero")])
    assert counts[0] == counts[1]
