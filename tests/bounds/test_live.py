import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from torchstab import bounds
from torchstab.bounds import LiveBound, estimate_constants
from torchstab.optim import NAG, SGLD, HeavyBall, ProximalPoint

BOUND, LOSS_BOUND = "stability/distance_bound", "stability/loss_bound"
REFERENCE = "stability/convex_reference"
N = 8
X = 2 * F.normalize(torch.randn(N, 5, generator=torch.Generator().manual_seed(0)))
Y = (torch.arange(N) % 2).float().unsqueeze(1)
logistic = F.binary_cross_entropy_with_logits


def squared(output, target):
    return F.mse_loss(output, target) / 2


def linear():
    torch.manual_seed(0)
    return nn.Linear(5, 1, bias=False)


def network(activation=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), activation(), nn.Linear(8, 1))


def losses_of(model, loss=logistic, scale=1):
    def example_losses():
        clone = copy.deepcopy(model).eval()
        parameters = [p for p in clone.parameters() if p.requires_grad]
        for x, y in zip(X * scale, Y, strict=True):
            yield loss(clone(x[None]), y[None]), parameters

    return example_losses


def follow(bound, model, optimizer, rates, loss=logistic, batch_size=N, **extra):
    options = {"examples": N, "batch_size": batch_size, "example_losses": losses_of(model, loss)}
    bound.begin(model, [optimizer], **options | extra)
    for lr in rates:
        optimizer.param_groups[0]["lr"] = lr
        bound.step(optimizer)
    return bound.readings()


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_logistic_constants_are_the_closed_forms_at_any_scale(scale):
    found = estimate_constants(losses_of(linear(), scale=scale))
    assert found.lipschitz == pytest.approx(2 * scale, rel=1e-3)
    assert found.smoothness == pytest.approx(scale**2, rel=1e-2)
    assert found.convex
    assert not found.quadratic


def test_least_squares_is_quadratic_and_not_lipschitz():
    found = estimate_constants(losses_of(linear(), squared))
    assert found.smoothness == pytest.approx(4, rel=1e-3)
    assert found.lipschitz == float("inf")
    assert found.convex
    assert found.quadratic


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, y: F.cross_entropy(output, y[:, 0].long()),
        lambda output, y: F.binary_cross_entropy(output[:, :1].sigmoid(), y),
        lambda output, y: F.huber_loss(output[:, :1], y),
    ],
)
def test_common_convex_losses_get_a_bound(loss):
    torch.manual_seed(0)
    model = nn.Linear(5, 3)
    assert BOUND in follow(LiveBound("estimate"), model, SGD(model.parameters()), [0.1], loss)


RATES = [0.0, 0.01, 0.04, 0.04, 0.02, 0.03, 0.01]
CONSTANTS = {"examples": N, "lipschitz": 2, "smoothness": 1}


@pytest.mark.parametrize(
    ("build", "rates", "expected", "status"),
    [
        (SGD, RATES, bounds.gd_stability(RATES, 7, **CONSTANTS), "proved"),
        (
            lambda p: SGLD(p, 1, 0.1, weight_decay=0.5),
            RATES,
            bounds.sgd_stability(RATES, 7, **CONSTANTS, strong_convexity=0.5),
            "proved",
        ),
        (lambda p: NAG(p, 1), RATES, bounds.nag_stability(RATES, 7, **CONSTANTS), "conjectured"),
        (
            lambda p: SGD(p, momentum=0.5, nesterov=True),
            [0.1] * 7,
            bounds.nag_stability(0.1, 7, **CONSTANTS),
            "conjectured",
        ),
        (
            lambda p: HeavyBall(p, 1, 0.8),
            RATES,
            bounds.heavy_ball_stability(RATES, 7, momentum=0.8, **CONSTANTS),
            "conjectured",
        ),
    ],
)
def test_the_recursions_equal_the_formulas(build, rates, expected, status):
    model, bound = linear(), LiveBound(2.0)
    readings = follow(bound, model, build(model.parameters()), rates)
    assert readings == pytest.approx({BOUND: expected.distance, LOSS_BOUND: expected.value})
    assert f"is {status}" in bound.note
    assert "2 (given)" in bound.note
    assert "smoothness 1 (estimated" in bound.note


def test_momentum_on_a_quadratic_is_proved():
    model, bound = linear(), LiveBound(10.0)
    assert BOUND in follow(bound, model, NAG(model.parameters(), 0.1), [0.1], squared)
    assert "is proved" in bound.note


def test_proximal_point_counts_every_inner_error_and_takes_any_lr():
    model, bound = linear(), LiveBound(2.0)
    optimizer = ProximalPoint(model.parameters(), 50, tol=1e-4)
    follow(bound, model, optimizer, [], batch_size=2)

    def closure():
        optimizer.zero_grad()
        loss = logistic(model(X), Y)
        loss.backward()
        return loss

    for _ in range(3):
        bound.step(optimizer)
        optimizer.step(closure)
    expected = bounds.proximal_stability(50, 3, examples=N, lipschitz=2, inner_error=1e-4)
    assert bound.readings()[BOUND] == pytest.approx(expected.distance)


