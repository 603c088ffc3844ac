"""Each file is of a stacked audit after two epochs, by the release of its format.

Beside it is what that release computed. Never make either again.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.callbacks.projects import Linear, Project
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping

pytestmark = pytest.mark.filterwarnings("error::torchstab.StabilityWarning")


@pytest.fixture(params=[2, 3])
def path(request):
    return Path(__file__).with_name(f"stacked_format_{request.param}.ckpt")


@pytest.fixture
def expected(path):
    return json.loads(path.with_suffix(".json").read_text())


def test_its_answers_open_without_a_fit(path, expected):
    audit = StabilityAudit(3)
    audit.load_state_dict(torch.load(path, weights_only=True)["callbacks"][audit.state_key])
    assert audit.estimates()["loss"].value == pytest.approx(expected["loss"])
    assert audit.examples()["heldout_loss"].tolist() == pytest.approx(expected["heldout_loss"])
    np.testing.assert_allclose(audit.probabilities()[:3], expected["probabilities"], rtol=1e-5)


def test_it_resumes_as_it_did_in_its_own_release(path, expected):
    audit, stopping = StabilityAudit(3), StabilityEarlyStopping(patience=9, restore_best=False)
    Project(Linear).fit(audit, stopping, ckpt_path=path)
    assert audit.estimates()["loss"].value == pytest.approx(expected["loss_after_3_epochs"], 1e-5)
    assert len(stopping.history["early_stopping/heldout_loss"]) >= 3
