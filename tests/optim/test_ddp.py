"""Two processes with different seeds and data. One job runs every case, and the tests read it."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.optim.harness import OPTIMIZERS, network, regression, solution, train, weights
from tests.optim.lightning_harness import Regressor, fit, loader
from torchstab.optim import FixedBatchSampler, ProximalPoint, TwoPhaseBatchSampler


def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)
    return ""


def plain_cases(rank):
    results = {}
    shard = [tensor[rank::2] for tensor in regression(dtype=torch.float64)]
    for name, build in OPTIMIZERS.items():
        model = DistributedDataParallel(network(torch.float64, rank), gradient_as_bucket_view=True)
        optimizer = build(model.parameters())
        train(model, optimizer, 4, data=shard)
        results[name] = solution(model, optimizer)

    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), network(seed=rank)).double()
    optimizer = ProximalPoint(model.parameters(), 100, l1=0.01, max_iter=10)
    train(DistributedDataParallel(model), optimizer, 2, data=shard)
    results["noisy"] = weights(model), tuple(optimizer.last_solve), model[0].num_batches_tracked

    model = network(torch.float64)
    proximal = OPTIMIZERS["ProximalPoint"](model.parameters())
    results["no wrapper"] = refusal(lambda: train(model, proximal, 1, data=shard))
    for name in ("SGLD", "ProximalPoint"):
        model = network(seed=rank)
        train(model, OPTIMIZERS[name](model.parameters(), sync_ranks=False), 1 + rank)
        results[f"own {name}"] = weights(model)
    return results


def lightning_cases(rank):
    results = {}
    options = {"strategy": "ddp", "devices": 2}
    samplers = {
        "SGLD": lambda: FixedBatchSampler(range(32), 4),
        "ProximalPoint": lambda: TwoPhaseBatchSampler(range(32), 8, 2),
    }
    for name, sampler in samplers.items():
        module = Regressor(OPTIMIZERS[name])
        module.train_dataloader = lambda sampler=sampler: loader(batch_sampler=sampler())
        torch.manual_seed(rank)
        steps = fit(module, **options).global_step
        results[f"lightning {name}"] = weights(module), steps
    module = Regressor(OPTIMIZERS["ProximalPoint"])
    results["clipped"] = refusal(lambda: fit(module, gradient_clip_val=1.0, **options))
    return results


def run_rank(rank, folder):
    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=90), world_size=2, rank=rank)
    torch.save({**plain_cases(rank), **lightning_cases(rank)}, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_replicas_stay_identical_and_equal_one_process_on_all_the_data(ranks):
    for name, build in OPTIMIZERS.items():
        model = network(torch.float64)
        optimizer = build(model.parameters())
        train(model, optimizer, 4)
        assert torch.equal(ranks[0][name], ranks[1][name]), name
        assert_close(ranks[0][name], solution(model, optimizer), rtol=0, atol=1e-10)


def test_ranks_agree_on_line_searches_with_their_own_dropout_masks(ranks):
    assert_close(ranks[0]["noisy"], ranks[1]["noisy"], rtol=0, atol=0)
    _, (iterations, evaluations, _, _), batches = ranks[0]["noisy"]
    assert evaluations > iterations + 1
    assert batches == 2


def test_ranks_can_train_models_of_their_own(ranks):
    for rank, results in enumerate(ranks):
        assert "sync_ranks=False" in results["no wrapper"]
        for name in ("SGLD", "ProximalPoint"):
            model = network(seed=rank)
            train(model, OPTIMIZERS[name](model.parameters()), 1 + rank)
            assert torch.equal(results[f"own {name}"], weights(model))


def test_lightning_distributes_the_samplers_and_keeps_replicas_identical(ranks):
    for name, steps in (("SGLD", 4), ("ProximalPoint", 5)):
        first, second = (results[f"lightning {name}"] for results in ranks)
        assert torch.equal(first[0], second[0])
        assert first[1] == steps
    assert all("clipping" in results["clipped"] for results in ranks)
