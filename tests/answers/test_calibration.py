import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close

from tests.answers.tables import binary, classifier, multi_label, regression, seeded, tagger
from torchstab import Calibration
from torchstab.answers.predictions import Predictions
from torchstab.answers.task import Task

SHARES = [0.7, 0.25, 0.05]


def distorted(p):
    """As by class weights and overconfidence."""
    shift = torch.linspace(1, 4, p.outputs.shape[1]).view(-1, *[1] * (p.outputs.ndim - 2))
    return replace(p, outputs=2.5 * (p.outputs + shift))


THREE = Calibration.fit(distorted(classifier(400, SHARES)))
VALUES = Calibration.fit(regression(200, [1.0, 5.0]))


@pytest.mark.parametrize(
    "p",
    [classifier(4000, SHARES), binary(4000, 0.1), multi_label(4000, [0.5, 0.1])],
    ids=["multi-class", "binary", "multi-label"],
)
def test_weights_and_overconfidence_are_undone(p):
    found = Calibration.fit(distorted(p)).probabilities(distorted(p).outputs)
    assert (found - p.probabilities()).abs().mean() < 0.01


def test_a_binary_model_gets_platts_scaling():
    p = distorted(binary(3000, 0.1))
    platt = LogisticRegression(C=1e9).fit(p.outputs, p.targets[:, 0]).predict_proba(p.outputs)
    np.testing.assert_allclose(Calibration.fit(p).probabilities(p.outputs[:, 0]), platt, atol=0.01)


def test_tokens_are_calibrated_with_their_classes_on_either_axis():
    p = tagger(300, 12, SHARES)
    logits, found = distorted(p).outputs, Calibration.fit(distorted(p))
    assert (found.probabilities(logits) - p.outputs.softmax(1)).abs().mean() < 0.01
    assert_close(found.probabilities(logits.mT).mT, found.probabilities(logits))
    pictures = logits.view(300, 3, 4, 3)
    assert_close(found.probabilities(pictures).sum(1), torch.ones(300, 4, 3))
    with pytest.raises(ValueError, match="classifiers of whole examples"):
        found.sets(logits)


def test_separable_examples_do_not_make_a_model_certain():
    p = Predictions.of(Task.MULTI_CLASS, torch.eye(2).repeat(9, 1), torch.arange(2).repeat(9))
    assert 0.9 < Calibration.fit(p).probabilities(torch.eye(2))[0, 0] < 0.99


def test_sets_and_thresholds_hold_on_new_examples():
    new, yes, found = distorted(classifier(5000, SHARES, 99)), distorted(binary(5000, 0.1, 99)), []
    for seed in range(25):
        calibration = Calibration.fit(distorted(classifier(500, SHARES, seed)))
        plain, each = (
            calibration.sets(new.outputs, 0.9, per_class)[range(5000), new.targets].double()
            for per_class in (False, True)
        )
        calibration = Calibration.fit(distorted(binary(300, 0.1, seed)))
        risk, is_ill = calibration.probabilities(yes.outputs)[:, 1], yes.targets[:, 0] > 0
        caught = risk[is_ill] >= calibration.threshold(sensitivity=0.9)
        cleared = risk[~is_ill] < calibration.threshold(specificity=0.9)
        found.append([x.double().mean() for x in (plain, each[new.targets == 2], caught, cleared)])
    assert np.mean(found, 0) == pytest.approx([0.9] * 4, abs=0.025)


def test_a_multi_label_set_holds_every_label():
    found, new = Calibration.fit(multi_label(3000, [0.5, 0.2])), multi_label(5000, [0.5, 0.2], 1)
    covered = (found.sets(new.outputs) >= new.targets).all(1)
    assert covered.double().mean() == pytest.approx(0.9, abs=0.02)
    said = found.probabilities(new.outputs) >= torch.tensor(found.threshold(sensitivity=0.8))
    assert (said * new.targets).sum(0) / new.targets.sum(0) == pytest.approx([0.8] * 2, abs=0.04)


def test_intervals_of_normal_errors_reach_their_quantile():
    low, high = Calibration.fit(regression(20_000, [1.0, 5.0])).intervals(np.zeros((3, 2)), 0.95)
    np.testing.assert_allclose(high, stats.norm.ppf(0.975) * np.array([[1, 5]] * 3), rtol=0.02)
    np.testing.assert_allclose(low, -high)


def test_coverage_is_for_a_new_group_however_large_one_group_is():
    p = regression(1100, [1.0])
    errors = (p.targets - p.outputs) * torch.where(torch.arange(1100) < 1000, 0.01, 1.0)[:, None]
    p = replace(p, targets=p.outputs + errors, units=torch.arange(1100).clamp(min=999))
    assert Calibration.fit(p).intervals(torch.zeros(1))[1] == pytest.approx(1.645, abs=0.3)
    with pytest.raises(ValueError, match="at least 199 groups, and there were 101"):
        Calibration.fit(p).intervals(torch.zeros(1), 0.995)


