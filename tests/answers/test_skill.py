from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.dummy import DummyRegressor
from sklearn.metrics import mean_squared_error

from tests.answers.tables import classifier, multi_label, regression, tagger
from torchstab.answers.skill import Skill


def test_a_regressions_skill_is_its_r2():
    p = regression(200, [1.0])
    constant = DummyRegressor().fit(p.outputs, p.targets).predict(p.outputs)
    errors = [mean_squared_error(p.targets, each) for each in (p.outputs, constant)]
    assert Skill.of(p).heldout.value == pytest.approx(1 - errors[0] / errors[1], rel=1e-4)


def test_one_huge_target_does_not_hide_a_regressions_skill():
    p = regression(200, [0.5])
    p.targets[0] = 1e4
    assert Skill.of(p).beats_baseline


def test_outputs_that_say_nothing_do_not_beat_the_baseline_however_they_are_shifted():
    for seed in range(8):
        p, noise = classifier(300, [0.9, 0.1], seed), classifier(300, [0.5, 0.5], 50 + seed).outputs
        assert not Skill.of(replace(p, outputs=noise)).beats_baseline
        assert Skill.of(replace(p, outputs=p.outputs + torch.tensor([0, 5.0]))).beats_baseline


@pytest.mark.parametrize(
    "draw",
    [
        lambda seed: classifier(60, [0.5, 0.5], seed),
        lambda seed: classifier(600, [0.97, 0.03], seed),
        lambda seed: classifier(300, [1 / 30] * 30, seed),
        lambda seed: classifier(300, [0.5**n for n in range(1, 11)], seed),
        lambda seed: multi_label(150, [0.5, 0.2, 0.05, 0.02], seed),
        lambda seed: tagger(60, 8, [0.8, 0.15, 0.05], seed),
    ],
    ids=["few", "rare", "many classes", "long tail", "multi-label", "tokens"],
)
def test_outputs_that_say_nothing_seldom_beat_the_baseline(draw):
    found = [Skill.of(replace(draw(seed), outputs=draw(99 + seed).outputs)) for seed in range(60)]
    assert sum(skill.beats_baseline for skill in found) <= 2


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.95, 0.05]])
def test_a_weak_model_beats_the_baseline_where_a_rank_test_is_sure_of_it(shares):
    found = []
    for seed in range(80):
        p = classifier(400, shares, seed, distance=0.08 / np.sqrt(np.prod(shares)) * 1.3)
        margins, is_second = p.outputs.diff()[:, 0], p.targets == 1
        if 1e-4 < stats.mannwhitneyu(margins[is_second], margins[~is_second]).pvalue < 2e-3:
            found.append(Skill.of(p).beats_baseline)
    assert len(found) > 10
    assert np.mean(found) > 0.8
