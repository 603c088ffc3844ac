"""Models that compute in other precisions than float32."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import mean_absolute_error
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchstab import Audit, StabilityLoop, Stopping, tags

INPUTS = torch.randn(90, 4, generator=torch.Generator().manual_seed(0))


def train(study, dtype, outputs, targets, function):
    def loss(model, batch):
        return function(model(batch[0]), batch[1])

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

    torch.manual_seed(0)
    model = nn.Linear(4, outputs).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    loader = DataLoader(TensorDataset(INPUTS.to(dtype), targets), 30)
    with StabilityLoop(model, optimizer, loader=loader, loss=loss, studies=study) as run:
        for batch in loader:
            run.step(step, batch)
        run.end_epoch()
    return study


def test_class_weights_in_float64_give_the_score_of_float32():
    def score(dtype):
        weights = torch.tensor([1, 2, 3], dtype=dtype)
        labels = (INPUTS[:, :2] > 0).sum(1)
        loss = nn.CrossEntropyLoss(weights)
        return train(Stopping(), dtype, 3, labels, loss).history[tags.SCORE][-1][1]

    assert score(torch.float64) == pytest.approx(score(torch.float32), rel=1e-3)


def test_targets_in_bfloat16_reach_a_metric_of_scikit_learn():
    targets = INPUTS[:, :1].bfloat16()
    audit = train(Audit(3, metric=mean_absolute_error), torch.bfloat16, 1, targets, F.mse_loss)
    expected = abs(audit.predictions() - targets.float().numpy()).mean()
    assert audit.estimates()["metric"].value == pytest.approx(expected, rel=1e-4)