def test_a_block_multiplies_the_bound():
    model = linear()
    readings = follow(LiveBound(2.0), model, SGD(model.parameters()), [0.1], swapped=3)
    assert readings[BOUND] == pytest.approx(2 * 2 * 0.1 * 3 / N)


@pytest.mark.parametrize("convex", [None, True, False])
@pytest.mark.parametrize("loss", [logistic, squared])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.Identity])
def test_a_network_never_gets_a_bound(convex, loss, activation):
    model, bound = network(activation), LiveBound(100.0, 100.0, convex)
    readings = follow(bound, model, SGD(model.parameters()), [1e-3] * 4, loss)
    assert readings == pytest.approx({REFERENCE: 2 * 100 * 4e-3 / N})
    assert "not convex" in bound.note


def test_only_the_last_layer_of_a_network_is_convex():
    for frozen, tag in [(0, BOUND), (2, REFERENCE)]:
        model = network()
        model[frozen].requires_grad_(False)
        assert tag in follow(LiveBound("estimate"), model, SGD(model.parameters()), [1e-3])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"rates": [0.1, 1.5, 0.1]}, "above 1/smoothness"),
        ({"build": lambda p: SGD(p, weight_decay=20)}, "above 1/smoothness"),
        ({"build": lambda p: HeavyBall(p, 1, 0.95)}, "(1 - momentum)/smoothness"),
        ({"build": lambda p: NAG(p, 1), "batch_size": 2}, "full batches"),
        ({"build": lambda p: SGD(p, momentum=0.5), "rates": [0.1, 0.05]}, "rescales"),
        ({"build": lambda p: SGD(p, momentum=0.5, dampening=0.1)}, "dampened"),
        ({"loss": lambda output, y: squared(output.sigmoid(), y)}, "not convex"),
        ({"loss": F.l1_loss}, "not smooth"),
        ({"loss": squared}, "without limit"),
        ({"bound": LiveBound(0.1)}, "gradient has norm"),
        ({"bound": LiveBound(2.0, 0.1)}, "curvature"),
        ({"bound": LiveBound(2.0, 1.0), "example_losses": None}, "convex=True"),
        ({"bound": LiveBound(2.0, convex=True), "example_losses": None}, "smoothness="),
        ({"model": lambda: nn.Sequential(nn.Dropout(), linear())}, "dropout"),
        ({"model": lambda: nn.Sequential(nn.BatchNorm1d(5, affine=False), linear())}, "batch norm"),
        ({"obstacle": "gradients are clipped"}, "clipped"),
    ],
)
def test_a_broken_assumption_leaves_only_the_reference(change, reason):
    options = {"bound": LiveBound("estimate"), "rates": [0.1]} | change
    model = options.pop("model", linear)()
    optimizer = options.pop("build", SGD)(model.parameters())
    assert set(follow(model=model, optimizer=optimizer, **options)) == {REFERENCE}
    assert reason in options["bound"].note


def test_groups_with_different_rates_leave_only_the_reference():
    model, bound = nn.Linear(5, 1), LiveBound("estimate")
    optimizer = SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.2}])
    assert set(follow(bound, model, optimizer, [0.1])) == {REFERENCE}
    assert "groups differ" in bound.note


@pytest.mark.parametrize(
    ("build", "name"), [(torch.optim.Adam, "Adam"), (lambda p: SGD(p, maximize=True), "maximize")]
)
def test_other_optimizers_get_a_note_and_no_reading(build, name):
    model, bound = linear(), LiveBound(2.0)
    assert follow(bound, model, build(model.parameters()), [0.1]) == {}
    assert name in bound.note


def test_a_resume_keeps_the_constants_and_a_new_fit_starts_again():
    model, first, second = linear(), LiveBound("estimate"), LiveBound("estimate")
    optimizer = NAG(model.parameters(), 1)
    whole = follow(LiveBound("estimate"), model, optimizer, RATES)
    follow(first, model, optimizer, RATES[:3])
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file, weights_only=True))
    assert follow(second, model, optimizer, RATES[3:], example_losses=None) == whole
    assert follow(second, model, optimizer, RATES) == whole


def test_estimating_leaves_the_global_random_stream_alone():
    model = linear()
    before = torch.get_rng_state()
    estimate_constants(losses_of(model))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "arguments", [("guess",), (0,), (float("nan"),), (True,), (1, -1), (1, 1, "yes")]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        LiveBound(*arguments)


def test_estimating_without_a_loss_is_refused():
    model = linear()
    with pytest.raises(ValueError, match="per_example_loss"):
        follow(LiveBound("estimate"), model, SGD(model.parameters()), [], example_losses=None)
