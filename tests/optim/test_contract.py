"""What all four optimizers promise."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

from tests.optim.harness import OPTIMIZERS, closure_of, network, solution, train, weights
from tests.optim.lightning_harness import QUIET, Regressor, fit
from torchstab.optim import PowerDecayLR

DTYPES = [torch.float64, torch.float32, torch.bfloat16]


@pytest.fixture(params=OPTIMIZERS)
def build(request):
    return OPTIMIZERS[request.param]


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def noiseless(build):
    return {"temperature": 0} if "temperature" in build.keywords else {}


@pytest.mark.parametrize("dtype", DTYPES)
def test_trains_and_resumes_bit_for_bit(build, dtype):
    def start(seed):
        model = network(dtype, seed)
        optimizer = build(model.parameters(), lr=np.float64(build.keywords["lr"]))
        return model, optimizer, PowerDecayLR(optimizer, 0.1)

    parts = model, optimizer, scheduler = start(seed=0)
    first = train(model, optimizer, 12, scheduler)[0]
    saved = through_disk([part.state_dict() for part in parts])
    last = train(model, optimizer, 12, scheduler)[-1]
    assert last < first / 4

    resumed = start(seed=1)
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    train(*resumed[:2], 12, resumed[2])
    assert torch.equal(weights(resumed[0]), weights(model))
    assert torch.equal(solution(*resumed[:2]), solution(model, optimizer))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(build):
    models = [network(torch.float64).to(device) for device in ("cpu", "cuda")]
    for model in models:
        optimizer = build(model.parameters(), **noiseless(build))
        train(model, optimizer, 8, PowerDecayLR(optimizer))
    assert_close(weights(models[0]), weights(models[1]).cpu())


def test_a_deep_copy_goes_on_alone_and_alike(build):
    model = network()
    optimizer = build(model.parameters())
    train(model, optimizer, 3)
    other, twin_optimizer = copy.deepcopy((model, optimizer))
    train(model, optimizer, 3)
    assert not torch.equal(weights(other), weights(model))
    train(other, twin_optimizer, 3)
    assert torch.equal(solution(other, twin_optimizer), solution(model, optimizer))


def test_groups_behave_as_separate_optimizers_on_a_separable_loss(build):
    extra = {**noiseless(build), **({"max_iter": 50} if "max_iter" in build.keywords else {})}
    options = [{"lr": 0.1}, {"lr": 0.02, "weight_decay": 0.5}]
    together = [torch.ones(3, dtype=torch.float64, requires_grad=True) for _ in options]
    apart = copy.deepcopy(together)
    joint = build([{"params": together[:1], **options[0]}], **extra)
    singles = [build([x], **own, **extra) for x, own in zip(apart, options, strict=True)]
    for step in range(6):
        if step == 2:
            joint.add_param_group({"params": together[1:], **options[1]})
        joint.step(closure_of(joint, lambda: sum(x.cosh().sum() for x in together)))
        for x, single in list(zip(apart, singles, strict=True))[: 1 + (step >= 2)]:
            single.step(closure_of(single, lambda x=x: x.cosh().sum()))
    assert_close(together, apart)
    assert (together[1] < 0.95).all()


def test_frozen_unused_and_zero_rate_parameters_stay(build):
    model = network()
    model[0].weight.requires_grad_(False)
    unused = nn.Parameter(torch.ones(2))
    still = [model[0].weight, unused, model[0].bias]
    before = copy.deepcopy(still)
    groups = [{"params": [*still[:2], *model[2].parameters()]}, {"params": still[2:], "lr": 0}]
    optimizer = build(groups, weight_decay=0.1)
    losses = train(model, optimizer, 4)
    assert losses[-1] < losses[0]
    with optimizer.solution():
        assert_close(still, before, rtol=0, atol=0)
    assert unused.grad is None


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_and_global_random_state_are_left_alone(build, dtype):
    model = network(dtype)
    extra = {} if "max_iter" in build.keywords else {"maximize": True}
    optimizer = build(model.parameters(), weight_decay=0.1, **extra)
    for _ in range(4):
        other = copy.deepcopy(model)
        train(other, torch.optim.SGD(other.parameters(), lr=0), 1)
        random_state = torch.get_rng_state()
        train(model, optimizer, 1)
        assert torch.equal(torch.get_rng_state(), random_state)
        for ours, plain in zip(model.parameters(), other.parameters(), strict=True):
            assert torch.equal(ours.grad, plain.grad)


@pytest.mark.parametrize("name", ["NAG", "HeavyBall", "SGLD"])
def test_maximize_ascends(name):
    up, down = (torch.ones(3, requires_grad=True) for _ in range(2))
    for x, sign in ((up, -1), (down, 1)):
        torch.manual_seed(0)
        optimizer = OPTIMIZERS[name]([x], weight_decay=0.1, maximize=sign < 0)
        for _ in range(5):
            optimizer.step(closure_of(optimizer, lambda x=x, sign=sign: sign * x.cosh().sum()))
    assert torch.equal(up, down)


@pytest.mark.parametrize("name", ["one cycle", "cosine", "warm-up from 0"])
def test_torch_schedulers_drive_it(build, name):
    model = network()
    optimizer = build(model.parameters())
    if name == "one cycle":
        cycles = "momentum" in optimizer.defaults
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=25, cycle_momentum=cycles)
    elif name == "cosine":
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 20)
    else:
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, 1))
    losses = train(model, optimizer, 24, scheduler)
    assert losses[-1] < losses[0] / 2
    assert (losses[1] == losses[0]) == (name == "warm-up from 0")


def test_sparse_gradients_give_the_dense_result(build):
    tables = []
    for sparse in (True, False):
        torch.manual_seed(0)
        table = nn.Embedding(5, 3, sparse=sparse)
        optimizer = build(table.parameters(), weight_decay=0.1)
        for rows in torch.tensor([[0, 1, 1], [2, 3, 0], [4, 4, 1]]):
            optimizer.step(closure_of(optimizer, lambda t=table, r=rows: t(r).square().mean()))
        assert table.weight.grad.is_sparse == sparse
        tables.append(table.weight)
    assert_close(*tables)


def test_a_compiled_model_trains_alike(build):
    plain, inner = (nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), network()) for _ in range(2))
    for model in (plain, torch.compile(inner, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(0)
        train(model, build(model.parameters()), 3)
    assert_close(inner.state_dict(), plain.state_dict())
    assert inner[0].num_batches_tracked == 3


def test_lightning_cli_builds_it_from_yaml(build, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    config = tmp_path / "config.yaml"
    config.write_text(
        f"optimizer:\n  class_path: torchstab.optim.{build.func.__name__}\n"
        f"  init_args: {build.keywords}\n"
        "lr_scheduler:\n  class_path: torchstab.optim.PowerDecayLR\n  init_args: {power: 0.3}\n"
    )
    defaults = {**QUIET, "max_epochs": 2}
    with pytest.warns(UserWarning, match="will be overridden"):
        cli = LightningCLI(
            Regressor,
            args=["fit", f"--config={config}"],
            trainer_defaults=defaults,
            seed_everything_default=False,
            save_config_callback=None,
        )

    def configure(parameters):
        optimizer = build(parameters)
        return [optimizer], [PowerDecayLR(optimizer, 0.3)]

    direct = Regressor(configure)
    fit(direct, max_epochs=2)
    assert torch.equal(weights(cli.model), weights(direct))


def test_solution_restores_exactly_even_nested_or_after_an_error(build):
    model = network()
    optimizer = build(model.parameters())
    train(model, optimizer, 4)
    before = weights(model)
    with optimizer.solution():
        output = weights(model)
        assert torch.equal(solution(model, optimizer), output)
        assert torch.equal(weights(model), output)
    with pytest.raises(KeyError), optimizer.solution():
        raise KeyError
    assert torch.equal(weights(model), before)


@pytest.mark.parametrize("name", ["NAG", "ProximalPoint"])
def test_a_state_saved_inside_solution_resumes_from_the_training_point(name):
    model, resumed = network(), network(seed=1)
    optimizer, resumed_optimizer = (OPTIMIZERS[name](m.parameters()) for m in (model, resumed))
    train(model, optimizer, 4)
    with optimizer.solution():
        saved = through_disk([model.state_dict(), optimizer.state_dict()])
        with pytest.raises(RuntimeError, match="hold the solution"):
            train(model, optimizer, 1)
    resumed.load_state_dict(saved[0])
    assert not torch.equal(weights(resumed), weights(model))
    resumed_optimizer.load_state_dict(saved[1])
    assert train(resumed, resumed_optimizer, 2) == train(model, optimizer, 2)


def test_another_optimizers_state_is_refused(build):
    model = network()
    with pytest.raises(ValueError, match="Resume with the optimizer that saved it"):
        build(model.parameters()).load_state_dict(torch.optim.SGD(model.parameters()).state_dict())


@pytest.mark.parametrize("option", ["lr", "weight_decay"])
@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "0.1", None])
def test_bad_common_arguments_are_refused_in_groups_too(build, option, value):
    model = network()
    with pytest.raises(ValueError, match=f"{option} must be"):
        build(model.parameters(), **{option: value})
    optimizer = build(model[0].parameters())
    with pytest.raises(ValueError, match=f"{option} must be"):
        optimizer.add_param_group({"params": model[2].parameters(), option: value})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("HeavyBall", {"momentum": 1}),
        ("NAG", {"momentum": -0.1}),
        ("NAG", {"max_momentum": 1.1}),
        ("NAG", {"condition_number": 0.5}),
        ("NAG", {"condition_number": 4, "momentum": 0.5}),
        ("SGLD", {"temperature": -1}),
        ("SGLD", {"seed": 1.5}),
        ("ProximalPoint", {"l1": -1}),
        ("ProximalPoint", {"max_iter": 0}),
        ("ProximalPoint", {"tol": -1}),
        ("ProximalPoint", {"tol": []}),
        ("ProximalPoint", {"tol": [1, -1]}),
        ("ProximalPoint", {"averaging": "mean"}),
        ("ProximalPoint", {"restart_after": 0}),
    ],
)
def test_bad_arguments_are_named(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        OPTIMIZERS[name](network().parameters(), **options)


@pytest.mark.parametrize("name", ["SGLD", "ProximalPoint"])
def test_complex_parameters_are_refused(name):
    x = torch.ones(2, dtype=torch.complex64, requires_grad=True)
    optimizer = OPTIMIZERS[name]([x])
    with pytest.raises(ValueError, match="complex"):
        optimizer.step(closure_of(optimizer, lambda: x.abs().sum()))


def test_importing_the_optimizers_does_not_import_lightning():
    code = "import sys, torchstab.optim; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "torchstab.optim.nag" in loaded
    assert not loaded & {"lightning", "pytorch_lightning"}
