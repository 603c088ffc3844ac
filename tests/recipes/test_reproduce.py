import csv
import math

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchstab.recipes.datasets.breast_cancer import load_breast_cancer
from torchstab.recipes.reproduce.command import reproduce
from torchstab.recipes.reproduce.report import PaperReport
from torchstab.recipes.reproduce.risks import Lasso, Logistic, proximal_pass
from torchstab.recipes.reproduce.tradeoff import Problem


def quick_run(name, logdir, figures):
    """Run an experiment, check what every one must write, and return its table."""
    random_state = torch.get_rng_state()
    folder = reproduce(name, logdir, quick=True)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert sorted(path.stem for path in folder.glob("*.png")) == figures
    assert all(imread(path).std() > 0.05 for path in folder.glob("*.png"))
    with (folder / "results.csv").open(encoding="utf-8") as file:
        rows = {row["quantity"]: row for row in csv.DictReader(file)}
    assert not [row for row in rows.values() if "nan" in row["measured"]]
    return folder, rows


def scalars(run, tag):
    return {event.step: event.value for event in EventAccumulator(str(run)).Reload().Scalars(tag)}


def test_the_breast_cancer_data_is_the_original():
    scores, malignant = load_breast_cancer()
    assert scores.shape == (699, 9)
    assert malignant.sum() == 241
    assert scores.unique().tolist() == list(range(1, 11))


def test_growth_has_the_slopes_of_an_independent_numpy_run(tmp_path, capsys):
    folder, rows = quick_run("growth", tmp_path, ["growth"])
    slopes = {"GD": 1, "HeavyBall": 1.06, "NAG": 1.89, "GD, lr t^-0.3": 0.72, "GD, lr t^-0.5": 0.54}
    for method, slope in slopes.items():
        assert float(rows[f"slope, {method}"]["measured"]) == pytest.approx(slope, abs=0.1)
    assert rows["stacked run against 51 loops: gap"]["agrees"] == "yes"
    assert rows["steps to 90% of the plateau, GD : NAG"]["agrees"] == "yes"
    distance, bound = (
        scalars(folder / "NAG", f"stability/{tag}")
        for tag in ("parameter_distance", "distance_bound")
    )
    assert 0 < distance[200] < bound[200]
    assert str(folder) in capsys.readouterr().out


def test_tradeoff_overfits_in_200_dimensions_and_both_rules_stop_before_that(tmp_path):
    folder, rows = quick_run("tradeoff", tmp_path, ["tradeoff_errors", "tradeoff_stops"])
    test_loss = scalars(folder / "NAG, d=200", "tradeoff/test_loss")
    assert test_loss[1] == pytest.approx(math.log(2), abs=1e-3)
    assert test_loss[500] > min(test_loss.values()) + 0.05
    for rule in ("crossing", "minimum"):
        step = int(rows[f"NAG, d = 200: {rule} rule"]["measured"].split()[1].rstrip(","))
        assert test_loss[step] < min(test_loss.values()) + 0.02
    assert "not fired" in rows["GD, d = 200: crossing rule"]["measured"]


def test_the_floor_of_the_training_loss_is_that_of_scikit_learn():
    linear_model = pytest.importorskip("sklearn.linear_model")
    problem = Problem(20, 500, seed=0)
    features, labels = (column.double().numpy() for column in problem.train.tensors)
    fitted = linear_model.LogisticRegression(C=1e12, fit_intercept=False, tol=1e-10)
    margins = fitted.fit(features, labels).decision_function(features) * labels
    assert problem.least_training_loss() == pytest.approx(np.logaddexp(0, -margins).mean())


def test_proximal_shows_the_fast_rate_and_keeps_within_its_bound(tmp_path):
    figures = ["proximal_lasso", "proximal_logistic", "proximal_stability"]
    folder, rows = quick_run("proximal", tmp_path, figures)
    excess = scalars(folder / "Lasso, rho = 0.25", "excess_risk/bias")
    assert excess[6] < excess[3] / 4
    assert rows["logistic: distance / bound"]["agrees"] == "yes"


@pytest.mark.parametrize("kind", [Lasso, Logistic])
def test_the_known_minimum_is_where_a_huge_proximal_step_lands(kind):
    risk = kind(1, seed=0)
    assert risk.excess(torch.zeros(1, 10, dtype=torch.float64)) > 0.1
    assert proximal_pass(risk, [risk.population()], lr=1e9)[0] == pytest.approx(0, abs=1e-12)


def test_networks_logs_layers_and_a_floor_far_below_the_distance_at_first(tmp_path):
    folder, rows = quick_run("networks", tmp_path, ["networks_chaos", "networks_overview"])
    full, half = (folder / f"SGD, lr {lr}" for lr in (0.1, 0.05))
    distance = scalars(full, "stability/parameter_distance")[1]
    # After one step of SGD, the distance is proportional to the step size.
    assert scalars(half, "stability/parameter_distance")[1] == pytest.approx(distance / 2, rel=1e-3)
    assert 0 < scalars(full, "stability/chaos_floor")[1] < distance / 100
    assert scalars(full, "stability_layers/conv2")[2] > 0
    assert len(rows) == 3 * 6


def test_a_claim_that_fails_is_marked(tmp_path):
    with PaperReport(tmp_path) as report:
        report.claim_near("[red]slope", 1, 1.3, 0.2)
    assert "[red]slope,1 +/- 0.2,1.30,NO" in (tmp_path / "results.csv").read_text()


def test_bad_input_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="growth, tradeoff, proximal, networks"):
        reproduce("report", tmp_path)
    with pytest.raises(ValueError, match="seed"):
        reproduce("growth", tmp_path, seed=-1)
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="--logdir"):
        reproduce("growth", tmp_path / "file")


def test_gap_trains_every_optimizer_to_one_training_loss(tmp_path):
    folder, rows = quick_run("gap", tmp_path, ["gap"])
    ends = {name: scalars(folder / name, "audit/train_loss") for name in ("SGD", "HeavyBall")}
    assert all(losses[max(losses)] <= 1 for losses in ends.values())
    assert max(ends["HeavyBall"]) < max(ends["SGD"])
    assert sum("above the least" in quantity for quantity in rows) == 5
