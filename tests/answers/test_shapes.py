"""Every answer can be had from any table, however small, odd or one-sided."""

import math

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.answers.tables import scores, seeded
from torchstab import Calibration
from torchstab.answers.baselines import baseline_accuracy, baseline_loss
from torchstab.answers.by_class import by_class
from torchstab.answers.intervals import Widening
from torchstab.answers.labels import class_scores
from torchstab.answers.metrics import measure
from torchstab.answers.predictions import Predictions
from torchstab.answers.skill import Skill
from torchstab.answers.task import Task

SHAPES = [
    (Task.REGRESSION, (), ()),
    (Task.REGRESSION, (2, 3), (2, 3)),
    (Task.BINARY, (), ()),
    (Task.BINARY, (1,), (1,)),
    (Task.MULTI_LABEL, (3,), (3,)),
    (Task.MULTI_CLASS, (3,), ()),
    (Task.TOKENS, (3, 2, 2), (2, 2)),
    (Task.TOKENS, (4,), (4,)),
]


@settings(max_examples=25)
@given(
    st.sampled_from(SHAPES),
    st.sampled_from([1, 2, 12]),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([0.0, 1.0, 1e4]),
    st.sampled_from([1, 2]),
    st.booleans(),
)
def test_no_table_breaks_an_answer(shapes, size, dtype, scale, classes, is_one_group):
    task, output_shape, target_shape = shapes
    outputs = scale * torch.randn(size, *output_shape, generator=seeded(0), dtype=dtype)
    targets = torch.randint(classes, (size, *target_shape), generator=seeded(1))
    targets = targets.to(dtype) if output_shape == target_shape else targets
    p = Predictions.of(task, outputs, targets, torch.arange(size) * (not is_one_group))
    loss = F.mse_loss if task is Task.REGRESSION else F.cross_entropy
    if task.is_classifier and p.is_sigmoid:
        loss = F.binary_cross_entropy_with_logits
    each = loss(outputs, targets, reduction="none").reshape(size, -1).mean(1)

    (measured,) = measure(lambda out, y: loss(out, y.to(targets)), p, p).values()
    found = measured.estimate(Widening(1.5, 0.1))
    assert math.isclose(found.value, each.mean(), rel_tol=1e-4, abs_tol=1e-6)
    assert not (found.low > found.value)
    assert not (found.high < found.value)
    assert not baseline_loss(p, scores(each)) < -1e-3 * (1 + scale**2)
    assert not (Skill.of(p, p).beats_baseline and (scale == 0 or classes == 1))
    calibration = Calibration.fit(p)
    assert Calibration.from_dict(calibration.to_dict()) == calibration
    if task.is_classifier:
        assert calibration.probabilities(outputs).isfinite().all()
        assert 1 / 3 <= baseline_accuracy(p) <= 1
        assert by_class(p, Widening(), None)["examples"].sum() <= targets.numel()
        logits, labels = p.questions()
        assert (class_scores(logits.softmax(-1), logits.softmax(-1), labels)[0] <= 1).all()