def test_a_coverage_that_few_positives_cannot_support_is_refused_with_the_number_needed():
    logits, labels = torch.randn(220, generator=seeded(0)), (torch.arange(220) < 20).float()
    found = Calibration.fit(Predictions.of(Task.BINARY, logits + 3 * labels, labels))
    with pytest.raises(ValueError, match="at least 99 examples of class 1, and there were 20"):
        found.threshold(sensitivity=0.99)
    assert found.sets(logits, 0.99).shape == (220, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: THREE.sets(torch.zeros(2, 3), 90), "between 0 and 1"),
        (lambda: THREE.probabilities(torch.zeros(2, 4)), "3 output"),
        (lambda: THREE.threshold(sensitivity=0.9), "binary and multi-label"),
        (lambda: THREE.threshold(), "either sensitivity= or specificity="),
        (lambda: THREE.intervals(torch.zeros(2, 3)), "is for regression"),
        (lambda: VALUES.probabilities(torch.zeros(2, 2)), "is for classifiers"),
        (lambda: VALUES.intervals(torch.zeros(2, 3)), "2 output"),
        (lambda: VALUES.fold_into(nn.Linear(2, 2)), "is for classifiers"),
    ],
)
def test_a_wrong_use_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_stay_on_their_device_and_arrays_stay_arrays(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    logits = torch.randn(5, 3, generator=seeded(0)).bfloat16()
    found, array = THREE.sets(logits.to(device)), THREE.sets(logits.float().numpy())
    assert found.device.type == device
    assert isinstance(array, np.ndarray)
    assert found.tolist() == array.tolist()
    layer = nn.Linear(2, 3, device=device)
    THREE.fold_into(layer)
    assert layer.bias.device.type == device


def test_a_folded_layer_gives_the_calibrated_probabilities_and_the_same_sets():
    layer, inputs = nn.Linear(4, 3), 5 * torch.randn(50, 4, generator=seeded(0))
    before, state = layer(inputs), {k: v.clone() for k, v in layer.state_dict().items()}
    folded = THREE.fold_into(layer)
    assert_close(layer(inputs).softmax(1), THREE.probabilities(before))
    assert torch.equal(folded.sets(layer(inputs)), THREE.sets(before))
    with pytest.raises(ValueError, match="already been folded"):
        THREE.fold_into(layer)
    layer.load_state_dict(state)
    THREE.fold_into(layer)


def test_a_layer_that_cannot_be_folded_exactly_is_left_alone():
    embedding, tied, by_data = nn.Embedding(3, 4), nn.Linear(4, 3), nn.Linear(4, 3)
    tied.weight, by_data.weight.data = embedding.weight, embedding.weight.data
    refused = {
        "tied to those of another": [tied, by_data],
        "has no bias": [nn.Linear(4, 3, bias=False)],
        "has 5 outputs": [nn.Linear(4, 5)],
        "computed from other parameters": [nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))],
        "got a Sequential": [nn.Sequential(nn.Linear(4, 3))],
    }
    for message, layers in refused.items():
        for layer in layers:
            state = {name: value.clone() for name, value in layer.state_dict().items()}
            with pytest.raises((TypeError, ValueError), match=message):
                THREE.fold_into(layer)
            assert_close(layer.state_dict(), state, rtol=0, atol=0)
    Calibration.fit(classifier(99, SHARES), bias=False).fold_into(refused["has no bias"][0])


@pytest.mark.parametrize(
    "found", [THREE, VALUES, Calibration(Task.TOKENS, 2.0), Calibration.fit(binary(30, 0.001))]
)
def test_a_saved_calibration_loads_as_it_was(found, tmp_path):
    for path in (tmp_path / "new" / "calibration.json", f"memory://{tmp_path.name}/c.json"):
        found.save(path)
        assert Calibration.load(path) == found


def test_a_stored_file_of_format_1_answers_as_it_did():
    found = Calibration.load(Path(__file__).with_name("calibration_format_1.json"))
    logits = [[2.0, 0.0, -1.0]]
    np.testing.assert_allclose(found.probabilities(logits), [[0.83744, 0.13159, 0.03098]], 1e-3)
    assert found.sets(logits, 0.8).tolist() == [[True, False, False]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (THREE.to_json()[:100], "cannot be read as a calibration"),
        ("[1]", "not a calibration that torchstab wrote"),
        ('{"temperature": 2}', "not a calibration that torchstab wrote"),
        (json.dumps(THREE.to_dict() | {"format_version": 2}), "Upgrade torchstab"),
        (json.dumps(THREE.to_dict() | {"temperature": -1}), "damaged"),
        (json.dumps(THREE.to_dict() | {"bias": [0.0]}), "damaged"),
    ],
    ids=range(6),
)
def test_a_damaged_or_foreign_file_is_named(text, message, tmp_path):
    (path := tmp_path / "calibration.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        Calibration.load(path)


@settings(max_examples=60)
@given(
    st.sampled_from(sorted(THREE.to_dict())), st.sampled_from([None, "x", [], [[]], {}, 0, [{}]])
)
def test_no_other_value_in_a_file_gets_past_loading(name, value):
    with pytest.raises(ValueError, match="calibration"):
        Calibration.from_dict(THREE.to_dict() | {name: value})


def test_serving_imports_no_trainer(tmp_path):
    code = (
        "import sys, torchstab; torchstab.Calibration.load(sys.argv[1]).sets([[0.0, 1, 2]]);"
        "assert not {'lightning', 'transformers', 'torchmetrics', 'pandas'} & set(sys.modules)"
    )
    THREE.save(path := tmp_path / "calibration.json")
    subprocess.run([sys.executable, "-c", code, path], check=True)
