import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from torchstab.optim import SGLD


def noise(*shapes, steps=1, dtype=torch.float32, **options):
    """Each step's unit noise, for each parameter."""
    parameters = [torch.zeros(shape, dtype=dtype) for shape in shapes]
    optimizer = SGLD(parameters, 0.5, 1, **options)
    draws = []
    for _ in range(steps):
        for parameter in parameters:
            parameter.grad = parameter.zero_().clone()
        optimizer.step()
        draws += [parameter.clone() for parameter in parameters]
    assert not optimizer.state
    return draws


@pytest.mark.parametrize("chains", [5_000, 20_001])
def test_stationary_variance_on_a_gaussian(chains):
    curvature, decay, lr, temperature = 1.5, 0.5, 0.1, 0.3
    x = torch.full((chains,), 3.0)
    optimizer = SGLD([x], lr, temperature, decay, seed=0)
    variances = []
    for _ in range(200):
        x.grad = curvature * x
        optimizer.step()
        variances.append(x.square().mean().item())
    precision = curvature + decay
    exact = temperature / precision / (1 - lr * precision / 2)
    assert sum(variances[50:]) / 150 == pytest.approx(exact, rel=0.015)


def test_posterior_of_bayesian_linear_regression():
    torch.manual_seed(0)
    n, prior = 20, 8.0
    inputs = torch.randn(n, 2) @ torch.tensor([[1.0, 0.6], [0.0, 0.8]])
    targets = inputs @ torch.tensor([1.0, -2.0]) + torch.randn(n)
    covariance = (inputs.T @ inputs + prior * torch.eye(2)).inverse()
    chains = torch.zeros(5_000, 2, requires_grad=True)
    optimizer = SGLD([chains], 0.015, temperature=1 / n, weight_decay=prior / n, seed=0)
    for _ in range(600):
        optimizer.zero_grad()
        ((chains @ inputs.T - targets).square().mean(1) / 2).sum().backward()
        optimizer.step()
    assert_close(chains.mean(0), covariance @ inputs.T @ targets, rtol=0, atol=0.012)
    assert_close(chains.T.cov(), covariance, rtol=0.07, atol=0.001)


def test_the_fast_noise_is_gaussian_to_the_tails_and_independent_in_pairs():
    (draws,) = noise(2**21 + 1, seed=0)
    assert stats.kstest(draws.double(), "norm").pvalue > 0.01
    for sigmas in (3, 4):
        beyond = int((draws.abs() > sigmas).sum())
        assert stats.binomtest(beyond, len(draws), 2 * stats.norm.sf(sigmas)).pvalue > 0.01
    cosines, sines = draws[: 2**19].view(2, -1)
    assert torch.stack([cosines, sines, cosines**2, sines**2]).corrcoef().triu(1).abs().max() < 0.01


def test_fast_and_plain_noise_have_one_distribution():
    (fast,), (plain,) = noise(100_000, seed=0), noise(100_000, seed=1, dtype=torch.float64)
    assert stats.ks_2samp(fast, plain).pvalue > 0.01


@pytest.mark.parametrize("size", [5_000, 10_000])
def test_noise_is_independent_across_steps_parameters_and_seeds(size):
    draws = [*noise(size, size, steps=2, seed=0), *noise(size, size, seed=1)]
    assert torch.stack(draws).corrcoef().triu(1).abs().max() < 0.05


def test_default_chains_are_independent_and_repeat_under_one_global_seed():
    def chains():
        torch.manual_seed(0)
        return torch.stack([noise(10_000)[0] for _ in range(4)])

    assert_close(chains(), chains(), rtol=0, atol=0)
    assert_close(chains().corrcoef(), torch.eye(4), rtol=0, atol=0.04)


def test_a_group_added_after_a_resume_takes_the_saved_seed():
    original, resumed = (SGLD([torch.zeros(1)], 0.5, 1, seed=seed) for seed in (1, 2))
    resumed.load_state_dict(original.state_dict())
    resumed.add_param_group({"params": [torch.zeros(1)]})
    assert resumed.param_groups[1]["seed"] == 1


@pytest.mark.parametrize("shape", [(), (0,), (3, 4), (100, 100)])
def test_noise_does_not_depend_on_memory_layout(shape):
    x = torch.zeros(shape[::-1]).t()
    x.grad = torch.zeros(shape)
    SGLD([x], 0.5, 1, seed=0).step()
    assert torch.equal(x, noise(shape, seed=0)[0])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_noise_is_gaussian_and_private():
    before = torch.cuda.get_rng_state()
    with torch.device("cuda"):
        first, second = noise(100_000, steps=2, seed=0)
    assert stats.kstest(((first - second) / 2**0.5).cpu(), "norm").pvalue > 0.001
    assert torch.equal(torch.cuda.get_rng_state(), before)
